package node

import (
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/pool"
)

const (
	// downPatience is how long one template may keep a node whose others serve out of service. A
	// cause that lasts is likely to be on every node, and would take all the other templates with it.
	downPatience = 5 * time.Minute
	// downFailures is how many starts in a row must fail, so that one mishap does not count.
	downFailures = 3
)

// Down says why the node should get no callers although it has been Ready, or is empty. It names the
// templates that have served, and now can neither hand out an instance nor start one.
func (n *Node) Down() string {
	if n.service.Draining() {
		return "" // Refusal has the reason, and a node that is closing holds the lock.
	}
	n.reloading.Lock()
	defer n.reloading.Unlock()
	statuses, now := n.pool.Status().Templates, n.config.Clock.Now()
	var down []string
	var recent, anyServes bool
	for name, b := range n.builders {
		v := b.current.Load()
		switch {
		case v == nil:
			// A reload adds a template to every node at once, and its build must not stop them all.
		case v.built.Check() == nil && !slices.ContainsFunc(statuses, func(t pool.TemplateStatus) bool { return t.Name == name && stalled(t) }):
			b.downSince, anyServes = time.Time{}, true
		default:
			if b.downSince.IsZero() {
				b.downSince = now
			}
			down, recent = append(down, name), recent || now.Sub(b.downSince) < downPatience
		}
	}
	if len(down) == 0 || anyServes && !recent {
		return ""
	}
	slices.Sort(down)
	return "no instance can be started of " + strings.Join(down, ", ") + ": `warmpool status` says why"
}

// stalled leaves out a template that wants no instance: only a caller would make it try again.
func stalled(t pool.TemplateStatus) bool {
	return t.Failure != nil && t.Failure.Count >= downFailures && t.Count(pool.Ready) == 0 && t.Spare+t.Waiters > 0
}
