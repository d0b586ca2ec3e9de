package cli

import (
	"io"
	"os"

	"github.com/warmpool/warmpool/lease/api"
)

// copyOut copies a download to standard output. If that is the end of a file, pages of zeros become holes.
func copyOut(stdout *os.File, content io.Reader) error {
	if !canSkip(stdout) {
		_, err := io.Copy(stdout, content)
		return err
	}
	out := &skipper{file: stdout}
	if _, err := io.CopyBuffer(out, content, make([]byte, 256<<10)); err != nil || out.hole == 0 {
		return err
	}
	out.hole--
	return out.writeData([]byte{0})
}

func canSkip(file *os.File) bool {
	info, statErr := file.Stat()
	position, seekErr := file.Seek(0, io.SeekCurrent)
	_, appendErr := file.WriteAt(nil, 0) // Refused after >>, where a seek would do nothing.
	return statErr == nil && seekErr == nil && appendErr == nil && info.Mode().IsRegular() && position == info.Size()
}

// skipper seeks past zeros.
type skipper struct {
	file *os.File
	hole int64
}

func (s *skipper) Write(p []byte) (written int, err error) {
	for written < len(p) {
		n, zero := api.FirstRun(p[written:])
		if zero {
			s.hole += int64(n)
		} else if err := s.writeData(p[written:][:n]); err != nil {
			return written, err
		}
		written += n
	}
	return written, nil
}

func (s *skipper) writeData(data []byte) error {
	if s.hole > 0 {
		if _, err := s.file.Seek(s.hole, io.SeekCurrent); err != nil {
			return err
		}
		s.hole = 0
	}
	_, err := s.file.Write(data)
	return err
}
