package receipt

import (
	"bytes"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"

	"github.com/warmpool/warmpool/proofs/keyfile"
)

// PublicKey is the public half of a signing key.
func PublicKey(key ed25519.PrivateKey) ed25519.PublicKey {
	return ed25519.PublicKey(key[ed25519.SeedSize:])
}

// KeyID names a key in envelopes and messages.
func KeyID(key ed25519.PublicKey) string { return digest(key)[:len("sha256:")+16] }

// MarshalPublicKey writes a key as PEM, which openssl reads too.
func MarshalPublicKey(key ed25519.PublicKey) []byte {
	der, _ := x509.MarshalPKIXPublicKey(key) // Ed25519 is a supported type
	return pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})
}

// ParsePublicKey reads what MarshalPublicKey wrote.
func ParsePublicKey(text []byte) (ed25519.PublicKey, error) {
	block, _ := pem.Decode(bytes.TrimSpace(asUTF8(text)))
	if block == nil || block.Type != "PUBLIC KEY" {
		return nil, errors.New(`not a public key: want PEM that starts with "-----BEGIN PUBLIC KEY-----"`)
	}
	parsed, err := x509.ParsePKIXPublicKey(block.Bytes)
	if err != nil {
		return nil, fmt.Errorf("read public key: %w", err)
	}
	key, ok := parsed.(ed25519.PublicKey)
	if !ok {
		return nil, errors.New("the public key is not Ed25519, which receipts are signed with")
	}
	return key, nil
}

// LoadKey reads the signing key at path, and makes one if there is none. The
// public key is kept beside it, at path + ".pub".
func LoadKey(path string) (ed25519.PrivateKey, error) {
	key, err := keyfile.Load(path, func() (ed25519.PrivateKey, error) {
		_, key, err := ed25519.GenerateKey(nil)
		return key, err
	})
	if err != nil {
		return nil, fmt.Errorf("receipt key: %w", err)
	}
	public := MarshalPublicKey(PublicKey(key))
	if there, _ := os.ReadFile(path + ".pub"); bytes.Equal(there, public) {
		return key, nil
	}
	return key, os.WriteFile(path+".pub", public, 0o644) //nolint:gosec // it is for anyone to read
}
