// Package agent is a guest's init. It keeps one cell, in which all leased code
// runs, and serves the host's requests on it. It must stay static and small:
// no net, os/user or archive/tar, and no work at start-up.
package agent

import (
	"errors"
	"fmt"
	"os"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// Where the agent keeps the cell's parts, in its own root.
const (
	lowerDir    = "/lower"
	scratchDir  = "/scratch"
	upperDir    = scratchDir + "/upper"
	workDir     = scratchDir + "/work"
	skeletonDir = "/run/skeleton"
	devicesDir  = "/run/dev"
	cellDir     = "/run/cell"
)

// platform is what differs between a virtual machine and a sandbox.
type platform interface {
	// serve calls handle with each of the host's sessions in turn.
	serve(handle func(*wire.Session)) error
	// renew takes entropy, which may be empty, and the time from the host.
	renew(entropy []byte, now int64) error
	limitProcesses(n int) error
	isGVisor() bool
	// memoryCap is the most that the cell can use, in bytes.
	memoryCap() int64
	// hiding is nil unless the kernel is shared with other guests.
	hiding() *hiding
	// admit adds the steps that put a new process under the cell's caps.
	admit(s *spawn.Script)
	// oomKills counts the cell's processes killed for memory, where the guest can know.
	oomKills() int
	mountScratch() (overlayOptions string, err error)
	// unmountScratch calls release, which drops the cell's hold on the disk, and then lets go of it.
	unmountScratch(release func()) error
	ownsPageCache() bool
	dropCaches() error
}

// Run serves the host. It returns only when it cannot go on.
func Run(args []string) error {
	if os.Getpid() != 1 {
		return errors.New("this program is a guest's first process; use `warmpool` instead")
	}
	start := startMachine
	if len(args) == 2 && args[0] == "sandbox" {
		start = func() (platform, error) { return startSandbox(args[1]) }
	}
	host, err := start()
	if err != nil {
		return err
	}
	c := newCell(host)
	// A sandbox has no such cgroup, and its kernel would refuse the program.
	if log, err := logStrays(cgroupDir); err == nil {
		go c.reportStrays(log)
	}
	return host.serve(func(session *wire.Session) {
		c.session.Store(session)
		_ = session.Serve(func(stream *wire.Stream) { go c.answer(stream) })
	})
}

// answer serves one request, and ends its stream with the reply or the failure.
func (c *cell) answer(stream *wire.Stream) {
	defer func() { _ = stream.Close() }()
	reply, err := c.dispatch(stream)
	if err != nil {
		reply = wire.FailureOf(err)
	}
	if reply != nil {
		_ = stream.Finish(reply)
	}
}

func (c *cell) dispatch(stream *wire.Stream) (wire.Message, error) {
	frame, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	switch frame.Tag {
	case wire.TagEcho:
		return converse(frame, stream, echo)
	case wire.TagExec:
		return converse(frame, stream, c.exec)
	case wire.TagCommands:
		return converse(frame, stream, c.commands)
	case wire.TagResume:
		return converse(frame, stream, c.resume)
	case wire.TagRelabel:
		return obey(frame, c, c.relabel)
	case wire.TagFileOp:
		return converse(frame, stream, c.fileOp)
	case wire.TagDial:
		return converse(frame, stream, c.dial)
	case wire.TagMeasure:
		return converse(frame, stream, c.measure)
	case wire.TagSurvey:
		return c.survey()
	case wire.TagPrepare:
		return obey(frame, c, c.prepare)
	case wire.TagBegin:
		return obey(frame, c, c.begin)
	case wire.TagStop:
		return obey(frame, c, c.stop)
	case wire.TagRung:
		return obey(frame, c, c.rung)
	case wire.TagPlant:
		return obey(frame, c, c.plant)
	case wire.TagListen:
		return obey(frame, c, c.listen)
	case wire.TagSignal:
		return obey(frame, c, c.signal)
	case wire.TagResize:
		return obey(frame, c, c.resize)
	default:
		return nil, fmt.Errorf("unknown request %d", frame.Tag)
	}
}

type request[T any] interface {
	*T
	wire.Message
}

// converse serves a request that goes on using its stream.
func converse[T any, R request[T]](
	frame wire.Frame, stream *wire.Stream, handle func(R, *wire.Stream) (wire.Message, error),
) (wire.Message, error) {
	message := R(new(T))
	if err := wire.Decode(frame, message); err != nil {
		return nil, err
	}
	return handle(message, stream)
}

// obey serves a request that changes the cell, holding its lock.
func obey[T any, R request[T]](frame wire.Frame, c *cell, handle func(R) error) (wire.Message, error) {
	return converse(frame, nil, func(message R, _ *wire.Stream) (wire.Message, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		return &wire.Done{}, handle(message)
	})
}

func echo(request *wire.Echo, stream *wire.Stream) (wire.Message, error) {
	for {
		if _, err := stream.Recv(); err != nil {
			break
		}
	}
	zeros := make([]byte, min(request.Reply, wire.ChunkSize))
	for left := request.Reply; left > 0; left -= wire.ChunkSize {
		if _, err := stream.Write(zeros[:min(left, wire.ChunkSize)]); err != nil {
			return nil, err
		}
	}
	return &wire.Done{}, nil
}
