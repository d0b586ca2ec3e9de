package units

import (
	"strings"
	"testing"
	"time"
)

func FuzzASizeIsPrintedAsItWasRead(f *testing.F) {
	for _, text := range []string{"512MiB", " 1.5 gb", "0", "1,5G", "8388607TiB", "9007199254740993B"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := ParseSize(text)
		if err != nil {
			return
		}
		if again, err := ParseSize(size.String()); size < 0 || again != size {
			t.Errorf("%q is %d, and %s is %d, %v", text, size, size, again, err)
		}
	})
}

func FuzzADurationMeansWhatItDoesInGo(f *testing.F) {
	for _, text := range []string{"300ms", "1h30m", "5 minutes", "7d", "1M", "1.5µs", "1μs", "106751d"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		span, err := ParseDuration(text)
		if err != nil {
			return
		}
		// Go drops each part's fraction of a nanosecond, and a float64 holds 53 bits.
		near := func(other time.Duration) bool {
			return (span - other).Abs() <= time.Duration(strings.Count(text, "."))+span>>48
		}
		if inGo, err := time.ParseDuration(text); err == nil && !near(inGo) {
			t.Errorf("%q is %s, and in Go %s", text, span, inGo)
		}
		if again, err := ParseDuration(Duration(span).String()); span < 0 || !near(again) {
			t.Errorf("%q is %s, which reads back as %s, %v", text, Duration(span), again, err)
		}
	})
}
