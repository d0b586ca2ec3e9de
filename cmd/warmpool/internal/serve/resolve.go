package serve

import (
	"context"
	"strings"
	"time"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/host"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/outputs"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/sizing"
)

// Resolve turns a host's configuration into a node's settings, with every driver opened.
func Resolve(ctx context.Context, h *host.Host) (node.Config, error) {
	c := h.Config
	settings := node.Config{
		Host:   sizing.Host{CPUs: c.Host.CPUs, Memory: int64(c.Host.Memory)},
		Owners: c.Owners,
		Broker: broker.Config{Proxy: string(c.Upstream.Proxy), NoProxy: strings.Join(c.Upstream.NoProxy, ",")},

		Outputs:    outputs.Location{To: c.Outputs.To, Endpoint: c.Outputs.Endpoint, Region: c.Outputs.Region},
		OutputHold: time.Duration(c.Outputs.Hold), MaxOutputBytes: int64(c.Outputs.MaxSize), MaxRecordBytes: int64(c.Records.MaxSize),
		MaxDiskBytes: int64(c.Host.Disk), MinRetention: time.Duration(c.Records.MinRetention),
	}
	if c.Upstream.CA != "" {
		settings.Broker.UpstreamRoots = []string{string(c.Upstream.CA)}
	}
	for _, name := range c.TemplateNames() {
		build, err := h.Template(ctx, name)
		if err != nil {
			return node.Config{}, err
		}
		t := c.Templates[name]
		settings.Templates = append(settings.Templates, node.Template{
			Build: build, Terms: t.Terms, SetupEgress: t.SetupPolicy,
			Pool: pool.Template{
				WarmMin: t.Warm.Min, WarmMax: t.Warm.Max, Budget: time.Duration(t.Budget),
				MaxLeases: t.Reuse.MaxLeases, MaxAge: time.Duration(t.Reuse.MaxAge),
			},
		})
	}
	return settings, nil
}
