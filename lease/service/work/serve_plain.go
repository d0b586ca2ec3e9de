package work

import (
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// exchange is one plain HTTP request for a lease.
type exchange struct {
	*http.Request
	space   *Space
	query   url.Values
	w       http.ResponseWriter
	control *http.ResponseController
	// replying is set once a guest's bytes may have left, after which no error can.
	replying bool
}

type plainHandler func(*exchange) error

func (s server) plain(handle plainHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		x := &exchange{Request: r, w: w, control: http.NewResponseController(w)}
		var err error
		if x.query, err = url.ParseQuery(r.URL.RawQuery); err != nil {
			err = api.Errorf(api.ReasonInvalid, "the query cannot be read: %v", err)
		} else if x.space, err = s.open(r.Context(), r.PathValue("lease")); err == nil {
			err = handle(x)
		}
		switch {
		case err == nil:
		case x.replying:
			panic(http.ErrAbortHandler) // Breaks the connection, so that the body cannot pass for whole.
		default:
			s.svc.WriteError(w, r, err)
		}
	}
}

// accept refuses a misspelt parameter, which would otherwise change nothing in silence.
func (x *exchange) accept(names ...string) error {
	for name := range x.query {
		if !slices.Contains(names, name) {
			return api.Errorf(api.ReasonInvalid, "unknown parameter %.80q: this route takes %s", name, strings.Join(names, ", "))
		}
	}
	return nil
}

// Write sends a guest's bytes, as something that no browser will render.
func (x *exchange) Write(p []byte) (int, error) {
	if !x.replying {
		x.replying = true
		header := x.w.Header()
		header.Set("Content-Type", "application/octet-stream")
		header.Set("Content-Disposition", "attachment")
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Cache-Control", "no-store")
	}
	return x.w.Write(p)
}

// transfer runs a file route. The path is the rest of the URL's, or else the parameter, which may be relative.
func (x *exchange) transfer(run func(files Files, path string) error, parameters ...string) error {
	if err := x.accept(append(parameters, "path", "user")...); err != nil {
		return err
	}
	path := "/" + x.PathValue("path")
	if x.query.Has("path") {
		if path != "/" {
			return api.Errorf(api.ReasonInvalid, "the path is given twice: in the URL and as a parameter")
		}
		path = x.query.Get("path")
	}
	return run(x.space.Files(x.query.Get("user")), path)
}

func getFile(x *exchange) error {
	return x.transfer(func(files Files, path string) error { return files.Serve(x.w, x.Request, path) })
}

// Serve answers with a file's bytes. It returns an error only while nothing has been written.
func (f Files) Serve(w http.ResponseWriter, r *http.Request, path string) error {
	x := &exchange{w: w}
	err := f.Read(r.Context(), path, func(entry *wire.Entry) io.Writer {
		w.Header().Set("Content-Length", strconv.FormatInt(entry.Size, 10))
		w.Header().Set("Last-Modified", time.Unix(0, entry.ModTime).UTC().Format(http.TimeFormat))
		_, _ = x.Write(nil)
		return x
	})
	if err != nil && x.replying {
		panic(http.ErrAbortHandler)
	}
	return err
}

func putFile(x *exchange) error {
	return x.transfer(func(files Files, path string) (err error) {
		var mode uint64
		if text := x.query.Get("mode"); text != "" {
			if mode, err = strconv.ParseUint(text, 8, 9); err != nil {
				return api.Errorf(api.ReasonInvalid, "the mode is %.80q: write it in octal, up to 777", text)
			}
		}
		var modified time.Time
		if text := x.query.Get("modified_at"); text != "" {
			if modified, err = time.Parse(time.RFC3339, text); err != nil {
				return api.Errorf(api.ReasonInvalid, "modified_at is %.80q: write it like 2030-01-02T15:04:05Z", text)
			}
		}
		if strings.HasSuffix(path, "/") {
			return api.Errorf(api.ReasonInvalid, "%s names a folder: add the file's name, or send a tar to the tar route", path)
		}
		if encoding := x.Header.Get("Content-Encoding"); encoding != "" && encoding != "identity" && encoding != api.HolesEncoding {
			return api.Errorf(api.ReasonInvalid, "a file is sent as it is, without a Content-Encoding")
		}
		return files.Write(x.Context(), path, fs.FileMode(mode), modified, decoded(x.Request))
	}, "mode", "modified_at")
}

func getTar(x *exchange) error {
	return x.transfer(func(files Files, path string) error {
		return x.encoded(func(w io.Writer) error { return files.ReadTar(x.Context(), path, w) })
	})
}

func putTar(x *exchange) error {
	return x.transfer(func(files Files, path string) error { return files.WriteTar(x.Context(), path, decoded(x.Request)) })
}

// process returns the command that the route names, and the offset if there is one.
func (x *exchange) process(parameters ...string) (p *Process, offset *uint64, err error) {
	if err := x.accept(append(parameters, "offset")...); err != nil {
		return nil, nil, err
	}
	if text := x.query.Get("offset"); text != "" {
		offset = new(uint64)
		if *offset, err = strconv.ParseUint(text, 10, 63); err != nil {
			return nil, nil, api.Errorf(api.ReasonInvalid, "the offset is %.80q, and must be a count of bytes", text)
		}
	}
	p, err = x.space.Process(x.Context(), x.PathValue("id"))
	return p, offset, err
}

func getOutput(x *exchange) error {
	p, offset, err := x.process("stream", "reader")
	if err != nil {
		return err
	}
	only := x.query.Get("stream")
	if only != "" && only != "stdout" && only != "stderr" {
		return api.Errorf(api.ReasonInvalid, "the stream is %.80q: name stdout or stderr, or leave it out for both", only)
	}
	reader, err := p.Follow(x.Context(), offset, x.query.Get("reader"))
	if err != nil {
		return err
	}
	defer reader.Close()
	header := x.w.Header()
	header.Set("Warmpool-Offset", strconv.FormatUint(reader.offset, 10))
	header.Set("Trailer", "Warmpool-Exit-Reason, Warmpool-Exit-Code")
	for patience := time.Duration(0); ; patience = keepAlive {
		chunk, err := reader.Next(x.Context(), patience)
		if err != nil {
			return err
		}
		if only != "" && chunk.Stderr != (only == "stderr") {
			chunk.Data = nil
		}
		if _, err := x.Write(chunk.Data); err != nil {
			return err
		}
		if chunk.Exit != nil {
			header.Set("Warmpool-Exit-Reason", chunk.Exit.GetReason())
			header.Set("Warmpool-Exit-Code", strconv.Itoa(int(chunk.Exit.GetCode())))
			return nil
		}
		if !chunk.More {
			if err := x.control.Flush(); err != nil {
				return err
			}
		}
	}
}

func putStdin(x *exchange) error {
	p, offset, err := x.process("writer", "close")
	if err != nil {
		return err
	}
	closes := true
	if text := x.query.Get("close"); text != "" {
		if closes, err = strconv.ParseBool(text); err != nil {
			return api.Errorf(api.ReasonInvalid, "close is %.80q, and must be true or false", text)
		}
	}
	if err := replyOf(x.Context()).charge.Add(x.Context(), wire.ChunkSize); err != nil {
		return err
	}
	buffer := wire.Chunk()
	defer wire.ReturnChunk(buffer)
	for input := (Input{Offset: offset, Writer: x.query.Get("writer")}); ; {
		n, err := source{x.Body}.Read(buffer[:])
		last := errors.Is(err, io.EOF)
		if err != nil && !last {
			return err
		}
		input.Data, input.Close = buffer[:n], last && closes
		if err := p.WriteStdin(x.Context(), input); err != nil || last {
			return err
		}
		if offset != nil {
			*offset += uint64(n)
		}
	}
}
