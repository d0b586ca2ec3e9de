package cli

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/term"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

const pageWidth = 100

// page is an account for a person to read, wrapped at pageWidth.
type page struct{ text strings.Builder }

func (p *page) line(format string, args ...any) { p.hang("", fmt.Sprintf(format, args...)) }

func (p *page) heading(format string, args ...any) {
	p.text.WriteString("\n")
	p.line(format, args...)
}

// hang writes text after lead, and lines up its further lines under the first.
func (p *page) hang(lead, text string) {
	line := printable(lead)
	indent := utf8.RuneCountInString(line)
	for i, word := range strings.Fields(printable(text)) {
		if i > 0 && utf8.RuneCountInString(line+" "+word) > pageWidth {
			p.text.WriteString(line + "\n")
			line = strings.Repeat(" ", indent)
		} else if i > 0 {
			line += " "
		}
		line += word
	}
	p.text.WriteString(strings.TrimRight(line, " ") + "\n")
}

func (p *page) print(to *os.File) error {
	_, err := to.WriteString(p.text.String())
	return err
}

// cleanup tells a receipt's reset, its proofs with their evidence, and what became of the instance.
func (p *page) cleanup(r receipt.Receipt) {
	c := r.Contract
	p.line("Lease %s: tenant %s, template %s, on %s (%s)", r.Lease, c.Tenant, c.Template, c.Driver, c.Boundary)
	if r.Disk == api.DiskWritesLost {
		p.line("The host lost writes to the lease's disk, so what it read back may have been wrong.")
	}
	p.heading("Reset")
	for _, attempt := range append(slices.Clone(r.Earlier), r.Attempt) {
		if attempt.Escalation != "" {
			p.hang("  climbed to "+string(attempt.Level)+": ", attempt.Escalation)
		}
		for _, rung := range attempt.Rungs {
			p.hang(fmt.Sprintf("  %-12s %8.1f ms  ", rung.Name, rung.DurationMS), rung.Error)
		}
		if attempt.Error != "" {
			p.hang("  failed: ", attempt.Error)
		}
	}
	if len(r.Proofs) > 0 {
		p.heading("Proofs, with who saw what")
	}
	for _, proof := range r.Proofs {
		p.hang(fmt.Sprintf("  %-4s  %-11s  ", strings.ToUpper(string(proof.Verdict)), proof.Name),
			fmt.Sprintf("owner %s, %.1f ms", proof.Owner, proof.DurationMS))
		p.evidence(proof.Evidence)
	}
	if p.text.WriteString("\n"); len(r.Proofs) > 0 {
		p.line("Proofs: %s, in %.1f ms.", tally(r.Proofs), r.ProofsMS)
	}
	switch r.ReusableBy {
	case receipt.ReuseAny:
		p.line("The instance may now be leased by anyone.")
	case receipt.ReuseSubject:
		p.line("The instance may now be leased by the same tenant and subject only.")
	case receipt.ReuseNone:
		p.line("The instance was destroyed.")
		p.evidence(r.Destruction)
	case receipt.ReuseUnknown:
		p.line("Its node was lost, so what became of the instance is not known.")
	}
}

func (p *page) evidence(evidence receipt.Evidence) {
	for _, name := range slices.Sorted(maps.Keys(evidence)) {
		seen := evidence[name]
		text := seen.Looked + ": " + seen.Saw
		if seen.Verdict != receipt.Pass {
			text = strings.ToUpper(string(seen.Verdict)) + " " + text
		}
		p.hang(fmt.Sprintf("        %-5s  ", seen.Witness), text)
	}
}

// tally counts verdicts, as in "6 pass, 1 kept".
func tally(proofs receipt.Proofs) string {
	counts := map[receipt.Verdict]int{}
	for _, proof := range proofs {
		counts[proof.Verdict]++
	}
	var parts []string
	for _, verdict := range []receipt.Verdict{receipt.Pass, receipt.Kept, receipt.Fail} {
		if counts[verdict] > 0 {
			parts = append(parts, fmt.Sprint(counts[verdict], " ", verdict))
		}
	}
	return strings.Join(parts, ", ")
}

// timing adds a row under a heading of timings.
func (p *page) timing(step string, took time.Duration, note string) {
	p.hang(fmt.Sprintf("  %-12s %8.1f ms  ", step, receipt.Milliseconds(took)), note)
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }
