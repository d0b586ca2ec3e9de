package store

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
)

const (
	// journalBeats is how many heartbeats in a row Redis must answer for a receipt to leave the journal: 15 seconds' worth.
	journalBeats = 60
	// journalBytes bounds each of the journal's two files.
	journalBytes = 64 << 20
)

// journal keeps the receipts that Redis took lately on this node's disk, since
// Redis answers before they are on its own, or on its replica.
type journal struct {
	dir     string
	appends batcher[*journalEntry]
	// mu guards the files and the counts of what was added to the newer.
	mu           sync.Mutex
	bytes, beats int
}

type journalEntry struct {
	text []byte
	err  error
}

func openJournal(dir string) (*journal, error) {
	j := &journal{dir: dir}
	j.appends.run = func(entries []*journalEntry) {
		err := j.append(entries)
		for _, entry := range entries {
			entry.err = err
		}
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	return j, syncFile(filepath.Dir(dir))
}

func (j *journal) newer() string { return filepath.Join(j.dir, "newer") }
func (j *journal) older() string { return filepath.Join(j.dir, "older") }

// add returns once the write is on the disk.
func (j *journal) add(w *write) error {
	text, err := json.Marshal(w)
	if err != nil {
		return err
	}
	entry := &journalEntry{text: text}
	j.appends.do(entry)
	return entry.err
}

func (j *journal) append(entries []*journalEntry) error {
	// A line break comes first, so that a line which a crash cut short spoils no other.
	var text []byte
	for _, entry := range entries {
		text = append(append(text, '\n'), entry.text...)
	}
	j.mu.Lock()
	if j.bytes >= journalBytes {
		j.ageLocked()
	}
	fresh := j.bytes == 0
	j.bytes += len(text)
	file, err := os.OpenFile(j.newer(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	j.mu.Unlock()
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil && fresh {
		err = syncFile(j.dir)
	}
	return err
}

// beat counts a heartbeat.
func (j *journal) beat(answered bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.beats++
	if !answered {
		j.beats = 0
	} else if j.beats >= journalBeats {
		j.ageLocked()
	}
}

// ageLocked may fail, since sending a write again changes nothing.
func (j *journal) ageLocked() {
	_ = os.Remove(j.older())
	_ = os.Rename(j.newer(), j.older())
	j.bytes, j.beats = 0, 0
}

// each visits the writes, the oldest first.
func (j *journal) each(visit func(*write) error) error {
	var files []io.Reader
	j.mu.Lock()
	j.beats = 0
	for _, path := range []string{j.older(), j.newer()} {
		file, err := os.Open(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			j.mu.Unlock()
			return err
		}
		defer func() { _ = file.Close() }()
		files = append(files, file)
	}
	j.mu.Unlock()
	lines := bufio.NewScanner(io.MultiReader(files...))
	lines.Buffer(nil, 4*journalBytes)
	for lines.Scan() {
		w := &write{}
		err := json.Unmarshal(lines.Bytes(), w)
		if err == nil {
			w.record, err = recordOf(w.Fields)
		}
		// A line that was cut short was never acknowledged.
		if err != nil {
			continue
		}
		if err := visit(w); err != nil {
			return err
		}
	}
	return lines.Err()
}

// syncFile puts a file, or a folder's list of names, on the disk.
func syncFile(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
