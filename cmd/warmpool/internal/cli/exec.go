package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/lease"
)

// signalGrace is how long a command has to end after SIGTERM or SIGHUP, before it is killed.
const signalGrace = 10 * time.Second

// commandFlags describe the command that run and exec start.
type commandFlags struct {
	Interactive bool          `short:"i" help:"Pass standard input on."`
	TTY         bool          `name:"tty" help:"Run the command on a terminal."`
	Env         []string      `short:"e" sep:"none" placeholder:"K=V" help:"A variable. May be repeated."`
	User        string        `short:"u" placeholder:"USER" help:"A name or ID, optionally with :group. By default, the image's."`
	Dir         string        `short:"w" name:"workdir" placeholder:"DIR" help:"The working directory. By default, the image's."`
	Timeout     time.Duration `placeholder:"D" help:"Kill the command and all its descendants after this long, and exit 124."`
	Args        []string      `arg:"" name:"command" passthrough:"partial" help:"The program and its arguments."`
}

func (f *commandFlags) command() (lease.Command, error) {
	args := f.Args
	if len(args) > 0 && args[0] == "--" {
		args = args[1:]
	}
	if len(args) == 0 {
		return lease.Command{}, errors.New("name a command after --")
	}
	env, err := pairs("-e", f.Env)
	command := lease.Command{Args: args, Env: env, User: f.User, Dir: f.Dir, Timeout: f.Timeout}
	if f.TTY {
		command.Terminal = &lease.Terminal{}
	}
	return command, err
}

// runIn runs the command on this process's streams, and returns its status as an exitStatus.
func (f *commandFlags) runIn(ctx context.Context, con *console, l *lease.Lease) error {
	return f.runAs(ctx, con, l, "")
}

func (f *commandFlags) runAs(ctx context.Context, con *console, l *lease.Lease, id string) error {
	command, err := f.command()
	if err != nil {
		return err
	}
	if command.ID = id; id == "" {
		command.ID = strings.ToLower(rand.Text()[:16])
	}
	process := l.Process(command.ID)
	command.Stdout, command.Stderr = con.stdout, con.stderr
	if f.Interactive {
		command.Stdin = con.stdin
	}
	ctx, stop := passSignals(ctx, process)
	defer stop()
	restore := func() {}
	if f.TTY {
		*command.Terminal = con.terminalSize()
		if restore, err = con.shareTerminal(ctx, process, f.Interactive); err != nil {
			return err
		}
	}
	exit, err := l.Exec(ctx, command)
	restore()
	if received, ok := interrupted(ctx); ok && err != nil {
		return exitStatus(128 + received)
	}
	return con.statusOf(exit, err)
}

// passSignals sends this process's first signal to the command. The context,
// whose end kills the command, ends at a second one or when the grace is over.
func passSignals(parent context.Context, process *lease.Process) (context.Context, func()) {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	if !signal.Ignored(syscall.SIGHUP) { // As nohup leaves it.
		signal.Notify(signals, syscall.SIGHUP)
	}
	// A closed pipe must be an error, so that the command is not left running.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(parent))
	if parent.Err() != nil {
		cancel(context.Cause(parent))
	}
	go func() {
		var received syscall.Signal
		select {
		case first := <-signals:
			received, _ = first.(syscall.Signal)
		case <-ctx.Done():
			return
		}
		var overdue <-chan time.Time
		if received == syscall.SIGTERM || received == syscall.SIGHUP {
			overdue = time.After(signalGrace)
		}
		go func() {
			if err := process.Signal(ctx, unix.SignalName(received)); err != nil && !errors.Is(err, lease.ErrProcessEnded) {
				cancel(signalError{received})
			}
		}()
		select {
		case <-signals:
		case <-overdue:
		case <-ctx.Done():
		}
		cancel(signalError{received})
	}()
	return ctx, func() {
		signal.Stop(signals)
		cancel(nil)
	}
}

// statusOf turns a command's end into this process's, and says what a status alone would not.
func (c *console) statusOf(exit lease.Exit, err error) error {
	switch {
	case errors.Is(err, syscall.EPIPE) && !errors.Is(err, lease.ErrUnavailable):
		return exitStatus(128 + syscall.SIGPIPE)
	case err != nil:
		return err
	case exit.Reason != lease.Exited && exit.Signal != "SIGINT" && exit.Signal != "SIGPIPE":
		c.say("%s", exit)
	}
	if exit.Code == 0 {
		return nil
	}
	return exitStatus(exit.Code)
}

type execCmd struct {
	leaseArg
	Detach   bool   `short:"d" help:"Start the command in the background, and print its ID."`
	ID       string `name:"id" help:"The command's ID. Repeating the command with the same one does not run it again."`
	ShortTTY bool   `short:"t" name:"t" hidden:""`
	commandFlags
}

func (*execCmd) passesStatus() {}

func (c *execCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	c.TTY = c.TTY || c.ShortTTY
	l := client.Lease(c.Lease)
	if !c.Detach {
		return c.runAs(ctx, con, l, c.ID)
	}
	command, err := c.command()
	if err != nil {
		return err
	}
	if command.ID = c.ID; c.Interactive {
		command.Stdin = lease.OpenStdin
	}
	process, err := l.Start(ctx, command)
	if unborn, ok := errors.AsType[*lease.StartError](err); ok {
		return con.statusOf(unborn.Exit, nil)
	} else if err != nil {
		return err
	}
	return con.println(process.ID())
}
