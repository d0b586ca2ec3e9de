package image

import (
	"archive/tar"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	paxXattr = "SCHILY.xattr."
	// maxXattrBytes is what surely fits in an inode's one block of attributes, xattrOverhead each included.
	maxXattrBytes = 4060
	xattrOverhead = 16
)

// setXattrs keeps those of an entry's extended attributes that mean something in a cell, in the
// form that ext4 stores, and returns their size.
func (n *node) setXattrs(records map[string]string) (size int, err error) {
	if n.kind != tar.TypeReg && n.kind != tar.TypeDir {
		return 0, nil
	}
	for key, value := range records {
		name, ok := strings.CutPrefix(key, paxXattr)
		switch {
		case !ok, strings.HasPrefix(name, "user.overlay."): // these would steer the guest's own overlay
			continue
		case strings.HasPrefix(name, "user."):
		case name == "security.capability":
			value = portableCapability(value)
		case name == "system.posix_acl_access", name == "system.posix_acl_default":
			if value, err = diskACL([]byte(value)); err != nil {
				return 0, fmt.Errorf("%s: %w", name, err)
			}
		default: // trusted.* is invisible in a cell; the rest are labels of the host that built the image
			continue
		}
		if len(name) > maxName {
			return 0, overLimit(maxName, "bytes in a name")
		}
		_, suffix, _ := strings.Cut(name, ".")
		if size += xattrOverhead + (len(suffix)+3)&^3 + (len(value)+3)&^3; size > maxXattrBytes {
			return 0, overLimit(maxXattrBytes, "bytes of extended attributes on a file")
		}
		if n.xattrs == nil {
			n.xattrs = map[string]string{}
		}
		n.xattrs[strings.Clone(key)] = strings.Clone(value)
	}
	return size, nil
}

// portableCapability unties file capabilities from the user namespace that set them (revision 3),
// as Docker does when it saves a layer. Revision 2 holds in any.
func portableCapability(value string) string {
	if len(value) == 24 && value[3] == 3 {
		return value[:3] + "\x02" + value[4:20]
	}
	return value
}

// diskACL turns an ACL as getxattr gives it into ext4's own, shorter form, with its IDs shifted.
// Left as it came, it would make the kernel refuse all access to the file.
func diskACL(acl []byte) (string, error) {
	const namedUser, namedGroup = 2, 8
	le := binary.LittleEndian
	if len(acl)%8 != 4 || le.Uint32(acl) != 2 {
		return "", errors.New("malformed access control list")
	}
	out := le.AppendUint32(nil, 1)
	for rest := acl[4:]; len(rest) > 0; rest = rest[8:] {
		out = append(out, rest[:4]...)
		if tag := le.Uint16(rest); tag == namedUser || tag == namedGroup {
			out = le.AppendUint32(out, wire.CellIDBase+uint32(cellID(int64(le.Uint32(rest[4:])))))
		}
	}
	return string(out), nil
}
