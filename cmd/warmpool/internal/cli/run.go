package cli

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

type runCmd struct {
	Explain bool `help:"Afterwards, show the reset, the seven proofs and the timings on standard error."`
	hostFlags
	termFlags
	commandFlags
}

func (*runCmd) passesStatus() {}

func (c *runCmd) Run(ctx context.Context, con *console) (err error) {
	// Neither a closed pipe or terminal nor a second Ctrl-C may end us before the lease.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE, syscall.SIGINT, syscall.SIGTERM)
	ctx, stop := untilSignal(ctx, syscall.SIGHUP)
	defer stop()

	request, err := c.request(con)
	if err != nil {
		return err
	}
	if _, err := c.command(); err != nil {
		return err
	}
	var timings page
	timings.heading("Timings")
	began := time.Now()
	client, err := lease.New(lease.Config{})
	if errors.Is(err, lease.ErrNoService) || c.wantsOwnPool() {
		var closePool func() error
		if client, closePool, err = c.embed(ctx, con, c.Template); err != nil {
			return err
		}
		defer func() { con.warn(closePool()) }()
		timings.timing("start", time.Since(began), "a pool for this command alone, which `warmpool serve` would keep warm")
	}
	if err != nil {
		return err
	}

	began = time.Now()
	l, err := client.Acquire(ctx, request)
	if err != nil {
		return err
	}
	timings.timing("acquire", time.Since(began), map[bool]string{true: "an instance was ready", false: "none was ready"}[l.Info().Warm])
	began = time.Now()
	err = c.runIn(ctx, con, l)
	timings.timing("command", time.Since(began), "")
	if err != nil {
		sayDenials(ctx, con, l)
	}

	began = time.Now()
	con.warn(l.Close())
	if c.Explain && ctx.Err() == nil {
		if explainErr := explainReset(ctx, con, client, l, began, &timings); explainErr != nil {
			return explainErr
		}
	}
	return cmp.Or(lostWrites(l.Info()), err)
}

// wantsOwnPool reports whether the flags describe a pool, which a service that is running would ignore.
// WARMPOOL_CONFIG alone does not: it may be what that service was started from.
func (f *hostFlags) wantsOwnPool() bool {
	return f.Driver != "" || f.Config != os.Getenv("WARMPOOL_CONFIG")
}

// explainReset waits for the receipt of a lease that was released at that time, and shows it.
func explainReset(ctx context.Context, con *console, client *lease.Client, l *lease.Lease, released time.Time, timings *page) error {
	reply, err := client.Leases.GetReceipt(ctx, &api.GetReceiptRequest{Lease: l.ID()})
	if err != nil {
		return err
	}
	timings.timing("release", time.Since(released), "until the reset was proved and the receipt signed")
	r, err := decodeReceipt(reply.Receipt)
	if err != nil {
		return err
	}
	var account page
	account.text.WriteString("\n")
	account.cleanup(r)
	return errors.Join(account.print(con.stderr), timings.print(con.stderr))
}

// sayDenials gives the likely cause of a failure, which the user cannot ask for without the lease's ID.
func sayDenials(ctx context.Context, con *console, l *lease.Lease) {
	const shown = 5
	reply, _ := l.Denials(ctx) // The command's own failure is what is reported.
	denials := reply.GetDenials()
	for _, denial := range denials[max(0, len(denials)-shown):] {
		con.say("egress denied: %s: %s", denial.GetTarget(), denial.GetDetail())
	}
}
