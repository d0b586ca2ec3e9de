package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// stdio is a command's pipes, or its terminal.
type stdio struct {
	// child holds the command's descriptors 0 to 2; -1 leaves the agent's /dev/null.
	child    [3]int
	input    *os.File
	outputs  []*os.File
	terminal bool
}

// pipeSize is what a busy pipe grows to, and so the most that is left in one when a command ends.
const pipeSize = 1 << 20

func openStdio(request *wire.Exec, pts int, owner account) (_ *stdio, err error) {
	s := &stdio{child: [3]int{-1, -1, -1}, terminal: request.TTY}
	defer func() {
		if err != nil {
			s.closeChildEnds()
			s.close()
		}
	}()
	if request.TTY {
		return s, s.openTerminal(request, pts, owner)
	}
	for number := range s.child {
		if number == 0 && !request.Stdin {
			continue
		}
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return nil, os.NewSyscallError("pipe", err)
		}
		// The command may open /dev/stdout anew only if the pipe is its own.
		_ = unix.Fchown(ends[0], outer(owner.uid), outer(owner.gid))
		if number == 0 {
			s.child[0], s.input = ends[0], pollable(ends[1])
		} else {
			s.child[number], s.outputs = ends[1], append(s.outputs, pollable(ends[0]))
		}
	}
	return s, nil
}

func pollable(fd int) *os.File {
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_NONBLOCK)
	return os.NewFile(uintptr(fd), "")
}

func (s *stdio) openTerminal(request *wire.Exec, pts int, owner account) error {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC | unix.O_NOFOLLOW
	master, err := unix.Openat(pts, "ptmx", flags, 0)
	if err != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	err = errors.Join(err, unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0))
	s.input = pollable(master)
	s.outputs = []*os.File{s.input}
	if err != nil {
		return err
	}
	if s.child[0], err = unix.Openat(pts, strconv.Itoa(int(number)), flags, 0); err != nil {
		return err
	}
	const ttyGroup = 5
	_ = unix.Fchown(s.child[0], outer(owner.uid), outer(ttyGroup))
	if request.Cols == 0 || request.Rows == 0 {
		return s.resize(80, 24)
	}
	return s.resize(request.Cols, request.Rows)
}

func (s *stdio) attach(script *spawn.Script) {
	for number, fd := range s.child {
		if s.terminal {
			fd = s.child[0]
		}
		if fd >= 0 {
			script.Do("dup", unix.SYS_DUP2, uintptr(fd), uintptr(number))
		}
	}
	if s.terminal {
		script.Do("take the terminal", unix.SYS_IOCTL, 0, unix.TIOCSCTTY, 0)
	}
}

func (s *stdio) resize(cols, rows uint16) error {
	if !s.terminal {
		return fmt.Errorf("the command has no terminal: %w", unix.ENOTTY)
	}
	return control(s.input, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Col: cols, Row: rows})
	})
}

// control gives work the file's descriptor, which stays open meanwhile.
func control(file *os.File, work func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var failed error
	err = raw.Control(func(fd uintptr) { failed = work(int(fd)) })
	return errors.Join(err, failed)
}

func (s *stdio) closeChildEnds() { closeAll(s.child[:]...) }

func (s *stdio) close() {
	for _, file := range append(s.outputs, s.input) {
		_ = file.Close()
	}
}

// relay copies the output. Call flush when the command has ended: it returns
// once all that the command wrote is sent, whoever else still holds its pipes.
func (s *stdio) relay(l *link) (flush func()) {
	var sent sync.WaitGroup
	sent.Add(len(s.outputs))
	for i, output := range s.outputs {
		go pump(output, l, [...]wire.Tag{wire.TagData, wire.TagStderr}[i], sent.Done)
	}
	return func() {
		for _, output := range s.outputs {
			_ = output.SetReadDeadline(time.Unix(1, 0))
		}
		sent.Wait()
		if s.input != nil && !s.terminal {
			_ = s.input.Close()
		}
	}
}

// listen feeds the command from the link's stream, after all that came over earlier ones.
func (s *stdio) listen(l *link) {
	if s.input == nil {
		return
	}
	stream, earlier, fed := l.stream, l.fed, make(chan struct{})
	l.fed = fed
	go func() {
		defer close(fed)
		if earlier != nil {
			<-earlier
		}
		s.feed(stream, l)
	}()
}

func (s *stdio) feed(stream *wire.Stream, l *link) {
	_, err := stream.WriteTo(s.input)
	if _, unwritable := errors.AsType[*os.PathError](err); unwritable {
		// Input that the command will not read must not hold its sender up.
		_, err = stream.WriteTo(io.Discard)
	}
	if err != nil && l.awaitsHost(stream) {
		return // The end of a session must not pass for the end of the input.
	}
	if !s.terminal {
		_ = s.input.Close()
	} else if err == nil {
		const endOfFile = "\x04"
		_, _ = s.input.WriteString(endOfFile)
	}
}

func pump(output *os.File, l *link, tag wire.Tag, sent func()) {
	chunk := wire.Chunk()
	defer func() { wire.ReturnChunk(chunk) }()
	defer func() { _ = output.Close() }()
	var err error
	for grown := false; err == nil; {
		var n int
		if n, err = output.Read(chunk[:]); n > 0 {
			chunk = l.send(tag, chunk, n)
		}
		if n >= 32<<10 && !grown {
			grown = true
			_ = control(output, func(fd int) error {
				_, err := unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, pipeSize)
				return err
			})
		}
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		sent()
		return
	}
	_ = control(output, func(fd int) error {
		for left := pipeSize; left > 0; {
			n, _ := unix.Read(fd, chunk[:])
			if n <= 0 {
				break
			}
			chunk = l.send(tag, chunk, n)
			left -= n
		}
		return nil
	})
	// Children left behind must neither block nor die of a closed pipe.
	_ = output.SetReadDeadline(time.Time{})
	sent()
	for err = nil; err == nil; {
		_, err = output.Read(chunk[:])
	}
}
