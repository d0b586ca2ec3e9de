package outputs

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
)

// Folder is a Store in the folder of that path.
type Folder string

func (f Folder) path(name string) string { return filepath.Join(string(f), filepath.FromSlash(name)) }

// Put implements Store. The object is on the disk when it returns, because its source is about to be wiped.
func (f Folder) Put(ctx context.Context, name string, content io.Reader, _ int64) error {
	path := f.path(name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".partial-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	if err := errors.Join(copySynced(file, content), file.Close(), ctx.Err()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

// copySynced syncs as it goes, since one sync of a large file could pass for a Stall.
func copySynced(file *os.File, content io.Reader) error {
	const step = 64 << 20
	for {
		n, err := io.Copy(file, io.LimitReader(content, step))
		if err = errors.Join(err, file.Sync()); err != nil || n < step {
			return err
		}
	}
}

// Open implements Store.
func (f Folder) Open(_ context.Context, name string) (io.ReadSeekCloser, error) {
	return os.Open(f.path(name))
}

// RemoveAll implements Store.
func (f Folder) RemoveAll(_ context.Context, folder string) error {
	return os.RemoveAll(f.path(folder))
}
