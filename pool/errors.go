package pool

import (
	"errors"
	"fmt"
	"time"
)

var (
	// ErrClosed is returned once the pool has been stopped.
	ErrClosed = errors.New("the pool is shutting down")
	// ErrUnknownTemplate is wrapped in an error that names the template.
	ErrUnknownTemplate = errors.New("unknown template")
	// ErrGivenUp is wrapped by a Clean that ends an instance for a cause that is not its template's.
	ErrGivenUp = errors.New("the instance was given up")
	// ErrReleased is returned by a second release of one claim.
	ErrReleased = errors.New("the claim was already released")
)

func unknownTemplate(name string) error { return fmt.Errorf("%w %q", ErrUnknownTemplate, name) }

// ExhaustedError says that no instance became ready while an acquire waited.
type ExhaustedError struct {
	Template string
	Waited   time.Duration
	// Obstacle says what stood in the way, in words that a tenant may read.
	Obstacle string
	// RetryAfter is when an instance is likely to be free.
	RetryAfter time.Duration
	// Cause is why the template's instances fail to start, or nil. It may name
	// host paths, so it is the operator's, and no part of the message.
	Cause error
}

func (e *ExhaustedError) Error() string {
	return fmt.Sprintf("pool exhausted: no instance of template %q within %s, because %s; retry in %s",
		e.Template, e.Waited.Round(time.Millisecond), e.Obstacle, e.RetryAfter.Round(time.Millisecond))
}
