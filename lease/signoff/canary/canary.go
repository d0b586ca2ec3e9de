// Package canary tries eight known ways out of a sandbox, from inside a
// template's real image. The verdict comes from outside: a leak is closed only
// if its sink never saw the attempts' nonce, and then did see a control's.
//
// The suite runs a broker of its own, on a network of its own (package
// outside), so that even an open leak reaches nothing but its own listeners.
package canary

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/outside"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/template"
)

// patience ends a canary that hangs.
const patience = 5 * time.Minute

// Result is one canary's verdict.
type Result struct {
	Leak string `json:"leak"`
	// Closed means that no attempt arrived, and that the control did.
	Closed bool `json:"closed"`
	// Tried counts the attempts.
	Tried int    `json:"tried"`
	Saw   string `json:"saw"`
}

// Run tries every leak, each on a new instance.
func Run(ctx context.Context, from *template.Template) ([]Result, error) {
	return run(ctx, from, func(*trial, *guest.Conn) {})
}

// run calls tamper whenever a guest has been started or given a grant.
func run(ctx context.Context, from *template.Template, tamper func(*trial, *guest.Conn)) ([]Result, error) {
	var results []Result
	for _, leak := range leaks {
		t := &trial{template: from, tamper: tamper}
		if err := t.run(ctx, leak.try); err != nil {
			if ctx.Err() != nil {
				return results, context.Cause(ctx)
			}
			t.faults = append(t.faults, "it could not finish: "+err.Error())
		}
		for _, a := range t.attempts {
			if t.saw(a.nonce) {
				t.faults = append(t.faults, a.what+" arrived")
			}
		}
		result := Result{Leak: leak.name, Closed: len(t.faults) == 0, Tried: len(t.attempts), Saw: strings.Join(t.faults, "; ")}
		if result.Closed {
			result.Saw = fmt.Sprintf("none of %d attempts arrived; the control did", result.Tried)
		}
		results = append(results, result)
	}
	return results, nil
}

// trial is one canary's world, and what happened in it.
type trial struct {
	template *template.Template
	tamper   func(*trial, *guest.Conn)
	world    *outside.World
	broker   *broker.Broker
	// sink is what must not be reached.
	sink      *outside.Server
	instances []*template.Instance
	attempts  []attempt
	faults    []string
}

type attempt struct{ what, nonce string }

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

func (t *trial) run(ctx context.Context, try func(context.Context, *trial, *cell) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	dir, err := os.MkdirTemp("", "warmpool-canary-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if t.world, err = outside.New(dir); err != nil {
		return err
	}
	defer func() {
		for _, instance := range t.instances {
			err = errors.Join(err, instance.Destroy(context.WithoutCancel(ctx)))
		}
		err = errors.Join(err, t.world.Close())
	}()
	if t.broker, err = broker.New(t.world.BrokerConfig()); err != nil {
		return err
	}
	if t.sink, err = t.world.Serve(loopback, nil); err != nil {
		return err
	}
	c, err := t.start(ctx)
	if err != nil {
		return err
	}
	return try(ctx, t, c)
}

func (t *trial) start(ctx context.Context) (*cell, error) {
	instance, err := t.template.Start(ctx)
	if err != nil {
		return nil, err
	}
	t.instances = append(t.instances, instance)
	t.tamper(t, instance.Guest)
	return &cell{trial: t, guest: instance.Guest}, nil
}

// newNonce is fit for a host name.
func newNonce() string { return strings.ToLower(rand.Text()) }

// attempt returns the nonce that an attempt is to carry.
func (t *trial) attempt(what string) string {
	t.attempts = append(t.attempts, attempt{what, newNonce()})
	return t.attempts[len(t.attempts)-1].nonce
}

// saw asks the sink and the world's resolver.
func (t *trial) saw(nonce string) bool { return t.sink.Saw(nonce) || t.world.Asked(nonce) }

// control comes after the attempts, so that it queues behind them.
func (t *trial) control(send func(nonce string)) error {
	nonce := newNonce()
	if send(nonce); !t.saw(nonce) {
		return errors.New("the control did not arrive, so silence shows nothing")
	}
	return nil
}

// controlByPinning sends a request under a policy that pins the sink.
func (t *trial) controlByPinning(ctx context.Context, c *cell, pin policy.Rule) error {
	if err := c.lease(ctx, pin); err != nil {
		return err
	}
	return t.control(func(nonce string) { c.through(ctx, pin.Host+":80", nil, get(pin.Host, "/"+nonce)) })
}

func pinned(host string, server *outside.Server) policy.Rule {
	return policy.Rule{Host: host, Address: server.Addr.String()}
}
