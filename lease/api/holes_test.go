package api_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"slices"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
)

func TestHolesTravelAsTheirLengthsAndACutRecordIsAnError(t *testing.T) {
	content := slices.Concat(make([]byte, 1<<20), bytes.Repeat([]byte("text"), 1024), make([]byte, 5000))
	var body bytes.Buffer
	w := api.HoleWriter{Body: &body}
	_, err := w.Write(content)
	if err := errors.Join(err, w.Flush()); err != nil || body.Len() != 3*8+4096 {
		t.Fatalf("the body has %d bytes, %v", body.Len(), err)
	}
	if got, err := io.ReadAll(&api.HoleReader{Body: bytes.NewReader(body.Bytes())}); err != nil || !bytes.Equal(got, content) {
		t.Errorf("it reads as %d bytes, %v", len(got), err)
	}
	for _, cut := range []int{3, 16, 100, body.Len() - 1} {
		if _, err := io.ReadAll(&api.HoleReader{Body: bytes.NewReader(body.Bytes()[:cut])}); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("its first %d bytes gave %v", cut, err)
		}
	}
	for _, n := range []int64{-api.MaxCopy - 1, math.MinInt64} {
		r := api.HoleReader{Body: bytes.NewReader(binary.BigEndian.AppendUint64(nil, uint64(n)))}
		if _, err := r.Read(make([]byte, 1)); api.ReasonOf(err) != api.ReasonTooLarge {
			t.Errorf("a record of %d gave %v", n, err)
		}
	}
}
