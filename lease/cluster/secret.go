package cluster

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/big"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/proofs/keyfile"
)

const (
	minKeyLength = 32
	linkName     = "node.warmpool.invalid"
	// sampleName is of a sealed value that tells a wrong key from a first start.
	sampleName = "sample"
)

// secret is what the cluster key gives: a cipher for what goes into Redis, and the certificate that all nodes show and demand.
type secret struct {
	cipher cipher.AEAD
	tls    *tls.Config
}

func newSecret(key string) (*secret, error) {
	material, err := hkdf.Key(sha256.New, []byte(key), nil, "warmpool cluster 1", 32+ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(material[:32])
	if err != nil {
		return nil, err
	}
	s, private := &secret{}, ed25519.NewKeyFromSeed(material[32:])
	if s.cipher, err = cipher.NewGCMWithRandomNonce(block); err != nil {
		return nil, err
	}
	// Ed25519 signs without chance, so every node makes the very same certificate.
	terms := &x509.Certificate{
		SerialNumber: big.NewInt(1), DNSNames: []string{linkName}, NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC),
	}
	der, err := x509.CreateCertificate(rand.Reader, terms, terms, private.Public(), private)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	only := x509.NewCertPool()
	only.AddCert(certificate)
	s.tls = &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		ServerName: linkName, RootCAs: only, ClientCAs: only, ClientAuth: tls.RequireAndVerifyClientCert,
	}
	return s, nil
}

// Seal implements tenant.Peers.
func (s *secret) Seal(purpose string, plain []byte) []byte {
	return s.cipher.Seal(nil, nil, plain, []byte(purpose))
}

// Unseal implements tenant.Peers.
func (s *secret) Unseal(purpose string, sealed []byte) ([]byte, error) {
	return s.cipher.Open(nil, nil, sealed, []byte(purpose))
}

// takeKeys reads the cluster key, and makes each of files the pool's.
func (c *Cluster) takeKeys(ctx context.Context, files map[string]func(string) error) error {
	const fix = "copy it from a node of the pool, where it is cluster.key in the state folder unless cluster.key_file names another"
	path := c.config.KeyFile
	key, err := readWord(path)
	if errors.Is(err, fs.ErrNotExist) {
		if _, err = c.records.Shared(ctx, sampleName); errors.Is(err, store.ErrNotFound) {
			key, err = createWord(path, rand.Text()+rand.Text())
		} else if key, err = readWord(path); errors.Is(err, fs.ErrNotExist) {
			err = fmt.Errorf("the store already has a pool, and %s does not exist: %s", path, fix)
		}
	}
	if err != nil {
		return fmt.Errorf("the cluster key: %w", err)
	}
	if len(key) < minKeyLength {
		return fmt.Errorf("the cluster key in %s is shorter than %d characters: make one with `openssl rand -hex 32`", path, minKeyLength)
	}
	if c.secret, err = newSecret(key); err != nil {
		return err
	}
	if _, err := c.share(ctx, sampleName, func() ([]byte, error) { return nil, nil }); errors.Is(err, errOtherKey) {
		return fmt.Errorf("the cluster key in %s is not this pool's: %s", path, fix)
	} else if err != nil {
		return err
	}
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if err := c.shareFile(ctx, path, files[path]); err != nil {
			return fmt.Errorf("share %s with the pool: %w", path, err)
		}
	}
	return nil
}

var errOtherKey = errors.New("it was sealed with another cluster key")

// share returns the pool's secret of this name, which is this node's own if it is the first.
func (c *Cluster) share(ctx context.Context, name string, own func() ([]byte, error)) ([]byte, error) {
	sealed, err := c.records.Shared(ctx, name)
	if errors.Is(err, store.ErrNotFound) {
		var plain []byte
		if plain, err = own(); err == nil {
			sealed, err = c.records.Share(ctx, name, c.Seal(name, plain))
		}
	}
	if err != nil {
		return nil, err
	}
	c.sealedKeys[name] = sealed
	plain, err := c.Unseal(name, sealed)
	if err != nil {
		return nil, errOtherKey
	}
	return plain, nil
}

// shareFile keeps a key that it replaces, since that may have signed receipts.
func (c *Cluster) shareFile(ctx context.Context, path string, create func(string) error) error {
	theirs, err := c.share(ctx, filepath.Base(path), func() ([]byte, error) {
		if err := create(path); err != nil {
			return nil, err
		}
		return os.ReadFile(path)
	})
	if err != nil {
		return err
	}
	if ours, err := os.ReadFile(path); bytes.Equal(ours, theirs) {
		return nil
	} else if err == nil {
		if err := os.Rename(path, fmt.Sprintf("%s.until-%d", path, time.Now().Unix())); err != nil {
			return err
		}
	}
	return keyfile.Create(path, theirs)
}

// nodeID lasts as long as the state folder, which holds the node's instances. If the file has none yet, it is a new one.
func nodeID(path string) (id string, stored bool, err error) {
	id, err = readWord(path)
	if errors.Is(err, fs.ErrNotExist) {
		random := make([]byte, store.NodeDigits/2)
		_, _ = rand.Read(random)
		return hex.EncodeToString(random), false, nil
	}
	if err == nil && (id == "" || store.NodeOf(store.Address(id, "")) != id) {
		err = fmt.Errorf("%s does not hold a node's ID: remove it to join as a new node", path)
	}
	return id, true, err
}

func readWord(path string) (string, error) {
	text, err := os.ReadFile(path)
	return strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff")), err
}

// createWord returns what the file holds once it exists, whichever process made it.
func createWord(path, word string) (string, error) {
	if err := keyfile.Create(path, []byte(word+"\n")); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	return readWord(path)
}
