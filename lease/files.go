package lease

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"strconv"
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
	for {
		page, err := call(ctx, f.lease, f.lease.client.work.ListFiles, request)
		if err != nil {
			return nil, err
		}
		if files = append(files, page.GetFiles()...); len(files) > maxEntries {
			return nil, errorf(api.ReasonTooLarge, "%s holds more than %d files", path, maxEntries)
		}
		if request.PageToken = page.GetNextPageToken(); len(request.GetPageToken()) == 0 {
			return files, nil
		}
	}
}

// maxEntries is the service's limit on a tree, which a guest could otherwise evade page by page.
const maxEntries = 2_000_000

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

// OpenTar reads a file or folder as a tar. A folder's own entry is "./".
func (f Files) OpenTar(ctx context.Context, path string) (io.ReadCloser, error) {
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

// Write puts a file at path, making its parents. One that is there is replaced only by a whole one.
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
	return f.put(ctx, "/files/", query, content)
}

// WriteTar unpacks a tar, plain or gzipped, into a folder, which is made if need be.
func (f Files) WriteTar(ctx context.Context, folder string, archive io.Reader) error {
	return f.put(ctx, "/tar/", f.query(folder), archive)
}

func (f Files) query(path string) url.Values { return url.Values{"path": {path}, "user": {f.user}} }

func (f Files) open(ctx context.Context, route string, query url.Values) (io.ReadCloser, error) {
	ctx, cancel := f.lease.during(ctx)
	return f.lease.get(ctx, cancel, route, query)
}

// get starts a download, which calls done when it is closed.
func (l *Lease) get(ctx context.Context, done func(), route string, query url.Values) (io.ReadCloser, error) {
	d := &download{explain: func(err error) error { return l.client.explain(ctx, err) }, done: done}
	err := l.client.retry(ctx, briefly, func() error {
		request, err := l.request(ctx, http.MethodGet, route, query, nil)
		if err == nil {
			d.response, err = l.client.send(request) //nolint:bodyclose // The download closes it.
		}
		return err
	})
	if err != nil {
		done()
		return nil, err
	}
	return d, nil
}

// copyBuffer keeps the system calls of a large transfer few.
const copyBuffer = 256 << 10

type download struct {
	response *http.Response
	explain  func(error) error
	done     func()
}

func (d *download) Read(p []byte) (int, error) {
	n, err := d.response.Body.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // Only the bare value is a clean end.
		err = fmt.Errorf("the download broke off: %w", d.explain(err))
	}
	return n, err
}

// WriteTo gives io.Copy a larger buffer than its own.
func (d *download) WriteTo(w io.Writer) (int64, error) {
	size := int64(copyBuffer)
	if length := d.response.ContentLength; length >= 0 {
		size = min(size, length+1)
	}
	return io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{d}, make([]byte, size))
}

func (d *download) Close() error {
	defer d.done()
	return d.response.Body.Close()
}

func (f Files) put(ctx context.Context, route string, query url.Values, content io.Reader) error {
	ctx, cancel := f.lease.during(ctx)
	defer cancel()
	request, err := f.lease.request(ctx, http.MethodPut, route, query, content)
	if err != nil {
		return err
	}
	if request.GetBody != nil || content == nil {
		return f.lease.client.sendOnly(request)
	}
	if length := remaining(content); length > 0 {
		// With a length, the transport has the kernel send the file.
		request.ContentLength, request.Body = length, io.NopCloser(content)
		return f.lease.client.sendOnly(request)
	}
	body := &upload{content: content, failed: make(chan error, 1)}
	request.Body = body
	err = f.lease.client.sendOnly(request)
	select {
	case err = <-body.failed:
	default:
	}
	return err
}

// remaining is how much of a file on disk is still to be read, and otherwise
// zero. The sizes of small files are not trusted, since /sys misstates them.
func remaining(content io.Reader) int64 {
	file, ok := content.(*os.File)
	if !ok {
		return 0
	}
	info, statErr := file.Stat()
	position, seekErr := file.Seek(0, io.SeekCurrent)
	if errors.Join(statErr, seekErr) != nil || !info.Mode().IsRegular() || info.Size() < copyBuffer {
		return 0
	}
	return info.Size() - position
}

// upload is a body of unknown length, which tells its source's failure from the connection's.
type upload struct {
	content io.Reader
	failed  chan error
}

func (u *upload) Read(p []byte) (int, error) {
	n, err := u.content.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // Only the bare value is a clean end.
		select {
		case u.failed <- err:
		default:
		}
	}
	return n, err
}

// WriteTo gives the transport a larger buffer than its own.
func (u *upload) WriteTo(w io.Writer) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{u}, make([]byte, copyBuffer))
}

// Close leaves the source to its owner.
func (*upload) Close() error { return nil }
