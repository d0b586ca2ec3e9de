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
	"github.com/warmpool/warmpool/pool/template/internal/progress"
)

// commandTimeout ends a setup or warmup command that hangs.
const commandTimeout = 30 * time.Minute

// setUp replaces the template's image by one that holds what Setup wrote. Only
// files carry over, so no process of Setup's is ever cloned.
func (t *Template) setUp(ctx context.Context) error {
	base, key := t.image, digestOf(t.Cell.Env, t.Cell.WorkDir, t.Config.Setup)
	derived, err := image.Lookup(ctx, base, key, t.imageOptions())
	if errors.Is(err, image.ErrNotCached) {
		derived, err = t.derive(ctx, base, key)
	}
	if err != nil {
		return err
	}
	return t.useImage(derived)
}

func (t *Template) derive(ctx context.Context, base *image.Image, key string) (_ *image.Image, err error) {
	// Decay in the base would get a digest of its own in the result, and never be found.
	if err := base.Rehash(ctx, t.imageOptions()); err != nil {
		return nil, err
	}
	t.progress.BeginQuietly("Starting a guest for the setup", 0)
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
			err = errors.Join(archive.Close(), t.Check())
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
	for n, command := range config.Setup {
		output := &setupOutput{progress: i.Template.progress, step: fmt.Sprintf("setup %d of %d", n+1, len(config.Setup))}
		output.progress.Begin(output.step+": "+oneLine(command), 0)
		if err := i.runShell(ctx, spec, command, output); err != nil {
			output.sayLastLines()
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
		return fmt.Errorf("%q %s: %s", command, &exit, oneLine(string(last)))
	}
	return nil
}

func oneLine(text string) string { return wire.Printable(strings.Join(strings.Fields(text), " ")) }

// setupOutput has a command's latest line describe its step, and keeps its last lines in case it fails.
type setupOutput struct {
	progress *progress.Reporter
	step     string
	kept     []byte
}

func (o *setupOutput) Write(p []byte) (int, error) {
	const keep = 8 << 10
	o.kept = append(o.kept, p[max(0, len(p)-keep):]...)
	o.kept = o.kept[max(0, len(o.kept)-keep):]
	for _, line := range o.lastLines(1) {
		o.progress.Describe(o.step + ": " + oneLine(line))
	}
	return len(p), nil
}

func (o *setupOutput) lastLines(n int) []string {
	lines := strings.FieldsFunc(string(o.kept), func(r rune) bool { return r == '\n' || r == '\r' })
	return lines[max(0, len(lines)-n):]
}

func (o *setupOutput) sayLastLines() {
	for _, line := range o.lastLines(30) {
		o.progress.Say("%s: %s", o.step, oneLine(line))
	}
}

// tail keeps the end of a command's output, where the reason for a failure stands.
type tail []byte

func (t *tail) Write(p []byte) (int, error) {
	const keep = 300
	*t = append(*t, p[max(0, len(p)-keep):]...)
	*t = (*t)[max(0, len(*t)-keep):]
	return len(p), nil
}
