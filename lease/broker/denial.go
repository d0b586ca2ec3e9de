package broker

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Reason is why the broker refused something.
type Reason string

// The reasons.
const (
	ReasonRevoked  Reason = "no_lease"
	ReasonHost     Reason = "host_not_allowed"
	ReasonPort     Reason = "port_not_allowed"
	ReasonAddress  Reason = "address_not_allowed"
	ReasonMethod   Reason = "method_not_allowed"
	ReasonPath     Reason = "path_not_allowed"
	ReasonUpload   Reason = "upload_limit"
	ReasonMismatch Reason = "name_mismatch"
	ReasonProtocol Reason = "protocol_not_allowed"
	ReasonSecret   Reason = "secret_withheld"
	ReasonIdentity Reason = "identity_refused"
	ReasonLimit    Reason = "limit_reached"
	// ReasonUnreachable is for what was allowed and failed.
	ReasonUnreachable Reason = "unreachable"
)

// denialsKept bounds a lease's log, as account.DenialBytes does. Half of each is
// for the first, so that a flood cannot push them out, and half for the latest.
const denialsKept = 256

// Denial is one refusal, and its repeats.
type Denial struct {
	// Time is that of the first.
	Time time.Time `json:"time"`
	// Target is what the guest asked for, in its own words but printable.
	Target string `json:"target"`
	Reason Reason `json:"reason"`
	Detail string `json:"detail"`
	Count  int    `json:"count"`
}

// refusal is a denial on its way to being recorded. The guest may read it.
type refusal struct {
	reason Reason
	detail string
}

func (r *refusal) Error() string { return r.detail }

func refuse(reason Reason, format string, args ...any) error {
	return &refusal{reason, fmt.Sprintf(format, args...)}
}

var errNoLease = refuse(ReasonRevoked, "no lease holds egress or credentials here")

// deny records err against target. Any error but a refusal may name the
// host's addresses, files or proxy, so only the operator's log gets its words.
func (g *Grant) deny(target string, err error) Denial {
	refused, ok := errors.AsType[*refusal](err)
	if !ok {
		refused = &refusal{ReasonUnreachable, describeFailure(err)}
	}
	denial := Denial{
		Time: time.Now(), Reason: refused.reason, Count: 1,
		// Cloned, so that the log does not hold on to a whole request.
		Target: strings.Clone(wire.Printable(target)), Detail: wire.Printable(refused.detail),
	}
	g.mu.Lock()
	g.denials.add(denial)
	g.mu.Unlock()
	// Every reset's probe is denied, which is no news.
	if g.inForce() {
		g.broker.denials.WithLabelValues(g.lease.Template, string(denial.Reason)).Inc()
		if g.logs.Allow() {
			g.broker.logger.Info("egress denied", "lease", g.lease.ID, "tenant", g.lease.Tenant,
				"target", denial.Target, "reason", denial.Reason, "cause", wire.Printable(err.Error()))
		}
	}
	return denial
}

// denialLog counts every denial, and keeps some.
type denialLog struct {
	kept  []Denial
	count int
	// sizes are what those kept take in a record. Those of a log that was resumed are missing until it grows.
	sizes []int
}

func (l *denialLog) add(denial Denial) {
	l.count++
	for i, d := range l.kept {
		if d.Target == denial.Target && d.Reason == denial.Reason && d.Detail == denial.Detail {
			l.kept[i].Count++
			return
		}
	}
	l.kept = append(l.kept, denial)
	for _, d := range l.kept[len(l.sizes):] {
		text, _ := json.Marshal(d) //nolint:errchkjson // Its time is the clock's.
		l.sizes = append(l.sizes, len(text))
	}
	first, total := 0, 0
	for _, size := range l.sizes {
		if total += size; first < denialsKept/2 && total <= account.DenialBytes/2 {
			first++
		}
	}
	for len(l.kept) > denialsKept || total > account.DenialBytes {
		total -= l.sizes[first]
		l.kept, l.sizes = slices.Delete(l.kept, first, first+1), slices.Delete(l.sizes, first, first+1)
	}
}

func (d Denial) message() string {
	return fmt.Sprintf("warmpool: %s: %s (%s)\n", d.Target, d.Detail, d.Reason)
}
