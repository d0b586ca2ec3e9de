package api

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"time"

	"connectrpc.com/connect"
)

// Reason is the machine-readable cause of an error.
type Reason string

// ReasonHeader repeats an error's Reason, for callers that do not decode details.
const ReasonHeader = "Warmpool-Reason"

// The reasons.
const (
	ReasonInvalid             Reason = "invalid_request"
	ReasonTooLarge            Reason = "too_large"
	ReasonUnauthenticated     Reason = "unauthenticated"
	ReasonForbidden           Reason = "forbidden"
	ReasonPolicyWidened       Reason = "policy_widened"
	ReasonNotFound            Reason = "not_found"
	ReasonLeaseNotFound       Reason = "lease_not_found"
	ReasonUnknownTemplate     Reason = "unknown_template"
	ReasonAlreadyExists       Reason = "already_exists"
	ReasonIdempotencyConflict Reason = "idempotency_conflict"
	ReasonLeaseEnded          Reason = "lease_ended"
	ReasonLeaseActive         Reason = "lease_active"
	ReasonOutputsFailed       Reason = "outputs_failed"
	ReasonPoolExhausted       Reason = "pool_exhausted"
	ReasonQuotaExceeded       Reason = "quota_exceeded"
	ReasonRateLimited         Reason = "rate_limited"
	ReasonTemplateUnavailable Reason = "template_unavailable"
	ReasonUnavailable         Reason = "unavailable"
	ReasonInternal            Reason = "internal"

	// Of work inside a lease.
	ReasonProcessNotFound Reason = "process_not_found"
	ReasonProcessEnded    Reason = "process_ended"
	ReasonStdinClosed     Reason = "stdin_closed"
	ReasonOutputLost      Reason = "output_lost"
	ReasonLeaseBusy       Reason = "lease_busy"
	ReasonFileNotFound    Reason = "file_not_found"
	ReasonFileExists      Reason = "file_exists"
	ReasonFileDenied      Reason = "file_denied"
	ReasonDiskFull        Reason = "disk_full"
	ReasonGuestRefused    Reason = "guest_refused"
	ReasonPortClosed      Reason = "port_closed"
)

// codes is the one place where a reason gets its status.
var codes = map[Reason]connect.Code{
	ReasonInvalid:             connect.CodeInvalidArgument,
	ReasonTooLarge:            connect.CodeInvalidArgument,
	ReasonUnauthenticated:     connect.CodeUnauthenticated,
	ReasonForbidden:           connect.CodePermissionDenied,
	ReasonPolicyWidened:       connect.CodePermissionDenied,
	ReasonNotFound:            connect.CodeNotFound,
	ReasonLeaseNotFound:       connect.CodeNotFound,
	ReasonUnknownTemplate:     connect.CodeNotFound,
	ReasonAlreadyExists:       connect.CodeAlreadyExists,
	ReasonIdempotencyConflict: connect.CodeAlreadyExists,
	ReasonLeaseEnded:          connect.CodeFailedPrecondition,
	ReasonLeaseActive:         connect.CodeFailedPrecondition,
	ReasonOutputsFailed:       connect.CodeDataLoss,
	ReasonPoolExhausted:       connect.CodeResourceExhausted,
	ReasonQuotaExceeded:       connect.CodeResourceExhausted,
	ReasonRateLimited:         connect.CodeResourceExhausted,
	ReasonTemplateUnavailable: connect.CodeUnavailable,
	ReasonUnavailable:         connect.CodeUnavailable,
	ReasonInternal:            connect.CodeInternal,

	ReasonProcessNotFound: connect.CodeNotFound,
	ReasonProcessEnded:    connect.CodeFailedPrecondition,
	ReasonStdinClosed:     connect.CodeFailedPrecondition,
	ReasonOutputLost:      connect.CodeOutOfRange,
	ReasonLeaseBusy:       connect.CodeResourceExhausted,
	ReasonFileNotFound:    connect.CodeNotFound,
	ReasonFileExists:      connect.CodeAlreadyExists,
	ReasonFileDenied:      connect.CodePermissionDenied,
	ReasonDiskFull:        connect.CodeResourceExhausted,
	ReasonGuestRefused:    connect.CodeFailedPrecondition,
	ReasonPortClosed:      connect.CodeFailedPrecondition,
}

// Errorf makes an error for a caller to read.
func Errorf(reason Reason, format string, args ...any) error {
	return Retryf(reason, 0, format, args...)
}

// Retryf is Errorf with a hint of when the same request may succeed.
func Retryf(reason Reason, after time.Duration, format string, args ...any) error {
	err := connect.NewError(codes[reason], fmt.Errorf(format, args...))
	err.Meta().Set(ReasonHeader, string(reason))
	info := &ErrorInfo{Reason: string(reason)}
	if after > 0 {
		info.RetryAfter = max(after.Round(time.Millisecond), time.Millisecond).String()
		err.Meta().Set("Retry-After", strconv.Itoa(int(math.Ceil(after.Seconds()))))
	}
	if detail, detailErr := connect.NewErrorDetail(info); detailErr == nil {
		err.AddDetail(detail)
	}
	return err
}

// ReasonOf returns the reason of an error that the service made, and otherwise "".
func ReasonOf(err error) Reason { return Reason(infoOf(err).GetReason()) }

// RetryAfter returns an error's hint, or zero.
func RetryAfter(err error) time.Duration {
	after, _ := time.ParseDuration(infoOf(err).GetRetryAfter())
	return after
}

func infoOf(err error) *ErrorInfo {
	failure, ok := errors.AsType[*connect.Error](err)
	if !ok {
		return nil
	}
	for _, detail := range failure.Details() {
		value, _ := detail.Value()
		if info, ok := value.(*ErrorInfo); ok {
			return info
		}
	}
	return nil
}
