package e2b

import (
	"fmt"
	"net/http"
	"slices"

	"github.com/warmpool/warmpool/lease/api"
)

type network struct {
	AllowOut, DenyOut []string
	Internet          *bool `json:"allow_internet_access"`
	// No port is ever published, so these three can only be off.
	AllowPublicTraffic, ExposeLocalhostPorts bool
	HTTPSPorts                               []int
	DNSServers                               []string
	EgressProxy, Rules                       map[string]any
	MaskRequestHost                          string
}

func everything(address string) bool { return address == "0.0.0.0/0" || address == "::/0" }

// policy is nil where the template's is left as it is.
func (n network) policy() (*api.EgressPolicy, error) {
	if len(n.EgressProxy)+len(n.Rules)+len(n.MaskRequestHost)+len(n.DNSServers) > 0 {
		return nil, unsupported("network.rules, egressProxy, dnsServers or maskRequestHost (a template's egress and secrets do that)")
	}
	if n.AllowPublicTraffic || n.ExposeLocalhostPorts || len(n.HTTPSPorts) > 0 {
		return nil, unsupported("network.allowPublicTraffic, exposeLocalhostPorts or httpsPorts (use `warmpool forward`)")
	}
	denied := n.Internet != nil && !*n.Internet || slices.ContainsFunc(n.DenyOut, everything)
	switch {
	case len(n.DenyOut) > 0 && !denied:
		return nil, unsupported(fmt.Sprintf("denying %.64q alone: deny 0.0.0.0/0, and list host names in allowOut", n.DenyOut[0]))
	case denied && slices.ContainsFunc(n.AllowOut, everything):
		return nil, invalid("allowOut allows everything, and the request also denies it: list host names")
	case slices.ContainsFunc(n.AllowOut, everything), len(n.AllowOut) == 0 && !denied:
		return nil, nil
	}
	policy := &api.EgressPolicy{}
	for _, host := range n.AllowOut {
		policy.Allow = append(policy.Allow, &api.EgressRule{Host: host})
	}
	return policy, nil
}

func (f front) setNetwork(w http.ResponseWriter, r *http.Request) error {
	// Before the body is read, so that the request can still go to the sandbox's own node.
	if _, err := f.running(r); err != nil {
		return err
	}
	var asked network
	if err := decode(w, r, &asked); err != nil {
		return err
	}
	policy, err := asked.policy()
	if err != nil {
		return err
	}
	if policy == nil {
		return api.Errorf(api.ReasonPolicyWidened, "a sandbox's network can only be narrowed: list the hosts to keep in allowOut, or deny 0.0.0.0/0")
	}
	_, err = f.svc.TightenEgress(r.Context(), &api.TightenEgressRequest{Lease: r.PathValue("id"), Allow: policy.GetAllow()})
	return done(w, err)
}
