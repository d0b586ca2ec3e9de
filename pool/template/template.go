// Package template turns an image into a root disk and a sealed snapshot,
// cached by digest, and starts instances from it. Every instance is a restore
// of that snapshot; the machine that was booted to make it runs no leased code.
package template

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template/image"
	"github.com/warmpool/warmpool/pool/template/internal/progress"
	"github.com/warmpool/warmpool/pool/template/kernel"
)

var errClosed = errors.New("the template is closed")

// Config is a template's settings, with defaults filled in.
type Config struct {
	Name   string
	Image  string
	Driver driver.Driver
	Caps   driver.Caps
	Level  driver.Level
	// Env adds to the image's; User and WorkDir replace the image's when set.
	Env           []string
	User, WorkDir string
	// Setup commands run once, as root, and what they write becomes part of
	// the image. Warmup commands run after each restore. Both go to /bin/sh.
	Setup, Warmup []string
	// SetupNetwork gives the guest that runs Setup its egress, and returns
	// variables for the commands and how to take it away. It may be nil.
	SetupNetwork func(context.Context, *guest.Conn) (env []string, revoke func(), err error)

	// Kernel is needed by virtual drivers only.
	Kernel *kernel.Kernel
	// Agent is the path of the guest binary.
	Agent string
	// CacheDir holds images and snapshots. RunDir gets one folder for each instance, named by its ID.
	CacheDir, RunDir string
	// Progress gets whole lines about slow steps, each with the template's name. It may be nil.
	Progress io.Writer
}

// Template is one version of a template, ready to start instances. Its fields do not change.
type Template struct {
	Config Config
	Driver driver.Info
	// Cell is how commands run: the image's settings under the template's.
	Cell wire.Cell
	// ImageDigest covers the image and the result of Setup; SnapshotDigest, all that an instance starts from.
	ImageDigest, SnapshotDigest string
	// Root is the root disk, and RAM the file under every guest's memory.
	Root, RAM Sealed

	image *image.Image
	spec  driver.Spec
	// partsKey stands for the kernel, agent and empty scratch disk.
	partsKey string
	snapshot driver.Snapshot
	// held keeps cached files from being collected.
	held []io.Closer
	// sources is nil in a template that only describes an adopted instance.
	sources *sources
	// progress is used only during Build.
	progress *progress.Reporter
}

// Build makes a template, from the cache where it can.
func Build(ctx context.Context, config Config) (_ *Template, err error) {
	reporter, stop := progress.Start(config.Progress)
	defer stop()
	t := &Template{Config: config, Driver: config.Driver.Info(), sources: &sources{}, progress: reporter}
	defer func() {
		if err != nil {
			err = errors.Join(err, t.Close())
		}
	}()
	if err := t.Driver.Honours(config.Level); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(config.RunDir, 0o700); err != nil {
		return nil, err
	}
	steps := []func(context.Context) error{t.gatherParts, t.resolveImage}
	if len(config.Setup) > 0 {
		steps = append(steps, t.setUp)
	}
	steps = append(steps, t.loadSnapshot)
	for i, step := range steps {
		reporter.SetPrefix(fmt.Sprintf("template %s: step %d of %d: ", config.Name, i+1, len(steps)))
		reporter.BeginQuietly("Looking in the cache", 0)
		if err := step(ctx); err != nil {
			return nil, err
		}
	}
	if err := t.Check(); err != nil {
		return nil, err
	}
	return t, nil
}

func (t *Template) resolveImage(ctx context.Context) error {
	root, err := image.Resolve(ctx, t.Config.Image, t.imageOptions())
	if err != nil {
		return err
	}
	return t.useImage(root)
}

func (t *Template) imageOptions() image.Options {
	return image.Options{CacheDir: t.Config.CacheDir, Progress: t.progress}
}

func (t *Template) useImage(root *image.Image) error {
	t.held, t.image, t.sources.root = append(t.held, root), root, root.Checked
	id, err := Identify(root.Disk)
	if err != nil {
		return err
	}
	t.ImageDigest, t.spec.Root = root.Digest, root.Disk
	t.Root = Sealed{Path: root.Disk, Digest: root.DiskDigest, ID: id}
	t.Cell = wire.Cell{
		Env:       wire.MergeEnv(root.Env, t.Config.Env),
		User:      cmp.Or(t.Config.User, root.User, "0"),
		WorkDir:   cmp.Or(t.Config.WorkDir, root.WorkDir),
		Processes: t.Config.Caps.Processes,
	}
	return nil
}

// Close frees the template. Instances that it started keep running, but can no longer be proved.
func (t *Template) Close() error {
	if t.sources != nil {
		// An earlier template may still send its restores here.
		t.sources.fail(errClosed)
	}
	var errs []error
	for _, held := range t.held {
		errs = append(errs, held.Close())
	}
	t.held = nil
	return errors.Join(errs...)
}
