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
	"sync"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Store keeps objects under slash-separated names.
type Store interface {
	// Put stores all of content or nothing. A size of -1 is unknown.
	// It calls reserve for the room that it is about to take, and fails if that does.
	Put(ctx context.Context, name string, content io.Reader, size int64, reserve func(bytes int64) error) error
	Open(ctx context.Context, name string) (io.ReadSeekCloser, error)
	// RemoveAll deletes every object whose name starts with folder and a slash.
	RemoveAll(ctx context.Context, folder string) error
	// RemoveUnfinished deletes what a Put into folder left when its process was killed. No Put there may be under way.
	RemoveUnfinished(ctx context.Context, folder string) error
}

// The formats of an object.
const (
	FormatFile = "file"
	FormatTar  = "tar"
)

// Stall is how long a collection may stand still.
const Stall = time.Minute

// step is the most that is reserved at once.
const step = 1 << 20

var (
	// ErrMissing means that the guest has nothing at the path.
	ErrMissing = errors.New("there is no such file or folder")
	// ErrUnfit means that what is at the path can never be stored.
	ErrUnfit = errors.New("it cannot be collected")
	// ErrStore means that the fault is the store's. What it wraps is for the operator's eyes.
	ErrStore = errors.New("the output store failed")
	// ErrStalled means that nothing moved for Stall. With ErrStore it was the store that stood still, and otherwise the guest.
	ErrStalled = fmt.Errorf("no byte moved for %s", Stall)

	errTooLarge = fmt.Errorf("%w: the lease's outputs are larger than the service allows in outputs.max_size", ErrUnfit)
)

// Object describes what was stored.
type Object struct {
	Format string
	// Size and Digest are those of the download.
	Size   int64
	Digest string
	// Stored is the room that it takes in its store, which is all that was reserved for it.
	Stored int64
}

// Collect stores what the guest has at path as the object name, unless it is above maxBytes. Nothing may run in the guest.
//
// It calls reserve before it takes room in the store, one call at a time and none after it has returned.
// An error from reserve fails it, as ErrUnfit. After any error nothing is stored, and Size is what was read in vain.
func Collect(ctx context.Context, conn *guest.Conn, path string, store Store, name string, maxBytes int64, reserve func(bytes int64) error) (Object, error) {
	ctx, moved, stop := untilStalled(ctx)
	defer stop()
	files := conn.Files("0")
	files.HardLinks = true // Or a small disk could hold an archive of any size.
	tree, err := files.Read(ctx, path, true)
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

	object, size, write := Object{Format: FormatTar}, int64(-1), func(w *limited) error { return archive(w, root, tree) }
	switch {
	case root.Mode.IsDir():
	case !root.Mode.IsRegular():
		return Object{}, fmt.Errorf("%w: it is neither a file nor a folder", ErrUnfit)
	case root.Size > maxBytes:
		return Object{}, errTooLarge
	default:
		object.Format, size = FormatFile, root.Size
		write = func(w *limited) error { return copyFile(w, tree) }
	}

	hash := sha256.New()
	counted := &limited{left: maxBytes, moved: moved}
	room := &reservation{reserve: reserve}
	err = put(ctx, store, name, size, room.add, func(w io.Writer) error {
		counted.to = io.MultiWriter(hash, w)
		return write(counted)
	})
	object.Size = maxBytes - counted.left
	stored, refusal := room.close()
	if refusal != nil {
		return object, fmt.Errorf("%w: %w", ErrUnfit, refusal)
	} else if err != nil {
		return object, err
	}
	object.Stored, object.Digest = stored, fmt.Sprintf("sha256:%x", hash.Sum(nil))
	return object, nil
}

// reservation stands between the caller's reserve and a store, which may outlast the call.
type reservation struct {
	mu      sync.Mutex
	reserve func(int64) error // Nil once closed.
	total   int64
	refusal error
}

func (r *reservation) add(bytes int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reserve == nil {
		return context.Canceled
	}
	if r.refusal == nil {
		r.total += bytes
		r.refusal = r.reserve(bytes)
	}
	return r.refusal
}

func (r *reservation) close() (total int64, refusal error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reserve = nil
	return r.total, r.refusal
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
func put(ctx context.Context, store Store, name string, size int64, reserve func(int64) error, write func(io.Writer) error) error {
	content, pipe := io.Pipe()
	stored := make(chan error, 2)
	finish := func(err error) {
		if err != nil {
			err = fmt.Errorf("%w: %w", ErrStore, cmp.Or(context.Cause(ctx), err))
		}
		content.CloseWithError(err)
		stored <- err
	}
	go func() { finish(store.Put(ctx, name, content, size, reserve)) }()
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
func archive(w *limited, entry *wire.Entry, tree *guest.Download) error {
	buffered := bufio.NewWriterSize(w, wire.ChunkSize)
	out := tar.NewWriter(buffered)
	format := guest.Tar{DataOnly: true}
	for {
		// Refused ahead, since a hole costs the guest nothing and the host as much time as data.
		if tree.Left() > w.left {
			return errTooLarge
		}
		if err := format.WriteEntry(out, entry, tree); err != nil {
			return err
		}
		var err error
		switch entry, err = tree.Next(); {
		case errors.Is(err, io.EOF):
			return errors.Join(out.Close(), buffered.Flush())
		case errors.Is(err, guest.ErrTooManyEntries):
			return fmt.Errorf("%w: %w", ErrUnfit, err)
		case err != nil:
			return err
		}
	}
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
