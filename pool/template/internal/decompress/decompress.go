// Package decompress reads a stream in whichever compression its first bytes announce.
package decompress

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz"
	"github.com/pierrec/lz4/v4"
)

// maxWindow bounds the memory that a stream can demand. It admits `xz -9` and the kernel's `zstd -22`.
const maxWindow = 128 << 20

// NewReader decodes gzip, zstd, xz, bzip2 and lz4; anything else passes through. Close leaves r open.
func NewReader(r io.Reader) (io.ReadCloser, error) {
	in := bufio.NewReaderSize(r, 256<<10)
	head, err := in.Peek(10)
	if err != nil && err != io.EOF {
		return nil, err
	}
	starts := func(magic string) bool { return bytes.HasPrefix(head, []byte(magic)) }
	switch {
	case starts("\x1f\x8b\x08"):
		return gzip.NewReader(in)
	case starts("\x28\xb5\x2f\xfd"), starts("\x50\x2a\x4d\x18"): // the second is pzstd's skippable frame
		decoder, err := zstd.NewReader(in, zstd.WithDecoderMaxWindow(maxWindow), zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	case starts("\xfd7zXZ\x00"):
		decoder, err := xz.NewReader(in, maxWindow) // has the x86 filter that kernels are packed with
		return io.NopCloser(decoder), err
	case starts("BZh") && bytes.HasSuffix(head, []byte("1AY&SY")):
		return io.NopCloser(bzip2.NewReader(in)), nil
	case starts("\x02\x21\x4c\x18"), starts("\x04\x22\x4d\x18"):
		return io.NopCloser(lz4.NewReader(in)), nil
	}
	return io.NopCloser(in), nil
}
