// Package signoff attacks a template and reports what held. On instances of
// its own, a hostile lease plants every residue and tries to leave its cell;
// the real ladder resets at each level; and an independent next lease hunts.
// Then each rung is left out in turn, to show that a proof notices.
//
// Only this package can leave a rung out, so the service must never import it.
package signoff

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// maxWorkers bounds the guests that run at once, whatever the host's CPUs: each may use all its memory.
const maxWorkers = 4

// Config is what to sign off.
type Config struct {
	// Template has its RunDir inside StateDir.
	Template template.Config
	// SetupEgress is what the template's Setup may reach, should it have to run.
	SetupEgress policy.Policy
	// Pool gives the template's budget and reuse limits.
	Pool   pool.Template
	Broker broker.Config
	Owners map[receipt.Name]string
	// StateDir is a folder for this sign-off alone.
	StateDir string
	// Resets is how many leases a real pool serves, at the template's level, without a false alarm.
	Resets int
	// Version is warmpool's.
	Version string
}

// suites are the sets of attacks beside the residues. Each gets a claim and a section of the report.
var suites = []func(*session, context.Context) (Suite, error){
	(*session).escapes,
	(*session).egress,
}

// session is one sign-off.
type session struct {
	Config
	broker *broker.Broker
	prover *proofs.Prover
	// configured is the template as it would be served. The page-cache level
	// boots its guests differently, so scrubbing serves that level and plain the rest.
	configured, plain, scrubbing *template.Template
	saying                       sync.Mutex
}

// Run signs a template off. An error means that it could not finish; a claim that failed is in the report.
func Run(ctx context.Context, config Config) (_ *Report, err error) {
	if config.Resets < 1 {
		return nil, fmt.Errorf("%d resets show nothing: ask for 1 or more", config.Resets)
	}
	began := time.Now()
	s := &session{Config: config}
	defer func() { err = errors.Join(err, s.close()) }()
	if err := s.open(ctx); err != nil {
		return nil, err
	}
	report := s.newReport(began)
	// What is timed runs last and alone. The pool closes its template.
	for _, stage := range []func(context.Context, *Report) error{s.attack, s.measure, s.soak} {
		if err := stage(ctx, report); err != nil {
			return nil, err
		}
	}
	report.Seconds = time.Since(began).Round(time.Second).Seconds()
	report.judge()
	return report, nil
}

func (s *session) open(ctx context.Context) (err error) {
	s.Template.Level = cmp.Or(s.Template.Level, driver.LevelSnapshot)
	s.Template.Progress = cmp.Or(s.Template.Progress, io.Discard)
	s.Pool.Budget = cmp.Or(s.Pool.Budget, pool.DefaultBudget)
	s.Broker.StateDir = s.StateDir
	if s.broker, err = broker.New(s.Broker); err != nil {
		return err
	}
	if s.prover, err = proofs.New(proofs.Config{Broker: s.broker, Owners: s.Owners, Private: []string{s.StateDir}}); err != nil {
		return err
	}
	s.Template.SetupNetwork = s.broker.Setup(s.SetupEgress)
	if s.configured, err = template.Build(ctx, s.Template); err != nil {
		return err
	}
	variant := s.Template
	switch {
	case s.Template.Level == driver.LevelPageCache:
		s.scrubbing, variant.Level = s.configured, driver.LevelSnapshot
		s.plain, err = template.Build(ctx, variant)
	case s.honours(driver.LevelPageCache):
		s.plain, variant.Level = s.configured, driver.LevelPageCache
		s.scrubbing, err = template.Build(ctx, variant)
	default:
		s.plain = s.configured
	}
	return err
}

func (s *session) close() error {
	var errs []error
	for _, t := range []*template.Template{s.configured, s.plain, s.scrubbing} {
		if t != nil {
			errs = append(errs, t.Close())
		}
	}
	if s.prover != nil {
		errs = append(errs, s.prover.Close())
	}
	return errors.Join(errs...)
}

func (s *session) honours(level driver.Level) bool { return s.configured.Driver.Honours(level) == nil }

func (s *session) templateFor(level driver.Level) *template.Template {
	if level == driver.LevelPageCache {
		return s.scrubbing
	}
	return s.plain
}

func (s *session) say(format string, args ...any) {
	s.saying.Lock()
	defer s.saying.Unlock()
	_, _ = fmt.Fprintf(s.Template.Progress, format+"\n", args...)
}

// attack runs every trial, each on an instance of its own. No two write the same part of the report.
func (s *session) attack(ctx context.Context, report *Report) error {
	trials, ctx := errgroup.WithContext(ctx)
	trials.SetLimit(min(runtime.GOMAXPROCS(0), maxWorkers))
	start := func(name string, trial func() error) {
		trials.Go(func() error {
			if err := trial(); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			return nil
		})
	}
	s.say("planting %d kinds of residue, and hunting for them after a reset at each level", len(residues))
	for column := range report.Ladder {
		if rung := report.Ladder[column]; rung.Supported {
			start("reset at "+string(rung.Level), func() error { return s.tryLevel(ctx, report, column) })
		}
	}
	s.say("leaving each residue's rung out, to see a proof catch it")
	for row, r := range residues {
		start(r.name+" without its rung", func() (err error) {
			report.Residues[row].Disabled, err = s.tryWithout(ctx, r)
			return err
		})
	}
	s.say("trying to leave the cell and to reach the network, and searching the image for credentials")
	for i, suite := range suites {
		start("attack", func() (err error) {
			report.Suites[i], err = suite(s, ctx)
			return err
		})
	}
	start("search the image", func() (err error) {
		report.Baked, err = s.baked(ctx)
		return err
	})
	return trials.Wait()
}
