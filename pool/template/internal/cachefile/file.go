package cachefile

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/pool/driver/sparse"
)

const (
	// noteSuffix names the file that records a disk's last hashing. Losing it costs one more.
	noteSuffix = ".checked"
	// noteLife is how long a note stands for a disk's bytes, since decay changes no stamp.
	noteLife = 7 * 24 * time.Hour
)

// stamp changes with every write through the file system. It rests on ctime, which no tool can set back.
type stamp struct {
	Device, Inode           uint64
	Size, Modified, Changed int64
}

func stampOf(path string) (stamp, error) {
	var s syscall.Stat_t
	if err := syscall.Stat(path, &s); err != nil {
		return stamp{}, Damaged(&os.PathError{Op: "stat", Path: path, Err: err})
	}
	return stamp{s.Dev, s.Ino, s.Size, s.Mtim.Nano(), s.Ctim.Nano()}, nil
}

// AwaitTick returns once a write could no longer get the ctime changed, which is in nanoseconds.
// A second write within one tick of the clock that stamps files leaves ctime as it was.
func AwaitTick(changed int64) {
	tick := 20 * time.Millisecond
	if changed%int64(time.Second) == 0 { // a file system that keeps only whole or even seconds
		tick += 2 * time.Second
	}
	time.Sleep(min(tick, time.Until(time.Unix(0, changed).Add(tick))))
}

// File is a cached file that was found to have its digest.
type File struct {
	Path string
	// Digest is a disk's plain hash, or the sparse one of a file in a manifest.
	Digest string
	// Hashed is when its bytes were last read.
	Hashed time.Time

	stamp stamp
	disk  bool
}

type note struct {
	Digest string
	Hashed time.Time
	Stamp  stamp
}

// NewDisk hashes a disk that was just sealed, and leaves a note of that beside it.
func NewDisk(path string, watch Watcher) (File, error) {
	f, err := File{Path: path, disk: true}.measure(watch)
	if err == nil {
		f.writeNote()
	}
	return f, err
}

// OpenDisk checks a disk against its digest. It reads it only if no recent note describes it as it is now.
func OpenDisk(path, digest string, watch Watcher) (File, error) {
	now, err := stampOf(path)
	if err != nil {
		return File{}, err
	}
	var last note
	text, _ := os.ReadFile(path + noteSuffix)
	readable := json.Unmarshal(text, &last) == nil
	f := File{Path: path, Digest: digest, Hashed: last.Hashed, stamp: now, disk: true}
	if readable && last.Digest == digest && last.Stamp == now && !f.OlderThan(noteLife) {
		return f, nil
	}
	return f.Rehash(watch)
}

// OlderThan reports whether the file was last hashed that long ago, or before the clock was set back.
func (f File) OlderThan(age time.Duration) bool {
	since := time.Since(f.Hashed)
	return since >= age || since < 0
}

// Check fails with ErrDamaged if the file has gone, or was replaced or written to. It costs one stat.
func (f File) Check() error {
	now, err := stampOf(f.Path)
	if err == nil && now != f.stamp {
		err = fmt.Errorf("%w: %s has changed since it was checked", ErrDamaged, f.Path)
	}
	return err
}

// Rehash reads the whole file, and fails with ErrDamaged unless it still has its digest.
func (f File) Rehash(watch Watcher) (File, error) {
	found, err := f.measure(watch)
	if err == nil && found.Digest != f.Digest {
		err = fmt.Errorf("%w: %s does not have its digest", ErrDamaged, f.Path)
	}
	switch {
	case !f.disk:
	case err == nil:
		found.writeNote()
	case errors.Is(err, ErrDamaged):
		// The stamp may be as the note has it.
		_ = os.Remove(f.Path + noteSuffix)
	}
	return found, err
}

// measure gives the file the digest and the stamp that it has now.
func (f File) measure(watch Watcher) (_ File, err error) {
	// A chmod or a new link also changes the stamp, and harms nothing.
	const attempts = 3
	for range attempts {
		if f.stamp, err = stampOf(f.Path); err != nil {
			return f, err
		}
		AwaitTick(f.stamp.Changed)
		f.Hashed = time.Now()
		if f.disk {
			f.Digest, err = digest(f.Path, watch)
		} else {
			f.Digest, err = sparse.Digest(f.Path)
		}
		if err != nil {
			return f, Damaged(err)
		}
		if err = f.Check(); err == nil {
			break
		}
	}
	return f, err
}

// writeNote may fail, as in a cache that is read-only.
func (f File) writeNote() {
	if text, err := json.Marshal(note{f.Digest, f.Hashed, f.stamp}); err == nil {
		_ = Replace(f.Path+noteSuffix, text)
	}
}
