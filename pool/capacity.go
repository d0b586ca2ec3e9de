package pool

// Capacity is how many leases of a template can exist at once: its warm.max,
// or as many as fit in the host's memory beside the other templates' warm.min.
// CPUs are shared, and set no limit. It is zero for a template that is not served.
func (p *Pool[I]) Capacity(template string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	g, err := p.serving(template)
	if err != nil {
		return 0
	}
	each := g.serving.info.Memory
	if each == 0 {
		return g.WarmMax
	}
	memory := p.host.Memory
	for _, other := range p.groups {
		if other != g && other.serving != nil {
			memory -= int64(other.WarmMin) * other.serving.info.Memory
		}
	}
	return min(g.WarmMax, max(int(memory/each), g.entitled()))
}
