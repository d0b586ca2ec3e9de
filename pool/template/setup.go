package template

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template/image"
)

// commandTimeout ends a setup or warmup command that hangs.
const commandTimeout = 30 * time.Minute

// setUp replaces the template's image by one that holds what Setup wrote. Only
// files carry over, so no process of Setup's is ever cloned.
func (t *Template) setUp(ctx context.Context, base *image.Image) error {
	key := digestOf(t.Cell.Env, t.Cell.WorkDir, t.Config.Setup)
	derived, err := image.Lookup(base, key, t.imageOptions())
	if errors.Is(err, image.ErrNotCached) {
		derived, err = t.derive(ctx, base, key)
	}
	if err != nil {
		return err
	}
	return t.useImage(derived)
}

func (t *Template) derive(ctx context.Context, base *image.Image, key string) (_ *image.Image, err error) {
	instance, err := t.bootWithRetry(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, instance.Destroy(context.WithoutCancel(ctx))) }()
	if err := instance.runSetup(ctx); err != nil {
		return nil, err
	}
	root, err := instance.Guest.Files("0").Export(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	reader, writer := io.Pipe()
	defer func() { _ = reader.Close() }()
	go func() {
		archive := tar.NewWriter(writer)
		err := guest.Tar{Image: true}.Write(archive, root)
		if err == nil {
			err = archive.Close()
		}
		writer.CloseWithError(err)
	}()
	return image.FromTar(ctx, base, key, reader, t.imageOptions())
}

func (i *Instance) runSetup(ctx context.Context) error {
	config := i.Template.Config
	spec := wire.Exec{User: "0"}
	if config.SetupNetwork != nil {
		env, revoke, err := config.SetupNetwork(ctx, i.Guest)
		if err != nil {
			return err
		}
		defer revoke()
		spec.Env = env
	}
	for _, command := range config.Setup {
		i.Template.say("setup: %s", command)
		if err := i.runShell(ctx, spec, command, config.Progress); err != nil {
			return fmt.Errorf("setup: %w", err)
		}
	}
	return i.Guest.Stop(ctx)
}

func (i *Instance) runShell(ctx context.Context, spec wire.Exec, command string, show io.Writer) error {
	spec.Argv, spec.Timeout = []string{"/bin/sh", "-c", command}, commandTimeout
	var last tail
	output := io.Writer(&last)
	if show != nil {
		output = io.MultiWriter(&last, show)
	}
	exit, err := i.Guest.Run(ctx, spec, output, output)
	if err != nil {
		return fmt.Errorf("%q: %w", command, err)
	}
	if exit.Code != 0 {
		return fmt.Errorf("%q %s: %s", command, &exit, wire.Printable(strings.Join(strings.Fields(string(last)), " ")))
	}
	return nil
}

// tail keeps the end of a command's output, where the reason for a failure stands.
type tail []byte

func (t *tail) Write(p []byte) (int, error) {
	const keep = 300
	*t = append(*t, p[max(0, len(p)-keep):]...)
	*t = (*t)[max(0, len(*t)-keep):]
	return len(p), nil
}
