package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"sync"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Limits on a tree that a guest sends.
const (
	MaxTreeEntries = 2_000_000
	MaxPathLength  = 4096
)

// ErrTooManyEntries is returned for a tree above MaxTreeEntries.
var ErrTooManyEntries = fmt.Errorf("the folder holds more than %d files", MaxTreeEntries)

// Files acts on the cell's files with one user's rights. Errors from the
// guest unwrap to a syscall.Errno, so errors.Is works with fs.ErrNotExist and
// its kin. A relative path starts at the template's working directory.
type Files struct {
	// Privileged gives the rights of the cell's root. The user still owns what is made.
	Privileged bool
	// Xattrs has entries that describe a file report its extended attributes.
	Xattrs bool
	// HardLinks has Read give a file's further names as links, where the agent can.
	HardLinks bool

	conn *Conn
	user string
}

// Files acts as user; the empty name is the template's user.
func (c *Conn) Files(user string) Files { return Files{conn: c, user: user} }

func (f Files) request(op wire.FileOp) *wire.FileOp {
	op.User, op.Privileged, op.Xattrs = f.user, f.Privileged, f.Xattrs
	return &op
}

func (f Files) entry(ctx context.Context, op wire.FileOp) (*wire.Entry, error) {
	var entry wire.Entry
	if err := f.conn.ask(ctx, f.request(op), &entry); err != nil {
		return nil, err
	}
	return &entry, nil
}

// Stat describes path, without following a final symlink.
func (f Files) Stat(ctx context.Context, path string) (*wire.Entry, error) {
	return f.entry(ctx, wire.FileOp{Verb: wire.Stat, Path: path})
}

// Home names the user's home, which need not exist.
func (f Files) Home(ctx context.Context) (string, error) {
	entry, err := f.entry(ctx, wire.FileOp{Verb: wire.Home})
	if err != nil {
		return "", err
	}
	return entry.Name, nil
}

// Mkdir makes a folder and its parents. One that exists is no error.
func (f Files) Mkdir(ctx context.Context, path string) (*wire.Entry, error) {
	return f.entry(ctx, wire.FileOp{Verb: wire.Mkdir, Path: path})
}

// Move renames a file or folder.
func (f Files) Move(ctx context.Context, from, to string) (*wire.Entry, error) {
	return f.entry(ctx, wire.FileOp{Verb: wire.Move, Path: from, To: to})
}

// Remove deletes a file or an empty folder; with recursive, any folder.
func (f Files) Remove(ctx context.Context, path string, recursive bool) error {
	return f.conn.tell(ctx, f.request(wire.FileOp{Verb: wire.Remove, Path: path, Recursive: recursive}))
}

// List returns a folder's children in order of name, without their contents.
func (f Files) List(ctx context.Context, path string) (*Download, error) {
	return f.download(ctx, wire.FileOp{Verb: wire.List, Path: path})
}

// Read returns the tree at path, parents first; its root is named ".". A
// symlink at path itself is followed, others are not. Unless recursive, a
// folder fails with syscall.EISDIR.
func (f Files) Read(ctx context.Context, path string, recursive bool) (*Download, error) {
	op := wire.FileOp{Verb: wire.Read, Path: path, To: wire.AcceptHoles, Recursive: recursive}
	if f.HardLinks {
		op.To += wire.AcceptLinks
	}
	return f.download(ctx, op)
}

// Export returns the whole root, with hard links and extended attributes.
func (f Files) Export(ctx context.Context) (*Download, error) {
	return f.download(ctx, wire.FileOp{Verb: wire.Export, Path: "/", Recursive: true})
}

func (f Files) download(ctx context.Context, op wire.FileOp) (*Download, error) {
	call, err := f.conn.open(ctx, f.request(op))
	if err != nil {
		return nil, err
	}
	return &Download{ctx: ctx, call: call, contents: op.Verb != wire.List}, nil
}

// Download is a tree on its way out of a guest. Names are checked to be local
// and contents to match their sizes, but a symlink's target is anything, and a
// later name may lead through it: write to the host only through an os.Root.
type Download struct {
	ctx      context.Context
	call     call
	contents bool
	entries  int
	// left is what the current file still owes.
	left int64
	// data, or else hole, is the part of that which has arrived.
	data []byte
	hole int64
}

// Next skips to the next entry. It returns io.EOF only after a whole tree.
func (d *Download) Next() (*wire.Entry, error) {
	if _, err := d.WriteTo(io.Discard); err != nil {
		return nil, err
	}
	var entry wire.Entry
	if err := d.call.Expect(&entry); err != nil {
		return nil, err
	}
	if d.entries++; d.entries > MaxTreeEntries {
		return nil, ErrTooManyEntries
	}
	hardLink := entry.Mode.IsRegular() && entry.Link != ""
	if !isLocal(entry.Name) || len(entry.Link) > MaxPathLength || hardLink && !isLocal(entry.Link) {
		return nil, fmt.Errorf("%w: the guest named a file %q", wire.ErrProtocol, wire.Printable(entry.Name))
	}
	if d.contents && entry.Mode.IsRegular() && !hardLink {
		d.left = entry.Size
	}
	return &entry, nil
}

// Left is how much of the current file is still to be read.
func (d *Download) Left() int64 { return d.left }

func isLocal(name string) bool {
	// Linux names need not be UTF-8, which ValidPath demands.
	return len(name) <= MaxPathLength && !strings.Contains(name, "\x00") && fs.ValidPath(strings.ToValidUTF8(name, "?"))
}

var errWrongSize = fmt.Errorf("%w: a file's content does not match its size", wire.ErrProtocol)

// take returns the current file's next bytes, at most limit, which last until the next call.
func (d *Download) take(limit int) ([]byte, error) {
	if len(d.data) == 0 && d.hole == 0 {
		if err := d.receive(); err != nil {
			return nil, err
		}
	}
	piece := d.data[:min(limit, len(d.data))]
	d.data = d.data[len(piece):]
	if d.hole > 0 {
		// A long hole needs nothing from the stream, which is what would say that the call has ended.
		if d.ctx.Err() != nil {
			return nil, context.Cause(d.ctx)
		}
		piece = wire.Zeros(min(d.hole, int64(limit)))
		d.hole -= int64(len(piece))
	}
	d.left -= int64(len(piece))
	return piece, nil
}

func (d *Download) receive() error {
	frame, err := d.call.Recv()
	var hole wire.Hole
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case frame.Tag == wire.TagData && len(frame.Payload) > 0 && int64(len(frame.Payload)) <= d.left:
		d.data = frame.Payload
	case wire.Decode(frame, &hole) == nil && hole.Size <= d.left:
		d.hole = hole.Size
	default:
		return errWrongSize
	}
	return nil
}

// Read reads the current file, with zeros for its holes.
func (d *Download) Read(p []byte) (int, error) {
	if d.left == 0 {
		return 0, io.EOF
	}
	piece, err := d.take(len(p))
	return copy(p, piece), err
}

// WriteTo copies the rest of the current file, with zeros for its holes.
func (d *Download) WriteTo(w io.Writer) (total int64, err error) {
	for d.left > 0 {
		piece, err := d.take(wire.MaxPayload)
		if err != nil {
			return total, err
		}
		n, err := w.Write(piece)
		if total += int64(n); err != nil {
			return total, err
		}
	}
	return total, nil
}

// Close frees the transfer.
func (d *Download) Close() error {
	d.call.close()
	return nil
}

// Write starts a tree that will stand at path, whose parents are made. A lone
// file is one entry named "."; a folder is merged with one that exists. All
// that is made belongs to the user. A file that is there keeps its owner, links
// and attributes, and its content until the new one is whole.
func (f Files) Write(ctx context.Context, path string) (*Upload, error) {
	call, err := f.conn.open(ctx, f.request(wire.FileOp{Verb: wire.Write, Path: path}))
	if err != nil {
		return nil, err
	}
	takesHoles := sync.OnceValues(func() (bool, error) { return f.askForHoles(ctx) })
	return &Upload{call: call, tree: wire.TreeWriter{Stream: call.Stream}, takesHoles: takesHoles}, nil
}

// WriteFile puts one file at path.
func (f Files) WriteFile(ctx context.Context, path string, mode fs.FileMode, content io.Reader) error {
	upload, err := f.Write(ctx, path)
	if err != nil {
		return err
	}
	defer upload.call.close()
	if err := upload.WriteEntry(&wire.Entry{Name: ".", Mode: mode}); err != nil {
		return err
	}
	if _, err := upload.ReadFrom(content); err != nil {
		return err
	}
	return upload.Commit()
}

// Upload is a tree on its way into a guest.
type Upload struct {
	call       call
	tree       wire.TreeWriter
	takesHoles func() (bool, error)
}

// WriteEntry starts the next file, folder or link.
func (u *Upload) WriteEntry(entry *wire.Entry) error { return u.explain(u.tree.WriteEntry(entry)) }

// Write adds to the current file.
func (u *Upload) Write(p []byte) (int, error) {
	n, err := u.tree.Write(p)
	return n, u.explain(err)
}

// ReadFrom adds content to the current file in whole chunks, which the guest can write past its page cache.
func (u *Upload) ReadFrom(content io.Reader) (total int64, err error) {
	err = inChunks(content, func(chunk []byte) error {
		n, err := u.Write(chunk)
		total += int64(n)
		return err
	})
	return total, err
}

// inChunks gives all of content to visit. Only the last chunk may be short.
func inChunks(content io.Reader, visit func([]byte) error) error {
	chunk := wire.Chunk()
	defer wire.ReturnChunk(chunk)
	for filled := 0; ; {
		n, err := content.Read(chunk[filled:])
		last := err == io.EOF // Only the bare value is a clean end.
		if err != nil && !last {
			return err
		}
		if filled += n; filled < len(chunk) && !last {
			continue
		}
		if err := visit(chunk[:filled]); err != nil || last {
			return err
		}
		filled = 0
	}
}

// Commit ends the tree and waits until the guest has all of it.
func (u *Upload) Commit() error {
	defer u.call.close()
	if err := u.call.CloseWrite(); err != nil {
		return u.explain(err)
	}
	return u.call.expect(&wire.Done{})
}

// Close abandons an upload that was not committed.
func (u *Upload) Close() error {
	u.call.close()
	return nil
}

// explain replaces a refused write by the reason that the guest gave.
func (u *Upload) explain(err error) error {
	if errors.Is(err, wire.ErrAborted) {
		if reason := u.call.expect(&wire.Done{}); reason != nil {
			return reason
		}
	}
	return err
}
