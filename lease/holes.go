package lease

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/warmpool/warmpool/lease/api"
)

// readSparse writes a file's bytes between two offsets to w, and does not read its holes.
func readSparse(w io.Writer, file *os.File, at, end int64, buffer []byte) error {
	for holeEnd := at; at < end; {
		chunk := buffer[:min(end-at, int64(len(buffer)))]
		if at < holeEnd {
			chunk = api.Zeros(min(holeEnd, end) - at)
		} else if _, err := file.ReadAt(chunk, at); err == io.EOF {
			return fmt.Errorf("%s shrank while it was read", file.Name())
		} else if err != nil {
			return err
		} else if n, zero := api.FirstRun(chunk); zero && n == len(buffer) {
			holeEnd = nextData(file, at+int64(n))
		}
		if _, err := w.Write(chunk); err != nil {
			return err
		}
		at += int64(len(chunk))
	}
	return nil
}

// runWriter gives visit what is written to it in runs of pages that are all zeros, or are not.
type runWriter struct {
	at    int64
	visit func(at int64, run []byte, zero bool) error
}

func (w *runWriter) Write(p []byte) (written int, err error) {
	for written < len(p) {
		n, zero := api.FirstRun(p[written:])
		if err := w.visit(w.at, p[written:][:n], zero); err != nil {
			return written, err
		}
		w.at, written = w.at+int64(n), written+n
	}
	return written, nil
}

// writeSparse fills an empty file with size bytes of content, and leaves holes for its pages of zeros.
func writeSparse(file *os.File, content io.Reader, size int64, buffer []byte) error {
	endsInHole := false
	runs := runWriter{visit: func(at int64, run []byte, zero bool) (err error) {
		if endsInHole = zero; !zero {
			_, err = file.WriteAt(run, at)
		}
		return err
	}}
	for runs.at < size {
		// Whole buffers keep the runs on the file's pages.
		chunk := buffer[:min(size-runs.at, int64(len(buffer)))]
		if _, err := io.ReadFull(content, chunk); err != nil {
			return err
		}
		if _, err := runs.Write(chunk); err != nil {
			return err
		}
	}
	if endsInHole {
		return file.Truncate(size)
	}
	return nil
}

// holdsHoles reports whether any file below a folder has holes. What cannot be read is left for the copy to report.
func holdsHoles(folder string) (found bool) {
	_ = filepath.WalkDir(folder+"/.", func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			info, err := entry.Info()
			found = err == nil && hasHoles(info)
		}
		if found {
			return fs.SkipAll
		}
		return nil
	})
	return found
}
