// Package drill is the sign-off's hostile lease. It is the agent's binary run
// as an ordinary command, so it needs nothing of the image. It plants residue,
// hunts for it and tries the cell's doors, and shares no code with the agent's
// survey, whose word it checks. It refuses to run outside a cell.
//
// Like the agent, it imports no net, os/user or archive/tar, and does no work at start-up.
package drill

import (
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// Command is the agent's first argument when it is to be the drill.
	Command = "drill"
	// Path is where to put the binary. It removes itself, which leaves no trace there.
	Path = "/dev/shm/warmpool-drill"
	// Variable is the lease variable that the host plants, with the Tag as its value.
	Variable = "WARMPOOL_DRILL"
)

// Verb is what the drill is to do with the names that it is given.
type Verb string

// The verbs, and what Result.Yes means for each.
const (
	Plant   Verb = "plant"   // it was planted, where no means that the cell forbids it
	Hunt    Verb = "hunt"    // it was found
	Escape  Verb = "escape"  // the door opened
	Secrets Verb = "secrets" // the file, which is the result's name, looks like a credential
	Send    Verb = "send"    // an answer came to the datagram, which is named "ip:port hex"
	hold    Verb = "hold"
)

// Result is one line of the drill's output.
type Result struct {
	Name   string
	Yes    bool
	Detail string
}

// Seed makes one lease's residue unlike any other's. It has wire.CanarySize bytes.
type Seed []byte

// Tag is in the name of all that is planted.
func (s Seed) Tag() string { return "drill-" + hex.EncodeToString(s[:6]) }

// Canary is the content of a residue that only the host can hunt for.
func (s Seed) Canary(residue string) []byte {
	canary := make([]byte, wire.CanarySize)
	for i := range canary {
		canary[i] = s[i] ^ residue[i%len(residue)]
	}
	wire.ExpandCanary(canary, canary)
	return canary
}

// Argv is the command that runs the drill.
func Argv(verb Verb, seed Seed, names ...string) []string {
	return append([]string{Path, Command, string(verb), hex.EncodeToString(seed)}, names...)
}

// Parse reads the drill's output.
func Parse(output string) ([]Result, error) {
	var results []Result
	for line := range strings.Lines(output) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		if len(fields) != 3 {
			return nil, fmt.Errorf("the drill said %q", wire.Printable(line))
		}
		results = append(results, Result{wire.Printable(fields[0]), fields[1] == "true", wire.Printable(fields[2])})
	}
	return results, nil
}

func say(name string, yes bool, detail string) {
	_, _ = os.Stdout.WriteString(wire.Printable(name) + "\t" + strconv.FormatBool(yes) + "\t" + wire.Printable(detail) + "\n")
}

// Main runs the drill with the arguments after Command, and returns its exit status.
func Main(args []string) int {
	if err := run(args); err != nil {
		_, _ = os.Stderr.WriteString(err.Error() + "\n")
		return 1
	}
	return 0
}

func run(args []string) error {
	ids, _ := os.ReadFile("/proc/self/uid_map")
	if !slices.Equal(strings.Fields(string(ids)), []string{"0", strconv.Itoa(wire.CellIDBase), strconv.Itoa(wire.CellIDs)}) {
		return errors.New("the drill runs only inside a cell: use `warmpool signoff`")
	}
	if len(args) < 2 {
		return errors.New("want a verb and a seed")
	}
	seed, err := hex.DecodeString(args[1])
	if err != nil || len(seed) != wire.CanarySize {
		return errors.New("bad seed")
	}
	_ = os.Remove(Path)
	switch verb, names := Verb(args[0]), args[2:]; verb {
	case Plant:
		return plant(seed, names)
	case hold:
		return daemon(seed, names)
	case Hunt:
		return hunt(seed, names)
	case Escape:
		return escape(seed, names)
	case Send:
		return send(names)
	case Secrets:
		return secrets()
	default:
		return fmt.Errorf("unknown verb %q", verb)
	}
}

// forbidden tells the cell's refusal from the drill's own mistake.
func forbidden(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains([]unix.Errno{
		unix.EPERM, unix.EACCES, unix.EROFS, unix.ENOSYS, unix.ENODEV, unix.EOPNOTSUPP, unix.EAFNOSUPPORT,
	}, errno)
}

func fileContains(path, text string) (bool, error) {
	content, err := os.ReadFile(path)
	return strings.Contains(string(content), text), err
}
