package wire

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"
	"unicode"
)

// Tag says what a frame holds.
type Tag uint8

// The tags. A stream's first frame is a request, and names what the stream is for.
const (
	tagWindow Tag = iota + 1
	tagEOF
	tagAbort
	TagData
	TagStderr
	TagDone
	TagFailure
	TagEcho
	TagPrepare
	TagBegin
	TagStop
	TagRung
	TagPlant
	TagSurvey
	TagReport
	TagExec
	TagStarted
	TagExit
	TagSignal
	TagResize
	TagFileOp
	TagEntry
	TagDial
	TagListen
	TagEgress
	TagCommands
	TagCommand
	TagResume
	TagRelabel
	TagChange
	TagMeasure
	TagUsage
	TagHole
	tagLimit
)

func (t Tag) isBytes() bool { return t == TagData || t == TagStderr }

// Done answers a request that has nothing more to say.
type Done struct{}

func (*Done) Tag() Tag      { return TagDone }
func (*Done) fields(*codec) {}

// Failure answers a request that failed. It unwraps to its Errno.
type Failure struct { //nolint:errname // Named as the other messages are.
	Errno   int
	Message string
}

// FailureOf describes err to the peer.
func FailureOf(err error) *Failure {
	var errno syscall.Errno
	errors.As(err, &errno)
	return &Failure{Errno: int(errno), Message: err.Error()}
}

func (*Failure) Tag() Tag { return TagFailure }
func (m *Failure) fields(c *codec) {
	number(c, &m.Errno)
	text(c, &m.Message)
}

func (m *Failure) Error() string { return Printable(m.Message) }

func (m *Failure) Unwrap() error {
	if m.Errno <= 0 {
		return nil
	}
	return syscall.Errno(m.Errno)
}

// Printable makes a guest's text fit for one line of a log or a terminal.
func Printable(s string) string {
	const limit = 512
	if len(s) > limit {
		s = s[:limit] + "…"
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, s)
}

// Echo has the agent discard data until the end of input, then send Reply
// bytes. It measures the bare channel, and overwrites its buffers.
type Echo struct{ Reply int64 }

func (*Echo) Tag() Tag          { return TagEcho }
func (m *Echo) fields(c *codec) { number(c, &m.Reply) }

// Cell is how a template runs commands.
type Cell struct {
	Env           []string
	User, WorkDir string
	Processes     int
}

// Prepare builds the cell unless it stands, and gives the incarnation its identity.
type Prepare struct {
	Cell             Cell
	Hostname, BootID string
	Entropy          []byte
	// Control stays in the agent's memory, for the host's scan to find.
	Control []byte
	// Now is the wall clock in Unix nanoseconds.
	Now int64
}

func (*Prepare) Tag() Tag { return TagPrepare }
func (m *Prepare) fields(c *codec) {
	texts(c, &m.Cell.Env)
	text(c, &m.Cell.User)
	text(c, &m.Cell.WorkDir)
	number(c, &m.Cell.Processes)
	text(c, &m.Hostname)
	text(c, &m.BootID)
	blob(c, &m.Entropy)
	blob(c, &m.Control)
	number(c, &m.Now)
}

// Begin starts a lease. Its variables and Marker stay until the env rung.
type Begin struct {
	Env    []string
	Marker []byte
	Now    int64
}

func (*Begin) Tag() Tag { return TagBegin }
func (m *Begin) fields(c *codec) {
	texts(c, &m.Env)
	blob(c, &m.Marker)
	number(c, &m.Now)
}

// Stop ends every process and relayed connection in the cell.
type Stop struct {
	// Baseline takes what now stands in the cell as the template's own. It is
	// refused once a lease has begun.
	Baseline bool
}

func (*Stop) Tag() Tag          { return TagStop }
func (m *Stop) fields(c *codec) { flag(c, &m.Baseline) }

// RungStep is the guest's part of a rung.
type RungStep uint8

// The filesystem rung has two steps, between which the host wipes the scratch disk.
const (
	StepUnmount RungStep = iota + 1
	StepMount
	StepSockets
	StepEnv
	StepPageCache
)

// Rung asks for one step. Hostname is the new one, for StepEnv.
type Rung struct {
	Step     RungStep
	Hostname string
}

func (*Rung) Tag() Tag { return TagRung }
func (m *Rung) fields(c *codec) {
	number(c, &m.Step)
	text(c, &m.Hostname)
}

// Plant leaves a canary as a lease would: in a file, on the scratch disk, and
// in the kernel's caches.
type Plant struct{ Seed []byte }

func (*Plant) Tag() Tag          { return TagPlant }
func (m *Plant) fields(c *codec) { blob(c, &m.Seed) }

// Survey asks for a Report.
type Survey struct{}

func (*Survey) Tag() Tag      { return TagSurvey }
func (*Survey) fields(*codec) {}

// MaxSeen bounds the examples in a Finding.
const MaxSeen = 16

// Finding is the result of one search of the cell.
type Finding struct {
	// Looked says where.
	Looked string
	// Control is whether the search found the thing that it was known to have to find.
	Control bool
	// Count is how much it found that is not the template's own, and Seen names the first few.
	Count int
	Seen  []string
}

func (m *Finding) fields(c *codec) {
	text(c, &m.Looked)
	flag(c, &m.Control)
	number(c, &m.Count)
	texts(c, &m.Seen)
	if len(m.Seen) > MaxSeen {
		c.bad = true
	}
}

// Report is what the agent sees in the cell.
type Report struct {
	Files, Mounts, Escapes, Processes, Sockets, IPC, Keys Finding
	// Env is what a command would inherit, before HOME and HOSTNAME are filled in.
	Env []string
	// Hostname, BootID and Entropy were read by a process inside the cell.
	Hostname, BootID string
	Entropy          []byte
	Now              int64
}

func (*Report) Tag() Tag { return TagReport }
func (m *Report) fields(c *codec) {
	for _, f := range []*Finding{&m.Files, &m.Mounts, &m.Escapes, &m.Processes, &m.Sockets, &m.IPC, &m.Keys} {
		f.fields(c)
	}
	texts(c, &m.Env)
	text(c, &m.Hostname)
	text(c, &m.BootID)
	blob(c, &m.Entropy)
	number(c, &m.Now)
}

// Exec starts a command. The agent answers Started, then output, then Exit; a
// command that cannot start gets Exit alone. Data sent to it is standard input.
type Exec struct {
	Argv, Env []string
	// User is as in Docker: a name or ID, optionally with ":group". Dir may be relative to the template's.
	User, Dir string
	// Stdin keeps standard input open; without it, and without TTY, it is /dev/null.
	Stdin, TTY bool
	Cols, Rows uint16
	// Timeout kills the command and all its descendants. Zero is none.
	Timeout time.Duration
	// Label, if set, makes the command one that a later session can Resume. The agent only keeps it.
	Label []byte
}

func (*Exec) Tag() Tag { return TagExec }
func (m *Exec) fields(c *codec) {
	texts(c, &m.Argv)
	texts(c, &m.Env)
	text(c, &m.User)
	text(c, &m.Dir)
	flag(c, &m.Stdin)
	flag(c, &m.TTY)
	number(c, &m.Cols)
	number(c, &m.Rows)
	number(c, &m.Timeout)
	blob(c, &m.Label)
}

// Started gives a command's number, and its PID inside the cell.
type Started struct{ Exec, PID int }

func (*Started) Tag() Tag { return TagStarted }
func (m *Started) fields(c *codec) {
	number(c, &m.Exec)
	number(c, &m.PID)
}

// ExitReason says why a command ended.
type ExitReason uint8

// The reasons.
const (
	Exited ExitReason = iota
	Signalled
	TimedOut
	OutOfMemory
	// Stopped means that the cell's processes were stopped, as at the end of a lease.
	Stopped
	NotFound
	NotExecutable
)

// Exit ends an Exec. Code is the status as a shell gives it: 128 plus the
// signal, 126 for NotExecutable, 127 for NotFound, which both have a Message.
type Exit struct {
	Reason       ExitReason
	Code, Signal int
	Message      string
}

// String says how the command ended, to follow its name in a sentence.
func (m *Exit) String() string {
	switch m.Reason {
	case Signalled:
		return fmt.Sprintf("was killed by signal %d", m.Signal)
	case TimedOut:
		return "timed out"
	case OutOfMemory:
		return "ran out of memory"
	case Stopped:
		return "was stopped with its lease"
	case NotFound, NotExecutable:
		return "could not start (" + m.Message + ")"
	default:
		return fmt.Sprintf("exited with status %d", m.Code)
	}
}

func (*Exit) Tag() Tag { return TagExit }
func (m *Exit) fields(c *codec) {
	number(c, &m.Reason)
	number(c, &m.Code)
	number(c, &m.Signal)
	text(c, &m.Message)
	if m.Reason > NotExecutable || m.Code < 0 || m.Code > 255 || m.Signal < 0 || m.Signal > 64 {
		c.bad = true
	}
}

// Signal goes to a command's process group; SIGKILL goes to all its descendants.
type Signal struct{ Exec, Signal int }

func (*Signal) Tag() Tag { return TagSignal }
func (m *Signal) fields(c *codec) {
	number(c, &m.Exec)
	number(c, &m.Signal)
}

// Resize changes a command's terminal.
type Resize struct {
	Exec       int
	Cols, Rows uint16
}

func (*Resize) Tag() Tag { return TagResize }
func (m *Resize) fields(c *codec) {
	number(c, &m.Exec)
	number(c, &m.Cols)
	number(c, &m.Rows)
}

// Dial connects from inside the cell to Addr ("ip:port"). After Done the stream carries the bytes.
type Dial struct{ Addr string }

func (*Dial) Tag() Tag          { return TagDial }
func (m *Dial) fields(c *codec) { text(c, &m.Addr) }

// Listen has the agent relay TCP connections to Addr, a loopback "ip:port", until the next Stop.
type Listen struct{ Addr string }

func (*Listen) Tag() Tag          { return TagListen }
func (m *Listen) fields(c *codec) { text(c, &m.Addr) }

// Egress is the only request that a guest makes: it carries a connection made
// to Addr in the cell or, with Datagram, one query and its answer.
type Egress struct {
	Addr     string
	Datagram bool
}

func (*Egress) Tag() Tag { return TagEgress }
func (m *Egress) fields(c *codec) {
	text(c, &m.Addr)
	flag(c, &m.Datagram)
}
