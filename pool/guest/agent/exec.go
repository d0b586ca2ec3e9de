package agent

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// process is a command that the host started.
type process struct {
	number, pid, cellPID int
	script               *spawn.Script
	stdio                *stdio
	oomKillsBefore       int
	link                 *link
	// label is guarded by the cell's lock.
	label []byte
	// killed is set once the host has sent SIGKILL.
	killed atomic.Bool

	// mu orders the command's end against what is done to it.
	mu     sync.Mutex
	reaped bool
	reason wire.ExitReason
}

// A command's descendants are known by a resource limit, which they inherit
// through any fork, setsid or exec, on every driver. No kernel enforces this
// one, and the value is a petabyte.
const (
	markResource = unix.RLIMIT_RSS
	markBase     = 1 << 50
)

func (c *cell) exec(request *wire.Exec, stream *wire.Stream) (wire.Message, error) {
	p, unborn, err := c.start(request, stream)
	if p == nil {
		return unborn, err
	}
	if request.Timeout > 0 {
		defer time.AfterFunc(request.Timeout, func() {
			if p.blame(wire.TimedOut) {
				p.killTree()
			}
		}).Stop()
	}
	_ = stream.Send(&wire.Started{Exec: p.number, PID: p.cellPID})
	flush := p.stdio.relay(p.link)
	exit := p.wait()
	if !p.killed.Load() {
		c.oom.Explain(exit, p.oomKillsBefore, c.host.oomKills)
	}
	flush()
	p.link.finish(exit)
	go c.retire(p) // A stop may hold the lock, and the reply need not wait for it.
	return exit, nil
}

// start returns the process or, if the command cannot run, how it ended.
func (c *cell) start(request *wire.Exec, stream *wire.Stream) (*process, wire.Message, error) {
	if len(request.Argv) == 0 || slices.ContainsFunc(slices.Concat(request.Argv, request.Env, []string{request.Dir}), hasNUL) {
		return nil, nil, fmt.Errorf("a command needs a name, and no NUL byte in its arguments or variables: %w", unix.EINVAL)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	user, err := c.accountFor(request.User)
	if err != nil {
		return nil, nil, err
	}
	c.lastExec++
	p := &process{number: c.lastExec, oomKillsBefore: c.host.oomKills(), label: request.Label}
	p.link = c.newLink(stream, len(request.Label) > 0)
	if p.stdio, err = openStdio(request, c.root.pts, user); err != nil {
		return nil, nil, err
	}
	defer p.stdio.closeChildEnds()

	defaults := []string{"HOSTNAME=" + c.hostname, "HOME=" + user.home}
	if request.TTY {
		defaults = append(defaults, "TERM=xterm")
	}
	env := wire.MergeEnv(defaults, c.scope.env, request.Env)
	dir := request.Dir
	if !path.IsAbs(dir) {
		dir = path.Join(c.config.WorkDir, dir)
	}

	s := c.inside()
	p.script = s
	switch {
	case request.TTY:
		// A terminal belongs to a session's leader, and hangs up when that ends.
		s.Do("setsid", unix.SYS_SETSID)
	case c.host.isGVisor():
		s.NewGroup()
	default:
		s.NewSession()
	}
	c.host.admit(s)
	p.stdio.attach(s)
	s.Limit(markResource, markBase+uint64(p.number))
	c.enter(s, user)
	// After the change of user, which would otherwise refuse the exec in a full cell.
	s.Limit(unix.RLIMIT_NPROC, uint64(c.config.Processes))
	// Through /proc/self/fd, the working directory could otherwise be any folder that the agent has open.
	s.KeepOnlyStdio()
	chdir := s.Do("enter "+dir, unix.SYS_CHDIR, s.Text(dir))
	getpid := s.Try(unix.SYS_GETPID)
	s.UnblockSignals()
	attempts := execAttempts(s, request.Argv, env)
	exhausted := s.Try(unix.SYS_GETPID)

	p.pid, err = s.Start(0)
	if _, failed := s.Result(exhausted); err == nil && failed != nil {
		p.cellPID, _ = s.Result(getpid)
		p.stdio.listen(p.link)
		c.processes[p.number] = p
		return p, nil, nil
	}
	p.stdio.close()
	if err == nil {
		s.Wait()
		return nil, whyNotRun(s, attempts, request.Argv[0]), nil
	}
	if _, failed := s.Result(chdir); failed != nil && !errors.Is(failed, unix.ECANCELED) {
		return nil, &wire.Exit{Reason: wire.NotExecutable, Code: 126, Message: "working directory " + dir + ": " + failed.Error()}, nil
	}
	return nil, nil, err
}

func hasNUL(s string) bool { return strings.Contains(s, "\x00") }

// execAttempts searches PATH in the child, which has the command's view and rights.
func execAttempts(s *spawn.Script, argv, env []string) (attempts []spawn.Ref) {
	candidates := argv[:1]
	if !strings.Contains(argv[0], "/") && argv[0] != "" {
		candidates = nil
		for _, variable := range env {
			if dirs, ok := strings.CutPrefix(variable, "PATH="); ok {
				for dir := range strings.SplitSeq(dirs, ":") {
					candidates = append(candidates, path.Join(dir, argv[0]))
				}
			}
		}
	}
	args, variables := s.Texts(argv), s.Texts(env)
	for _, candidate := range candidates {
		name := s.Text(candidate)
		s.If(unix.SYS_ACCESS, name, unix.F_OK) // Far cheaper than an exec that fails.
		attempts = append(attempts, s.Try(unix.SYS_EXECVE, name, args, variables))
	}
	return attempts
}

func whyNotRun(s *spawn.Script, attempts []spawn.Ref, name string) *wire.Exit {
	exit := &wire.Exit{Reason: wire.NotFound, Code: 127, Message: name + ": command not found"}
	for _, attempt := range attempts {
		switch _, err := s.Result(attempt); {
		case errors.Is(err, unix.ECANCELED):
		case errors.Is(err, unix.ENOENT):
			exit.Message = name + ": its interpreter or loader is not in the image"
		default:
			return &wire.Exit{Reason: wire.NotExecutable, Code: 126, Message: name + ": " + err.Error()}
		}
	}
	return exit
}

func (p *process) wait() *wire.Exit {
	status := p.script.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reaped = true
	exit := &wire.Exit{Reason: p.reason, Code: status.ExitStatus()}
	if status.Signaled() {
		exit.Reason = max(p.reason, wire.Signalled)
		exit.Signal, exit.Code = int(status.Signal()), 128+int(status.Signal())
	}
	return exit
}

// blame records why the process is about to be killed, unless it has ended.
func (p *process) blame(reason wire.ExitReason) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.reaped && p.reason == wire.Exited {
		p.reason = reason
	}
	return !p.reaped
}

func (p *process) signal(signal unix.Signal) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.reaped {
		return unix.ESRCH
	}
	return p.signalGroup(signal)
}

// signalGroup finds the group anew, since the command may have left its first, and may be leaving it now.
func (p *process) signalGroup(signal unix.Signal) error {
	if group, err := unix.Getpgid(p.pid); err == nil && group > 1 && unix.Kill(-group, signal) == nil {
		return nil
	}
	return unix.Kill(p.pid, signal)
}

// killTree kills the command's descendants and then its group, so that all
// are dead by the time that its end is reported.
func (p *process) killTree() {
	p.mu.Lock()
	defer p.mu.Unlock()
	proc, err := openDir(unix.AT_FDCWD, "/proc")
	defer closeAll(proc)
	killed := map[int]bool{}
	for fresh := err == nil; fresh; {
		fresh = false
		names, _ := readNames(proc)
		for _, name := range names {
			var limit unix.Rlimit
			pid, err := strconv.Atoi(name)
			if err == nil && !killed[pid] && unix.Prlimit(pid, markResource, nil, &limit) == nil && limit.Max == markBase+uint64(p.number) {
				_ = unix.Kill(pid, unix.SIGKILL)
				killed[pid], fresh = true, true
			}
		}
	}
	if !p.reaped {
		_ = p.signalGroup(unix.SIGKILL)
	}
}

var errCommandEnded = fmt.Errorf("the command has ended: %w", unix.ESRCH)

func (c *cell) running(number int) (*process, error) {
	if p := c.processes[number]; p != nil {
		return p, nil
	}
	return nil, errCommandEnded
}

func (c *cell) signal(request *wire.Signal) error {
	p, err := c.running(request.Exec)
	if err != nil {
		return err
	}
	if signal := unix.Signal(request.Signal); signal != unix.SIGKILL {
		return p.signal(signal)
	}
	p.killed.Store(true)
	p.killTree()
	return nil
}

func (c *cell) resize(request *wire.Resize) error {
	p, err := c.running(request.Exec)
	if err != nil {
		return err
	}
	return p.stdio.resize(request.Cols, request.Rows)
}
