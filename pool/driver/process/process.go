// Package process looks after the one host process that is a machine: waiting
// for it, killing it without ever hitting a reused PID, and hearing its errors.
package process

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/spawn"
)

// Child is a process that the service started or adopted.
type Child struct {
	pid    int
	exited chan struct{}
	// handle is the pidfd of one that was adopted.
	handle syscall.RawConn
	// mu keeps a signal from reaching the PID once it has been reaped.
	mu     sync.Mutex
	reaped bool
}

// Watch takes over a child, and reaps it when it ends. Nothing else may wait for it.
func Watch(pid int) *Child {
	c := &Child{pid: pid, exited: make(chan struct{})}
	go func() {
		defer close(c.exited)
		spawn.AwaitExit(pid)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.reaped = true
		spawn.Reap(pid)
	}()
	return c
}

// PID is the child's, in the service's namespace.
func (c *Child) PID() int { return c.pid }

// Exited is closed once the child has been reaped.
func (c *Child) Exited() <-chan struct{} { return c.exited }

// Kill ends the child and waits until it has been reaped.
func (c *Child) Kill(ctx context.Context) error {
	c.mu.Lock()
	if c.handle != nil {
		_ = c.handle.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	} else if !c.reaped {
		_ = unix.Kill(c.pid, unix.SIGKILL)
	}
	c.mu.Unlock()
	select {
	case <-c.exited:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("process %d outlived SIGKILL: %w", c.pid, context.Cause(ctx))
	}
}

// Output keeps what a machine prints in a pipe that nobody drains, so that a
// flood costs the service nothing: once the pipe is full, writes fail.
type Output struct {
	// Writer is for the child. Close it once the child has started.
	Writer *os.File

	mu     sync.Mutex
	reader int
	text   []byte
}

// NewOutput makes the pipe.
func NewOutput() (*Output, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, os.NewSyscallError("pipe", err)
	}
	return &Output{reader: ends[0], Writer: os.NewFile(uintptr(ends[1]), "output")}, nil
}

// Reader is for a child that must not die of a broken pipe when the service has gone. Close it.
func (o *Output) Reader() (*os.File, error) {
	fd, err := unix.FcntlInt(uintptr(o.reader), unix.F_DUPFD_CLOEXEC, 0)
	return os.NewFile(uintptr(fd), "output"), os.NewSyscallError("dup", err)
}

// Unheard is the Output of an adopted machine, whose pipe went with the service that started it.
func Unheard() *Output { return &Output{reader: -1} }

// LastWords gives the lines that best explain a failure: the agent's complaint
// if it made one, since a kernel's panic follows it, or else the last ones.
func (o *Output) LastWords() string {
	const keep = 64 << 10
	o.mu.Lock()
	defer o.mu.Unlock()
	buffer := make([]byte, keep)
	n, _ := unix.Read(o.reader, buffer)
	o.text = append(o.text, buffer[:max(n, 0)]...)
	o.text = o.text[max(0, len(o.text)-keep):]
	lines := strings.FieldsFunc(string(o.text), func(r rune) bool { return r == '\n' || r == '\r' })
	for _, line := range lines {
		if strings.Contains(line, "warmpool-agent: ") || strings.Contains(line, "panic") {
			return line
		}
	}
	return strings.Join(lines[max(0, len(lines)-3):], " / ")
}

// Close frees the pipe. It may be repeated.
func (o *Output) Close() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	_ = o.Writer.Close()
	err := unix.Close(o.reader)
	if o.reader = -1; errors.Is(err, unix.EBADF) {
		return nil
	}
	return err
}
