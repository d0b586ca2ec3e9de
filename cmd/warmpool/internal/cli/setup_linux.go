package cli

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/config"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/host"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/serve"
)

type setupCmd struct {
	hostFlags
	report
}

func (c *setupCmd) Run(ctx context.Context, con *console) error {
	h, err := c.open(con)
	if err != nil {
		return err
	}
	k, err := h.Kernel(ctx)
	if err != nil {
		return err
	}
	d, err := h.Driver(ctx, cmp.Or(c.Driver, config.DriverAuto))
	if err != nil {
		return err
	}
	rows := newTable("kernel", k.Release)
	rows.row("driver", d.Info().Name)
	rows.row("cache", h.CacheDir)
	return c.printTable(con, map[string]string{"kernel": k.Release, "driver": d.Info().Name, "cache": h.CacheDir}, rows)
}

type configCmd struct {
	hostFlags
	Check bool `help:"Also open its drivers and kernel on this machine, as serve would."`
	report
}

func (c *configCmd) Run(ctx context.Context, con *console) error {
	configuration, err := c.load("")
	if err != nil {
		return err
	}
	if c.Check {
		h, err := host.Open(configuration, host.Options{Progress: con.progress()})
		if err == nil {
			_, err = serve.Resolve(ctx, h)
		}
		if err != nil {
			return err
		}
	}
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(configuration), encoder.Close()); err != nil {
		return err
	}
	if !c.JSON {
		_, err := con.stdout.WriteString(text.String())
		return err
	}
	var plain any
	if err := yaml.Unmarshal([]byte(text.String()), &plain); err != nil {
		return err
	}
	return con.printJSON(plain)
}
