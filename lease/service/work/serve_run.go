package work

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

const (
	defaultRunOutput = 1 << 20
	// builtOutput is the most output whose reply is built whole. As JSON, it may be six times as long.
	builtOutput = 4 << 10
	// writeSize is how much of a longer reply is gathered for one write.
	writeSize = 16 << 10
	// sendCost covers either way of sending.
	sendCost = 8*builtOutput + writeSize
)

func (s server) Run(ctx context.Context, request *api.RunRequest) (*api.RunResponse, error) {
	spec, err := SpecOf(request.GetCommand(), false)
	if err != nil {
		return nil, err
	}
	if request.GetMaxOutputBytes() > api.MaxRunOutput {
		return nil, api.Errorf(api.ReasonTooLarge, "max_output_bytes is at most %d; stream longer output", api.MaxRunOutput)
	}
	space, err := s.open(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	reply := replyOf(ctx)
	if err := reply.charge.Add(ctx, sendCost); err != nil {
		return nil, err
	}
	result, err := space.Run(ctx, spec, int(cmp.Or(request.GetMaxOutputBytes(), defaultRunOutput)), reply.charge)
	if err != nil {
		return nil, err
	}
	if len(result.Stdout)+len(result.Stderr) <= builtOutput {
		return result.message(), nil
	}
	return &api.RunResponse{}, reply.sendInPieces(result)
}

func (r *Result) message() *api.RunResponse {
	response := &api.RunResponse{Id: r.ID, Exit: r.Exit, Truncated: r.Truncated}
	response.Stdout, response.StdoutBytes = validText(string(r.Stdout)), inexact(r.Stdout)
	response.Stderr, response.StderrBytes = validText(string(r.Stderr)), inexact(r.Stderr)
	return response
}

// inexact returns output that is not UTF-8, and otherwise nil.
func inexact(output []byte) []byte {
	if utf8.Valid(output) {
		return nil
	}
	return output
}

func validText(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

// sendInPieces writes a result's message, where Connect would build all of it in
// memory. The handler then returns an empty message, which is left out; Connect still ends the call.
func (r *reply) sendInPieces(result *Result) error {
	kind := r.Header().Get("Content-Type")
	encode, marshal := result.writeProto, proto.Marshal
	if strings.Contains(kind, "json") {
		encode, marshal = result.writeJSON, func(m proto.Message) ([]byte, error) { return api.JSONCodec("json").Marshal(m) }
	}
	empty, err := marshal(&api.RunResponse{})
	if err != nil {
		return err
	}
	rest, err := marshal(&api.RunResponse{Id: result.ID, Exit: result.Exit, Truncated: result.Truncated})
	if err != nil {
		return err
	}
	w := bufio.NewWriterSize(r.ResponseWriter, writeSize)
	if r.skip = len(empty); strings.HasPrefix(kind, "application/grpc") {
		var size counter
		encode(&size, rest)
		prefix := binary.BigEndian.AppendUint32([]byte{0}, uint32(size))
		r.skip += len(prefix)
		_, _ = w.Write(prefix)
	}
	// A bufio.Writer keeps its first error.
	encode(w, rest)
	if w.Flush() != nil {
		panic(http.ErrAbortHandler)
	}
	return nil
}

type counter int

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

// writeProto appends the fields of output to the rest of the message.
func (r *Result) writeProto(w io.Writer, rest []byte) {
	_, _ = w.Write(rest)
	fields := (&api.RunResponse{}).ProtoReflect().Descriptor().Fields()
	begin := func(name string, size int) {
		tag := protowire.AppendTag(nil, fields.ByTextName(name).Number(), protowire.BytesType)
		_, _ = w.Write(protowire.AppendVarint(tag, uint64(size)))
	}
	for name, output := range r.streams {
		var size counter
		writeText(&size, output)
		begin(name, int(size))
		writeText(w, output)
		if inexact(output) != nil {
			begin(name+"_bytes", len(output))
			_, _ = w.Write(output)
		}
	}
}

// writeJSON puts the fields of output where the rest of the message has them empty.
func (r *Result) writeJSON(w io.Writer, rest []byte) {
	before, after, _ := bytes.Cut(rest, []byte(`,"stdout":"","stderr":""`))
	_, _ = w.Write(before)
	for name, output := range r.streams {
		_, _ = io.WriteString(w, `,"`+name+`":"`)
		writeText(&escaper{to: w}, output)
		if inexact(output) != nil {
			_, _ = io.WriteString(w, `","`+name+`_bytes":"`)
			encoder := base64.NewEncoder(base64.StdEncoding, w)
			_, _ = encoder.Write(output)
			_ = encoder.Close()
		}
		_, _ = io.WriteString(w, `"`)
	}
	_, _ = w.Write(after)
}

func (r *Result) streams(yield func(name string, output []byte) bool) {
	_ = yield("stdout", r.Stdout) && yield("stderr", r.Stderr)
}

// writeText writes validText of output, in pieces of whole characters, until a write fails.
func writeText(w io.Writer, output []byte) {
	invalid := func(text []byte) bool {
		r, size := utf8.DecodeRune(text)
		return r == utf8.RuneError && size == 1
	}
	for len(output) > 0 {
		end, broken := 0, false
		for end < min(len(output), builtOutput) {
			r, size := utf8.DecodeRune(output[end:])
			end, broken = end+size, r == utf8.RuneError && size == 1
		}
		if _, err := w.Write(bytes.ToValidUTF8(output[:end], []byte("\uFFFD"))); err != nil {
			return
		}
		// A run of invalid bytes gets one mark.
		for output = output[end:]; broken && invalid(output); {
			output = output[1:]
		}
	}
}

// escaper writes text as it stands inside a JSON string.
type escaper struct {
	to     io.Writer
	quoted bytes.Buffer
}

func (e *escaper) Write(text []byte) (int, error) {
	e.quoted.Reset()
	encoder := json.NewEncoder(&e.quoted)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(string(text)); err != nil {
		return 0, err
	}
	_, err := e.to.Write(e.quoted.Bytes()[len(`"`) : e.quoted.Len()-len("\"\n")])
	return len(text), err
}
