// Package units reads sizes and durations as people type them, in the
// configuration, on the command line and in the API alike. A number other than
// zero needs a unit, because any default would be somebody's wrong guess.
package units

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Size is a number of bytes. Its units are binary however they are spelt, as in Docker.
type Size int64

// The units of size.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

// quantity matches one leading number and its unit. A comma is left out: "1,500" has two readings.
var quantity = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(\d+(?:\.\d+)?|\.\d+)[\s\p{Zs}]*(\pL*)[\s\p{Zs}]*`)
})

// ParseSize reads "512MiB", "512Mi", "512M", "1gb" or "1.5 GiB".
func ParseSize(text string) (Size, error) {
	trimmed := strings.TrimSpace(text)
	match := quantity().FindStringSubmatch(trimmed)
	if match == nil || len(match[0]) < len(trimmed) {
		return 0, fmt.Errorf("%q is not a size: write a number and a unit, such as 512MiB or 1.5GiB", text)
	}
	number, _ := strconv.ParseFloat(match[1], 64)
	var unit Size
	switch strings.ToLower(match[2]) {
	case "":
		if number != 0 {
			return 0, fmt.Errorf("%s needs a unit, such as %[1]sMiB or %[1]sGiB", trimmed)
		}
	case "b", "byte", "bytes":
		unit = 1
	case "k", "kb", "ki", "kib":
		unit = KiB
	case "m", "mb", "mi", "mib":
		unit = MiB
	case "g", "gb", "gi", "gib":
		unit = GiB
	case "t", "tb", "ti", "tib":
		unit = TiB
	default:
		return 0, fmt.Errorf("%q has an unknown unit: use B, KiB, MiB, GiB or TiB", text)
	}
	bytes := math.Round(number * float64(unit))
	if bytes >= math.MaxInt64 {
		return 0, fmt.Errorf("%q is too large", text)
	}
	return Size(bytes), nil
}

// String spells the size exactly, in the largest unit that divides it.
func (s Size) String() string {
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for s != 0 && s%1024 == 0 && len(units) > 1 {
		s, units = s/1024, units[1:]
	}
	return strconv.FormatInt(int64(s), 10) + units[0]
}

// MarshalText implements encoding.TextMarshaler.
func (s Size) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Size) UnmarshalText(text []byte) (err error) {
	*s, err = ParseSize(string(text))
	return err
}

// Duration is a time.Duration that is read by ParseDuration.
type Duration time.Duration

// Day is 24 hours.
const Day = 24 * time.Hour

const maxDuration = 80

// ParseDuration reads "300ms", "1h30m", "90 s", "5 minutes" or "7d".
func ParseDuration(text string) (time.Duration, error) {
	if len(text) > maxDuration {
		return 0, fmt.Errorf("%.20q… is not a duration: it has more than %d characters", text, maxDuration)
	}
	var total float64
	trimmed := strings.TrimSpace(text)
	for rest := trimmed; ; {
		match := quantity().FindStringSubmatch(rest)
		if match == nil {
			return 0, fmt.Errorf("%q is not a duration: write a number and a unit, such as 90s, 5m or 1h30m", text)
		}
		number, _ := strconv.ParseFloat(match[1], 64)
		unit := timeUnit(match[2])
		switch {
		case match[0] == trimmed && match[2] == "" && number != 0:
			return 0, fmt.Errorf("%s needs a unit, such as %[1]ss or %[1]sm", trimmed)
		case unit == 0 && (match[2] != "" || number != 0):
			return 0, fmt.Errorf("%q has a missing or unknown unit: use ms, s, m, h, d or w", text)
		}
		if total += number * float64(unit); total >= math.MaxInt64 {
			return 0, fmt.Errorf("%q is too long", text)
		}
		if rest = rest[len(match[0]):]; rest == "" {
			return time.Duration(math.Round(total)), nil
		}
	}
}

func timeUnit(name string) time.Duration {
	if name == "M" {
		return 0 // Minutes to some, months to others.
	}
	switch strings.ToLower(name) {
	case "ns":
		return time.Nanosecond
	case "us", "µs", "μs": // The micro sign, and the Greek letter.
		return time.Microsecond
	case "ms", "msec", "millisecond", "milliseconds":
		return time.Millisecond
	case "s", "sec", "secs", "second", "seconds":
		return time.Second
	case "m", "min", "mins", "minute", "minutes":
		return time.Minute
	case "h", "hr", "hrs", "hour", "hours":
		return time.Hour
	case "d", "day", "days":
		return Day
	case "w", "week", "weeks":
		return 7 * Day
	}
	return 0
}

// String spells the duration exactly, without time.Duration's trailing zeros.
func (d Duration) String() string {
	if span := time.Duration(d); span > Day && span%Day == 0 {
		return fmt.Sprintf("%dd", span/Day)
	}
	text := time.Duration(d).String()
	if strings.HasSuffix(text, "m0s") {
		text = strings.TrimSuffix(text, "0s")
	}
	if strings.HasSuffix(text, "h0m") {
		text = strings.TrimSuffix(text, "0m")
	}
	return text
}

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	span, err := ParseDuration(string(text))
	*d = Duration(span)
	return err
}
