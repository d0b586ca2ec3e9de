package service

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/reset"
)

// memoFormat is the first byte of a sealed memo.
const memoFormat = 1

// memo is what a restarted service needs of a lease beside its public record.
type memo struct {
	Limits   Limits       `json:"limits"`
	Grant    broker.State `json:"grant"`
	Instance reset.Memo   `json:"instance"`
	// Env is left out once the guest has it.
	Env       []string    `json:"env,omitempty"`
	Marker    []byte      `json:"marker,omitempty"`
	RevokedAt time.Time   `json:"revoked_at,omitzero"`
	Adopted   []time.Time `json:"adopted,omitempty"`
	Revision  uint32      `json:"revision,omitempty"`
}

// sealer encrypts memos, each for its own lease.
type sealer struct{ cipher.AEAD }

func newSealer(signing ed25519.PrivateKey) (sealer, error) {
	key, err := hkdf.Key(sha256.New, signing.Seed(), nil, "warmpool memos", 32)
	if err != nil {
		return sealer{}, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return sealer{}, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return sealer{aead}, err
}

func (s sealer) seal(lease string, m memo) ([]byte, error) {
	plain, err := json.Marshal(m)
	return s.Seal([]byte{memoFormat}, nil, plain, []byte(lease)), err
}

func (s sealer) open(lease string, sealed []byte) (*memo, error) {
	if len(sealed) == 0 {
		return nil, errors.New("its record has no memo")
	}
	if sealed[0] != memoFormat {
		return nil, fmt.Errorf("%w (its memo has format %d, where this has %d)", template.ErrIncompatible, sealed[0], memoFormat)
	}
	plain, err := s.Open(nil, nil, sealed[1:], []byte(lease))
	if err != nil {
		return nil, fmt.Errorf("its memo is damaged, or was sealed under another receipt key: %w", err)
	}
	var m memo
	return &m, json.Unmarshal(plain, &m)
}

// remember brings the record's memo up to date. The caller holds saving.
func (l *Live) remember() error {
	m := memo{Limits: l.limits, Grant: l.grant.State(), Instance: l.origin, Marker: l.instance.Marker(), Adopted: l.adopted, Revision: l.revision}
	l.mu.Lock()
	defer l.mu.Unlock()
	m.Env, m.RevokedAt = l.env, l.revokedAt
	sealed, err := l.service.sealer.seal(l.id, m)
	if err == nil {
		l.record.Resume = sealed
	}
	return err
}
