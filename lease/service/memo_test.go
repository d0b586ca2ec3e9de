package service

import (
	"bytes"
	"crypto/ed25519"
	"encoding/hex"
	"encoding/json"
	"errors"
	"os"
	"testing"

	"github.com/warmpool/warmpool/pool/template"
)

// fixture gives the sealer of a key of zeros, a memo that it sealed for ls-1, and what that memo says.
func fixture(tb testing.TB) (s sealer, sealed, plain []byte) {
	tb.Helper()
	s, keyErr := newSealer(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	text, sealedErr := os.ReadFile("testdata/memo-1.hex")
	sealed, hexErr := hex.DecodeString(string(bytes.Join(bytes.Fields(text), nil)))
	plain, plainErr := os.ReadFile("testdata/memo-1.json")
	if err := errors.Join(keyErr, sealedErr, hexErr, plainErr); err != nil {
		tb.Fatal(err)
	}
	return s, sealed, bytes.TrimSpace(plain)
}

func TestAMemoOfFormatOneIsStillRead(t *testing.T) {
	s, sealed, plain := fixture(t)
	m, err := s.open("ls-1", sealed)
	if got, _ := json.MarshalIndent(m, "", " "); err != nil || !bytes.Equal(got, plain) {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestAMemoOpensOnlyForItsLeaseAndItsFormat(t *testing.T) {
	s, sealed, _ := fixture(t)
	if _, err := s.open("ls-2", sealed); err == nil || errors.Is(err, template.ErrIncompatible) {
		t.Errorf("another lease got %v", err)
	}
	sealed[0]++
	if _, err := s.open("ls-1", sealed); !errors.Is(err, template.ErrIncompatible) {
		t.Errorf("another format got %v", err)
	}
}

// BenchmarkSealMemo is what surviving a restart adds to an acquire, beside a longer record.
func BenchmarkSealMemo(b *testing.B) {
	s, sealed, _ := fixture(b)
	m, err := s.open("ls-1", sealed)
	for err == nil && b.Loop() {
		_, err = s.seal("ls-1", *m)
	}
	if err != nil {
		b.Fatal(err)
	}
}
