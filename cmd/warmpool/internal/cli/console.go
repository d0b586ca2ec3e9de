package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"
	"unicode/utf16"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

// console is what a command reads from and writes to.
type console struct {
	stdin, stdout, stderr *os.File
}

// client finds the service: WARMPOOL_URL, or the one that runs from the state folder.
func (*console) client() (*lease.Client, error) { return lease.New(lease.Config{}) }

// report gives --json to the command that embeds it.
type report struct {
	JSON bool `name:"json" help:"Print JSON."`
}

// printTable prints rows, or with --json the whole reply.
func (r report) printTable(con *console, reply any, rows *table) error {
	if r.JSON {
		return con.printJSON(reply)
	}
	return rows.print(con.stdout)
}

// printValue prints one value alone, for a script to capture, or with --json the whole reply.
func (r report) printValue(con *console, reply any, value string) error {
	if r.JSON {
		return con.printJSON(reply)
	}
	return con.println(value)
}

// println writes one printable line to standard output.
func (c *console) println(words ...string) error {
	_, err := fmt.Fprintln(c.stdout, printable(strings.Join(words, " ")))
	return err
}

// say writes a message of our own to standard error.
func (c *console) say(format string, args ...any) {
	lines := strings.Split(fmt.Sprintf(format, args...), "\n")
	for i, line := range lines {
		lines[i] = printable(line)
	}
	_, _ = fmt.Fprintln(c.stderr, "warmpool:", strings.Join(lines, "\n  "))
}

// warn says what went wrong, if anything did, where that must not change the exit status.
func (c *console) warn(err error) {
	if err != nil {
		c.say("%s", err)
	}
}

// open opens a file that the user named, where "-" is standard input.
func (c *console) open(path string) (*os.File, error) {
	if path == "-" {
		return c.stdin, nil
	}
	return os.Open(path)
}

// readSmall reads a key or a secret, as open names it.
func (c *console) readSmall(path string) ([]byte, error) {
	const largest = 64 << 10
	file, err := c.open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, largest+1))
	if len(text) > largest {
		return nil, fmt.Errorf("%s is larger than 64 KiB, which no key or secret is", file.Name())
	}
	return text, err
}

// printJSON writes a value, or an API message as the service spells it, to standard output.
func (c *console) printJSON(value any) error {
	if message, ok := value.(proto.Message); ok {
		compact, err := api.JSONCodec("json").Marshal(message)
		if err != nil {
			return err
		}
		value = json.RawMessage(compact)
	}
	var plain, escaped bytes.Buffer
	encoder := json.NewEncoder(&plain)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(value); err != nil {
		return err
	}
	// JSON escapes only the ASCII controls, and terminals obey others too.
	for _, r := range plain.String() {
		if r == '\n' || !steers(r) {
			escaped.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	_, err := escaped.WriteTo(c.stdout)
	return err
}

// steers reports whether a terminal would act on r instead of showing it.
func steers(r rune) bool {
	return unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// printable makes a guest's or tenant's text safe to show on one line.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r):
			return ' '
		case steers(r):
			return -1
		}
		return r
	}, text)
}
