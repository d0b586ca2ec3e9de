// Package guest is the host's side of a guest: the agent's calls. Whatever a
// guest returns is its own word, bounded in size here and in time by the
// caller's context. A guest that breaks the protocol loses its connection.
package guest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// A guest that opens connections past these limits waits, and only itself.
const (
	egressPerSecond = 2000
	egressBurst     = 2000
	// MaxHandlers is above the streams that can be open, since a handler may outlast a stream that the guest closed.
	MaxHandlers = 4 * wire.MaxStreams
)

// Conn is a session with one agent. It is safe for concurrent use.
type Conn struct {
	session *wire.Session
	served  chan struct{}
	egress  atomic.Pointer[EgressHandler]
	limiter *rate.Limiter
	// handling holds a token for each egress handler that runs.
	handling chan struct{}
	// oomKills is set where the host, not the guest, enforces the memory cap.
	oomKills func() (int, error)
	oom      wire.OOMBlame
}

// Options say how to connect.
type Options struct {
	// Interrupted is set when an earlier connection may have broken in mid-frame.
	Interrupted bool
	// OOMKills counts the guest's processes that the host killed for memory.
	OOMKills func() (int, error)
}

// Connect greets the agent at the other end of channel, which it then owns.
func Connect(ctx context.Context, channel io.ReadWriteCloser, options Options) (*Conn, error) {
	var nonce [wire.NonceSize]byte
	_, _ = rand.Read(nonce[:])
	stop := context.AfterFunc(ctx, func() { _ = channel.Close() })
	session, err := wire.Connect(channel, nonce, options.Interrupted)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = channel.Close()
		return nil, fmt.Errorf("greet the agent: %w", err)
	}
	c := &Conn{
		session: session, served: make(chan struct{}), oomKills: options.OOMKills,
		limiter: rate.NewLimiter(egressPerSecond, egressBurst), handling: make(chan struct{}, MaxHandlers),
	}
	go func() {
		defer close(c.served)
		_ = session.Serve(c.accept)
	}()
	return c, nil
}

// Done is closed when the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.session.Done() }

// Err is why the connection ended, or nil. It wraps wire.ErrProtocol when the guest sent garbage.
func (c *Conn) Err() error { return c.session.Err() }

// Close ends the connection and every call on it.
func (c *Conn) Close() error {
	c.session.Fail(wire.ErrClosed)
	<-c.served
	return nil
}

// call is a stream that ends with a context.
type call struct {
	*wire.Stream
	unwatch func() bool
}

func (c *Conn) open(ctx context.Context, request wire.Message) (call, error) {
	if ctx.Err() != nil {
		return call{}, context.Cause(ctx)
	}
	stream, err := c.session.Open(request)
	if err != nil {
		return call{}, err
	}
	return call{stream, context.AfterFunc(ctx, func() { stream.Abort(context.Cause(ctx)) })}, nil
}

func (c call) close() {
	c.unwatch()
	_ = c.Close()
}

// expect is Expect for a message that must come.
func (c call) expect(m wire.Message) error {
	err := c.Expect(m)
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (c *Conn) ask(ctx context.Context, request, reply wire.Message) error {
	call, err := c.open(ctx, request)
	if err != nil {
		return err
	}
	defer call.close()
	return call.expect(reply)
}

func (c *Conn) tell(ctx context.Context, request wire.Message) error {
	return c.ask(ctx, request, &wire.Done{})
}

// Prepare builds the cell unless it stands, and gives the guest an identity, entropy and the time.
func (c *Conn) Prepare(ctx context.Context, request wire.Prepare) error {
	request.Entropy = make([]byte, 64)
	_, _ = rand.Read(request.Entropy)
	request.Now = time.Now().UnixNano()
	return c.tell(ctx, &request)
}

// Begin sets the clock and adds a lease's variables. The agent keeps marker in memory until the env rung.
func (c *Conn) Begin(ctx context.Context, env []string, marker []byte) error {
	return c.tell(ctx, &wire.Begin{Env: env, Marker: marker, Now: time.Now().UnixNano()})
}

// Stop ends every process and relayed connection in the cell, and waits until they are gone.
func (c *Conn) Stop(ctx context.Context) error { return c.tell(ctx, &wire.Stop{}) }

// Baseline is Stop, after which surveys count what stands in the cell as the
// template's own. The agent refuses it once a lease has begun.
func (c *Conn) Baseline(ctx context.Context) error { return c.tell(ctx, &wire.Stop{Baseline: true}) }

// Rung carries out the guest's part of a rung.
func (c *Conn) Rung(ctx context.Context, rung wire.Rung) error { return c.tell(ctx, &rung) }

// Plant leaves a new canary in a file of the cell, on the scratch disk and in
// the guest kernel's caches, and returns it.
func (c *Conn) Plant(ctx context.Context) ([]byte, error) {
	seed, canary := make([]byte, wire.CanarySize), make([]byte, wire.CanarySize)
	_, _ = rand.Read(seed)
	wire.ExpandCanary(canary, seed)
	return canary, c.tell(ctx, &wire.Plant{Seed: seed})
}

// Survey has the agent search the cell. Connections made in the cell count as
// findings, so survey before a probe, not beside one.
func (c *Conn) Survey(ctx context.Context) (*wire.Report, error) {
	var report wire.Report
	if err := c.ask(ctx, &wire.Survey{}, &report); err != nil {
		return nil, err
	}
	for _, f := range []*wire.Finding{
		&report.Files, &report.Mounts, &report.Escapes, &report.Processes, &report.Sockets, &report.IPC, &report.Keys,
	} {
		f.Looked = wire.Printable(f.Looked)
		for i, seen := range f.Seen {
			f.Seen[i] = wire.Printable(seen)
		}
	}
	report.Hostname, report.BootID = wire.Printable(report.Hostname), wire.Printable(report.BootID)
	return &report, nil
}

// Echo sends and then receives that many bytes, which the agent does nothing with.
func (c *Conn) Echo(ctx context.Context, send, receive int64) error {
	call, err := c.open(ctx, &wire.Echo{Reply: receive})
	if err != nil {
		return err
	}
	defer call.close()
	zeros := make([]byte, min(send, wire.ChunkSize))
	for ; send > 0; send -= wire.ChunkSize {
		if _, err := call.Write(zeros[:min(send, wire.ChunkSize)]); err != nil {
			return err
		}
	}
	if err := call.CloseWrite(); err != nil {
		return err
	}
	for receive > 0 {
		frame, err := call.Recv()
		if err != nil {
			return err
		}
		receive -= int64(max(len(frame.Payload), 1))
	}
	return call.expect(&wire.Done{})
}
