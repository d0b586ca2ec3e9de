package e2b

import (
	"compress/gzip"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

func download(w http.ResponseWriter, r *http.Request) error {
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

// maxUploadFiles bounds the reply, which names each file.
const maxUploadFiles = 10_000

func upload(w http.ResponseWriter, r *http.Request) error {
	s, metadata, files := sandboxOf(r.Context()), map[string]string{}, []written{}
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
		files = append(files, written{path.Base(name), name, "file", metadata})
		return s.files.Write(r.Context(), name, 0, time.Time{}, content, xattrs...)
	})
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, files)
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
	form := multipart.NewReader(body, parameters["boundary"])
	for count := 0; ; count++ {
		part, err := form.NextPart()
		switch {
		case err == io.EOF: // Only the bare value is the form's end.
			return nil
		case err != nil:
			return invalid("the form broke off: %v", err)
		case part.FormName() != "file":
			return invalid(`the form has a part named %.40q: name each one "file"`, part.FormName())
		case count == maxUploadFiles:
			return api.Errorf(api.ReasonTooLarge, "an upload may hold %d files: send the rest in another", maxUploadFiles)
		case only != "" && count > 0:
			return invalid("the form holds several files, and the query names one path")
		}
		name := only
		if name == "" {
			// FileName would drop the folders.
			_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
			name = formEscapes.Replace(disposition["filename"])
		}
		if err := put(name, part); err != nil {
			return err
		}
	}
}
