package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
)

const (
	layoutMarker  = "oci-layout"
	layoutIndex   = "index.json"
	savedManifest = "manifest.json"
)

// savedImage is one element of a `docker save` archive's manifest.json.
type savedImage struct {
	Config   string
	RepoTags []string
	Layers   []string
}

// fromFiles builds the image in files: an OCI layout, what `docker save` wrote, or else a root.
// Reading the first two through a tree keeps their paths and symlinks inside them.
func (b *build) fromFiles(ctx context.Context, files *tree, pick string) (*Image, error) {
	var index v1.IndexManifest
	if files.has(layoutMarker) {
		if _, err := files.readJSON(layoutIndex, &index); err != nil {
			return nil, err
		}
	}
	if len(index.Manifests) > 0 {
		digest, err := chooseInLayout(index.Manifests, pick)
		if err != nil {
			return nil, err
		}
		return b.fromManifest(ctx, layoutStore{files}, digest)
	}
	var saved []savedImage
	_, err := files.readJSON(savedManifest, &saved)
	switch {
	case err == nil && len(saved) > 0 && saved[0].Config != "":
		return b.fromSaved(ctx, files, saved, pick)
	case files.has(layoutMarker):
		return nil, errors.New("the OCI layout holds no image")
	case files.has("repositories") && !holdsRoot(files.has):
		return nil, fmt.Errorf("it looks like `docker save` output, but has no usable %s: save it again", savedManifest)
	case pick != "":
		return nil, errors.New("it is a root file system, with no images to pick among")
	case len(files.root.children) == 0:
		return nil, errEmpty
	}
	return b.finish(ctx, files, Image{})
}

// unwrap makes a lone top folder the root if the image is inside it, as after `tar cf root.tar root`.
func (t *tree) unwrap() {
	if len(t.root.children) != 1 {
		return
	}
	for top, e := range t.root.children {
		if top != "usr" && e.folder != nil && holdsImage(func(name string) bool { return e.children[name].node != nil }) {
			t.root.children = e.children
			for _, child := range e.children {
				if child.folder != nil {
					child.parent = t.root
				}
			}
		}
		return
	}
}

func (t *tree) readJSON(file string, into any) (digest string, err error) {
	r, err := t.open(file)
	if err != nil {
		return "", err
	}
	if digest, err = decodeJSON(r, into); err != nil {
		return "", fmt.Errorf("%s: %w", printable(file), err)
	}
	return digest, nil
}

func (b *build) fromSaved(ctx context.Context, files *tree, saved []savedImage, pick string) (*Image, error) {
	names := map[int][]string{}
	for i, s := range saved {
		names[i] = append(s.RepoTags, s.Config)
	}
	chosen, err := choose(names, pick)
	if err != nil {
		return nil, err
	}
	var config v1.ConfigFile
	id, err := files.readJSON(saved[chosen].Config, &config)
	if err != nil {
		return nil, err
	}
	if img, err := b.openBuild(ctx, b.buildDir(id)); !errors.Is(err, ErrNotCached) {
		return img, err
	}
	var layers []layer
	for _, file := range saved[chosen].Layers {
		n, err := files.file(file)
		if err != nil {
			return nil, err
		}
		layers = append(layers, layer{n.size, func() (io.ReadCloser, error) { return files.contents(n) }})
	}
	return b.fromLayers(ctx, id, &config, layers)
}

func chooseInLayout(entries []v1.Descriptor, pick string) (v1.Hash, error) {
	entries, err := forGuest(entries)
	if err != nil {
		return v1.Hash{}, err
	}
	names := map[v1.Hash][]string{}
	for _, entry := range entries {
		for _, key := range []string{"io.containerd.image.name", "org.opencontainers.image.ref.name"} {
			if tag := entry.Annotations[key]; tag != "" {
				names[entry.Digest] = append(names[entry.Digest], tag)
			}
		}
		names[entry.Digest] = append(names[entry.Digest], entry.Digest.String())
	}
	return choose(names, pick)
}

// choose returns the one image that goes by pick or, given no pick, the only image.
func choose[ID comparable](names map[ID][]string, pick string) (ID, error) {
	var matches []ID
	for id, known := range names {
		if pick == "" || slices.ContainsFunc(known, func(n string) bool { return fullName(n) == fullName(pick) }) {
			matches = append(matches, id)
		}
	}
	if len(matches) == 1 {
		return matches[0], nil
	}
	var choices []string
	for _, known := range names {
		choices = append(choices, printable(known[0]))
	}
	slices.Sort(choices)
	var none ID
	return none, fmt.Errorf("name one of its images after a #: %s", strings.Join(choices[:min(len(choices), 10)], ", "))
}

// fullName spells out a reference, so that python and docker.io/library/python:latest compare equal.
func fullName(ref string) string {
	if parsed, err := name.ParseReference(ref); err == nil {
		return parsed.Name()
	}
	return ref
}

type layoutStore struct{ files *tree }

func (s layoutStore) blob(_ context.Context, digest v1.Hash) (io.ReadCloser, error) {
	return s.files.open("blobs/" + digest.Algorithm + "/" + digest.Hex)
}

func (s layoutStore) manifest(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	return s.blob(ctx, digest)
}
