package image

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"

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

// sortXattrBlocks puts each block of extended attributes on a disk in the order that the kernel's
// search relies on. tar2ext4 misorders more than a dozen, which hides some from getxattr.
func sortXattrBlocks(disk *os.File) error {
	const (
		blockSize, inodeSize = 4096, 256
		inodeTableAt         = blockSize + 8 // in the first group's descriptor; tar2ext4 writes one table
		xattrBlockAt         = 0x68          // in an inode
		entriesAt            = 32            // in a block
	)
	le := binary.LittleEndian
	super, err := tar2ext4.ReadExt4SuperBlock(disk.Name())
	if err != nil {
		return err
	}
	block, inode := make([]byte, blockSize), make([]byte, inodeSize)
	if _, err := disk.ReadAt(inode[:4], inodeTableAt); err != nil {
		return err
	}
	table := bufio.NewReader(io.NewSectionReader(disk, int64(le.Uint32(inode))*blockSize, int64(super.InodesCount)*inodeSize))
	for range super.InodesCount {
		if _, err := io.ReadFull(table, inode); err != nil {
			return err
		}
		at := int64(le.Uint32(inode[xattrBlockAt:])) * blockSize
		if at == 0 {
			continue
		}
		if _, err := disk.ReadAt(block, at); err != nil {
			return err
		}
		if _, err := disk.WriteAt(sortXattrEntries(block[entriesAt:]), at+entriesAt); err != nil {
			return err
		}
	}
	return nil
}

// sortXattrEntries orders entries by prefix, then by length of name, then by name. An entry opens
// with that length and that prefix, a byte each, and ends with the name.
func sortXattrEntries(list []byte) []byte {
	var entries [][]byte
	for binary.LittleEndian.Uint32(list) != 0 {
		size := xattrOverhead + (int(list[0])+3)&^3
		entries, list = append(entries, list[:size]), list[size:]
	}
	slices.SortFunc(entries, func(a, b []byte) int {
		return cmp.Or(cmp.Compare(a[1], b[1]), cmp.Compare(a[0], b[0]), bytes.Compare(a[xattrOverhead:], b[xattrOverhead:]))
	})
	return slices.Concat(entries...)
}
