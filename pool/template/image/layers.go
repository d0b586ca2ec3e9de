package image

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/warmpool/warmpool/pool/template/internal/decompress"
)

// maxIndexDepth is how deep indexes may nest.
const maxIndexDepth = 4

// store gives the manifests and blobs of OCI images, unverified.
type store interface {
	manifest(ctx context.Context, digest v1.Hash) (io.ReadCloser, error)
	blob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error)
}

// layer is one layer's tar, plain or compressed.
type layer struct {
	size int64
	open func() (io.ReadCloser, error)
}

// fromManifest builds the linux/amd64 image under the manifest or index that has this digest.
func (b *build) fromManifest(ctx context.Context, from store, digest v1.Hash) (*Image, error) {
	digest, manifest, err := platformManifest(ctx, from, digest)
	if err != nil {
		return nil, err
	}
	if img, err := b.openBuild(ctx, b.buildDir(digest.String())); !errors.Is(err, ErrNotCached) {
		return img, err
	}
	if !manifest.Config.MediaType.IsConfig() {
		return nil, fmt.Errorf("not a container image: its configuration is of type %s", printable(string(manifest.Config.MediaType)))
	}
	var config v1.ConfigFile
	if err := fetchJSON(ctx, from.blob, manifest.Config.Digest, &config); err != nil {
		return nil, fmt.Errorf("configuration: %w", err)
	}
	var layers []layer
	for _, l := range manifest.Layers { // never from l.URLs: a manifest does not choose what the host connects to
		layers = append(layers, layer{l.Size, func() (io.ReadCloser, error) { return from.blob(ctx, l.Digest) }})
	}
	return b.fromLayers(ctx, digest.String(), &config, layers)
}

// platformManifest follows indexes down to the manifest for linux/amd64.
func platformManifest(ctx context.Context, from store, digest v1.Hash) (v1.Hash, *v1.Manifest, error) {
	for range maxIndexDepth + 1 {
		var document struct {
			v1.Manifest
			Manifests []v1.Descriptor
		}
		if err := fetchJSON(ctx, from.manifest, digest, &document); err != nil {
			return digest, nil, fmt.Errorf("manifest: %w", err)
		}
		if document.Manifests == nil {
			return digest, &document.Manifest, nil
		}
		fitting, err := forGuest(document.Manifests)
		if err != nil {
			return digest, nil, err
		}
		digest = fitting[0].Digest
	}
	return digest, nil, overLimit(maxIndexDepth, "nested indexes")
}

// forGuest returns the entries of an index that a guest can run, best first: those for the oldest
// x86-64 variant, and last those that name no platform.
func forGuest(entries []v1.Descriptor) ([]v1.Descriptor, error) {
	var fitting, unmarked []v1.Descriptor
	var others []string
	for _, entry := range entries {
		switch p := entry.Platform; {
		case entry.Annotations["io.containerd.manifest.subject"] != "", p != nil && p.OS == "unknown": // attestations
		case p == nil:
			unmarked = append(unmarked, entry)
		case p.OS == "linux" && p.Architecture == "amd64":
			fitting = append(fitting, entry)
		default:
			others = append(others, p.String())
		}
	}
	if len(fitting)+len(unmarked) == 0 {
		return nil, wrongPlatform(strings.Join(others, ", "))
	}
	slices.SortStableFunc(fitting, func(a, b v1.Descriptor) int { return strings.Compare(a.Platform.Variant, b.Platform.Variant) })
	return append(fitting, unmarked...), nil
}

func wrongPlatform(have string) error {
	return fmt.Errorf("it is for %s, and guests are linux/amd64: build or pull it with --platform linux/amd64", printable(have))
}

// fromLayers applies layers in order. Each is checked against the configuration, which digest vouches for.
func (b *build) fromLayers(ctx context.Context, digest string, config *v1.ConfigFile, layers []layer) (*Image, error) {
	if config.OS != "" && config.OS != "linux" || config.Architecture != "" && config.Architecture != "amd64" {
		return nil, wrongPlatform(config.OS + "/" + config.Architecture)
	}
	if len(layers) > maxLayers {
		return nil, overLimit(maxLayers, "layers")
	}
	if len(layers) == 0 { // any JSON would pass for such a configuration, and claim its digest in the cache
		return nil, errEmpty
	}
	if want := len(config.RootFS.DiffIDs); len(layers) != want {
		return nil, fmt.Errorf("it has %d layers, but its configuration lists %d", len(layers), want)
	}
	var packed usage
	for _, l := range layers {
		if err := packed.count(max(l.size, 0), 0); err != nil {
			return nil, err
		}
	}
	t := b.newTree()
	b.progress.Begin(fmt.Sprintf("Reading layer 1 of %d", len(layers)), packed.bytes)
	for i, l := range layers {
		t.layer = i + 1
		step := fmt.Sprintf("layer %d of %d", t.layer, len(layers))
		b.progress.Describe("Reading " + step)
		if err := t.addLayer(ctx, l, config.RootFS.DiffIDs[i], b.meter(ctx)); err != nil {
			return nil, fmt.Errorf("%s: %w", step, err)
		}
	}
	defaults := config.Config
	return b.finish(ctx, t, Image{Digest: digest, Env: defaults.Env, User: defaults.User, WorkDir: defaults.WorkingDir})
}

func (t *tree) addLayer(ctx context.Context, l layer, diffID v1.Hash, progress func(n int) error) error {
	packed, err := l.open()
	if err != nil {
		return err
	}
	defer packed.Close()
	plain, err := decompress.NewReader(watch(io.LimitReader(packed, l.size), progress))
	if err != nil {
		return err
	}
	defer plain.Close()
	sum := sha256.New()
	if err := t.addTar(ctx, io.TeeReader(plain, sum)); err != nil {
		return err
	}
	return matchDigest(fmt.Sprintf("sha256:%x", sum.Sum(nil)), diffID)
}

func matchDigest(got string, want v1.Hash) error {
	if got != want.String() {
		return fmt.Errorf("damaged: its contents hash to %s, not %s", got, want)
	}
	return nil
}

// fetchJSON decodes the document that has this digest.
func fetchJSON(ctx context.Context, open func(context.Context, v1.Hash) (io.ReadCloser, error), digest v1.Hash, into any) error {
	r, err := open(ctx, digest)
	if err != nil {
		return err
	}
	got, err := decodeJSON(r, into)
	if got != "" {
		err = cmp.Or(matchDigest(got, digest), err)
	}
	return err
}

// decodeJSON decodes and closes r. It returns the document's digest if it could read it all.
func decodeJSON(r io.ReadCloser, into any) (digest string, err error) {
	defer r.Close()
	data, err := io.ReadAll(io.LimitReader(r, maxDocument+1))
	if err != nil {
		return "", err
	}
	if len(data) > maxDocument {
		return "", overSize(maxDocument, "JSON")
	}
	return fmt.Sprintf("sha256:%x", sha256.Sum256(data)), json.Unmarshal(data, into)
}
