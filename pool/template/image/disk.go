package image

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// maxDisk has room for an image at every limit, each entry padded to whole blocks.
const maxDisk = 2 * maxBytes

// mountPoints are empty folders on every disk, whatever the image has there.
var mountPoints = []string{"dev", "proc", "sys"}

// addStandardFolders gives the tree what a guest counts on.
func (t *tree) addStandardFolders(workDir string) error {
	for _, name := range mountPoints {
		if err := t.attach(t.root, name, newFolder(0o755)); err != nil {
			return err
		}
	}
	// tar2ext4 makes lost+found in any case; naming it gives it to the cell's root.
	for _, name := range []string{"/tmp", "/etc", "/lost+found", workDir} {
		missing := !t.has(name)
		dir, err := t.walk(name, true)
		if err != nil {
			return fmt.Errorf("%s must be a folder: %w", printable(name), err)
		}
		if missing && name == "/tmp" {
			dir.mode = 0o1777
		}
	}
	return nil
}

// writeDisk writes the tree to a new file as ext4, and reports the bytes of contents written to progress.
func (t *tree) writeDisk(file string, progress func(n int) error) (err error) {
	disk, err := os.OpenFile(file, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, disk.Close()) }()

	r, w := io.Pipe()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		out := bufio.NewWriterSize(w, len(t.buf))
		s := serializer{tree: t, out: tar.NewWriter(out), written: map[*node]string{}, progress: progress}
		err := s.write(".", t.root)
		if err == nil {
			err = errors.Join(s.out.Close(), out.Flush())
		}
		w.CloseWithError(err)
	}()
	err = tar2ext4.ConvertTarToExt4(watch(r, func(int) error { return progress(0) }), disk, tar2ext4.MaximumDiskSize(maxDisk))
	r.CloseWithError(io.ErrClosedPipe)
	<-sent
	if err != nil {
		return err
	}
	return sortXattrBlocks(disk)
}

// contentSize is the size of the files at and below n, less those in counted, to which it adds those with several names.
func (n *node) contentSize(counted map[*node]bool) int64 {
	if counted[n] {
		return 0
	}
	if n.linked {
		counted[n] = true
	}
	size := n.size
	if n.folder != nil {
		for _, child := range n.children {
			size += child.contentSize(counted)
		}
	}
	return size
}

// serializer writes a tree as the tar that tar2ext4 converts faithfully: each name once, after its
// folder and in sorted order, with no symlink on the way to it.
type serializer struct {
	*tree
	out      *tar.Writer
	written  map[*node]string // the first name of each node that has several
	progress func(n int) error
}

func (s *serializer) write(name string, n *node) error {
	if n.kind == tar.TypeChar || n.kind == tar.TypeBlock {
		return nil // a cell gets its devices from the agent alone
	}
	if first, ok := s.written[n]; ok {
		return s.out.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: first})
	}
	if n.linked {
		s.written[n] = name
	}
	mtime := time.Unix(n.mtime, int64(n.mtimeNs))
	header := &tar.Header{
		Typeflag: n.kind, Name: name, Linkname: n.target, Size: n.size, Mode: int64(n.mode),
		Uid: wire.CellIDBase + int(n.uid), Gid: wire.CellIDBase + int(n.gid),
		ModTime: mtime, AccessTime: mtime, ChangeTime: mtime, PAXRecords: n.xattrs, Format: tar.FormatPAX,
	}
	if err := s.out.WriteHeader(header); err != nil {
		return fmt.Errorf("%s: %w", printable(name), err)
	}
	if n.kind == tar.TypeReg {
		return s.writeContents(n)
	}
	if n.folder == nil {
		return nil
	}
	for _, child := range slices.Sorted(maps.Keys(n.children)) {
		if err := s.write(name+"/"+child, n.children[child].node); err != nil {
			return err
		}
	}
	return nil
}

func (s *serializer) writeContents(n *node) error {
	body, err := s.contents(n)
	if err != nil {
		return err
	}
	defer body.Close()
	copied, err := io.CopyBuffer(s.out, watch(body, s.progress), s.buf)
	if errors.Is(err, tar.ErrWriteTooLong) || err == nil && copied != n.size {
		return fmt.Errorf("%s changed while it was being read", n.hostPath)
	}
	return err
}
