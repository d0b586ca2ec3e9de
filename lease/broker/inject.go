package broker

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
)

// injection is what one request gets, and what its response must not repeat.
type injection struct {
	headers http.Header
	// operators are masked before callers are looked for. A caller chooses its own
	// values, and could otherwise learn the operator's from which of them match.
	operators, callers needles
}

// needles are the spellings of some secrets. The longest comes first, so that
// masking a part of one does not hide the rest of it from the search.
type needles [][]byte

func (n needles) with(spellings ...string) needles {
	for _, spelling := range spellings {
		n = append(n, []byte(spelling))
	}
	return n
}

func (n needles) sorted() needles {
	slices.SortFunc(n, func(a, b []byte) int { return cmp.Or(len(b)-len(a), bytes.Compare(a, b)) })
	return slices.CompactFunc(n, bytes.Equal)
}

func (n needles) longest() int {
	if n == nil {
		return 0
	}
	return len(n[0])
}

// present takes from memory what the spellings need, and the search for them.
func (g *Grant) present(ctx context.Context, secrets []*heldSecret, memory *hold) (injection, error) {
	in := injection{headers: http.Header{}}
	if len(secrets) > 0 && !memory.take(2*smallBuffer) {
		return injection{}, errMemory
	}
	for _, secret := range secrets {
		values, err := secret.current(ctx, &g.lease)
		if err != nil {
			return injection{}, err
		}
		user, group := cmp.Or(secret.Username, gitUser), &in.operators
		if secret.reference().Source == "caller" {
			group = &in.callers
		}
		for _, value := range values {
			if !memory.take(spellingFactor * (len(user) + len(value))) {
				return injection{}, errMemory
			}
			quoted, _ := json.Marshal(value) //nolint:errchkjson // A string always encodes.
			*group = group.with(value, url.QueryEscape(value), url.PathEscape(value), string(quoted[1:len(quoted)-1]),
				strings.ReplaceAll(value, "/", `\/`))
			if secret.Kind == KindBasic {
				encoded := strings.TrimRight(basic(user, value), "=")
				*group = group.with(encoded, url.QueryEscape(encoded), strings.ReplaceAll(encoded, "/", `\/`))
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
	in.operators, in.callers = in.operators.sorted(), in.callers.sorted()
	return in, nil
}

// addTo replaces whatever the guest put in those headers, and asks for a response that can be searched.
func (in injection) addTo(header http.Header) {
	maps.Copy(header, in.headers)
	header.Set("Accept-Encoding", "identity")
	// These ask for another alphabet, and for the difference from an earlier response.
	header.Del("Accept-Charset")
	header.Del("A-Im")
}

// mask keeps a secret that a malformed response repeated out of the log.
func (in injection) mask(err error) error {
	m := masker{needles: slices.Concat(in.operators, in.callers)}
	if text := m.text(err.Error()); m.found {
		return errors.New(text)
	}
	return err
}

// encodingOf is empty for a body that has none.
func encodingOf(response *http.Response) string {
	encoding := strings.ToLower(strings.Join(response.Header.Values("Content-Encoding"), ","))
	if encoding == "identity" {
		return ""
	}
	return encoding
}

// decode undoes an encoding that the server applied unasked, as object stores do.
func decode(response *http.Response) error {
	encoding := encodingOf(response)
	if encoding == "" || response.Body == http.NoBody {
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
	needles needles
	found   bool
	// cpu, if set, is held while searching for more than a few.
	cpu *sync.Mutex
}

// fewNeedles is above what a host's secrets usually come to.
const fewNeedles = 32

func (m *masker) overwrite(p []byte) {
	if m.cpu != nil && len(m.needles) > fewNeedles {
		m.cpu.Lock()
		defer m.cpu.Unlock()
	}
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

// unfinished is how much of the end of p must wait for more: the last line, as far
// back as a secret reaches. It never compares p with one, or a guest that has a server
// repeat its guesses would learn the secret, a byte at a time, from what arrives late.
func (m *masker) unfinished(p []byte) int {
	tail := p[max(0, len(p)-len(m.needles[0])+1):]
	return len(tail) - 1 - bytes.LastIndexAny(tail, "\r\n\x00")
}

// maskingWriter masks headers, informational responses, the body and trailers.
// A secret is one line, so streams of lines still flow.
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
		// Names have had their case changed, and so have those that Trailer lists.
		names := name
		if name == "Trailer" {
			names += strings.Join(values, ",")
		}
		names = strings.ToLower(names)
		if slices.ContainsFunc(w.needles, func(n []byte) bool {
			return len(n) <= len(names) && strings.Contains(names, strings.ToLower(string(n)))
		}) {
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

// finish reports whether a secret was seen. It sends what was held back only
// if the response is whole, since one that was cut short may end in the start of a secret.
func (w *maskingWriter) finish(whole bool) bool {
	if whole && len(w.held) > 0 {
		_, _ = w.ResponseWriter.Write(w.held)
	}
	w.maskHeader()
	return w.found
}
