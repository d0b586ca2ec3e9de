package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

// console is what a command reads from and writes to.
type console struct {
	stdin, stdout, stderr *os.File
}

// report gives --json to the command that embeds it.
type report struct {
	JSON bool `name:"json" help:"Print JSON."`
}

// say writes a message of our own to standard error.
func (c *console) say(format string, args ...any) {
	lines := strings.Split(fmt.Sprintf(format, args...), "\n")
	for i, line := range lines {
		lines[i] = printable(line)
	}
	_, _ = fmt.Fprintln(c.stderr, "warmpool:", strings.Join(lines, "\n  "))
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

// table aligns rows under a header, and makes every cell printable.
type table struct{ rows bytes.Buffer }

func newTable(header ...any) *table {
	t := &table{}
	t.row(header...)
	return t
}

// row adds one row. An empty cell shows as "-", so that columns can be counted.
func (t *table) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		if texts[i] = printable(fmt.Sprint(cell)); texts[i] == "" {
			texts[i] = "-"
		}
	}
	t.rows.WriteString(strings.Join(texts, "\t") + "\n")
}

func (t *table) print(to *os.File) error {
	var aligned bytes.Buffer
	columns := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	if _, err := t.rows.WriteTo(columns); err != nil {
		return err
	}
	if err := columns.Flush(); err != nil {
		return err
	}
	_, err := aligned.WriteTo(to)
	return err
}

// explain words an error for a person, without the protocol's status code.
func explain(err error) string {
	if failure, ok := errors.AsType[*connect.Error](err); ok && failure.Message() != "" {
		return strings.Replace(err.Error(), failure.Error(), failure.Message(), 1)
	}
	return err.Error()
}
