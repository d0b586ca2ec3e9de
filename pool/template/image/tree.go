package image

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"
)

// node is an inode. Hard links are several entries that share one.
type node struct {
	kind     byte // a tar type flag, never TypeLink
	mode     uint16
	uid, gid uint16 // as the cell sees them
	mtime    int64  // in Unix seconds
	mtimeNs  int32
	xattrs   map[string]string
	target   string // of a symlink
	linked   bool   // it may have several names

	// A file's contents are at offset in the tree's spool or, if it came from a folder, in hostPath.
	size, offset int64
	hostPath     string

	*folder // nil unless kind is TypeDir
}

type folder struct {
	parent   *node
	pathLen  int
	depth    int
	children map[string]entry
	prunedIn int // the last layer that hid what lower ones had put here
}

type entry struct {
	*node
	layer int // the last to write at or below this name
}

// tree is a root file system being put together. Paths resolve as they would after a chroot to it.
type tree struct {
	root  *node
	spool *os.File
	layer int // counts from 1; 0 outside a layered image
	used  usage
	buf   []byte
}

func newTree(spool *os.File) *tree {
	root := newFolder(0o755)
	root.parent = root
	return &tree{root: root, spool: spool, buf: make([]byte, 256<<10)}
}

func newFolder(mode uint16) *node {
	return &node{kind: tar.TypeDir, mode: mode, folder: &folder{children: map[string]entry{}}}
}

// confine cleans the name of an entry, and refuses one that climbs out of the root.
func confine(name string) (string, error) {
	if len(name) > maxPath {
		return "", overLimit(maxPath, "bytes in a path")
	}
	name = path.Clean(strings.TrimLeft(name, "/"))
	if name == ".." || strings.HasPrefix(name, "../") {
		return "", errors.New("the path leads out of the image")
	}
	return name, nil
}

// walk returns the node at name, following every symlink. With create it is mkdir -p, and counts
// as a write to each folder on the way.
func (t *tree) walk(name string, create bool) (*node, error) {
	at := t.root
	for links, followed := 0, 0; name != ""; {
		if at.folder == nil {
			return nil, syscall.ENOTDIR
		}
		var part string
		part, name, _ = strings.Cut(name, "/")
		next := at.children[part].node
		switch {
		case part == "" || part == ".":
			continue
		case part == "..":
			at = at.parent
			continue
		case next == nil && !create:
			return nil, fs.ErrNotExist
		case next == nil:
			next = newFolder(0o755)
			if err := errors.Join(t.used.count(0, len(part)), t.attach(at, part, next)); err != nil {
				return nil, err
			}
		case next.kind == tar.TypeSymlink:
			// Bounding the text followed, too, keeps the cost of an entry near that of its own path.
			if links, followed = links+1, followed+len(next.target); links > maxSymlinks || followed > maxPath {
				return nil, syscall.ELOOP
			}
			if name = next.target + "/" + name; path.IsAbs(next.target) {
				at = t.root
			}
			name = strings.TrimRight(name, "/")
			continue
		case create && at.children[part].layer != t.layer:
			at.children[strings.Clone(part)] = entry{next, t.layer}
		}
		at = next
	}
	if create && at.folder == nil {
		return nil, syscall.ENOTDIR
	}
	return at, nil
}

// attach puts n in dir, in place of whatever had the name.
func (t *tree) attach(dir *node, name string, n *node) error {
	pathLen := dir.pathLen + 1 + len(name)
	if len(name) > maxName {
		return overLimit(maxName, "bytes in a name")
	}
	if pathLen > maxPath {
		return overLimit(maxPath, "bytes in a path")
	}
	if n.folder != nil {
		if dir.depth == maxDepth {
			return overLimit(maxDepth, "nested folders")
		}
		n.parent, n.pathLen, n.depth = dir, pathLen, dir.depth+1
	}
	dir.children[strings.Clone(name)] = entry{n, t.layer} // the clone frees the rest of the path
	return nil
}

// put places n at the confined name. A folder over a folder keeps what is inside; anything else
// replaces. The root itself stays root's and 0755, as under Docker.
func (t *tree) put(name string, n *node) error {
	if name == "." {
		if n.folder == nil {
			return errors.New("the root must be a folder")
		}
		return nil
	}
	parent, base := path.Split(name)
	dir, err := t.walk(parent, true)
	if err != nil {
		return err
	}
	if old := dir.children[base].node; old != nil && old.folder != nil && n.folder != nil {
		n.folder = old.folder
		*old = *n
		n = old
	}
	return t.attach(dir, base, n)
}

// linkTarget returns the node that a hard link to name shares. A final symlink is not followed.
func (t *tree) linkTarget(name string) (*node, error) {
	name, err := confine(name)
	if err != nil {
		return nil, err
	}
	parent, base := path.Split(name)
	dir, err := t.walk(parent, false)
	switch {
	case err != nil:
		return nil, err
	case dir.folder == nil || dir.children[base].node == nil:
		return nil, fs.ErrNotExist
	case dir.children[base].folder != nil:
		return nil, syscall.EISDIR
	}
	return dir.children[base].node, nil
}

// hide removes what lower layers put at name in dir. What this layer wrote stays, whether its
// entries came before the whiteout or after.
func (t *tree) hide(dir *node, name string) {
	switch e := dir.children[name]; {
	case e.layer < t.layer:
		delete(dir.children, name)
	case e.folder != nil:
		t.hideContents(e.node)
	}
}

func (t *tree) hideContents(dir *node) {
	if dir.prunedIn == t.layer {
		return
	}
	dir.prunedIn = t.layer
	for name := range dir.children {
		t.hide(dir, name)
	}
}

func (t *tree) has(name string) bool {
	_, err := t.walk(name, false)
	return err == nil
}

// file returns the regular file at name.
func (t *tree) file(name string) (*node, error) {
	n, err := t.walk(name, false)
	if err == nil && n.kind != tar.TypeReg {
		err = errors.New("not a regular file")
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", printable(name), err)
	}
	return n, nil
}

func (t *tree) open(name string) (io.ReadCloser, error) {
	n, err := t.file(name)
	if err != nil {
		return nil, err
	}
	return t.contents(n)
}

func (t *tree) contents(n *node) (io.ReadCloser, error) {
	if n.hostPath != "" {
		// The flags matter if a link or a pipe has taken the file's place since the folder was listed.
		return os.OpenFile(n.hostPath, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	}
	return io.NopCloser(io.NewSectionReader(t.spool, n.offset, n.size)), nil
}

// printable quotes a name from an archive for a message, short and free of control characters.
func printable(name string) string { return fmt.Sprintf("%.200q", name) }
