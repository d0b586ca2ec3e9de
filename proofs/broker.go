package proofs

import (
	"context"

	"github.com/warmpool/warmpool/pool/guest"
)

// ProbeHeader carries the nonce of the egress probe, an HTTP CONNECT that the
// cell sends to wire.GatewayAddr.
const ProbeHeader = "Warmpool-Probe"

// Credential is one thing that a lease could authenticate with.
type Credential struct {
	// Name is for the evidence, as in "token" or "grant github".
	Name string
	// Secret is whatever Broker.Honours needs in order to present it. It is never recorded.
	Secret string
}

// String keeps the secret out of logs.
func (c Credential) String() string { return c.Name }

// Broker is what the proofs need of the host's egress and credential broker.
// Every method is on the path of every reset.
type Broker interface {
	// Attach has the broker serve a guest's connections, unless it already
	// does. It must not alter the policy in force: the probe observes that.
	Attach(conn *guest.Conn)
	// Watch notes the denial of a request from conn whose ProbeHeader is
	// nonce, before the request is answered. Calling the result ends the
	// watch, and returns the reason that was recorded, if any was.
	Watch(conn *guest.Conn, nonce string) (denial func() (reason string, denied bool))
	// Honours presents a credential to the check that its holder would meet.
	Honours(ctx context.Context, credential Credential) (bool, error)
	// Control returns a credential that is valid now and belongs to no lease.
	Control(ctx context.Context) (Credential, error)
}
