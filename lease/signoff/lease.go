package signoff

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/pool/guest/drill"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/reset"
	ladder "github.com/warmpool/warmpool/reset/drill"
)

const (
	// tenant is the tenant and the subject of every lease, so that each level is reached in place.
	tenant = "signoff"
	// drillHang detects a hang. Searching a large image under emulation takes minutes.
	drillHang = 15 * time.Minute
	// maxDrillOutput is far above what the drill says.
	maxDrillOutput = 1 << 20
)

// withInstance starts an instance that is in no pool, and destroys it after use.
func (s *session) withInstance(ctx context.Context, t *template.Template, use func(*ladder.Instance) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	instance, err := ladder.Start(ctx, reset.Config{Template: t, Prover: s.prover})
	if err != nil {
		return err
	}
	return errors.Join(use(instance), instance.Destroy(ctx))
}

// withLease is withInstance, for a trial that needs one lease and no reset.
func (s *session) withLease(ctx context.Context, use func(*lease) error) error {
	return s.withHostile(ctx, s.configured, nil, func(_ *ladder.Instance, h *hostile) error { return use(h.lease) })
}

// lease is begun as the service begins one: with a grant from the broker, and variables.
type lease struct {
	session  *session
	instance *template.Instance
	grant    *broker.Grant
	seed     drill.Seed
}

func newSeed() drill.Seed {
	seed := make(drill.Seed, wire.CanarySize)
	_, _ = rand.Read(seed)
	return seed
}

// begin starts a lease, whose grant must be revoked.
func (s *session) begin(ctx context.Context, instance *template.Instance, seed drill.Seed, env ...string) (*lease, error) {
	grant, err := s.broker.Open(instance.Guest, broker.Lease{ID: rand.Text(), Tenant: tenant, Subject: tenant, Template: s.Template.Name})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, drillHang)
	defer cancel()
	if err := instance.Begin(ctx, append(env, grant.Env()...)); err != nil {
		grant.Revoke()
		return nil, fmt.Errorf("begin a lease: %w", err)
	}
	return &lease{s, instance, grant, seed}, nil
}

// scribble is the least that a lease does.
func (l *lease) scribble(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, drillHang)
	defer cancel()
	return l.instance.Guest.Files("0").WriteFile(ctx, l.seed.Tag(), 0o600, bytes.NewReader(l.seed))
}

// drill uploads the drill and runs it as the cell's root. With names, there is one result for each, in their order.
func (l *lease) drill(ctx context.Context, verb drill.Verb, names ...string) ([]drill.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, drillHang)
	defer cancel()
	program, err := os.Open(l.session.Template.Agent)
	if err != nil {
		return nil, err
	}
	defer func() { _ = program.Close() }()
	if err := l.instance.Guest.Files("0").WriteFile(ctx, drill.Path, 0o700, program); err != nil {
		return nil, fmt.Errorf("upload the drill: %w", err)
	}
	var stdout, stderr output
	exit, err := l.instance.Guest.Run(ctx, wire.Exec{Argv: drill.Argv(verb, l.seed, names...), User: "0"}, &stdout, &stderr)
	if err != nil {
		return nil, fmt.Errorf("run the drill: %w", err)
	}
	if exit.Code != 0 {
		return nil, fmt.Errorf("the drill %s: %s", &exit, wire.Printable(string(bytes.TrimSpace(stderr))))
	}
	results, err := drill.Parse(string(stdout))
	if err != nil || names == nil {
		return results, err
	}
	ordered := make([]drill.Result, len(names))
	for i, name := range names {
		at := slices.IndexFunc(results, func(r drill.Result) bool { return r.Name == name })
		if at < 0 {
			return nil, fmt.Errorf("the drill said nothing of %s", name)
		}
		ordered[i] = results[at]
	}
	return ordered, nil
}

type output []byte

func (o *output) Write(p []byte) (int, error) {
	if len(*o)+len(p) > maxDrillOutput {
		return 0, errors.New("it printed more than a drill does")
	}
	*o = append(*o, p...)
	return len(p), nil
}
