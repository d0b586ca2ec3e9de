package signoff

import (
	_ "embed"
	"html/template"
	"io"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

var (
	//go:embed page.html
	pageHTML string
	//go:embed page.css
	pageCSS string
)

var stepTitles = map[Step]string{StepRevoke: "Every level: credentials are revoked", StepStop: "Every level: processes are stopped"}

// group is the rows of the matrix that one step discards.
type group struct {
	Title string
	Rows  []Residue
}

// WriteHTML writes the report as one page that needs no script and loads nothing.
func (r *Report) WriteHTML(w io.Writer) error {
	page, err := template.New("page").Funcs(template.FuncMap{
		"css":    func() template.CSS { return template.CSS(pageCSS) }, //nolint:gosec // It is our own file.
		"ms":     Milliseconds,
		"bytes":  func(n int64) string { return humanize.IBytes(uint64(max(n, 0))) },
		"words":  func(name string) string { return strings.ReplaceAll(name, "_", " ") },
		"groups": r.groups,
		"share":  r.share,
		"kept":   r.kept,
	}).Parse(pageHTML)
	if err != nil {
		return err
	}
	return page.Execute(w, r)
}

func (r *Report) groups() (groups []group) {
	for i, row := range r.Residues {
		if i == 0 || row.Step != r.Residues[i-1].Step {
			title := stepTitles[row.Step]
			if row.Step.isRung() {
				title = "The " + string(row.Step) + " rung"
			}
			groups = append(groups, group{Title: title})
		}
		last := &groups[len(groups)-1]
		last.Rows = append(last.Rows, row)
	}
	return groups
}

// share is a time as a percentage of the slowest level's.
func (r *Report) share(ms float64) int {
	slowest := 1.0
	for _, rung := range r.Ladder {
		if rung.Cost != nil {
			slowest = max(slowest, rung.Cost.ResetMS)
		}
	}
	return max(1, int(100*ms/slowest))
}

// kept lists what the same subject's next lease may find at the template's level.
func (r *Report) kept() (what []string) {
	for _, row := range r.Residues {
		if slices.Contains(row.Levels, Cell{Level: r.Template.Reset, Fate: Kept}) {
			what = append(what, row.What)
		}
	}
	return what
}
