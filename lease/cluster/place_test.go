package cluster_test

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
)

func TestABrokenTemplateKeepsNoOtherLeaseFromItsNode(t *testing.T) {
	s := newSite(t)
	ctx, a, b := t.Context(), s.add("a", single), s.add("b", single)
	broken := b.Config.Templates[0]
	broken.Build.Name, broken.Build.Agent = "broken", filepath.Join(t.TempDir(), "missing")
	b.Node.Reload(append(slices.Clone(b.Config.Templates), broken))
	eventually(t, "a has asked b for the broken template", func() bool {
		_, err := a.Leases.Acquire(ctx, &api.AcquireRequest{Template: "broken", Wait: patient})
		return api.ReasonOf(err) == api.ReasonUnavailable
	})
	_, err := a.Leases.Acquire(ctx, &api.AcquireRequest{Template: "b", Wait: patient})
	check(t, err)
}
