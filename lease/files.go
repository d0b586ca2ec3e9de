package lease

import (
	"bytes"
	"context"
	"io"
	"io/fs"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

// FileInfo describes a file in a lease.
type FileInfo = api.File

// Files acts on a lease's files with one user's rights, and what it makes
// belongs to that user. A relative path starts at the template's working directory.
type Files struct {
	lease *Lease
	user  string
}

// Files acts as the template's user, which is also who runs commands.
func (l *Lease) Files() Files { return Files{lease: l} }

// As acts as another user: a name or ID, optionally with ":group".
func (f Files) As(user string) Files { return Files{f.lease, user} }

// Stat describes path, without following a final symlink.
func (f Files) Stat(ctx context.Context, path string) (*FileInfo, error) {
	if err := checkText(nil, path); err != nil {
		return nil, err
	}
	response, err := call(ctx, f.lease, f.lease.client.work.StatFile, &api.StatFileRequest{Lease: f.lease.id, Path: path, User: f.user})
	return response.GetFile(), err
}

// List returns a folder's children in order of name.
func (f Files) List(ctx context.Context, path string) ([]*FileInfo, error) {
	if err := checkText(nil, path); err != nil {
		return nil, err
	}
	var files []*FileInfo
	request := &api.ListFilesRequest{Lease: f.lease.id, Path: path, User: f.user}
	for range maxPages {
		page, err := call(ctx, f.lease, f.lease.client.work.ListFiles, request)
		if err != nil {
			return nil, err
		}
		files = append(files, page.GetFiles()...)
		if request.PageToken = page.GetNextPageToken(); len(request.GetPageToken()) == 0 {
			return files, nil
		}
	}
	return nil, errorf(api.ReasonTooLarge, "the listing of %s is longer than %d files", path, len(files))
}

// maxPages is room for millions of files, and bounds what a guest can make a listing take.
const maxPages = 100

// Mkdir makes a folder and its parents. One that exists is no error.
func (f Files) Mkdir(ctx context.Context, path string) error {
	if err := checkText(nil, path); err != nil {
		return err
	}
	_, err := call(ctx, f.lease, f.lease.client.work.MakeDir, &api.MakeDirRequest{Lease: f.lease.id, Path: path, User: f.user})
	return err
}

// Move renames a file or folder.
func (f Files) Move(ctx context.Context, from, to string) error {
	if err := checkText(nil, from, to); err != nil {
		return err
	}
	_, err := call(ctx, f.lease, f.lease.client.work.MoveFile, &api.MoveFileRequest{Lease: f.lease.id, Path: from, To: to, User: f.user})
	return err
}

// Remove deletes a file or an empty folder.
func (f Files) Remove(ctx context.Context, path string) error { return f.remove(ctx, path, false) }

// RemoveAll deletes a file, or a folder with all that it holds.
func (f Files) RemoveAll(ctx context.Context, path string) error { return f.remove(ctx, path, true) }

func (f Files) remove(ctx context.Context, path string, recursive bool) error {
	if err := checkText(nil, path); err != nil {
		return err
	}
	request := &api.RemoveFileRequest{Lease: f.lease.id, Path: path, User: f.user, Recursive: recursive}
	_, err := call(ctx, f.lease, f.lease.client.work.RemoveFile, request)
	return err
}

// Open reads a file. A transfer that breaks is an error from Read, never an early io.EOF.
func (f Files) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return f.open(ctx, "/files/", f.query(path))
}

// OpenTar reads a file or folder as a tar, under its own name. A path that ends
// in "/." gives a folder's contents. Unpack it as you would any stranger's tar.
func (f Files) OpenTar(ctx context.Context, path string) (io.ReadCloser, error) {
	if len(path) > 1 {
		path = strings.TrimSuffix(path, "/")
	}
	return f.open(ctx, "/tar/", f.query(path))
}

// ReadFile returns a whole file. Its size is the guest's choice: to bound it, use Open.
func (f Files) ReadFile(ctx context.Context, path string) ([]byte, error) {
	content, err := f.Open(ctx, path)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	return io.ReadAll(content)
}

// Write puts a file at path, making its parents. One that is there keeps its owner, links and attributes,
// and its content until the new one is whole. It keeps its mode too, if mode is zero or the file is another user's.
func (f Files) Write(ctx context.Context, path string, content io.Reader, mode fs.FileMode) error {
	return f.write(ctx, path, content, mode, time.Time{})
}

// WriteFile is Write for bytes at hand.
func (f Files) WriteFile(ctx context.Context, path string, content []byte, mode fs.FileMode) error {
	return f.lease.client.retry(ctx, briefly, func() error { return f.Write(ctx, path, bytes.NewReader(content), mode) })
}

func (f Files) write(ctx context.Context, path string, content io.Reader, mode fs.FileMode, modified time.Time) error {
	query := f.query(path)
	query.Set("mode", strconv.FormatUint(uint64(mode.Perm()), 8))
	if !modified.IsZero() {
		query.Set("modified_at", modified.UTC().Format(time.RFC3339Nano))
	}
	if file, ok := content.(*os.File); ok {
		if info, err := file.Stat(); err == nil && hasHoles(info) {
			return f.putSparse(ctx, query, file, info.Size())
		}
	}
	return f.put(ctx, "/files/", query, content)
}

// WriteTar unpacks a tar, plain or gzipped, into a folder, which is made if need be.
func (f Files) WriteTar(ctx context.Context, folder string, archive io.Reader) error {
	return f.put(ctx, "/tar/", f.query(folder), archive)
}

func (f Files) query(path string) url.Values { return url.Values{"path": {path}, "user": {f.user}} }
