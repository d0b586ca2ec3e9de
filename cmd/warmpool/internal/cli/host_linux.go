package cli

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"strings"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/config"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/host"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/serve"
	"github.com/warmpool/warmpool/lease"
)

// load reads the configuration under the flags. listen may be empty.
func (f *hostFlags) load(listen string) (*config.Config, error) {
	c, err := config.Load(f.Config)
	if err != nil {
		return nil, err
	}
	return c, c.Override(listen, f.Driver)
}

// open opens this machine for a command that starts guests of its own.
func (f *hostFlags) open(con *console) (*host.Host, error) {
	c, err := f.load("")
	if err != nil {
		return nil, err
	}
	return host.Open(c, host.Options{OneShot: true, Progress: con.progress()})
}

// oneShot is open, for one of the templates.
func (f *hostFlags) oneShot(con *console, template string) (*host.Host, error) {
	h, err := f.open(con)
	if err != nil {
		return nil, err
	}
	return h, h.Config.Only(template)
}

// fixWarm makes a template's pool one size.
func fixWarm(h *host.Host, template string, instances int) {
	t := h.Config.Templates[template]
	t.Warm = config.Warm{Min: instances, Max: instances}
	h.Config.Templates[template] = t
}

// embed starts a pool of one instance, and returns its client and how to end it.
func (f *hostFlags) embed(ctx context.Context, con *console, template string) (*lease.Client, func() error, error) {
	h, err := f.oneShot(con, template)
	if err != nil {
		return nil, nil, err
	}
	fixWarm(h, template, 1)
	return startPool(ctx, h)
}

// startPool serves a host's templates from a state folder that ends with it, and returns once they are warm.
func startPool(ctx context.Context, h *host.Host) (client *lease.Client, stop func() error, err error) {
	scratch, err := h.Scratch(ctx)
	if err != nil {
		return nil, nil, err
	}
	// The file's address, store and outputs are those of the service that it describes.
	c := h.Config
	c.Listen, c.URL, c.TLS, c.Outputs.To = "127.0.0.1:0", "", config.TLS{}, ""
	c.Store, c.Cluster = "", config.Cluster{}
	server, err := serve.Start(ctx, h, serve.Options{StateDir: scratch.Dir, Console: slog.DiscardHandler, Version: version()})
	if err != nil {
		return nil, nil, errors.Join(err, scratch.Remove(ctx))
	}
	key, err := server.Node.AdminKey()
	if err == nil {
		err = server.Node.WaitReady(ctx)
	}
	if err == nil {
		client, err = lease.New(lease.Config{URL: server.LocalURL, Key: key})
	}
	if err != nil {
		return nil, nil, errors.Join(err, server.Close(), scratch.Remove(ctx))
	}
	return client, func() error {
		client.Close()
		return errors.Join(server.Close(), scratch.Remove(ctx))
	}, nil
}

// progress is a writer whose lines, a guest's among them, are said.
func (c *console) progress() io.Writer { return progressWriter{c} }

type progressWriter struct{ con *console }

func (w progressWriter) Write(text []byte) (int, error) {
	for line := range strings.Lines(string(text)) {
		w.con.say("%s", strings.TrimSpace(line))
	}
	return len(text), nil
}
