package image

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// layerFrom reads lines of "KIND NAME LINK", since a tar's checksums would stop the fuzzer at its first header.
func layerFrom(script string, xattrs map[string]string) *bytes.Buffer {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for line := range strings.Lines(script) {
		if fields := append(strings.Fields(line), ""); len(fields) > 2 {
			header := special(fields[0][0], fields[1], fields[2], 0o755).with(xattrs).Header
			_ = w.WriteHeader(&header)
		}
	}
	_ = w.Close()
	return &archive
}

func FuzzLayersThatAreAcceptedMakeASoundDisk(f *testing.F) {
	f.Add("5 a\n2 b /a\n0 b/c\n1 d a/c\n6 e\n0 lost+found/f", "0 a/.wh..wh..opq\n0 .wh.e\n2 a/g ../..\n0 a/g/h\n1 i d", "user.note", "text")
	f.Add("0 a\n1 b a", "5 a\n3 c\n1 d c", "system.posix_acl_access", aclFor(1234))
	f.Fuzz(func(t *testing.T, lower, upper, xattr, value string) {
		dir := t.TempDir()
		spool := must(os.Create(filepath.Join(dir, "spool")))
		defer spool.Close()
		tree := newTree(spool)
		for _, layer := range []*bytes.Buffer{layerFrom(lower, nil), layerFrom(upper, map[string]string{xattr: value})} {
			if tree.layer++; tree.addTar(t.Context(), layer) != nil {
				return
			}
		}
		if tree.addStandardFolders("") != nil {
			return
		}
		img := &Image{Disk: filepath.Join(dir, "disk")}
		if err := tree.writeDisk(img.Disk, func(int) error { return nil }); err != nil {
			t.Fatal(err)
		}
		expectSound(t, img)
	})
}

func FuzzOnlyHarmlessAttributesAreKept(f *testing.F) {
	f.Add("security.capability", "\x01\x00\x00\x03"+strings.Repeat("\x01", 20))
	f.Add("system.posix_acl_default", aclFor(1<<20))
	f.Add("user.overlay.redirect", "/")
	f.Add("trusted.overlay.opaque", "y")
	f.Fuzz(func(t *testing.T, name, value string) {
		n := newFolder(0)
		size, err := n.setXattrs(map[string]string{paxXattr + name: value})
		kept, ok := n.xattrs[paxXattr+name]
		if err != nil || !ok {
			return
		}
		if strings.HasPrefix(name, "trusted.") || strings.HasPrefix(name, "user.overlay.") || len(kept) > len(value) || size < len(kept) || size > maxXattrBytes {
			t.Errorf("%q is kept as %q, and counts for %d bytes", name, kept, size)
		}
	})
}
