package broker

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// injection is what one request gets, and what its response must not repeat.
type injection struct {
	headers http.Header
	needles [][]byte
}

func (g *Grant) present(ctx context.Context, secrets []*heldSecret) (injection, error) {
	in := injection{headers: http.Header{}}
	var spellings []string
	for _, secret := range secrets {
		values, err := secret.current(ctx, &g.lease)
		if err != nil {
			return injection{}, err
		}
		user := cmp.Or(secret.Username, gitUser)
		for _, value := range values {
			quoted, _ := json.Marshal(value) //nolint:errchkjson // A string always encodes.
			spellings = append(spellings, value, url.QueryEscape(value), url.PathEscape(value), string(quoted[1:len(quoted)-1]),
				strings.ReplaceAll(value, "/", `\/`))
			if secret.Kind == KindBasic {
				encoded := strings.TrimRight(basic(user, value), "=")
				spellings = append(spellings, encoded, url.QueryEscape(encoded), strings.ReplaceAll(encoded, "/", `\/`))
			}
		}
		switch value := values[0]; secret.Kind {
		case KindBearer:
			in.headers.Set(secret.header(), "Bearer "+value)
		case KindBasic:
			in.headers.Set(secret.header(), "Basic "+basic(user, value))
		default:
			in.headers.Set(secret.header(), value)
		}
	}
	// The longest first, so that masking a part of one does not hide the rest of it from the search.
	slices.SortFunc(spellings, func(a, b string) int { return cmp.Or(len(b)-len(a), strings.Compare(a, b)) })
	for _, spelling := range slices.Compact(spellings) {
		in.needles = append(in.needles, []byte(spelling))
	}
	return in, nil
}

// addTo replaces whatever the guest put in those headers, and asks for a response that can be searched.
func (in injection) addTo(header http.Header) {
	for name, values := range in.headers {
		header[name] = values
		header.Set("Accept-Encoding", "identity")
	}
}

// mask keeps a secret that a malformed response repeated out of the log.
func (in injection) mask(err error) error {
	m := masker{needles: in.needles}
	if text := m.text(err.Error()); m.found {
		return errors.New(text)
	}
	return err
}

// decode undoes an encoding that the server applied unasked, as object stores do.
func decode(response *http.Response) error {
	encoding := strings.ToLower(strings.Join(response.Header.Values("Content-Encoding"), ","))
	if encoding == "" || encoding == "identity" || response.Body == http.NoBody {
		return nil
	}
	if encoding != "gzip" {
		return refuse(ReasonSecret, "the response is in an encoding that cannot be searched for the secret")
	}
	plain, err := gzip.NewReader(response.Body)
	if err != nil {
		return err
	}
	response.Body = struct {
		io.Reader
		io.Closer
	}{plain, response.Body}
	response.ContentLength = -1
	response.Header.Del("Content-Encoding")
	response.Header.Del("Content-Length")
	return nil
}

// masker overwrites secrets with asterisks, which keeps every length right.
type masker struct {
	needles [][]byte
	found   bool
}

func (m *masker) overwrite(p []byte) {
	for _, needle := range m.needles {
		for rest := p; ; {
			i := bytes.Index(rest, needle)
			if i < 0 {
				break
			}
			copy(rest[i:], bytes.Repeat([]byte{'*'}, len(needle)))
			rest, m.found = rest[i+len(needle):], true
		}
	}
}

func (m *masker) text(s string) string {
	p := []byte(s)
	m.overwrite(p)
	return string(p)
}

// unfinished is the length of the longest end of p that could begin a secret.
func (m *masker) unfinished(p []byte) (longest int) {
	for _, needle := range m.needles {
		for n := min(len(p), len(needle)-1); n > longest; n-- {
			if bytes.HasPrefix(needle, p[len(p)-n:]) {
				longest = n
			}
		}
	}
	return longest
}

// maskingWriter masks headers, informational responses, the body and trailers.
// It holds back only bytes that could begin a secret, so streams still flow.
type maskingWriter struct {
	http.ResponseWriter
	masker
	held []byte
}

func (w *maskingWriter) maskHeader() {
	for name, values := range w.Header() {
		for i, value := range values {
			values[i] = w.text(value)
		}
		// Names have had their case changed.
		if slices.ContainsFunc(w.needles, func(n []byte) bool { return strings.Contains(strings.ToLower(name), strings.ToLower(string(n))) }) {
			delete(w.Header(), name)
			w.found = true
		}
	}
}

func (w *maskingWriter) WriteHeader(status int) {
	w.maskHeader()
	w.ResponseWriter.WriteHeader(status)
}

func (w *maskingWriter) Write(p []byte) (int, error) {
	w.held = append(w.held, p...)
	w.overwrite(w.held)
	ready := len(w.held) - w.unfinished(w.held)
	if _, err := w.ResponseWriter.Write(w.held[:ready]); err != nil {
		return 0, err
	}
	w.held = append(w.held[:0], w.held[ready:]...)
	return len(p), nil
}

func (w *maskingWriter) FlushError() error {
	return http.NewResponseController(w.ResponseWriter).Flush()
}

// finish sends what was held back, and reports whether a secret was seen.
func (w *maskingWriter) finish() bool {
	if len(w.held) > 0 {
		_, _ = w.ResponseWriter.Write(w.held)
	}
	w.maskHeader()
	return w.found
}
