package service

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/units"
)

// What a request may hold.
const (
	maxNameBytes  = 256
	maxLabels     = 64
	maxLabelBytes = 1024
	maxEnv        = 1024
	maxEnvBytes   = 128 << 10
	maxOutputs    = 64
	maxPathBytes  = 4096
	maxSecrets    = 32
	maxWait       = time.Hour
	maxOverlap    = 90 * 24 * time.Hour

	defaultPage = 100
	maxPage     = 1000
)

// DefaultWait is how long an acquire waits for an instance unless it says otherwise.
const DefaultWait = 30 * time.Second

// What the zero fields of Limits mean.
const (
	DefaultTTL         = 5 * time.Minute
	DefaultMaxLifetime = 24 * time.Hour
	DefaultRetention   = 7 * 24 * time.Hour
)

// Limits are the lifetimes of a template's leases. A request may shorten each, and may set any TTL up to MaxLifetime.
type Limits struct {
	// TTL is how long a lease lasts unless it is renewed.
	TTL time.Duration
	// IdleTimeout ends a lease that long without a command, transfer or connection. Zero is none.
	IdleTimeout time.Duration
	// MaxLifetime ends a lease, whatever its renewals.
	MaxLifetime time.Duration
	// Authority is how long a lease has egress and credentials. Zero is as long as it lasts.
	Authority time.Duration
	// Retention is how long its record and outputs are kept after it ends.
	Retention time.Duration
}

// narrowed returns the lifetimes of the lease that request asks for. It gets
// minRetention in place of a shorter one, unless that is the template's.
func (l Limits) narrowed(request *api.AcquireRequest, minRetention time.Duration) (Limits, error) {
	l.MaxLifetime = cmp.Or(l.MaxLifetime, DefaultMaxLifetime)
	ttl, err := shortened("ttl", request.GetTtl(), l.MaxLifetime)
	if request.GetTtl() == "" {
		ttl = cmp.Or(l.TTL, DefaultTTL)
	}
	errs := []error{err}
	shorten := func(field, text string, limit time.Duration) time.Duration {
		d, err := shortened(field, text, limit)
		errs = append(errs, err)
		return d
	}
	l.IdleTimeout = shorten("idle_timeout", request.GetIdleTimeout(), l.IdleTimeout)
	l.MaxLifetime = shorten("max_lifetime", request.GetMaxLifetime(), l.MaxLifetime)
	l.Authority = min(cmp.Or(shorten("authority", request.GetAuthority(), l.Authority), l.MaxLifetime), l.MaxLifetime)
	l.Retention = cmp.Or(l.Retention, DefaultRetention)
	l.Retention = max(shorten("retention", request.GetRetention(), l.Retention), min(minRetention, l.Retention))
	l.TTL = min(ttl, l.MaxLifetime)
	return l, cmp.Or(errs...)
}

// shortened reads a lifetime that may not pass the template's limit, which is also its default. A zero limit is none.
func shortened(field, text string, limit time.Duration) (time.Duration, error) {
	d, err := Duration(field, text, limit, math.MaxInt64)
	switch {
	case err != nil || text == "":
		return d, err
	case d == 0:
		return 0, api.Errorf(api.ReasonInvalid, "%s: it must be longer than zero; leave it out for the default", field)
	case limit > 0 && d > limit:
		return 0, api.Errorf(api.ReasonPolicyWidened, "%s: %s is longer than the %s that the template allows", field, spell(d), spell(limit))
	}
	return d, nil
}

// Duration reads a request's field, such as "1h30m" or "7d".
func Duration(field, text string, otherwise, limit time.Duration) (time.Duration, error) {
	if text == "" {
		return otherwise, nil
	}
	d, err := units.ParseDuration(text)
	switch {
	case err != nil:
		return 0, api.Errorf(api.ReasonInvalid, "%s: %v", field, err)
	case d > limit:
		return 0, api.Errorf(api.ReasonInvalid, "%s: %s is longer than the limit of %s", field, spell(d), spell(limit))
	}
	return d, nil
}

// spell writes five minutes as "5m", not "5m0s".
func spell(d time.Duration) string {
	text := d.String()
	if d >= time.Minute && d%time.Minute == 0 {
		text = strings.TrimSuffix(text, "0s")
	}
	if d >= time.Hour && d%time.Hour == 0 {
		text = strings.TrimSuffix(text, "0m")
	}
	return text
}

// checkAcquire holds a request to the limits that no template changes.
func checkAcquire(request *api.AcquireRequest) error {
	return cmp.Or(
		checkText("subject", request.GetSubject(), maxNameBytes),
		checkText("run_id", request.GetRunId(), maxNameBytes),
		checkText("idempotency_key", request.GetIdempotencyKey(), maxNameBytes),
		checkCount("secrets", len(request.GetSecrets()), maxSecrets),
		checkLabels(request.GetLabels()),
		checkEnv(request.GetEnv()),
		checkOutputs(request.GetOutputs()),
		checkRules(request.GetEgress().GetAllow()),
	)
}

func checkCount(field string, count, limit int) error {
	if count > limit {
		return api.Errorf(api.ReasonTooLarge, "%s: %d are more than the limit of %d", field, count, limit)
	}
	return nil
}

func checkText(field, text string, limit int) error {
	if len(text) > limit {
		return api.Errorf(api.ReasonTooLarge, "%s: %d bytes are more than the limit of %d", field, len(text), limit)
	}
	if strings.ContainsFunc(text, unicode.IsControl) {
		return api.Errorf(api.ReasonInvalid, "%s: %.64q holds a control character", field, text)
	}
	return nil
}

func checkLabels(labels map[string]string) error {
	if err := checkCount("labels", len(labels), maxLabels); err != nil {
		return err
	}
	for name, value := range labels {
		if name == "" {
			return api.Errorf(api.ReasonInvalid, "labels: a name is empty")
		}
		if err := cmp.Or(checkText("labels", name, maxNameBytes), checkText("labels."+name, value, maxLabelBytes)); err != nil {
			return err
		}
	}
	return nil
}

// checkEnv never repeats a value, nor what follows an "=" in a name.
func checkEnv(env map[string]string) error {
	if err := checkCount("env", len(env), maxEnv); err != nil {
		return err
	}
	size := 0
	for name, value := range env {
		if before, _, found := strings.Cut(name, "="); found || name == "" {
			return api.Errorf(api.ReasonInvalid, `env: the name that starts %.64q is empty or holds "=": write {"NAME": "value"}`, before)
		}
		if err := checkText("env", name, maxNameBytes); err != nil {
			return err
		}
		if strings.Contains(value, "\x00") {
			return api.Errorf(api.ReasonInvalid, "env.%s: the value holds a NUL byte, which no variable can", name)
		}
		size += len(name) + len("=\x00") + len(value)
	}
	if size > maxEnvBytes {
		return api.Errorf(api.ReasonTooLarge, "env: %d bytes are more than the limit of 128 KiB: copy large values in as files", size)
	}
	return nil
}

func environ(env map[string]string) []string {
	list := slices.Sorted(maps.Keys(env))
	for i, name := range list {
		list[i] = name + "=" + env[name]
	}
	return list
}

func checkOutputs(paths []string) error {
	if err := checkCount("outputs", len(paths), maxOutputs); err != nil {
		return err
	}
	for _, path := range paths {
		if err := checkText("outputs", path, maxPathBytes); err != nil {
			return err
		}
		if !strings.HasPrefix(path, "/") {
			return api.Errorf(api.ReasonInvalid, "outputs: %.64q is not an absolute path", path)
		}
		// Taken literally, a pattern would be found missing only once it is too late.
		if strings.Contains(path, "*") {
			return api.Errorf(api.ReasonInvalid, "outputs: %.64q is a pattern: name a file, or the folder that holds them", path)
		}
	}
	return nil
}

func badPageToken() error {
	return api.Errorf(api.ReasonInvalid, "page_token: it is not one that an earlier page gave")
}

func pageSize(asked uint32) int { return int(min(cmp.Or(asked, defaultPage), maxPage)) }
