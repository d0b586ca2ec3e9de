package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

const (
	// recheckTimeout is how long a cached tag waits to hear whether it has moved.
	recheckTimeout = 5 * time.Second
	// stallTimeout ends a pull from a registry that has gone silent.
	stallTimeout = time.Minute
)

// pull resolves a registry reference. A cached digest needs no network; a cached tag is checked,
// and stands if the registry gives no answer for it.
func (c *cache) pull(ctx context.Context, ref string) (*Image, error) {
	parsed, err := name.ParseReference(strings.TrimPrefix(ref, "docker://"))
	if err != nil {
		return nil, errors.New("neither a file or folder here, nor a registry reference such as python:3.12-slim")
	}
	connections := newTransport(stallTimeout)
	defer connections.CloseIdleConnections()
	puller, err := remote.NewPuller(
		remote.WithAuthFromKeychain(authn.DefaultKeychain), remote.WithTransport(encryptedOnly{connections}),
		remote.WithUserAgent("warmpool"), remote.WithRetryBackoff(remote.Backoff{Duration: 200 * time.Millisecond, Factor: 4, Steps: 3}))
	if err != nil {
		return nil, err
	}
	from := &registry{puller, parsed.Context()}
	var img *Image
	if tag, ok := parsed.(name.Tag); ok {
		img, err = c.pullTag(ctx, from, tag)
	} else {
		img, err = c.pullDigest(ctx, from, parsed.Identifier())
	}
	return img, from.explain(err)
}

func (c *cache) pullTag(ctx context.Context, from *registry, tag name.Tag) (*Image, error) {
	key := "tag " + tag.Name()
	asking := ctx
	cached, _ := c.lookup(ctx, key) // whatever is wrong with the cache shows again below
	if cached != nil {
		var cancel context.CancelFunc
		asking, cancel = context.WithTimeout(ctx, recheckTimeout)
		defer cancel()
		defer cached.Close()
	}
	c.progress.BeginQuietly("Asking the registry for "+tag.Name(), 0)
	digest, err := from.digestOf(asking, tag)
	if err != nil && cached != nil && ctx.Err() == nil {
		c.progress.Say("Using the cached %s (%s), since the registry did not confirm it: %v", tag, cached.Digest, from.explain(err))
		return c.openBuild(ctx, c.buildDir(cached.Digest))
	} else if err != nil {
		return nil, err
	}
	img, err := c.pullDigest(ctx, from, digest)
	if err != nil {
		return nil, err
	}
	return c.remember(key, img)
}

func (c *cache) pullDigest(ctx context.Context, from *registry, digest string) (*Image, error) {
	hash, err := v1.NewHash(digest)
	if err != nil {
		return nil, err
	}
	pinned := from.repo.Digest(digest).Name()
	return c.once(ctx, "pinned "+pinned, func(b *build) (*Image, error) {
		b.progress.Begin("Pulling "+pinned, 0)
		return b.fromManifest(ctx, from, hash)
	})
}

// registry is the store of one repository.
type registry struct {
	puller *remote.Puller
	repo   name.Repository
}

// digestOf asks with HEAD, which Docker Hub does not ration. Only GET is certain to give a digest, or a reason.
func (r *registry) digestOf(ctx context.Context, tag name.Tag) (string, error) {
	if head, err := r.puller.Head(ctx, tag); err == nil {
		return head.Digest.String(), nil
	}
	got, err := r.puller.Get(ctx, tag)
	if err != nil {
		return "", err
	}
	return got.Digest.String(), nil
}

func (r *registry) manifest(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	got, err := r.puller.Get(ctx, r.repo.Digest(digest.String()))
	if err != nil {
		return nil, err
	}
	return io.NopCloser(bytes.NewReader(got.Manifest)), nil
}

func (r *registry) blob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	blob, err := r.puller.Layer(ctx, r.repo.Digest(digest.String()))
	if err != nil {
		return nil, err
	}
	return blob.Compressed()
}

// explain puts the likely fix in place of a registry's commonest refusals.
func (r *registry) explain(err error) error {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		switch host := r.repo.RegistryStr(); refusal.StatusCode {
		case http.StatusUnauthorized, http.StatusForbidden:
			return fmt.Errorf("%s denies access: check the name, or run `docker login %[1]s`", host)
		case http.StatusNotFound:
			return fmt.Errorf("%s does not have it: check the name and the tag", host)
		}
	}
	return err
}

// encryptedOnly refuses plain HTTP beyond loopback, as Docker does. The library would fall back to
// it, credentials and all, for any private address.
type encryptedOnly struct{ next http.RoundTripper }

func (e encryptedOnly) RoundTrip(req *http.Request) (*http.Response, error) {
	if host := req.URL.Hostname(); req.URL.Scheme != "https" && host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return nil, errors.New("plain HTTP is for registries on loopback only")
	}
	return e.next.RoundTrip(req)
}

// newTransport returns connections that fail when they stay silent for stall.
func newTransport(stall time.Duration) *http.Transport {
	dialer := net.Dialer{Timeout: 15 * time.Second}
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return impatientConn{conn, stall}, nil
		},
	}
}

type impatientConn struct {
	net.Conn
	stall time.Duration
}

func (c impatientConn) Read(p []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(c.stall)); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}
