package units

import (
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestSizesAreBinaryHoweverSpelt(t *testing.T) {
	for text, want := range map[string]Size{
		"512MiB": 512 * MiB, "512Mi": 512 * MiB, "512M": 512 * MiB, "512m": 512 * MiB, " 512 mb ": 512 * MiB,
		"1gb": GiB, "1.5 GiB": 1536 * MiB, "1.5\u00a0GiB": 1536 * MiB, ".5G": 512 * MiB, "100B": 100, "2T": 2 * TiB, "0": 0,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("ParseSize(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
}

func TestDurationsAreReadAsTyped(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"300ms": 300 * time.Millisecond, "1h30m": 90 * time.Minute, "1h 30m": 90 * time.Minute, "90 s": 90 * time.Second,
		"5 minutes": 5 * time.Minute, "1.5H": 90 * time.Minute, "7d": 7 * Day, "2w": 14 * Day, "0": 0, "0s": 0,
	} {
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Errorf("ParseDuration(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
}

func TestAmbiguousQuantitiesAreRefusedWithTheReason(t *testing.T) {
	for text, want := range map[string]string{
		"512": "needs a unit", "1,5GiB": "not a size", "1,024MiB": "not a size", "-1GiB": "not a size", "": "not a size",
		"1GiB 2MiB": "not a size", "5 parsecs": "unknown unit", "99999999TiB": "too large",
	} {
		if got, err := ParseSize(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseSize(%q) = %v, %v; want %q", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"300": "needs a unit", "1h30": "missing or unknown unit", "5M": "unknown unit", "1:30": "unit",
		"-5s": "not a duration", "": "not a duration", "999999w": "too long",
	} {
		if got, err := ParseDuration(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseDuration(%q) = %v, %v; want %q", text, got, err, want)
		}
	}
}

func TestWhatIsPrintedReadsBackTheSame(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		count := rapid.Int64Range(0, 4096).Draw(t, "count")
		size := Size(count) * rapid.SampledFrom([]Size{1, KiB, MiB, GiB}).Draw(t, "size unit")
		if got, err := ParseSize(size.String()); got != size {
			t.Fatalf("%d printed as %s reads as %d, %v", int64(size), size, int64(got), err)
		}
		unit := rapid.SampledFrom([]time.Duration{1, time.Millisecond, time.Second, time.Minute, time.Hour, Day}).Draw(t, "time unit")
		span := Duration(count * int64(unit))
		if got, err := ParseDuration(span.String()); Duration(got) != span {
			t.Fatalf("%v printed as %s reads as %v, %v", time.Duration(span), span, got, err)
		}
	})
}
