package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync"
	"time"
)

const (
	commandTimeout = 30 * time.Second
	// retryAfter keeps a guest's requests from running a failing command without pause.
	retryAfter = time.Second
	// valuesKept is how many of a secret's values, the current one included, are kept out of responses.
	valuesKept = 4
)

// heldSecret is a lease's secret and its current value.
type heldSecret struct {
	Secret
	// fetching admits one run of the command, and guards stale and failure.
	fetching chan struct{}
	stale    time.Time
	failure  error

	mu sync.Mutex
	// values has the current one first. It is replaced, never changed.
	values    []string
	forgotten bool
}

func newHeldSecret(secret Secret) *heldSecret {
	held := &heldSecret{Secret: secret, fetching: make(chan struct{}, 1)}
	if held.Value = ""; secret.Value != "" {
		held.set(secret.Value)
	}
	return held
}

func (s *heldSecret) set(value string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.forgotten {
		s.values = rotated(s.values, value)
	}
}

// rotated is values with a new current one.
func rotated(values []string, value string) []string {
	if len(values) > 0 && values[0] == value {
		return values
	}
	return slices.Concat([]string{value}, values[:min(len(values), valuesKept-1)])
}

func (s *heldSecret) kept() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.values
}

func (s *heldSecret) forget() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values, s.forgotten = nil, true
}

// current returns the value to send, and after it some that were sent earlier.
func (s *heldSecret) current(ctx context.Context, lease *Lease) ([]string, error) {
	var err error
	if s.File != "" {
		err = s.readFile()
	} else if len(s.Command) > 0 {
		err = s.refresh(ctx, lease)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", refuse(ReasonSecret, "the host could not get secret %q", s.Name), err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.forgotten {
		return nil, errNoLease
	}
	return s.values, nil
}

func (s *heldSecret) readFile() error {
	file, err := os.Open(s.File)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(file, maxSecretValue+1))
	if err != nil {
		return err
	}
	return s.accept(text)
}

func (s *heldSecret) accept(text []byte) error {
	value, err := cleanValue(string(text))
	if err == nil {
		s.set(value)
	}
	return err
}

func (s *heldSecret) refresh(ctx context.Context, lease *Lease) error {
	select {
	case s.fetching <- struct{}{}:
		defer func() { <-s.fetching }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if time.Now().Before(s.stale) {
		return s.failure
	}
	// A guest that hangs up must not fail the run that its other requests wait for.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commandTimeout)
	defer cancel()
	command := exec.CommandContext(ctx, s.Command[0], s.Command[1:]...) //nolint:gosec // The operator's own.
	command.Env = append(os.Environ(), "WARMPOOL_LEASE="+lease.ID, "WARMPOOL_TENANT="+lease.Tenant,
		"WARMPOOL_SUBJECT="+lease.Subject, "WARMPOOL_TEMPLATE="+lease.Template, "WARMPOOL_SECRET_HOST="+s.Host)
	// Standard error is dropped, since it may hold the secret.
	var output boundedOutput
	command.Stdout, command.WaitDelay = &output, time.Second
	if s.failure = command.Run(); s.failure == nil || errors.Is(s.failure, exec.ErrWaitDelay) {
		s.failure = s.accept(output)
	}
	if s.stale = time.Now().Add(cmp.Or(s.Refresh, defaultRefresh)); s.failure != nil {
		s.stale = time.Now().Add(retryAfter)
	}
	return s.failure
}

// boundedOutput keeps enough to tell that a value is too long.
type boundedOutput []byte

func (b *boundedOutput) Write(p []byte) (int, error) {
	*b = append(*b, p[:min(len(p), maxSecretValue+1-len(*b))]...)
	return len(p), nil
}
