package e2b

import (
	"compress/gzip"
	"encoding/json"
	"errors"
	"io"
	"math"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

var fileParameters = []string{"path", "username", "signature", "signature_expiration"}

func download(w http.ResponseWriter, r *http.Request) error {
	if err := accept(r, fileParameters...); err != nil {
		return err
	}
	s := sandboxOf(r.Context())
	name, err := s.resolve(r.Context(), r.URL.Query().Get("path"))
	if err != nil {
		return err
	}
	return s.files.Serve(w, r, name)
}

type written struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

const (
	// maxUploadFiles bounds the reply, which names each file.
	maxUploadFiles = 10_000
	// maxPartHeader bounds what comes before a file in a form. The library's own limit is 10 MiB.
	maxPartHeader = 32 << 10
	// formCost is what reads gzip and a form, also between two files.
	formCost = 64<<10 + 2*maxPartHeader
)

func upload(_ http.ResponseWriter, r *http.Request) error {
	s, metadata := sandboxOf(r.Context()), map[string]string{}
	if err := accept(r, fileParameters...); err != nil {
		return err
	}
	if err := s.charge.Add(r.Context(), formCost); err != nil {
		return err
	}
	var files []json.RawMessage
	var xattrs []string
	for header := range r.Header {
		if key, ok := strings.CutPrefix(strings.ToLower(header), "x-metadata-"); ok {
			metadata[key] = r.Header.Get(header)
			xattrs = append(xattrs, metadataPrefix+key, metadata[key])
		}
	}
	err := eachFile(r, func(name string, content io.Reader) error {
		name, err := s.resolve(r.Context(), name)
		if err != nil {
			return err
		}
		file, err := s.encode(r.Context(), written{path.Base(name), name, "file", metadata})
		if err != nil {
			return err
		}
		files = append(files, file)
		return s.files.Write(r.Context(), name, 0, time.Time{}, content, xattrs...)
	})
	if err == nil {
		s.sendArray("", files, "")
	}
	return err
}

// formEscapes are what a form does to a file's name.
var formEscapes = strings.NewReplacer("%22", `"`, "%0D", "\r", "%0A", "\n")

// eachFile gives put the files in a request's body. A path in the query, which a link's signature covers, allows only that one.
func eachFile(r *http.Request, put func(name string, content io.Reader) error) (err error) {
	only, body := r.URL.Query().Get("path"), io.Reader(r.Body)
	switch encoding := r.Header.Get("Content-Encoding"); encoding {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(body); err != nil {
			return invalid("the body is not gzip: %v", err)
		}
	default:
		return invalid("Content-Encoding is %.40q: use gzip, or none", encoding)
	}
	kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if kind != "multipart/form-data" {
		return put(only, body)
	}
	f := &form{body: body, only: only}
	f.parts = multipart.NewReader(readerFunc(f.readBody), parameters["boundary"])
	for err = f.advance(); err == nil && f.next != nil; {
		name, part := f.name, f.next
		if err = put(name, f.content(part)); err == nil && f.next == part {
			err = f.advance()
		}
	}
	return err
}

// form reads a file's successor before it lets that file end, so that a form which is refused there leaves it unwritten.
type form struct {
	body  io.Reader
	parts *multipart.Reader
	only  string
	// room is what may still be read of the body.
	room  int
	count int
	// next is nil at the end of the form.
	next *multipart.Part
	name string
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

var errLongHeader = errors.New("a part's headers are longer than 32 KiB")

func (f *form) readBody(p []byte) (int, error) {
	if f.room <= 0 {
		return 0, errLongHeader
	}
	n, err := f.body.Read(p)
	f.room -= n
	return n, err
}

func (f *form) content(part *multipart.Part) io.Reader {
	return readerFunc(func(p []byte) (int, error) {
		n, err := part.Read(p)
		if err == io.EOF && f.next == part { //nolint:errorlint // Only the bare value is the file's end.
			if refusal := f.advance(); refusal != nil {
				return n, refusal
			}
		}
		return n, err
	})
}

func (f *form) advance() error {
	f.room = maxPartHeader
	part, err := f.parts.NextPart()
	exceeded := f.room <= 0
	f.room, f.next, f.name = math.MaxInt, part, f.only
	switch {
	case err == io.EOF: // Only the bare value is the form's end.
		return nil
	case err != nil && exceeded:
		return invalid("%v", errLongHeader)
	case err != nil:
		return invalid("the form broke off: %.200v", err)
	case part.FormName() != "file":
		return invalid(`the form has a part named %.40q: name each one "file"`, part.FormName())
	case f.count == maxUploadFiles:
		return api.Errorf(api.ReasonTooLarge, "an upload may hold %d files: send the rest in another", maxUploadFiles)
	case f.only != "" && f.count > 0:
		return invalid("the form holds several files, and the query names one path")
	}
	if f.count++; f.only == "" {
		// FileName would drop the folders.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		f.name = formEscapes.Replace(disposition["filename"])
	}
	return nil
}
