package proofs

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// notes collects one proof's observations.
type notes struct {
	witness  receipt.Witness
	evidence receipt.Evidence
	// order has the observations' names, most telling first.
	order []string
}

// observer records what was seen in one place.
type observer struct {
	notes        *notes
	name, looked string
	witness      receipt.Witness
}

func (n *notes) host(name, looked string) observer  { return observer{n, name, looked, receipt.Host} }
func (n *notes) guest(name, looked string) observer { return observer{n, name, looked, receipt.Guest} }

func (o observer) pass(format string, args ...any) { o.record(receipt.Pass, format, args) }
func (o observer) kept(format string, args ...any) { o.record(receipt.Kept, format, args) }
func (o observer) fail(format string, args ...any) { o.record(receipt.Fail, format, args) }

// erred fails an observation that could not be made. Tenants read receipts, so a host path is left out.
func (o observer) erred(err error) {
	text := err.Error()
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok && pathErr.Path != "" {
		text = strings.ReplaceAll(text, " "+pathErr.Path, "")
	}
	o.fail("could not look: %s", text)
}

func (o observer) record(verdict receipt.Verdict, format string, args []any) {
	n := o.notes
	if n.evidence == nil {
		n.evidence = receipt.Evidence{}
	}
	n.order = append(n.order, o.name)
	n.evidence[o.name] = receipt.Observation{
		Verdict: verdict, Witness: o.witness, Looked: o.looked, Saw: wire.Printable(fmt.Sprintf(format, args...)),
	}
}

func (n *notes) proof(d Definition, took time.Duration) receipt.Proof {
	proof := receipt.Proof{
		Name: d.Name, Verdict: receipt.Fail, Witness: n.witness, Owner: d.Owner,
		Summary: "nothing was observed", DurationMS: receipt.Milliseconds(took), Evidence: n.evidence,
	}
	for _, verdict := range []receipt.Verdict{receipt.Fail, receipt.Kept, receipt.Pass} {
		for _, name := range n.order {
			if o := n.evidence[name]; o.Verdict == verdict {
				proof.Verdict, proof.Summary = verdict, strings.ReplaceAll(name, "_", " ")+": "+o.Saw
				return proof
			}
		}
	}
	return proof
}

// listed names the first few of count things.
func listed(names []string, count int) string {
	const shown = 6
	if len(names) == 0 {
		return fmt.Sprintf("%d, unnamed", count)
	}
	names = names[:min(len(names), shown)]
	if more := count - len(names); more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ", "), more)
	}
	return strings.Join(names, ", ")
}
