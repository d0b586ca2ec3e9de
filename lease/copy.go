package lease

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/warmpool/warmpool/lease/api"
)

// Copied is what a copy has to report.
type Copied struct {
	// Skipped names what was left out, and says why: devices, sockets and pipes,
	// and, on the way out of a lease, symlinks that lead out of the copied folder.
	Skipped []string
	// SkippedMore counts those after the first thousand, which are not named.
	SkippedMore int
}

func (c *Copied) skip(name, why string) {
	const named = 1000
	if len(c.Skipped) == named {
		c.SkippedMore++
		return
	}
	c.Skipped = append(c.Skipped, name+": "+why)
}

// nameIn is the name that a source takes inside a folder. It is "." when only its contents are meant.
func nameIn(source string) string {
	if name := path.Base(source); name != "/" && name != ".." {
		return name
	}
	return "."
}

// CopyIn copies a file or folder of this machine into the lease, as `docker cp`
// does: into `to` if that is a folder, and otherwise under that name. A source
// that ends in "/." gives its contents. A symlink is followed only if it is `from` itself.
// Holes stay holes.
func (f Files) CopyIn(ctx context.Context, from, to string) (Copied, error) {
	info, err := os.Stat(from)
	if err != nil {
		return Copied{}, err
	}
	if to == "" {
		return Copied{}, errorf(api.ReasonInvalid, "the copy has no destination")
	}
	// Through "/.", a symlink to a folder counts as one. What else is wrong with the path, the write will say.
	switch _, err := f.Stat(ctx, to+"/."); {
	case err == nil:
		to += "/" + nameIn(filepath.ToSlash(from))
	case errors.Is(err, fs.ErrNotExist) && strings.HasSuffix(to, "/") && !info.IsDir():
		return Copied{}, errorf(api.ReasonFileNotFound, "the lease has no folder %s", to)
	case errors.Is(err, ErrUnavailable):
		return Copied{}, err
	}
	if info.IsDir() {
		return f.copyFolderIn(ctx, from, to)
	}
	file, err := os.Open(from)
	if err != nil {
		return Copied{}, err
	}
	defer file.Close()
	return Copied{}, f.write(ctx, to, file, info.Mode(), info.ModTime())
}

func (f Files) copyFolderIn(ctx context.Context, from, to string) (Copied, error) {
	root, err := os.OpenRoot(from)
	if err != nil {
		return Copied{}, err
	}
	defer root.Close()
	var copied Copied
	err = f.putWritten(ctx, "/tar/", f.query(to), holdsHoles(from), func(w io.Writer) (err error) {
		copied, err = pack(root, w)
		return err
	})
	return copied, err
}

// CopyOut copies a file or folder of the lease to this machine, by CopyIn's
// rules. Nothing that the guest sends can place a file outside the destination,
// or leave a link that leads there. A file that is there keeps its owner and attributes,
// and its content until the new one is whole.
func (f Files) CopyOut(ctx context.Context, from, to string) (Copied, error) {
	if to == "" {
		return Copied{}, errorf(api.ReasonInvalid, "the copy has no destination")
	}
	download, err := f.OpenTar(ctx, from)
	if err != nil {
		return Copied{}, err
	}
	defer download.Close()
	copied, err := unpack(bufio.NewReaderSize(download, copyBuffer/4), nameIn(from), to)
	if err != nil {
		return copied, fmt.Errorf("copy to %s: %w", to, err)
	}
	return copied, nil
}
