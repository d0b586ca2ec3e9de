// Package keyfile keeps a private key in a PEM file that only its owner reads.
package keyfile

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// Load reads the key at path, and first makes one if there is none.
func Load[K crypto.Signer](path string, generate func() (K, error)) (key K, err error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if key, err = generate(); err != nil {
			return key, err
		}
		if err = create(path, key); err == nil || errors.Is(err, fs.ErrExist) {
			text, err = os.ReadFile(path)
		}
	}
	if err != nil {
		return key, err
	}
	var parsed any
	if block, _ := pem.Decode(bytes.TrimLeft(text, "\ufeff \t\r\n")); block != nil {
		parsed, _ = x509.ParsePKCS8PrivateKey(block.Bytes)
	}
	key, ok := parsed.(K)
	if !ok {
		return key, fmt.Errorf("%s is not a %T in PEM: restore it, or remove it to sign with a new key", path, key)
	}
	return key, nil
}

func create(path string, key crypto.Signer) error {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	return Create(path, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
}

// Create links a whole file into place, so that neither a crash nor a second starter leaves half of one. It never replaces one.
func Create(path string, text []byte) error {
	file, err := os.CreateTemp(filepath.Dir(path), ".key-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	_, err = file.Write(text)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Link(file.Name(), path)
}
