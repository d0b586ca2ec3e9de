package wire

import (
	"errors"
	"io"
	"io/fs"
)

// FileVerb is what a FileOp does.
type FileVerb uint8

// The verbs.
const (
	// Stat answers with an Entry, and does not follow a final symlink.
	Stat FileVerb = iota + 1
	// List answers with a tree of a folder's children, without contents.
	List
	// Mkdir makes parents too, and answers with the Entry.
	Mkdir
	// Move renames Path to To, and answers with the Entry.
	Move
	// Remove takes a folder's contents too only when Recursive.
	Remove
	// Read answers with the tree at Path. Unless Recursive, that must be a file.
	Read
	// Write takes a tree and puts it at Path.
	Write
	// Export is Read of the whole root, with extended attributes and without other mounts.
	Export
	// Home answers with an Entry that only names the user's home.
	Home
	// Watch answers with a Change for each change in a folder or, when Recursive, below it.
	Watch
	// TakesHoles answers Done from an agent that takes a Hole in a Write. An earlier one fails it.
	TakesHoles
)

// What the host accepts in answer to a Read, as words in To, which earlier agents ignore.
const (
	// AcceptHoles lets a Hole stand for zeros.
	AcceptHoles = " holes"
	// AcceptLinks lets a file's further names be hard links.
	AcceptLinks = " links"
)

// UploadXattrs starts the names of the attributes that describe one upload, and so end with the next.
const UploadXattrs = "user.e2b."

// FileOp acts on the cell's files, with the rights of User. A relative path
// starts at the template's working directory.
type FileOp struct {
	Verb           FileVerb
	Path, To, User string
	Recursive      bool
	// Privileged gives the rights of the cell's root. User still owns what is made.
	Privileged bool
	// Xattrs has Stat, List, Mkdir and Move report extended attributes.
	Xattrs bool
}

func (*FileOp) Tag() Tag { return TagFileOp }
func (m *FileOp) fields(c *codec) {
	number(c, &m.Verb)
	text(c, &m.Path)
	text(c, &m.To)
	text(c, &m.User)
	flag(c, &m.Recursive)
	flag(c, &m.Privileged)
	flag(c, &m.Xattrs)
}

// Entry describes one file. In a tree, Name is slash-separated and relative
// to the tree's root, which is "."; from Stat, Mkdir and Move it is absolute.
type Entry struct {
	Name string
	Mode fs.FileMode
	// Size is advisory in a tree that is written: the content decides.
	Size int64
	// ModTime is in Unix nanoseconds. Zero, in a tree that is written, is now.
	ModTime      int64
	UID, GID     int
	Owner, Group string
	// Link is a symlink's target or, for a regular file, the earlier entry that it is a hard link to.
	Link string
	// Xattrs holds names and values in turn. A regular file that is written may bring those named "user.*".
	Xattrs []string
}

func (*Entry) Tag() Tag { return TagEntry }
func (m *Entry) fields(c *codec) {
	text(c, &m.Name)
	number(c, &m.Mode)
	number(c, &m.Size)
	number(c, &m.ModTime)
	number(c, &m.UID)
	number(c, &m.GID)
	text(c, &m.Owner)
	text(c, &m.Group)
	text(c, &m.Link)
	texts(c, &m.Xattrs)
	if m.Size < 0 || len(m.Xattrs)%2 != 0 {
		c.bad = true
	}
}

// UnixMode gives a mode's permission, setuid, setgid and sticky bits as chmod takes them.
func UnixMode(mode fs.FileMode) uint32 {
	bits := uint32(mode.Perm())
	for i, special := range [...]fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if mode&special != 0 {
			bits |= 0o1000 << i
		}
	}
	return bits
}

// TreeWriter sends entries, each regular file's content after its entry.
// Small files share writes to the channel.
type TreeWriter struct{ Stream *Stream }

// WriteEntry starts the next file.
func (w TreeWriter) WriteEntry(e *Entry) error { return w.Stream.send(e, sendLater) }

func (w TreeWriter) Write(p []byte) (int, error) { return w.Stream.write(TagData, p, sendLater) }

// TreeReader reads what a TreeWriter sent.
type TreeReader struct{ Stream *Stream }

// Next skips to the next entry. It returns io.EOF only after a whole tree.
func (r TreeReader) Next() (*Entry, error) {
	if _, err := r.WriteTo(io.Discard); err != nil {
		return nil, err
	}
	var e Entry
	if err := r.Stream.Expect(&e); err != nil {
		return nil, err
	}
	return &e, nil
}

// Read reads the current file's content, up to a Hole.
func (r TreeReader) Read(p []byte) (int, error) {
	n, err := r.Stream.Read(p)
	if errors.Is(err, errNotData) {
		err = io.EOF
	}
	return n, err
}

// WriteTo copies the current file's content, up to a Hole.
func (r TreeReader) WriteTo(w io.Writer) (int64, error) {
	n, err := r.Stream.WriteTo(w)
	if errors.Is(err, errNotData) {
		err = nil
	}
	return n, err
}
