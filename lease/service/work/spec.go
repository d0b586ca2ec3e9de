package work

import (
	"cmp"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// maxName bounds the names that callers choose: of commands, readers, writers and users.
	maxName = 64
	// maxWords bounds a command's arguments, and its variables.
	maxWords = 1 << 15
	// maxTimeout is longer than any lease, and far from overflowing a timer.
	maxTimeout = 10 * 365 * 24 * time.Hour
)

var validID = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

func hasNUL(s string) bool { return strings.Contains(s, "\x00") }

func (s Spec) check() error {
	switch {
	case len(s.Argv) == 0 || s.Argv[0] == "":
		return api.Errorf(api.ReasonInvalid, `the command names no program: give it args, such as ["sh", "-c", "echo hi"]`)
	case len(s.Argv) > maxWords || len(s.Env) > maxWords:
		return api.Errorf(api.ReasonTooLarge, "a command has at most %d arguments, and as many variables", maxWords)
	case slices.ContainsFunc(s.Argv, hasNUL) || slices.ContainsFunc(s.Env, hasNUL) || hasNUL(s.Dir):
		return api.Errorf(api.ReasonInvalid, "a command's arguments, variables and directory cannot hold a NUL byte")
	case s.ID != "" && (len(s.ID) > maxName || !validID.MatchString(s.ID)):
		return api.Errorf(api.ReasonInvalid, "the ID %.80q must be up to %d letters, digits and . _ -, starting with a letter or digit", s.ID, maxName)
	case len(s.User) > 2*maxName:
		return api.Errorf(api.ReasonInvalid, "the user %.80q is too long", s.User)
	}
	return nil
}

// cost is the memory that the command holds while it runs, but for its output.
func (s Spec) cost() int {
	cost := commandCost + len(s.Dir) + 2*len(s.Input)
	for _, word := range slices.Concat(s.Argv, s.Env) {
		cost += wordCost + len(word)
	}
	return cost
}

// SpecOf reads a command as the API spells it.
func SpecOf(c *api.Command, hold bool) (spec Spec, err error) {
	spec = Spec{
		ID: c.GetId(), Input: c.GetInput(), Hold: hold,
		Exec: wire.Exec{Argv: c.GetArgs(), User: c.GetUser(), Dir: c.GetDir(), Stdin: c.GetOpenStdin(), TTY: c.GetTerminal() != nil},
	}
	for name, value := range c.GetEnv() {
		if name == "" || strings.Contains(name, "=") {
			return Spec{}, api.Errorf(api.ReasonInvalid, "%.80q cannot be a variable's name", name)
		}
		spec.Env = append(spec.Env, name+"="+value)
	}
	slices.Sort(spec.Env)
	if spec.Timeout, err = service.Duration("timeout", c.GetTimeout(), 0, maxTimeout); err != nil {
		return Spec{}, err
	}
	if spec.TTY {
		spec.Cols, spec.Rows, err = SizeOf(c.GetTerminal())
	}
	return spec, err
}

// SizeOf reads a terminal's size as the API spells it.
func SizeOf(terminal *api.Terminal) (cols, rows uint16, err error) {
	if max(terminal.GetCols(), terminal.GetRows()) > math.MaxUint16 {
		return 0, 0, api.Errorf(api.ReasonInvalid, "a terminal has at most %d columns and rows", math.MaxUint16)
	}
	return cmp.Or(uint16(terminal.GetCols()), 80), cmp.Or(uint16(terminal.GetRows()), 24), nil
}

// signalOf reads "TERM", "sigterm" or "15".
func signalOf(name string) (syscall.Signal, error) {
	const lastSignal = 64
	if number, err := strconv.Atoi(name); err == nil && number >= 1 && number <= lastSignal {
		return syscall.Signal(number), nil
	}
	if signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(cmp.Or(name, "TERM")), "SIG")); signal != 0 {
		return signal, nil
	}
	return 0, api.Errorf(api.ReasonInvalid, "%.80q is no signal: name one, such as TERM or KILL", name)
}

// messageOf is an API error's words, without its status code.
func messageOf(err error) string {
	return strings.TrimPrefix(err.Error(), connect.CodeOf(err).String()+": ")
}
