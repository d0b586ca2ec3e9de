package work

import (
	"context"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
)

const (
	// keepAlive is the longest that a stream stays silent, well within a proxy's patience.
	keepAlive = 20 * time.Second
	// linger is how long a stream's first event waits for a short command to end.
	linger = 5 * time.Millisecond
)

// prepare does all that can refuse a command before it starts.
func (s server) prepare(ctx context.Context, lease string, command *api.Command, hold bool) (*Space, Spec, error) {
	spec, err := SpecOf(command, hold)
	if err != nil {
		return nil, spec, err
	}
	space, err := s.open(ctx, lease)
	if err != nil {
		return nil, spec, err
	}
	return space, spec, replyOf(ctx).charge.Add(ctx, ReplyCost(spec.Argv))
}

// processRequest is any request that names a command.
type processRequest interface {
	GetLease() string
	GetId() string
}

func (s server) process(ctx context.Context, request processRequest) (*Process, error) {
	space, err := s.open(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	return space.Process(ctx, request.GetId())
}

func describeProcess(p *Process) *api.Process {
	spec := p.Spec()
	start, end, exit := p.State()
	return &api.Process{
		Id: p.ID, Pid: uint32(p.PID()), Args: spec.Argv, User: spec.User, Terminal: spec.TTY, OpenStdin: spec.Stdin || spec.TTY,
		StartedAt: timestamppb.New(p.StartedAt), Exit: exit, OutputStart: start, OutputEnd: end,
	}
}

func (s server) Exec(ctx context.Context, request *api.ExecRequest, stream *connect.ServerStream[api.ExecResponse]) error {
	space, spec, err := s.prepare(ctx, request.GetLease(), request.GetCommand(), true)
	if err != nil {
		return err
	}
	p, reader, err := space.Exec(ctx, spec, new(uint64), request.GetReader())
	if err != nil {
		return err
	}
	defer reader.Close()
	// A caller with input to send is waiting to hear that it may.
	if !request.GetCommand().GetOpenStdin() {
		select {
		case <-p.Done():
		case <-time.After(linger):
		}
	}
	return relay(ctx, p, reader, func(event *api.Event) error { return stream.Send(&api.ExecResponse{Event: event}) })
}

func (s server) Attach(ctx context.Context, request *api.AttachRequest, stream *connect.ServerStream[api.AttachResponse]) error {
	p, err := s.process(ctx, request)
	if err != nil {
		return err
	}
	if err := replyOf(ctx).charge.Add(ctx, ReplyCost(p.Spec().Argv)); err != nil {
		return err
	}
	reader, err := p.Follow(ctx, request.Offset, request.GetReader())
	if err != nil {
		return err
	}
	defer reader.Close()
	return relay(ctx, p, reader, func(event *api.Event) error { return stream.Send(&api.AttachResponse{Event: event}) })
}

// relay sends a command's events, up to its exit.
func relay(ctx context.Context, p *Process, reader *Reader, send func(*api.Event) error) error {
	reply := replyOf(ctx)
	described, patience := describeProcess(p), time.Duration(0)
	for {
		chunk, err := reader.Next(ctx, patience)
		if err != nil {
			return err
		}
		event := &api.Event{Process: described, Offset: chunk.Offset, Stdout: chunk.Data, Exit: chunk.Exit}
		if chunk.Stderr {
			event.Stdout, event.Stderr = nil, chunk.Data
		}
		reply.later = chunk.More || chunk.Exit != nil
		if err := send(event); err != nil || chunk.Exit != nil {
			return err
		}
		described, patience = nil, keepAlive
	}
}

func (s server) Start(ctx context.Context, request *api.StartRequest) (*api.StartResponse, error) {
	space, spec, err := s.prepare(ctx, request.GetLease(), request.GetCommand(), request.GetHoldOutput())
	if err != nil {
		return nil, err
	}
	p, err := space.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	return &api.StartResponse{Process: describeProcess(p)}, nil
}

func (s server) Wait(ctx context.Context, request *api.WaitRequest) (*api.WaitResponse, error) {
	p, err := s.process(ctx, request)
	if err != nil {
		return nil, err
	}
	select {
	case <-p.Done():
		return &api.WaitResponse{Process: describeProcess(p)}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s server) WriteStdin(ctx context.Context, request *api.WriteStdinRequest) (*api.WriteStdinResponse, error) {
	p, err := s.process(ctx, request)
	if err != nil {
		return nil, err
	}
	input := Input{Data: request.GetData(), Close: request.GetClose(), Offset: request.Offset, Writer: request.GetWriter()}
	return &api.WriteStdinResponse{}, p.WriteStdin(ctx, input)
}

func (s server) Signal(ctx context.Context, request *api.SignalRequest) (*api.SignalResponse, error) {
	signal, err := signalOf(request.GetSignal())
	if err != nil {
		return nil, err
	}
	p, err := s.process(ctx, request)
	if err != nil {
		return nil, err
	}
	return &api.SignalResponse{}, p.Signal(ctx, signal)
}

func (s server) Resize(ctx context.Context, request *api.ResizeRequest) (*api.ResizeResponse, error) {
	cols, rows, err := SizeOf(request.GetTerminal())
	if err != nil {
		return nil, err
	}
	p, err := s.process(ctx, request)
	if err != nil {
		return nil, err
	}
	return &api.ResizeResponse{}, p.Resize(ctx, cols, rows)
}

func (s server) ListProcesses(ctx context.Context, request *api.ListProcessesRequest) (*api.ListProcessesResponse, error) {
	space, err := s.open(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	response := &api.ListProcessesResponse{}
	for _, p := range space.Processes(request.GetAll()) {
		described := describeProcess(p)
		if err := replyOf(ctx).charge.Add(ctx, ReplyCost(described.GetArgs(), []string{described.GetUser(), described.GetExit().GetMessage()})); err != nil {
			return nil, err
		}
		response.Processes = append(response.Processes, described)
	}
	return response, nil
}
