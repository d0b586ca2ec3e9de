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
	"github.com/warmpool/warmpool/pool/template/kernel"
)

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
	// Progress hears of slow steps, and gets the output of Setup. It may be nil.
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

	spec driver.Spec
	// partsKey stands for the kernel, agent and empty scratch disk.
	partsKey string
	snapshot driver.Snapshot
	// held keeps cached files from being collected.
	held []io.Closer
}

// Build makes a template, from the cache where it can.
func Build(ctx context.Context, config Config) (_ *Template, err error) {
	if config.Progress == nil {
		config.Progress = io.Discard
	}
	t := &Template{Config: config, Driver: config.Driver.Info()}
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
	if err := t.gatherParts(ctx); err != nil {
		return nil, err
	}
	root, err := image.Resolve(ctx, config.Image, t.imageOptions())
	if err != nil {
		return nil, err
	}
	if err := t.useImage(root); err != nil {
		return nil, err
	}
	if len(config.Setup) > 0 {
		if err := t.setUp(ctx, root); err != nil {
			return nil, err
		}
	}
	return t, t.loadSnapshot(ctx)
}

func (t *Template) imageOptions() image.Options {
	return image.Options{CacheDir: t.Config.CacheDir, Progress: t.Config.Progress}
}

func (t *Template) useImage(root *image.Image) error {
	t.held = append(t.held, root)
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

func (t *Template) say(format string, args ...any) {
	_, _ = fmt.Fprintf(t.Config.Progress, "template %s: %s\n", t.Config.Name, fmt.Sprintf(format, args...))
}

// Close frees the template. Instances that it started keep running, but can no longer be proved.
func (t *Template) Close() error {
	var errs []error
	for _, held := range t.held {
		errs = append(errs, held.Close())
	}
	t.held = nil
	return errors.Join(errs...)
}
