package cli

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
)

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

// printNoted prints the table, and then a line for each note.
func (t *table) printNoted(con *console, notes []string) error {
	err := t.print(con.stdout)
	for _, note := range notes {
		err = cmp.Or(err, con.println(note))
	}
	return err
}
