package work

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Files acts on a lease's files with one user's rights. A relative path starts
// at the template's working directory.
type Files struct {
	space *Space
	guest guest.Files
	// buffers is what a call holds beside its stream.
	buffers int
}

// Files acts as user; the empty name is the template's user.
func (s *Space) Files(user string) Files {
	return Files{space: s, guest: s.lease.Guest().Files(user), buffers: tarBuffer}
}

// Privileged acts with root's rights, while the user still owns what is made.
func (f Files) Privileged() Files {
	f.guest.Privileged = true
	return f
}

// WithXattrs has entries report extended attributes.
func (f Files) WithXattrs() Files {
	f.guest.Xattrs = true
	return f
}

// do makes one call on paths, as an activity of the lease.
func (f Files) do(ctx context.Context, call func(context.Context) error, paths ...string) error {
	for _, path := range paths {
		if path == "" || len(path) > guest.MaxPathLength || hasNUL(path) {
			return api.Errorf(api.ReasonInvalid, "%.80q is no path: one has 1 to %d bytes, none of them NUL", path, guest.MaxPathLength)
		}
	}
	ctx, leave := f.space.enter(ctx)
	defer leave()
	charge := f.space.Charge()
	defer charge.Close()
	if err := charge.Add(ctx, streamCost+f.buffers); err != nil {
		return err
	}
	return f.space.explain(call(ctx))
}

// Stat describes path, without following a final symlink.
func (f Files) Stat(ctx context.Context, path string) (entry *wire.Entry, err error) {
	err = f.do(ctx, func(ctx context.Context) error {
		entry, err = f.guest.Stat(ctx, path)
		return err
	}, path)
	return entry, err
}

// Home names the user's home.
func (f Files) Home(ctx context.Context) (home string, err error) {
	err = f.do(ctx, func(ctx context.Context) error {
		home, err = f.guest.Home(ctx)
		return err
	})
	return home, err
}

// Watch gives visit a folder's changes, as guest.Files.Watch does.
func (f Files) Watch(ctx context.Context, path string, recursive bool, visit func(wire.Change) error) error {
	defer f.space.watches.Add(-1)
	if f.space.watches.Add(1) > account.Watches {
		return api.Errorf(api.ReasonLeaseBusy, "the lease already watches %d folders; stop one", account.Watches)
	}
	return f.do(ctx, func(ctx context.Context) error { return f.guest.Watch(ctx, path, recursive, visit) }, path)
}

// Mkdir makes a folder and its parents. One that exists is no error.
func (f Files) Mkdir(ctx context.Context, path string) (entry *wire.Entry, err error) {
	err = f.do(ctx, func(ctx context.Context) error {
		entry, err = f.guest.Mkdir(ctx, path)
		return err
	}, path)
	return entry, err
}

// Move renames a file or folder.
func (f Files) Move(ctx context.Context, from, to string) (entry *wire.Entry, err error) {
	err = f.do(ctx, func(ctx context.Context) error {
		entry, err = f.guest.Move(ctx, from, to)
		return err
	}, from, to)
	return entry, err
}

// Remove deletes a file or an empty folder; with recursive, any folder.
func (f Files) Remove(ctx context.Context, path string, recursive bool) error {
	return f.do(ctx, func(ctx context.Context) error { return f.guest.Remove(ctx, path, recursive) }, path)
}

// List gives a folder's children to visit in order of name, until it returns false.
func (f Files) List(ctx context.Context, path string, visit func(*wire.Entry) bool) error {
	return f.do(ctx, func(ctx context.Context) error {
		listing, err := f.guest.List(ctx, path)
		if err != nil {
			return err
		}
		defer listing.Close()
		for {
			entry, err := listing.Next()
			if errors.Is(err, io.EOF) {
				return nil
			}
			if err != nil || !visit(entry) {
				return err
			}
		}
	}, path)
}

// Read copies a file to the writer that open returns. It gets exactly the entry's Size, or there is an error.
func (f Files) Read(ctx context.Context, path string, open func(*wire.Entry) io.Writer) error {
	return f.do(ctx, func(ctx context.Context) error {
		download, err := f.guest.Read(ctx, path, false)
		if err != nil {
			return err
		}
		defer download.Close()
		entry, err := download.Next()
		if err != nil {
			return err
		}
		if !entry.Mode.IsRegular() || entry.Link != "" {
			return wire.ErrProtocol
		}
		_, err = download.WriteTo(open(entry))
		return err
	}, path)
}

// Write puts a file at path, making its parents. One that is there keeps its
// content until the new one is whole. A zero mode keeps that one's, or is 0644; a zero time is now.
// Extended attributes are names and values in turn.
func (f Files) Write(ctx context.Context, path string, mode fs.FileMode, modified time.Time, content io.Reader, xattrs ...string) error {
	return f.upload(ctx, path, func(upload *guest.Upload) error {
		if err := upload.WriteEntry(&wire.Entry{Name: ".", Mode: mode.Perm(), ModTime: nanoseconds(modified), Xattrs: xattrs}); err != nil {
			return err
		}
		return sendContent(upload, content, hasHoles(content))
	})
}

func (f Files) upload(ctx context.Context, path string, fill func(*guest.Upload) error) error {
	f.buffers = uploadCost
	return f.do(ctx, func(ctx context.Context) error {
		upload, err := f.guest.Write(ctx, path)
		if err != nil {
			return err
		}
		defer upload.Close()
		if err := fill(upload); err != nil {
			return err
		}
		return upload.Commit()
	}, path)
}

func nanoseconds(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixNano()
}

// source is what a caller sends. Its failures are the caller's, not the guest's.
type source struct{ reader io.Reader }

func (s source) Read(p []byte) (int, error) {
	n, err := s.reader.Read(p)
	if err != nil && err != io.EOF && api.ReasonOf(err) == "" { //nolint:errorlint // Only the bare value is a clean end.
		err = api.Errorf(api.ReasonInvalid, "the upload broke off: %v", err)
	}
	return n, err
}
