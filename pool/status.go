package pool

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/warmpool/warmpool/pool/sizing"
)

// Status is the whole pool at one moment. It names tenants and host paths, so it is the operator's.
type Status struct {
	Host sizing.Host
	// Memory is the sum of all instances' caps, in bytes.
	Memory int64
	// Templates are sorted by name.
	Templates []TemplateStatus
}

// TemplateStatus is one template.
type TemplateStatus struct {
	Template
	// Version is the one that is handed out. It is empty for a template that
	// was removed, which is listed until its last lease has ended.
	Version string
	// NextVersion is set during a roll.
	NextVersion string
	// Failure is why Version fails to start, and NextFailure why NextVersion does. Nil means that it does not.
	Failure, NextFailure *Failure
	// Warmed is whether the template has reached warm.min once.
	Warmed bool
	// Target is how many instances the pool means to have in all, Spare how
	// many of them free for anyone, and Why the reason, in a sentence.
	Target, Spare int
	Why           string
	Measured      sizing.Measured
	Waiters       int
	// IdleSeconds sums the time that instances have spent ready.
	IdleSeconds float64
	// Instances are sorted by ID.
	Instances []InstanceStatus
}

// Count is the number of instances in a state.
func (t TemplateStatus) Count(state State) (n int) {
	for _, instance := range t.Instances {
		if instance.State == state {
			n++
		}
	}
	return n
}

// Failure is a run of failed starts.
type Failure struct {
	Cause   string
	Count   int
	RetryAt time.Time
}

// InstanceStatus is one instance.
type InstanceStatus struct {
	ID, Version string
	State       State
	Since       time.Time
	// Incarnation and PID name the VMM process. They are zero until a restore has got as far as its proofs.
	Incarnation string
	PID         int
	// Tenant and Subject hold the instance, or are the only ones who may take it.
	Tenant, Subject string
}

// Status describes every template and instance.
func (p *Pool[I]) Status() Status {
	p.mu.Lock()
	status := Status{Host: p.host, Memory: p.memory, Templates: make([]TemplateStatus, len(p.groups))}
	byGroup := make(map[*group[I]]*TemplateStatus, len(p.groups))
	for i, g := range p.groups {
		status.Templates[i] = g.status()
		byGroup[g] = &status.Templates[i]
	}
	rows := p.table.all()
	p.mu.Unlock()

	for r := range rows {
		t := byGroup[r.version.group]
		t.Instances = append(t.Instances, InstanceStatus{
			ID: r.id, Version: r.version.info.Version, State: r.state, Since: r.since,
			Incarnation: r.incarnation, PID: r.pid, Tenant: r.holder.tenant, Subject: r.holder.subject,
		})
	}
	slices.SortFunc(status.Templates, func(a, b TemplateStatus) int { return cmp.Compare(a.Name, b.Name) })
	return status
}

func (g *group[I]) status() TemplateStatus {
	now := g.pool.clock.Now()
	g.countIdle(now)
	t := TemplateStatus{
		Template: g.Template, Warmed: g.warmed, Waiters: g.queue.len, IdleSeconds: g.idle, Measured: g.sizer.Measured(now),
	}
	if g.serving == nil {
		t.Why = "The template is no longer served; its instances go as their leases end."
		return t
	}
	t.Version, t.Failure = g.serving.info.Version, g.serving.status()
	if g.next != nil {
		t.NextVersion, t.NextFailure = g.next.info.Version, g.next.status()
	}
	t.Target, t.Spare, t.Why = g.target.Total, g.target.Spare, g.target.Why(t.Measured)
	if g.size() < t.Target && g.room() == 0 {
		t.Why += fmt.Sprintf(" The host's memory (%s for instances) holds it at %d.", bytesOf(g.pool.host.Memory), g.size())
	}
	return t
}

func (v *version[I]) status() *Failure {
	if v.failure == nil {
		return nil
	}
	return &Failure{Cause: v.failure.Error(), Count: v.failures, RetryAt: v.retryAt}
}
