package trust

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// maxBundle bounds a file of roots that is read from a guest.
const maxBundle = 4 << 20

// systemBundles are where Debian and Alpine, Fedora, and SUSE keep their roots.
var systemBundles = []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}

// variables point programs that bring roots of their own at a bundle.
var variables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE",
}

// Store is a place in a guest for a bundle of roots.
type Store struct {
	path string
	// system has the image's own bundle extended too, for programs that read no variable.
	system bool
}

var (
	// ForLease is discarded with the lease's files.
	ForLease = Store{path: "/etc/warmpool/ca-bundle.pem", system: true}
	// ForSetup is outside what becomes the image.
	ForSetup = Store{path: "/dev/shm/warmpool-ca-bundle.pem"}
)

// Env returns the variables that name the store.
func (s Store) Env() []string {
	env := make([]string, len(variables))
	for i, name := range variables {
		env[i] = name + "=" + s.path
	}
	return env
}

// Named picks from env the variables that Install reads.
func Named(env []string) (named []string) {
	for _, variable := range env {
		if name, _, _ := strings.Cut(variable, "="); slices.Contains(variables, name) {
			named = append(named, variable)
		}
	}
	return named
}

// Install writes a bundle of the authorities and of all that the guest trusted
// before: its system's roots, and the files that env, which Env overrides, names.
// It asks reserve for the memory that each of the guest's files will take.
func (s Store) Install(ctx context.Context, from guest.Files, env []string, authorities []*Authority, reserve func(bytes int) error) error {
	files := guestFiles{from, reserve}
	var ours []byte
	for _, authority := range authorities {
		ours = append(ours, authority.PEM...)
	}
	bundle, err := s.systemRoots(ctx, files, ours)
	if err != nil {
		return err
	}
	seen := slices.Clone(systemBundles)
	for _, variable := range Named(env) {
		_, path, _ := strings.Cut(variable, "=")
		if slices.Contains(seen, path) {
			continue
		}
		seen = append(seen, path)
		roots, err := files.read(ctx, path)
		if err != nil {
			return err
		}
		bundle = append(bundle, roots...)
	}
	return files.WriteFile(ctx, s.path, 0o644, bytes.NewReader(append(bundle, ours...)))
}

func (s Store) systemRoots(ctx context.Context, files guestFiles, ours []byte) ([]byte, error) {
	for _, path := range systemBundles {
		roots, err := files.read(ctx, path)
		if err != nil {
			return nil, err
		}
		if roots == nil {
			continue
		}
		if s.system {
			err = files.WriteFile(ctx, path, 0o644, bytes.NewReader(slices.Concat(roots, ours)))
		}
		return roots, err
	}
	// The image's programs bring their own roots, which the variables displace. The host's stand in for them.
	for _, path := range systemBundles {
		if roots, err := os.ReadFile(path); err == nil {
			return append(roots, '\n'), nil
		}
	}
	return nil, nil
}

type guestFiles struct {
	guest.Files
	reserve func(bytes int) error
}

// read returns a guest's file with a final newline, or nil if it has none there.
func (files guestFiles) read(ctx context.Context, path string) ([]byte, error) {
	download, err := files.Read(ctx, path, false)
	if err != nil {
		return nil, err
	}
	defer func() { _ = download.Close() }()
	entry, err := download.Next()
	if _, absent := errors.AsType[*wire.Failure](err); absent {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if entry.Size > maxBundle {
		return nil, fmt.Errorf("%s holds more than 4 MiB of certificates", path)
	}
	// It is copied as it is read, and into the bundle.
	const copies = 3
	if err := files.reserve(copies * int(max(entry.Size, 0))); err != nil {
		return nil, err
	}
	roots, err := io.ReadAll(download)
	return append(roots, '\n'), err
}
