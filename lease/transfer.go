package lease

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"sync"
	"syscall"

	"github.com/warmpool/warmpool/lease/api"
)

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
			request.Header.Set("Accept-Encoding", api.HolesEncoding)
			d.response, err = l.client.send(request) //nolint:bodyclose // The download closes it.
		}
		return err
	})
	if err != nil {
		done()
		return nil, err
	}
	d.body = d.response.Body
	if d.response.Header.Get("Content-Encoding") == api.HolesEncoding {
		d.body = &api.HoleReader{Body: d.body}
		d.response.ContentLength = -1
	}
	return d, nil
}

// copyBuffer keeps the system calls of a large transfer few.
const copyBuffer = 256 << 10

type download struct {
	response *http.Response
	body     io.Reader
	explain  func(error) error
	done     func()
}

func (d *download) Read(p []byte) (int, error) {
	n, err := d.body.Read(p)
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
	if _, ok := content.(withHoles); ok {
		request.Header.Set("Content-Encoding", api.HolesEncoding)
	}
	if request.GetBody != nil || content == nil {
		return f.lease.client.sendOnly(request)
	}
	if section, length := sectionOf(content); length > 0 {
		request.Body, request.ContentLength = section, length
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

// withHoles is a body in api.HolesEncoding.
type withHoles struct{ io.Reader }

// putWritten sends what write writes. With holes, its pages of zeros become holes in the lease.
func (f Files) putWritten(ctx context.Context, route string, query url.Values, holes bool, write func(io.Writer) error) error {
	reader, writer := io.Pipe()
	var writing sync.WaitGroup
	defer writing.Wait()
	defer reader.Close()
	if !holes {
		writing.Go(func() { _ = writer.CloseWithError(write(writer)) })
		return f.put(ctx, route, query, reader)
	}
	writing.Go(func() {
		body := &api.HoleWriter{Body: writer}
		err := write(body)
		if err == nil {
			err = body.Flush()
		}
		_ = writer.CloseWithError(err)
	})
	return f.put(ctx, route, query, withHoles{reader})
}

// putSparse sends the rest of a file that has holes.
func (f Files) putSparse(ctx context.Context, query url.Values, file *os.File, size int64) error {
	position, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	} else if size-position > api.MaxCopy {
		return errorf(api.ReasonTooLarge, "%s is larger than the %d TiB that one copy may carry", file.Name(), api.MaxCopy>>40)
	}
	return f.putWritten(ctx, "/files/", query, true, func(w io.Writer) error {
		err := readSparse(w, file, position, size, make([]byte, copyBuffer))
		_, seekErr := file.Seek(size, io.SeekStart)
		return errors.Join(err, seekErr)
	})
}

// section is the rest of a file on disk, as long as it was when its upload
// began. The transport has the kernel send it.
type section struct {
	file *os.File
	end  int64
}

// sectionOf gives no length unless content is such a file. The sizes of small
// ones are not trusted, since /sys misstates them.
func sectionOf(content io.Reader) (section, int64) {
	file, ok := content.(*os.File)
	if !ok {
		return section{}, 0
	}
	info, statErr := file.Stat()
	position, seekErr := file.Seek(0, io.SeekCurrent)
	if errors.Join(statErr, seekErr) != nil || !info.Mode().IsRegular() || info.Size() < copyBuffer {
		return section{}, 0
	}
	return section{file, info.Size()}, info.Size() - position
}

func (s section) Read(p []byte) (int, error) {
	position, err := s.file.Seek(0, io.SeekCurrent)
	if err != nil {
		return 0, err
	}
	return io.LimitReader(s.file, s.end-position).Read(p)
}

func (s section) SyscallConn() (syscall.RawConn, error) { return s.file.SyscallConn() }

// Close leaves the file to its owner.
func (section) Close() error { return nil }

// upload is a body of unknown length, which tells its source's failure from the connection's.
type upload struct {
	content io.Reader
	failed  chan error
}

func (u *upload) Read(p []byte) (int, error) {
	n, err := u.content.Read(p)
	if err != nil && err != io.EOF {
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
