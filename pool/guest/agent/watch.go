package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

var changeKinds = [...]struct {
	mask uint32
	kind wire.ChangeKind
}{
	{unix.IN_CREATE | unix.IN_MOVED_TO, wire.Created},
	{unix.IN_MODIFY, wire.Written},
	{unix.IN_DELETE | unix.IN_DELETE_SELF, wire.Removed},
	{unix.IN_MOVED_FROM | unix.IN_MOVE_SELF, wire.Renamed},
	{unix.IN_ATTRIB, wire.Relabelled},
}

// watcher turns inotify's events into changes. It runs inside as.
type watcher struct {
	op      *wire.FileOp
	stream  *wire.Stream
	inotify int
	// folders names each watch, relative to op.Path.
	folders map[int32]string
	// draft is the cookie of the last rename that put an upload in place.
	draft uint32
}

func watch(op *wire.FileOp, stream *wire.Stream) error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("inotify_init", err)
	}
	events := os.NewFile(uintptr(fd), "inotify")
	defer events.Close()
	w := watcher{op: op, stream: stream, inotify: fd, folders: map[int32]string{}}
	if err := w.add(".", false); err != nil {
		return err
	}
	if err := stream.Send(&wire.Change{Kind: wire.Watching, Name: "."}); err != nil {
		return err
	}
	go func() {
		<-stream.Ended()
		_ = events.SetReadDeadline(time.Now())
	}()
	for buffer := make([]byte, 16<<10); ; {
		n, err := events.Read(buffer)
		for rest := buffer[:n]; err == nil && len(rest) > 0; {
			event := (*unix.InotifyEvent)(unsafe.Pointer(&rest[0]))
			name := rest[unix.SizeofInotifyEvent:][:event.Len]
			rest = rest[unix.SizeofInotifyEvent+len(name):]
			err = w.handle(event, unix.ByteSliceToString(name))
		}
		if errors.Is(err, io.EOF) {
			return stream.CloseWrite()
		} else if err != nil {
			return err
		}
	}
}

// add watches a folder. What a fresh one already holds came too soon for an event, and is reported here.
func (w *watcher) add(name string, fresh bool) error {
	dir, mask := path.Join(w.op.Path, name), uint32(unix.IN_ONLYDIR|unix.IN_EXCL_UNLINK)
	for _, c := range changeKinds {
		mask |= c.mask
	}
	if name != "." {
		var filesystem unix.Statfs_t
		if unix.Statfs(dir, &filesystem) == nil && !stored(&filesystem) {
			return nil
		}
		mask |= unix.IN_DONT_FOLLOW
	}
	number, err := unix.InotifyAddWatch(w.inotify, dir, mask)
	switch {
	case name != "." && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)):
		return nil // Gone already, which its parent reports.
	case errors.Is(err, unix.ENOSPC):
		return fmt.Errorf("%s holds more folders than the guest's kernel will watch", w.op.Path)
	case err != nil:
		return &os.PathError{Op: "watch", Path: dir, Err: err}
	}
	if w.folders[int32(number)] = name; !w.op.Recursive {
		return nil
	}
	children, _ := os.ReadDir(dir) // It too may have gone.
	for _, child := range children {
		below := path.Join(name, child.Name())
		if fresh && !strings.HasPrefix(child.Name(), draftPrefix) {
			err = w.stream.Send(&wire.Change{Kind: wire.Created, Name: below})
		}
		if err == nil && child.IsDir() {
			err = w.add(below, fresh)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// forget stops watching a folder that was renamed, and all below it.
func (w *watcher) forget(name string) {
	for number, folder := range w.folders {
		if folder == name || strings.HasPrefix(folder, name+"/") {
			_, _ = unix.InotifyRmWatch(w.inotify, uint32(number))
			delete(w.folders, number)
		}
	}
}

// handle returns io.EOF when the watched folder has gone.
func (w *watcher) handle(event *unix.InotifyEvent, base string) error {
	folder, known := w.folders[event.Wd]
	switch {
	case event.Mask&unix.IN_Q_OVERFLOW != 0:
		return errors.New("files changed faster than the changes were read, and some were lost: watch again")
	case event.Mask&unix.IN_IGNORED != 0:
		if delete(w.folders, event.Wd); folder == "." {
			return io.EOF
		}
		return nil
	case !known || base == "" && folder != ".":
		return nil // Its parent reports it.
	case strings.HasPrefix(base, draftPrefix):
		if event.Mask&unix.IN_MOVED_FROM != 0 {
			w.draft = event.Cookie
		}
		return nil
	}
	change := wire.Change{Kind: wire.Written, Name: path.Join(folder, base)}
	for _, c := range changeKinds {
		if event.Mask&c.mask != 0 && (event.Cookie == 0 || event.Cookie != w.draft) {
			change.Kind = c.kind
		}
	}
	if err := w.stream.Send(&change); err != nil {
		return err
	}
	nested := w.op.Recursive && event.Mask&unix.IN_ISDIR != 0
	switch {
	case event.Mask&unix.IN_MOVE_SELF != 0:
		return io.EOF
	case nested && change.Kind == wire.Created:
		return w.add(change.Name, true)
	case nested && change.Kind == wire.Renamed:
		w.forget(change.Name)
	}
	return nil
}
