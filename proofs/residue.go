package proofs

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// survey is the agent's report, made at some time between asked and answered.
type survey struct {
	*wire.Report
	asked, answered time.Time
}

func takeSurvey(ctx context.Context, conn *guest.Conn) (survey, error) {
	asked := time.Now()
	report, err := conn.Survey(ctx)
	return survey{report, asked, time.Now()}, err
}

func (r *round) sockets(_ context.Context, n *notes) {
	if r.replaced != nil {
		r.replaced.noteReaped(n)
	}
	if s, ok := r.surveyed(n); ok {
		r.noteFinding(n, "processes", s.Processes, "")
		r.noteFinding(n, "sockets", s.Sockets, driver.LevelSockets)
		r.noteFinding(n, "ipc", s.IPC, driver.LevelSockets)
	}
	if r.Instance.Template.Driver.Boundary == driver.BoundaryUserKernel && !r.Level.Covers(driver.LevelSockets) {
		n.guest("lingering", "nothing: gVisor lists only sockets that a process holds").
			kept("kept below the sockets rung: connections that were closed may linger")
	}
}

func (r *round) credentials(ctx context.Context, n *notes) {
	r.noteRefusals(ctx, n)
	if s, ok := r.surveyed(n); ok {
		r.noteEnv(n, s.Env)
		r.noteFinding(n, "keys", s.Keys, driver.LevelEnv)
	}
}

func (r *round) noteRefusals(ctx context.Context, n *notes) {
	o := n.host("tokens", "the last lease's token and grants, presented to the broker")
	broker := r.prover.config.Broker
	var names, honoured []string
	for _, credential := range r.Credentials {
		valid, err := broker.Honours(ctx, credential)
		if err != nil {
			o.erred(err)
			return
		}
		if names = append(names, credential.Name); valid {
			honoured = append(honoured, credential.Name)
		}
	}
	control, err := broker.Control(ctx)
	var valid bool
	if err == nil {
		valid, err = broker.Honours(ctx, control)
	}
	switch {
	case honoured != nil:
		o.fail("still honoured: %s", listed(honoured, len(honoured)))
	case err != nil:
		o.erred(err)
	case !valid:
		o.fail("the live control was refused too, so a refusal shows nothing")
	case names == nil:
		o.pass("there were none to try; a live control was honoured")
	default:
		o.pass("%s refused; a live control was honoured", listed(names, len(names)))
	}
}

// noteEnv names variables and never gives a value.
func (r *round) noteEnv(n *notes, env []string) {
	o := n.guest("environment", "the variables that a command would inherit, beside the template's")
	own := r.Instance.Template.Cell.Env
	unseen := make(map[string]bool, len(own))
	for _, variable := range own {
		unseen[variable] = true
	}
	foreign := map[string]bool{}
	var names, missing []string
	for _, variable := range env {
		if unseen[variable] {
			delete(unseen, variable)
			continue
		}
		name, _, named := strings.Cut(variable, "=")
		if !named {
			name = "(one without a name)"
		}
		names, foreign[name] = append(names, name), true
	}
	for variable := range unseen {
		if name, _, _ := strings.Cut(variable, "="); !foreign[name] {
			missing = append(missing, name)
		}
	}
	slices.Sort(missing)
	switch {
	case missing != nil:
		o.fail("the search missed its live control, the template's own %s", listed(missing, len(missing)))
	case names != nil:
		r.residue(o, driver.LevelEnv, listed(names, len(names)))
	default:
		o.pass("the template's %d and no other", len(own))
	}
}
