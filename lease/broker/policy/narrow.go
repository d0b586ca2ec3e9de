package policy

import (
	"fmt"
	"slices"
)

// Narrow returns what both p and rules allow. It refuses a rule that names a
// host, port, method, path or size beyond p, rather than grant less than was asked.
func (p Policy) Narrow(rules []Rule) (Policy, error) {
	if len(rules) > MaxRules {
		return Policy{}, errTooMany
	}
	asked := Policy{byHost: map[string]Rules{}}
	for _, typed := range rules {
		rule, err := typed.clean()
		if err != nil {
			return Policy{}, err
		}
		if excess := p.For(rule.Host).excess(rule); excess != "" {
			return Policy{}, fmt.Errorf("%w: %s", ErrWider, excess)
		}
		if others := asked.byHost[rule.Host]; others != nil && others[0].Deny != rule.Deny {
			return Policy{}, rule.agreesWith(others[0])
		}
		asked.byHost[rule.Host] = append(asked.byHost[rule.Host], rule)
	}

	// A wildcard that is kept must keep the exceptions that p makes to it.
	byHost, count := map[string]Rules{}, 0
	for _, hosts := range []map[string]Rules{asked.byHost, p.byHost} {
		for host := range hosts {
			wanted := asked.For(host)
			if byHost[host] != nil || wanted == nil && asked.byHost[host] == nil {
				continue
			}
			allowed := p.For(host)
			if count += max(1, len(allowed)*len(wanted)); count > MaxRules {
				return Policy{}, errTooMany
			}
			byHost[host] = allowed.intersect(wanted, host)
		}
	}
	return seal(byHost), nil
}

// excess says what asked wants that no rule gives, or nothing.
func (rs Rules) excess(asked Rule) string {
	if asked.Deny {
		return ""
	}
	if rs == nil {
		return asked.Host + " is not allowed"
	}
	var given Rules
	for _, r := range rs {
		if both, ok := r.intersect(asked); ok {
			given = append(given, both)
		}
	}
	lacks := func(has func(Rule) bool) bool { return !slices.ContainsFunc(given, has) }
	for _, port := range asked.Ports {
		if rs.OnPort(port) == nil || given != nil && given.OnPort(port) == nil {
			return fmt.Sprintf("%s is not allowed on port %d", asked.Host, port)
		}
	}
	for _, method := range asked.Methods {
		if len(rs.WithMethod(method)) == 0 || given != nil && len(given.WithMethod(method)) == 0 {
			return fmt.Sprintf("%s does not allow %s", asked.Host, method)
		}
	}
	for _, path := range asked.Paths {
		if lacks(func(r Rule) bool { return underAny(r.Paths, path) }) {
			return fmt.Sprintf("%s does not allow all of %s", asked.Host, path)
		}
	}
	switch {
	case given == nil:
		return "no one rule for " + asked.Host + " allows those ports and methods together"
	case asked.MaxUpload > 0 && lacks(func(r Rule) bool { return r.MaxUpload == asked.MaxUpload }):
		return fmt.Sprintf("%s does not allow %d bytes of uploads", asked.Host, asked.MaxUpload)
	case asked.Address != "" && lacks(func(r Rule) bool { return r.Address == asked.Address }),
		asked.Cleartext && lacks(func(r Rule) bool { return r.Cleartext }):
		return "only the operator sets address and cleartext for " + asked.Host
	}
	return ""
}

func (rs Rules) intersect(wanted Rules, host string) Rules {
	var result Rules
	for _, allowed := range rs {
		for _, asked := range wanted {
			if both, ok := allowed.intersect(asked); ok {
				both.Host = host
				result = result.with(both)
			}
		}
	}
	if result == nil {
		return Rules{{Host: host, Deny: true}}
	}
	return result
}

// intersect returns what both rules allow, on r's address, if that is anything.
func (r Rule) intersect(asked Rule) (Rule, bool) {
	if asked.Ports != nil {
		if r.Ports = common(r.Ports, asked.Ports); r.Ports == nil {
			return r, false
		}
	}
	if r.Methods == nil {
		r.Methods = asked.Methods
	} else if asked.Methods != nil {
		if r.Methods = common(r.Methods, asked.Methods); r.Methods == nil {
			return r, false
		}
	}
	if r.Paths == nil {
		r.Paths = asked.Paths
	} else if asked.Paths != nil {
		r.Paths = sortedSet(slices.DeleteFunc(slices.Concat(r.Paths, asked.Paths), func(path string) bool {
			return !underAny(r.Paths, path) || !underAny(asked.Paths, path)
		}))
		if r.Paths == nil {
			return r, false
		}
	}
	if r.MaxUpload == 0 && asked.MaxUpload > 0 {
		r.MaxUpload, r.Meter = asked.MaxUpload, asked.Host
	} else if asked.MaxUpload > 0 {
		r.MaxUpload = min(r.MaxUpload, asked.MaxUpload)
	}
	return r, true
}
