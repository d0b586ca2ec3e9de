package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warmpool/warmpool/lease"
)

// leasePoll is how often forward asks whether its lease still runs.
const leasePoll = time.Second

type forwardCmd struct {
	leaseArg
	Ports   []string `arg:"" name:"port" help:"PORT, LOCAL:PORT, or :PORT for any free local port."`
	Address string   `default:"127.0.0.1" help:"Where to listen. Whoever can connect there reaches the lease's port, without a key."`
}

func (c *forwardCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	l := client.Lease(c.Lease)
	if _, err := l.Processes(ctx, false); err != nil {
		return err
	}
	listeners := map[net.Listener]int{}
	defer func() {
		for listener := range listeners {
			_ = listener.Close()
		}
	}()
	for _, ports := range c.Ports {
		local, remote, err := parsePorts(ports)
		if err != nil {
			return err
		}
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(c.Address, strconv.Itoa(local)))
		if err != nil {
			return err
		}
		listeners[listener] = remote
		if err := con.println(listener.Addr().String(), "->", strconv.Itoa(remote)); err != nil {
			return err
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return untilEnded(ctx, l) })
	for listener, port := range listeners {
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		group.Go(func() error {
			for {
				conn, err := listener.Accept()
				if err != nil {
					return err
				}
				go forward(ctx, con, conn.(*net.TCPConn), l, port)
			}
		})
	}
	return group.Wait()
}

func parsePorts(ports string) (local, remote int, err error) {
	localText, remoteText, both := strings.Cut(ports, ":")
	if !both {
		remoteText = localText
	}
	// A leading zero makes the empty text the port 0.
	from, fromErr := strconv.ParseUint("0"+localText, 10, 16)
	to, toErr := strconv.ParseUint(remoteText, 10, 16)
	if fromErr != nil || toErr != nil || to == 0 {
		return 0, 0, fmt.Errorf("%q is no port: write PORT or LOCAL:PORT, each between 1 and 65535", ports)
	}
	return int(from), int(to), nil
}

// untilEnded returns why the lease can no longer be used. It outlasts a service that is out of reach for as long as a command does.
func untilEnded(ctx context.Context, l *lease.Lease) error {
	const patience = time.Minute
	for reached := time.Now(); ; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(leasePoll):
		}
		// A tenant at its memory limit may be refused the list, while its lease lives on.
		switch _, err := l.Processes(ctx, false); {
		case err == nil, errors.Is(err, lease.ErrBusy), errors.Is(err, lease.ErrTooLarge):
			reached = time.Now()
		case !errors.Is(err, lease.ErrUnavailable), time.Since(reached) > patience:
			return err
		}
	}
}

// forward joins one local connection to the lease's port. A break in the lease is a reset here, never an end.
func forward(ctx context.Context, con *console, local *net.TCPConn, l *lease.Lease, port int) {
	defer local.Close()
	remote, err := l.Dial(ctx, port)
	if err != nil {
		con.say("%s", err)
		_ = local.SetLinger(0)
		return
	}
	defer remote.Close()
	const buffer = 128 << 10
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		_, _ = io.CopyBuffer(remote, struct{ io.Reader }{local}, make([]byte, buffer))
		_ = remote.CloseWrite()
	}()
	if _, err := io.CopyBuffer(struct{ io.Writer }{local}, remote, make([]byte, buffer)); err != nil {
		_ = local.SetLinger(0)
		return
	}
	_ = local.CloseWrite()
	<-sent
}
