package lease

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease/api"
)

// stdinChunk is the most input that one request carries, and so that is kept to repeat it.
const stdinChunk = 1 << 20

// follower streams one command, over as many connections as that takes.
type follower struct {
	process *Process
	// start is the command to start, until the service has said that it did.
	start   *api.Command
	streams Streams

	// name tells the service that a new connection replaces this follower's last.
	name     string
	attached bool
	exit     *api.Exit
	// events counts those of the current connection.
	events int
	fail   context.CancelCauseFunc
}

// errDropped is a connection that broke after it had worked, which earns a fresh run of retries.
var errDropped = errors.New("connection dropped")

func (f *follower) follow(ctx context.Context) (*api.Exit, error) {
	client := f.process.lease.client
	ctx, cancel := f.process.lease.during(ctx)
	defer cancel()
	ctx, f.fail = context.WithCancelCause(ctx)
	defer f.fail(nil)
	f.name = newID()

	err := errDropped
	for errors.Is(err, errDropped) {
		patience := briefly
		if f.attached {
			patience = client.reconnectFor
		}
		err = client.retry(ctx, patience, func() error { return f.connect(ctx) })
	}
	if failed, ok := errors.AsType[inputError](context.Cause(ctx)); ok && err != nil {
		return nil, failed
	}
	if f.attached && ErrUnavailable.Is(err) {
		err = &Error{Reason: api.ReasonUnavailable, cause: err, Message: fmt.Sprintf(
			"%v; command %s may still be running: attach to it from offset %d", err, f.process.id, *f.streams.Offset)}
	}
	return f.exit, err
}

func (f *follower) connect(ctx context.Context) (err error) {
	l := f.process.lease
	f.events = 0
	wasAttached, began := f.attached, time.Now()
	if f.start != nil {
		stream, opened := l.client.work.Exec(ctx, &api.ExecRequest{Lease: l.id, Command: f.start, Reader: f.name})
		err = receive(ctx, f, stream, opened, (*api.ExecResponse).GetEvent)
	} else {
		request := &api.AttachRequest{Lease: l.id, Id: f.process.id, Offset: f.streams.Offset, Reader: f.name}
		stream, opened := l.client.work.Attach(ctx, request)
		err = receive(ctx, f, stream, opened, (*api.AttachResponse).GetEvent)
	}
	// One that breaks right after its first event is a failure to back off from.
	worked := f.events > 1 || f.events == 1 && (!wasAttached || time.Since(began) > time.Second)
	if worked && ErrUnavailable.Is(err) {
		return errDropped
	}
	return err
}

func receive[T any](ctx context.Context, f *follower, stream *connect.ServerStreamForClient[T], err error, event func(*T) *api.Event) error {
	client := f.process.lease.client
	if err != nil {
		return client.explain(ctx, err)
	}
	defer stream.Close()
	for stream.Receive() {
		if err := f.handle(ctx, event(stream.Msg())); err != nil {
			return err
		}
	}
	if f.exit != nil {
		return nil
	}
	if stream.Err() == nil {
		return client.explain(ctx, io.ErrUnexpectedEOF)
	}
	return client.explain(ctx, stream.Err())
}

func (f *follower) handle(ctx context.Context, event *api.Event) error {
	defer recycle(event)
	f.events, f.start = f.events+1, nil
	if !f.attached {
		f.attached = true
		if f.streams.Stdin != nil && event.GetExit() == nil {
			go f.feed(ctx)
		}
	}
	output, name, w := event.GetStdout(), "stdout", f.streams.Stdout
	if len(output) == 0 {
		output, name, w = event.GetStderr(), "stderr", f.streams.Stderr
	}
	if len(output) > 0 && w != nil {
		if _, err := w.Write(output); err != nil {
			return fmt.Errorf("write the command's %s: %w", name, err)
		}
	}
	f.streams.Offset, f.exit = new(event.GetOffset()+uint64(len(output))), event.GetExit()
	return nil
}

// inputError is input that could not be delivered whole, which must not pass for its end.
type inputError struct{ error }

func (e inputError) Unwrap() error { return e.error }

// feed copies standard input. Each request says where its bytes belong, so a repeat adds nothing.
func (f *follower) feed(ctx context.Context) {
	client := f.process.lease.client
	buffer := make([]byte, stdinChunk)
	for offset, last := 0, false; !last && ctx.Err() == nil; {
		n, err := f.streams.Stdin.Read(buffer)
		if last = errors.Is(err, io.EOF); err != nil && !last {
			f.fail(inputError{fmt.Errorf("read the command's stdin: %w", err)})
			return
		}
		if n == 0 && !last {
			continue
		}
		query := url.Values{"writer": {f.name}, "offset": {strconv.Itoa(offset)}, "close": {strconv.FormatBool(last)}}
		err = client.retry(ctx, client.reconnectFor, func() error {
			request, err := f.process.lease.request(ctx, http.MethodPut,
				"/processes/"+url.PathEscape(f.process.id)+"/stdin", query, bytes.NewReader(buffer[:n]))
			if err != nil {
				return err
			}
			if err = client.sendOnly(request); err != nil {
				// The transport may still be reading the old one.
				buffer = bytes.Clone(buffer)
			}
			return err
		})
		if err != nil {
			// A command may end without reading its input; its stream tells how.
			if !errors.Is(err, ErrProcessEnded) && !isOver(err) {
				f.fail(inputError{fmt.Errorf("send the command's stdin: %w", err)})
			}
			return
		}
		offset += n
	}
}
