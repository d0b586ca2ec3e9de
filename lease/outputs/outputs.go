// Package outputs copies a lease's declared paths out of its guest and keeps
// them in a folder or a bucket. Each path becomes one object, a folder as a
// tar archive, under a name that the host chose: nothing that a guest names
// is ever a path on the host.
package outputs

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Store keeps objects under slash-separated names.
type Store interface {
	// Put stores all of content or nothing. A size of -1 is unknown.
	Put(ctx context.Context, name string, content io.Reader, size int64) error
	Open(ctx context.Context, name string) (io.ReadSeekCloser, error)
	// RemoveAll deletes every object whose name starts with folder and a slash.
	RemoveAll(ctx context.Context, folder string) error
}

// The formats of an object.
const (
	FormatFile = "file"
	FormatTar  = "tar"
)

// Stall is how long a collection may stand still.
const Stall = time.Minute

var (
	// ErrMissing means that the guest has nothing at the path.
	ErrMissing = errors.New("there is no such file or folder")
	// ErrUnfit means that what is at the path can never be stored.
	ErrUnfit = errors.New("it cannot be collected")
	// ErrStore means that the fault is the store's. What it wraps is for the operator's eyes.
	ErrStore = errors.New("the output store failed")
	// ErrStalled means that nothing moved for Stall. With ErrStore it was the store that stood still, and otherwise the guest.
	ErrStalled = fmt.Errorf("no byte moved for %s", Stall)

	errTooLarge = fmt.Errorf("%w: the lease's outputs are larger than the service allows", ErrUnfit)
)

// Object describes what was stored.
type Object struct {
	Format string
	Size   int64
	Digest string
}

// Collect stores what the guest has at path as the object name, unless it is above maxBytes. Nothing may run in the guest.
func Collect(ctx context.Context, conn *guest.Conn, path string, store Store, name string, maxBytes int64) (Object, error) {
	ctx, moved, stop := untilStalled(ctx)
	defer stop()
	tree, err := conn.Files("0").Read(ctx, path, true)
	if err != nil {
		return Object{}, err
	}
	defer func() { _ = tree.Close() }()
	root, err := tree.Next()
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		return Object{}, ErrMissing
	case errors.Is(err, syscall.ELOOP), errors.Is(err, syscall.EINVAL), errors.Is(err, syscall.ENAMETOOLONG):
		return Object{}, fmt.Errorf("%w: %w", ErrUnfit, err)
	case err != nil:
		return Object{}, err
	}

	object, size, write := Object{Format: FormatTar}, int64(-1), func(w io.Writer) error { return archive(w, root, tree) }
	switch {
	case root.Mode.IsDir():
	case !root.Mode.IsRegular():
		return Object{}, fmt.Errorf("%w: it is neither a file nor a folder", ErrUnfit)
	case root.Size > maxBytes:
		return Object{}, errTooLarge
	default:
		object.Format, size = FormatFile, root.Size
		write = func(w io.Writer) error { return copyFile(w, tree) }
	}

	hash := sha256.New()
	counted := &limited{left: maxBytes, moved: moved}
	err = put(ctx, store, name, size, func(w io.Writer) error {
		counted.to = io.MultiWriter(hash, w)
		return write(counted)
	})
	object.Size, object.Digest = maxBytes-counted.left, fmt.Sprintf("sha256:%x", hash.Sum(nil))
	return object, err
}

// untilStalled returns a context that ends once moved has not been called for Stall.
func untilStalled(parent context.Context) (ctx context.Context, moved, stop func()) {
	ctx, cancel := context.WithCancelCause(parent)
	timer := time.AfterFunc(Stall, func() { cancel(ErrStalled) })
	return ctx, func() { timer.Reset(Stall) }, func() {
		timer.Stop()
		cancel(nil)
	}
}

// put stores what write writes. It ends with ctx even where the store cannot, as on a hung mount.
func put(ctx context.Context, store Store, name string, size int64, write func(io.Writer) error) error {
	content, pipe := io.Pipe()
	stored := make(chan error, 2)
	finish := func(err error) {
		if err != nil {
			err = fmt.Errorf("%w: %w", ErrStore, cmp.Or(context.Cause(ctx), err))
		}
		content.CloseWithError(err)
		stored <- err
	}
	go func() { finish(store.Put(ctx, name, content, size)) }()
	defer context.AfterFunc(ctx, func() { finish(context.Cause(ctx)) })()
	err := write(pipe)
	pipe.CloseWithError(err)
	return cmp.Or(err, <-stored)
}

// copyFile also reads the tree's end, where a guest reports a file that it could not read whole.
func copyFile(w io.Writer, tree *guest.Download) error {
	if _, err := tree.WriteTo(w); err != nil {
		return err
	}
	_, err := tree.Next()
	if err == nil {
		return fmt.Errorf("%w: a file that holds others", wire.ErrProtocol)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// archive writes folders, files and links. Sockets, pipes and devices hold no data, and are left out.
func archive(w io.Writer, entry *wire.Entry, tree *guest.Download) error {
	buffered := bufio.NewWriterSize(w, wire.ChunkSize)
	out := tar.NewWriter(buffered)
	format := guest.Tar{DataOnly: true}
	err := format.WriteEntry(out, entry, tree)
	if err == nil {
		err = format.Write(out, tree)
	}
	if errors.Is(err, guest.ErrTooManyEntries) {
		return fmt.Errorf("%w: %w", ErrUnfit, err)
	} else if err != nil {
		return err
	}
	return errors.Join(out.Close(), buffered.Flush())
}

type limited struct {
	to    io.Writer
	left  int64
	moved func()
}

func (l *limited) Write(p []byte) (int, error) {
	if int64(len(p)) > l.left {
		return 0, errTooLarge
	}
	l.left -= int64(len(p))
	defer l.moved()
	return l.to.Write(p)
}
