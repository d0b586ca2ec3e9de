package dashboard

import (
	"fmt"
	"html/template"
	"math"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// spellings are the functions of the views. None returns markup, so all that a view prints is escaped.
var spellings = template.FuncMap{
	"duration": duration, "seconds": seconds, "milliseconds": milliseconds,
	"count": count, "number": number, "figure": figure, "percent": percent, "words": words, "join": strings.Join,
	"size":    humanize.IBytes,
	"traffic": func(bytes int64) string { return humanize.IBytes(uint64(bytes)) },
	"ago":     func(t time.Time) string { return ago(time.Since(t)) },
	"date":    func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") },
	"clock":   func(t time.Time) string { return t.UTC().Format("15:04:05.000") },
	"at":      func(percent float64) string { return fmt.Sprintf("%.2f%%", percent) },
	"share":   func(part, whole float64) float64 { return 100 * part / max(whole, math.SmallestNonzeroFloat64) },
}

// figure keeps two digits, or all that are before the point.
func figure(n float64) string {
	switch {
	case n < 1:
		return humanize.Ftoa(math.Round(n*100) / 100)
	case n < 10:
		return humanize.Ftoa(math.Round(n*10) / 10)
	default:
		return number(int(math.Round(n)))
	}
}

func duration(d time.Duration) string {
	brief := func(unit time.Duration) string { return figure(float64(d) / float64(unit)) }
	switch {
	case d == 0:
		return "0 s"
	case d.Round(time.Millisecond) < time.Second:
		return brief(time.Millisecond) + " ms"
	case d < 2*time.Minute:
		return brief(time.Second) + " s"
	case d < 2*time.Hour:
		return brief(time.Minute) + " min"
	default:
		return brief(time.Hour) + " h"
	}
}

func ago(d time.Duration) string {
	if d < time.Second {
		return "just now"
	}
	return duration(d.Truncate(time.Second)) + " ago"
}

func milliseconds(ms float64) time.Duration { return seconds(ms / 1000) }

func number(n int) string { return humanize.Comma(int64(n)) }

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}

// percent rounds down, so that 100% means all.
func percent(part, whole int) string { return humanize.Ftoa(float64(1000*part/max(whole, 1))/10) + "%" }

// words spells one of the API's names for a reader.
func words(name string) string { return strings.ReplaceAll(name, "_", " ") }
