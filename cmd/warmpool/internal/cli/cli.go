// Package cli is the command line. A command is a struct of flags with a Run
// method, in a file of its own and named in commands.go. Results go to
// standard output and our own words to standard error.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"reflect"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"github.com/warmpool/warmpool/lease/units"
)

// The exit statuses that are our own. Those from 124 up follow timeout(1) and Docker.
const (
	exitFailed     = 1
	exitUsage      = 2
	exitTimeout    = 124
	exitOwnFailure = 125
)

// exitStatus is an error that ends the process with that status, and prints nothing.
type exitStatus int //nolint:errname // It reads as what it does: return exitStatus(7).

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// statusPasser is a command that exits with a guest command's status. Its own
// failures, bad usage included, exit with exitOwnFailure to be told apart.
type statusPasser interface{ passesStatus() }

// Main runs one command and returns the process's exit status.
func Main(args []string) int {
	ctx, stop := untilSignal(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	con := &console{stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr}
	if len(args) == 0 || args[0] == "help" {
		args = append(args[min(1, len(args)):], "--help")
	}
	parser := kong.Must(grammarFor(args[0]),
		kong.Name("warmpool"),
		kong.Description("Lease warm microVMs, with proof that each is clean."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true, WrapUpperBound: 100}),
		kong.KindMapper(reflect.String, verbatim(func(text string) (string, error) { return text, nil })),
		kong.TypeMapper(reflect.TypeFor[time.Duration](), verbatim(units.ParseDuration)),
		kong.Vars{"version": version()},
		kong.BindFor(ctx), kong.Bind(con), kong.BindSingletonProvider(con.client))

	parsed, err := parser.Parse(args)
	if usage, ok := errors.AsType[*kong.ParseError](err); ok {
		con.say("%s (see `%s --help`)", usage, strings.TrimSpace("warmpool "+commandPath(usage.Context)))
		return failureStatus(usage.Context, exitUsage)
	}
	if err == nil {
		err = parsed.Run()
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if err == nil {
		return 0
	}
	if signal, ok := interrupted(ctx); ok {
		return 128 + int(signal)
	}
	con.say("%s", err)
	return failureStatus(parsed, exitFailed)
}

// grammarFor returns the one command that a word names, or else all. Reading
// every command's flags would cost each start some milliseconds.
func grammarFor(word string) any {
	for _, field := range reflect.VisibleFields(reflect.TypeFor[commands]()) {
		if field.IsExported() && strings.ToLower(field.Name) == word {
			return reflect.New(reflect.StructOf([]reflect.StructField{field})).Interface()
		}
	}
	return &commands{}
}

// verbatim decodes an argument's exact bytes, where kong would pass them through JSON.
func verbatim[T any](parse func(string) (T, error)) kong.MapperFunc {
	return func(ctx *kong.DecodeContext, target reflect.Value) error {
		token, err := ctx.Scan.PopValue(target.Type().Name())
		if err != nil {
			return err
		}
		value, err := parse(fmt.Sprint(token.Value))
		target.Set(reflect.ValueOf(value).Convert(target.Type()))
		return err
	}
}

func selected(parsed *kong.Context) *kong.Node {
	if parsed == nil {
		return nil
	}
	return parsed.Selected()
}

func commandPath(parsed *kong.Context) string {
	var path string
	for node := selected(parsed); node != nil && node.Type == kong.CommandNode; node = node.Parent {
		path = node.Name + " " + path
	}
	return path
}

func failureStatus(parsed *kong.Context, usual int) int {
	if node := selected(parsed); node != nil {
		if _, ok := reflect.TypeAssert[statusPasser](node.Target.Addr()); ok {
			return exitOwnFailure
		}
	}
	return usual
}

type signalError struct{ signal syscall.Signal }

func (e signalError) Error() string { return e.signal.String() }

// untilSignal returns a context that one of these signals ends. A second signal ends the process.
func untilSignal(ctx context.Context, endings ...os.Signal) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	signals := make(chan os.Signal, 1)
	for _, ending := range endings {
		if ending != syscall.SIGHUP || !signal.Ignored(ending) { // as under nohup
			signal.Notify(signals, ending)
		}
	}
	go func() {
		defer signal.Stop(signals)
		select {
		case received := <-signals:
			cancel(signalError{received.(syscall.Signal)})
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// interrupted returns the signal that ended a command's context, if one did.
func interrupted(ctx context.Context) (syscall.Signal, bool) {
	cause, ok := errors.AsType[signalError](context.Cause(ctx))
	return cause.signal, ok
}
