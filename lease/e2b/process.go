package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/work"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

func (f front) processes() handler {
	return methods{
		"Start":      streamed(f, (*sandbox).start),
		"Connect":    streamed(f, (*sandbox).attach),
		"List":       unary(f, (*sandbox).listProcesses),
		"SendInput":  unary(f, (*sandbox).sendInput, inputOptions),
		"CloseStdin": unary(f, (*sandbox).closeStdin),
		"SendSignal": unary(f, (*sandbox).sendSignal),
		"Update":     unary(f, (*sandbox).resize),
		"StreamInput": connect.NewClientStreamHandlerSimple(procedure, func(ctx context.Context, stream *connect.ClientStream[inputEvent]) (*empty, error) {
			return &empty{}, f.rpcError(ctx, sandboxOf(ctx).streamInput(ctx, stream))
		}, inputOptions),
	}.serve
}

type command struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

type terminal struct{ Size struct{ Cols, Rows uint32 } }

func (t *terminal) native() *api.Terminal {
	if t == nil {
		return nil
	}
	return &api.Terminal{Cols: t.Size.Cols, Rows: t.Size.Rows}
}

type startRequest struct {
	Process command
	Pty     *terminal
	Stdin   *bool
	Tag     string
}

type processID struct {
	PID int `json:"pid"`
}

// processRequest is any call on a running process.
type processRequest struct {
	Process processID
	Input   struct{ Stdin, Pty []byte }
	Signal  string
	Pty     *terminal
}

type inputEvent struct {
	Start, Data *processRequest
	Keepalive   *empty
}

type processEvent struct {
	Start     *processID        `json:"start,omitempty"`
	Data      map[string][]byte `json:"data,omitempty"`
	Keepalive *empty            `json:"keepalive,omitempty"`
	End       *processEnd       `json:"end,omitempty"`
}

type processEnd struct {
	ExitCode int32  `json:"exitCode"`
	Exited   bool   `json:"exited"`
	Status   string `json:"status"`
	Error    string `json:"error,omitempty"`
}

type processResponse struct {
	Event processEvent `json:"event"`
}

func (s *sandbox) start(ctx context.Context, request *startRequest, send func(*processResponse) error) error {
	if request.Tag != "" {
		return unsupported("a command's tag (use its PID)")
	}
	asked := request.Process
	spec, err := work.SpecOf(&api.Command{
		Args: append([]string{asked.Cmd}, asked.Args...), Env: asked.Envs, User: s.user, Terminal: request.Pty.native(),
		OpenStdin: request.Stdin == nil || *request.Stdin,
	}, false)
	if err != nil {
		return err
	}
	if spec.Dir, err = s.resolve(ctx, cmp.Or(asked.Cwd, ".")); err != nil {
		return err
	}
	// The call's deadline is the command's: the SDKs send no signal when it passes.
	if deadline, ok := ctx.Deadline(); ok {
		spec.Timeout = max(time.Until(deadline), time.Millisecond)
	}
	p, reader, err := s.space.Exec(ctx, spec, new(uint64), "")
	if err != nil {
		return err
	}
	defer reader.Close()
	if _, _, exit := p.State(); p.PID() == 0 && exit.GetReason() == api.ExitNotFound {
		return invalid("%s; the SDKs need an image with bash, such as builtin:e2b-base", exit.GetMessage())
	} else if p.PID() == 0 {
		return invalid("%s", exit.GetMessage())
	}
	return relay(ctx, p, reader, send)
}

// attach follows a process from now on.
func (s *sandbox) attach(ctx context.Context, request *processRequest, send func(*processResponse) error) error {
	p, err := s.process(request)
	if err != nil {
		return err
	}
	_, end, _ := p.State()
	reader, err := p.Follow(ctx, &end, "")
	if err != nil {
		return err
	}
	defer reader.Close()
	return relay(ctx, p, reader, send)
}

func relay(ctx context.Context, p *work.Process, reader *work.Reader, send func(*processResponse) error) error {
	tty := p.Spec().TTY
	err := send(&processResponse{processEvent{Start: &processID{p.PID()}}})
	for err == nil {
		var chunk work.Chunk
		if chunk, err = reader.Next(ctx, keepalive); err != nil {
			break
		}
		stream := "stdout"
		if tty {
			stream = "pty"
		} else if chunk.Stderr {
			stream = "stderr"
		}
		if len(chunk.Data) > 0 {
			err = send(&processResponse{processEvent{Data: map[string][]byte{stream: chunk.Data}}})
		} else if chunk.Exit == nil {
			err = send(&processResponse{processEvent{Keepalive: &empty{}}})
		}
		if err == nil && chunk.Exit != nil {
			return finish(chunk.Exit, send)
		}
	}
	return err
}

func finish(exit *work.Exit, send func(*processResponse) error) error {
	switch exit.GetReason() {
	case api.ExitLeaseEnded:
		return api.Errorf(api.ReasonLeaseEnded, "%s", exit.GetMessage())
	case api.ExitTimedOut:
		return connect.NewError(connect.CodeDeadlineExceeded, errors.New(exit.GetMessage()))
	}
	end := &processEnd{
		ExitCode: exit.GetCode(), Exited: exit.GetReason() == api.ExitExited,
		Status: cmp.Or(exit.GetMessage(), fmt.Sprint("exit status ", exit.GetCode())),
	}
	if end.ExitCode != 0 {
		end.Error = end.Status
	}
	return send(&processResponse{processEvent{End: end}})
}

func (s *sandbox) process(request *processRequest) (*work.Process, error) {
	for _, p := range s.space.Processes(false) {
		if p.PID() == request.Process.PID {
			return p, nil
		}
	}
	return nil, api.Errorf(api.ReasonProcessNotFound, "no command with the PID %d is running", request.Process.PID)
}

type processInfo struct {
	processID
	Config command `json:"config"`
}

func (s *sandbox) listProcesses(ctx context.Context, _ *empty) (*sent, error) {
	var items []json.RawMessage
	for _, p := range s.space.Processes(false) {
		item, err := s.encode(ctx, processInfo{processID{p.PID()}, commandOf(p.Spec())})
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return s.sendArray(`{"processes":`, items, "}"), nil
}

func commandOf(spec wire.Exec) command {
	c := command{Cmd: spec.Argv[0], Args: spec.Argv[1:], Cwd: spec.Dir, Envs: map[string]string{}}
	for _, variable := range spec.Env {
		name, value, _ := strings.Cut(variable, "=")
		c.Envs[name] = value
	}
	return c
}

func (s *sandbox) control(request *processRequest, act func(*work.Process) error) (*empty, error) {
	p, err := s.process(request)
	if err != nil {
		return nil, err
	}
	return &empty{}, act(p)
}

func (s *sandbox) sendInput(ctx context.Context, request *processRequest) (*empty, error) {
	return s.control(request, func(p *work.Process) error {
		return p.WriteStdin(ctx, work.Input{Data: append(request.Input.Stdin, request.Input.Pty...)})
	})
}

func (s *sandbox) streamInput(ctx context.Context, stream *connect.ClientStream[inputEvent]) error {
	var target processID
	for stream.Receive() {
		if event := stream.Msg(); event.Start != nil {
			target = event.Start.Process
		} else if event.Data != nil {
			event.Data.Process = target
			if _, err := s.sendInput(ctx, event.Data); err != nil {
				return err
			}
		}
		s.body.Return(math.MaxInt)
	}
	return stream.Err()
}

func (s *sandbox) closeStdin(ctx context.Context, request *processRequest) (*empty, error) {
	return s.control(request, func(p *work.Process) error { return p.WriteStdin(ctx, work.Input{Close: true}) })
}

// sendSignal answers a kill only when the process is gone.
func (s *sandbox) sendSignal(ctx context.Context, request *processRequest) (*empty, error) {
	signal := unix.SignalNum(strings.TrimPrefix(request.Signal, "SIGNAL_"))
	if signal == 0 {
		return nil, invalid("%.40q is no signal: name one, such as SIGNAL_SIGKILL", request.Signal)
	}
	return s.control(request, func(p *work.Process) error {
		if err := p.Signal(ctx, signal); err != nil || signal != syscall.SIGKILL {
			return err
		}
		select {
		case <-p.Done():
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

func (s *sandbox) resize(ctx context.Context, request *processRequest) (*empty, error) {
	cols, rows, err := work.SizeOf(request.Pty.native())
	if err != nil {
		return nil, err
	}
	return s.control(request, func(p *work.Process) error { return p.Resize(ctx, cols, rows) })
}
