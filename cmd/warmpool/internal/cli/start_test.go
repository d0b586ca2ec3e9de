package cli

import (
	"os"
	"testing"
)

// BenchmarkStart measures all that a command costs before it runs.
func BenchmarkStart(b *testing.B) {
	discard, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		b.Fatal(err)
	}
	stdout := os.Stdout
	defer func() { os.Stdout = stdout }()
	os.Stdout = discard
	for b.Loop() {
		Main([]string{"version"})
	}
}
