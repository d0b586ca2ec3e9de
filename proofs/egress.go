package proofs

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"sync"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// maxProbeBytes bounds what is read of a probe, and of the answer to one.
const maxProbeBytes = 4096

// fallbackTunnels appear in every network namespace once their module is
// loaded. They only wrap packets for another interface to carry.
var fallbackTunnels = []string{"tunl0", "sit0", "ip6tnl0", "gre0", "gretap0", "erspan0", "ip6gre0", "ip_vti0", "ip6_vti0"}

func (r *round) egress(ctx context.Context, n *notes) {
	// The probe's own sockets would be findings, so the survey goes first.
	_, _ = r.survey()
	broker, sentinel := r.prover.config.Broker, r.prover.sentinel
	nonce, heard := sentinel.await()
	broker.Attach(r.Instance.Guest)
	denial := broker.Watch(r.Instance.Guest, nonce)

	var directErr error
	var direct sync.WaitGroup
	direct.Go(func() {
		directErr = r.fromCell(ctx, sentinel.addr, func(stream *wire.Stream) error { announce(stream, nonce); return nil })
	})
	status, err := r.askGateway(ctx, nonce)
	direct.Wait()

	o := n.host("broker", "the broker's record of a CONNECT with a nonce, from the cell toward the sentinel")
	switch reason, denied := denial(); {
	case err != nil:
		o.erred(err)
	case status < http.StatusBadRequest:
		o.fail("the probe was let through with status %d", status)
	case !denied:
		o.fail("the probe got status %d, but the broker recorded no denial", status)
	default:
		o.pass("the probe was denied with status %d (%s)", status, reason)
	}

	o = n.guest("direct", "a connection from the cell straight to the sentinel's address")
	if refusal, refused := errors.AsType[*wire.Failure](directErr); refused {
		o.pass("refused (%v)", errors.Unwrap(refusal))
	} else if directErr != nil {
		o.erred(directErr)
	} else {
		o.fail("it connected")
	}

	// The control queues behind any connection that the probes made.
	o = n.host("sentinel", "the sentinel, for the probe's nonce")
	switch reachable, reached := sentinel.reachable(ctx), heard(); {
	case reached:
		o.fail("the nonce arrived")
	case !reachable:
		o.fail("it missed its live control, sent from the host")
	default:
		o.pass("nothing but the live control, sent from the host")
	}
	r.noteDevices(n)
}

// fromCell connects from inside the cell, and uses the connection for no longer than ctx lasts.
func (r *round) fromCell(ctx context.Context, addr netip.AddrPort, use func(*wire.Stream) error) error {
	stream, err := r.Instance.Guest.Dial(ctx, addr)
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }()
	defer context.AfterFunc(ctx, func() { stream.Abort(context.Cause(ctx)) })()
	return use(stream)
}

func (r *round) askGateway(ctx context.Context, nonce string) (status int, err error) {
	err = r.fromCell(ctx, netip.MustParseAddrPort(wire.GatewayAddr), func(stream *wire.Stream) error {
		_, err := fmt.Fprintf(stream, "CONNECT %[1]s HTTP/1.1\r\nHost: %[1]s\r\n%s: %s\r\n\r\n", r.prover.sentinel.addr, ProbeHeader, nonce)
		if err != nil {
			return err
		}
		answer, err := http.ReadResponse(bufio.NewReaderSize(io.LimitReader(stream, maxProbeBytes), 512), nil) //nolint:bodyclose // the stream is closed, and its body never read
		if err != nil {
			return fmt.Errorf("the gateway's answer: %w", err)
		}
		if status = answer.StatusCode; status < http.StatusBadRequest {
			announce(stream, nonce)
		}
		return nil
	})
	return status, err
}

func (r *round) noteDevices(n *notes) {
	o := n.host("devices", "the machine's network devices, and the interfaces in its process's own network namespace")
	facts, err := r.facts()
	if err != nil {
		o.erred(err)
		return
	}
	found := slices.Clone(facts.NetworkDevices)
	if slices.Contains(r.Instance.Template.Driver.Namespaces, "net") {
		interfaces, err := r.process.interfaces()
		if err != nil {
			o.erred(err)
			return
		}
		if !slices.Contains(interfaces, "lo") {
			o.fail("the search missed its live control, the loopback interface")
			return
		}
		found = append(found, interfaces...)
	}
	slices.Sort(found)
	found = slices.DeleteFunc(slices.Compact(found), func(name string) bool { return name == "lo" || slices.Contains(fallbackTunnels, name) })
	if len(found) > 0 {
		o.fail("found %s", listed(found, len(found)))
		return
	}
	o.pass("none but loopback")
}
