package faults

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
)

// What a client can see happen to a lease.
const (
	acquired = "acquired"
	ran      = "ran"
	renewed  = "renewed"
	ended    = "ended"
	// lost is the pool's word that a lease has ended, which a node that is cut off from everyone has yet to hear.
	lost = "lost"
)

// event took effect at one moment between its call and its return.
type event struct {
	kind, lease string
	// Only an acquire has these.
	tenant, key, instance string
	call, done            time.Duration
}

// rule is one of the pool's promises, as a state machine over the events that share a name.
type rule struct {
	name string
	// part names the machine for a lease's events, given its acquire. Empty leaves them out.
	part func(acquire event) string
	step func(state string, e event) (bool, string)
}

// capacity lets at most limit leases be held at once. The state lists them.
func capacity(limit int) func(string, event) (bool, string) {
	return func(state string, e event) (bool, string) {
		held := strings.Fields(state)
		switch e.kind {
		case acquired:
			held = append(held, e.lease)
			slices.Sort(held)
			return len(held) <= limit, strings.Join(held, " ")
		default:
			at := slices.Index(held, e.lease)
			if at < 0 {
				return false, state
			}
			return true, strings.Join(slices.Delete(held, at, at+1), " ")
		}
	}
}

var (
	oneLeasePerInstance = rule{"an instance has one lease at a time", func(a event) string { return a.instance }, capacity(1)}
	withinQuota         = rule{"a tenant stays within its quota", func(a event) string {
		if a.tenant != cappedTenant {
			return ""
		}
		return a.tenant
	}, capacity(quota)}
	oneLeasePerKey = rule{"a key gives one lease", func(a event) string { return a.tenant + "/" + a.key }, func(state string, e event) (bool, string) {
		if e.kind != acquired {
			return true, state
		}
		return state == "" || state == e.lease, e.lease
	}}
	neverRevived = rule{"a lease that has ended does nothing", func(a event) string { return a.lease }, func(state string, e event) (bool, string) {
		switch {
		case e.kind == ran:
			return state != ended, state
		case e.kind == renewed:
			return state == "", state
		case e.kind == ended || e.kind == lost && state == "":
			return true, e.kind
		default:
			return true, state
		}
	}}
)

// history is what the clients saw, and for each lease the span in which it held its instance.
type history struct {
	seen []event
	// endings has, for each lease, the earliest that it can have ended.
	endings map[string]time.Duration
}

// tenures has one acquire and one end for each lease. An end can take effect at any time after its earliest.
func (h history) tenures() (events []event) {
	const never = time.Duration(1 << 62)
	first := map[string]event{}
	for _, e := range h.seen {
		if known, ok := first[e.lease]; e.kind == acquired && (!ok || e.done < known.done) {
			first[e.lease] = e
		}
	}
	for _, id := range slices.Sorted(maps.Keys(first)) {
		if events = append(events, first[id]); h.endings[id] > 0 {
			events = append(events, event{kind: ended, lease: id, call: h.endings[id], done: never})
		}
	}
	return events
}

// violations names each rule that no order of the events can satisfy, with the events.
func (h history) violations() (found []string) {
	acquires := map[string]event{}
	for _, e := range h.seen {
		if e.kind == acquired {
			acquires[e.lease] = e
		}
	}
	tenures := h.tenures()
	for _, c := range []struct {
		rule
		events []event
	}{{oneLeasePerInstance, tenures}, {withinQuota, tenures}, {oneLeasePerKey, h.seen}, {neverRevived, h.seen}} {
		parts := map[string][]porcupine.Operation{}
		for _, e := range c.events {
			if part := c.part(acquires[e.lease]); part != "" {
				parts[part] = append(parts[part], porcupine.Operation{Input: e, Call: int64(e.call), Return: int64(e.done)})
			}
		}
		model := porcupine.Model{
			Init: func() any { return "" },
			Step: func(state, input, _ any) (bool, any) { return c.step(state.(string), input.(event)) },
		}
		for part, operations := range parts {
			if result := porcupine.CheckOperationsTimeout(model, operations, time.Minute); result != porcupine.Ok {
				found = append(found, fmt.Sprintf("%s: %s for %s: %.3000s", c.name, result, part, fmt.Sprint(operations)))
			}
		}
	}
	return found
}

func TestTheCheckerCatchesEachKindOfBadHistory(t *testing.T) {
	acquire := func(lease, tenant, key, instance string, at time.Duration) event {
		return event{kind: acquired, lease: lease, tenant: tenant, key: key, instance: instance, call: at, done: at + 1}
	}
	at := func(kind string, at time.Duration) event {
		return event{kind: kind, lease: "1", call: at, done: at + 1}
	}
	first := acquire("1", openTenant, "k", "vm", 10)
	var crowd []event
	for i := range quota + 1 {
		name := fmt.Sprint(i)
		crowd = append(crowd, acquire(name, cappedTenant, name, name, time.Duration(10*i+10)))
	}
	endsAt := func(at time.Duration) map[string]time.Duration { return map[string]time.Duration{"1": at} }
	second := acquire("2", openTenant, "other", "vm", 30)
	for name, c := range map[string]struct {
		history
		breaks string
	}{
		"reuse after the end":        {history{[]event{first, second}, endsAt(20)}, ""},
		"a double lease":             {history{[]event{first, second}, endsAt(40)}, oneLeasePerInstance.name},
		"a full quota, freed":        {history{crowd, endsAt(25)}, ""},
		"one lease too many":         {history{crowd, endsAt(1000)}, withinQuota.name},
		"a repeat":                   {history{seen: []event{first, acquire("1", openTenant, "k", "vm", 30)}}, ""},
		"two leases for a key":       {history{seen: []event{first, acquire("2", openTenant, "k", "other", 30)}}, oneLeasePerKey.name},
		"a command during the end":   {history{seen: []event{first, at(ended, 20), at(ran, 20)}}, ""},
		"a command after the end":    {history{seen: []event{first, at(ended, 20), at(ran, 30)}}, neverRevived.name},
		"a renewal of what was lost": {history{seen: []event{first, at(lost, 20), at(renewed, 30)}}, neverRevived.name},
	} {
		wantOnly(t, name, c.violations(), c.breaks)
	}
}
