package image

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

// local resolves a folder or an archive. pick names one of several images in it.
func (c *cache) local(ctx context.Context, source, pick string) (*Image, error) {
	source, err := filepath.Abs(source)
	if err == nil {
		source, err = filepath.EvalSymlinks(source)
	}
	if err != nil {
		return nil, err
	}
	c.progress.BeginQuietly("Looking for changes in "+source, 0)
	stamp, err := fingerprint(ctx, source)
	if err != nil {
		return nil, err
	}
	return c.once(ctx, fmt.Sprintf("local %s %q", stamp, pick), func(b *build) (*Image, error) {
		t := b.newTree()
		if err := b.read(ctx, t, source); err != nil {
			return nil, err
		}
		t.unwrap()
		return b.fromFiles(ctx, t, pick)
	})
}

// fingerprint changes whenever the file or folder at source does, and reads no contents. It rests
// on ctime, which no tool can set back.
func fingerprint(ctx context.Context, source string) (string, error) {
	sum := sha256.New()
	fmt.Fprintln(sum, source, os.Geteuid(), os.Getegid())
	var newest int64
	err := walkFolder(ctx, source, func(name string, info fs.FileInfo) error {
		stat := statOf(info)
		newest = max(newest, stat.Ctim.Nano())
		fmt.Fprintf(sum, "%q %d %d %d %d\n", name, stat.Ino, stat.Size, stat.Mtim.Nano(), stat.Ctim.Nano())
		return nil
	})
	cachefile.AwaitTick(newest)
	return fmt.Sprintf("%x", sum.Sum(nil)), err
}

func (b *build) read(ctx context.Context, t *tree, source string) error {
	info, err := os.Stat(source)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		b.progress.Begin("Reading "+source, 0)
		return t.addFolder(ctx, source)
	case !info.Mode().IsRegular():
		return errors.New("neither a file nor a folder")
	}
	f, err := os.Open(source)
	if err != nil {
		return err
	}
	defer f.Close()
	b.progress.Begin("Reading "+source, info.Size())
	return t.addArchive(ctx, watch(f, b.meter(ctx)))
}
