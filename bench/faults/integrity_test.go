package faults

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/bench/greedy"
	"github.com/warmpool/warmpool/lease/api"
)

// What a fault can excuse.
const (
	// outage is of a node, of its way to others, or of Redis. It can end a lease.
	outage        = "outage"
	killedMachine = "killed machine"
	fullDisk      = "full disk"
	changedImage  = "changed image"
)

// harm is a fault as it was injected. Its victim is a node's name, an incarnation, or empty for every node.
type harm struct {
	kind, victim string
	from, to     time.Duration
}

// collecting is how long after a lease's end a fault can still reach its output.
const collecting = 10 * time.Second

// fate is what became of one lease's data.
type fate struct {
	lease, node, instance, reason string
	began, ended                  time.Duration
	// sawDamage is when it read a byte that is not its image's.
	sawDamage time.Duration
	// writesLost is the receipt's word, and syncFailed the guest's.
	writesLost, syncFailed bool

	// state is that of its output, if it declared one. It was to hold want, and written says that the guest took all of that.
	state, detail string
	want, got     []byte
	written       bool
	// signed says that got has the size and digest that the receipt gives.
	signed bool
}

// The promises about data, and about a greedy tenant.
const (
	exactOutput    = "a stored output is what its lease wrote"
	signedOutput   = "a stored output is what its receipt says"
	keptOutput     = "an output is lost only to a fault"
	reportedLoss   = "a lost write fails the outputs and stands in the receipt"
	explainedLoss  = "a write is lost only on a full disk"
	soundImage     = "a damaged image is given to no new lease"
	boundedService = "a greedy tenant leaves the service small"
)

// integrity holds leases' data against the faults that were injected.
type integrity struct {
	harms []harm
	fates []fate
	// peaks are the most memory that a service had held, after each visit of the greedy tenant.
	peaks []uint64
}

func (i integrity) harmed(kind, victim string, from, to time.Duration) bool {
	return slices.ContainsFunc(i.harms, func(h harm) bool {
		return h.kind == kind && (h.victim == victim || h.victim == "") && h.from <= to && from <= h.to
	})
}

func (i integrity) broken(f fate) (rules []string) {
	during := func(kind, victim string) bool { return i.harmed(kind, victim, f.began, f.ended+collecting) }
	// A node that is back may take a moment to hear that it was lost.
	cutShort := (f.reason == api.EndLost || f.reason == api.EndGuestFault) && i.harmed(outage, f.node, f.began-lostAfter, f.ended+collecting)
	excused := cutShort || during(killedMachine, f.instance) || during(fullDisk, f.node)
	stored := f.state == api.OutputStored
	for rule, isBroken := range map[string]bool{
		// A write that was not acknowledged may have got only some of the way.
		exactOutput:   stored && (!bytes.HasPrefix(f.want, f.got) || f.written && len(f.got) < len(f.want)) || f.state == api.OutputMissing && f.written,
		signedOutput:  stored && !f.signed,
		keptOutput:    f.state != "" && !stored && f.state != api.OutputMissing && !excused,
		reportedLoss:  stored && (f.writesLost || f.syncFailed) || f.syncFailed && !f.writesLost && !cutShort && !during(killedMachine, f.instance),
		explainedLoss: f.writesLost && !during(fullDisk, f.node),
		soundImage:    f.sawDamage > 0 && !i.harmed(changedImage, f.node, f.began, f.sawDamage),
	} {
		if isBroken {
			rules = append(rules, rule)
		}
	}
	return rules
}

func (i integrity) violations() (found []string) {
	for _, f := range i.fates {
		for _, rule := range i.broken(f) {
			sizes := fmt.Sprintf("%d bytes of %d, starting %.60q", len(f.got), len(f.want), f.got)
			shown := f
			shown.want, shown.got = nil, nil
			found = append(found, fmt.Sprintf("%s: %s, %+v", rule, sizes, shown))
		}
	}
	for _, peak := range i.peaks {
		if peak >= greedy.MemoryLimit {
			found = append(found, fmt.Sprintf("%s: it held %d MiB", boundedService, peak>>20))
		}
	}
	return found
}

func TestTheCheckerCatchesEachKindOfLostData(t *testing.T) {
	const second = time.Second
	at := func(kind, victim string, from time.Duration) []harm {
		return []harm{{kind, victim, from, from + second}}
	}
	fail := func(f *fate) { f.state, f.got = api.OutputFailed, nil }
	loseWrites := func(f *fate) { f.state, f.got, f.writesLost, f.syncFailed = api.OutputFailed, nil, true, true }
	loseLease := func(f *fate) { f.state, f.got, f.reason = api.OutputFailed, nil, api.EndLost }
	seeDamage := func(f *fate) { f.sawDamage = 15 * second }
	for name, c := range map[string]struct {
		change func(*fate)
		harms  []harm
		breaks string
	}{
		"an exact output":                     {func(*fate) {}, nil, ""},
		"zeros, on a full disk":               {func(f *fate) { f.got = make([]byte, len(f.want)) }, at(fullDisk, "a", 12*second), exactOutput},
		"a short output":                      {func(f *fate) { f.got = f.want[:2] }, nil, exactOutput},
		"a write that was cut short":          {func(f *fate) { f.got, f.written = f.want[:2], false }, nil, ""},
		"a written file that is missing":      {func(f *fate) { f.state = api.OutputMissing }, nil, exactOutput},
		"another digest":                      {func(f *fate) { f.signed = false }, nil, signedOutput},
		"a failure with no fault":             {fail, nil, keptOutput},
		"a failure of a killed machine":       {fail, at(killedMachine, "vm", 12*second), ""},
		"a failure beside a killed machine":   {fail, at(killedMachine, "other", 12*second), keptOutput},
		"a failure on another's full disk":    {fail, at(fullDisk, "b", 12*second), keptOutput},
		"a failure after the disk was full":   {fail, at(fullDisk, "a", second), keptOutput},
		"a failure in an outage":              {fail, at(outage, "a", 12*second), keptOutput},
		"a lease lost in an outage of Redis":  {loseLease, at(outage, "", 12*second), ""},
		"a lease lost with no outage":         {loseLease, nil, keptOutput},
		"a write lost on a full disk":         {loseWrites, at(fullDisk, "a", 12*second), ""},
		"a lost write, and a stored output":   {func(f *fate) { f.writesLost = true }, at(fullDisk, "a", 12*second), reportedLoss},
		"a lost write that the receipt omits": {func(f *fate) { loseWrites(f); f.writesLost = false }, at(fullDisk, "a", 12*second), reportedLoss},
		"a write lost with room on the disk":  {func(f *fate) { f.state, f.writesLost = "", true }, nil, explainedLoss},
		"an image damaged under its lease":    {seeDamage, at(changedImage, "a", 12*second), ""},
		"an image damaged before its lease":   {seeDamage, at(changedImage, "a", second), soundImage},
	} {
		f := fate{
			lease: "1", node: "a", instance: "vm", reason: api.EndReleased, began: 10 * second, ended: 20 * second,
			state: api.OutputStored, want: []byte("data"), got: []byte("data"), written: true, signed: true,
		}
		c.change(&f)
		wantOnly(t, name, integrity{harms: c.harms, fates: []fate{f}}.violations(), c.breaks)
	}
	wantOnly(t, "a small service", integrity{peaks: []uint64{100 << 20}}.violations(), "")
	wantOnly(t, "a large service", integrity{peaks: []uint64{100 << 20, 600 << 20}}.violations(), boundedService)
}

// wantOnly fails unless what was found is one violation of the rule, or none if that is empty.
func wantOnly(t *testing.T, name string, found []string, rule string) {
	t.Helper()
	if rule == "" && found != nil || rule != "" && (len(found) != 1 || !strings.HasPrefix(found[0], rule)) {
		t.Errorf("%s: %q, want %q", name, found, rule)
	}
}
