package lease

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease/api"
)

// Error is a refusal by the service, or a failure to reach it. Two Errors
// match, under errors.Is, when their reasons do.
type Error struct {
	Reason  api.Reason
	Message string
	// RetryAfter, unless zero, is when the same request may succeed.
	RetryAfter time.Duration

	cause error
}

// The errors that callers commonly act on. Errors about a lease's files match
// fs.ErrNotExist, fs.ErrExist and fs.ErrPermission.
var (
	ErrInvalid         = sentinel(api.ReasonInvalid)
	ErrTooLarge        = sentinel(api.ReasonTooLarge)
	ErrUnauthenticated = sentinel(api.ReasonUnauthenticated)
	ErrForbidden       = sentinel(api.ReasonForbidden)
	ErrUnknownTemplate = sentinel(api.ReasonUnknownTemplate)
	// ErrConflict is an idempotency key, or a command's ID, repeated with other parameters.
	ErrConflict = sentinel(api.ReasonIdempotencyConflict)
	// ErrExhausted, ErrQuota and ErrRateLimited may come with a RetryAfter.
	ErrExhausted   = sentinel(api.ReasonPoolExhausted)
	ErrQuota       = sentinel(api.ReasonQuotaExceeded)
	ErrRateLimited = sentinel(api.ReasonRateLimited)
	// ErrNotFound is a lease that does not exist, or is another tenant's.
	ErrNotFound = sentinel(api.ReasonLeaseNotFound)
	// ErrEnded is a lease that was released, has expired, or could not be renewed in time.
	ErrEnded = sentinel(api.ReasonLeaseEnded)
	// ErrUnavailable is a service that was still out of reach, or admitted nothing, after retries.
	ErrUnavailable = sentinel(api.ReasonUnavailable)
	// ErrBusy is a lease at its limit of commands, transfers or connections.
	ErrBusy         = sentinel(api.ReasonLeaseBusy)
	ErrNoProcess    = sentinel(api.ReasonProcessNotFound)
	ErrProcessEnded = sentinel(api.ReasonProcessEnded)
	// ErrOutputLost is an offset whose output is no longer retained.
	ErrOutputLost = sentinel(api.ReasonOutputLost)
	ErrDiskFull   = sentinel(api.ReasonDiskFull)
	ErrPortClosed = sentinel(api.ReasonPortClosed)
)

func sentinel(reason api.Reason) *Error { return &Error{Reason: reason, Message: string(reason)} }

func errorf(reason api.Reason, format string, args ...any) *Error {
	return &Error{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return e.Message }

func (e *Error) Unwrap() error { return e.cause }

var fileErrors = map[api.Reason]error{
	api.ReasonFileNotFound: fs.ErrNotExist,
	api.ReasonFileExists:   fs.ErrExist,
	api.ReasonFileDenied:   fs.ErrPermission,
}

// Is reports whether target has the same reason.
func (e *Error) Is(target error) bool {
	if other, ok := target.(*Error); ok {
		return other.Reason == e.Reason
	}
	return target != nil && target == fileErrors[e.Reason]
}

// explain turns what connect or the transport returned into this package's error.
func (c *Client) explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		if cause := context.Cause(ctx); errors.Is(cause, ErrEnded) {
			return cause
		}
		return ctx.Err()
	}
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	message, code := err.Error(), connect.CodeOf(err)
	if failure, ok := errors.AsType[*connect.Error](err); ok {
		message = failure.Message()
	}
	explained := &Error{Reason: api.ReasonOf(err), Message: message, RetryAfter: api.RetryAfter(err), cause: err}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case explained.Reason != "":
	case code == connect.CodeDeadlineExceeded && connect.IsWireError(err):
		return context.DeadlineExceeded // The service's copy of the deadline passed first.
	case code == connect.CodeResourceExhausted:
		explained.Reason = api.ReasonTooLarge
	case untrusted, connect.IsWireError(err) && code != connect.CodeUnavailable,
		code == connect.CodeUnimplemented, code == connect.CodeUnauthenticated, code == connect.CodePermissionDenied:
		explained.Reason, explained.Message = api.ReasonInternal, c.url+": "+message
	default:
		explained.Reason, explained.Message = api.ReasonUnavailable, "cannot reach "+c.url+": "+message
	}
	return explained
}
