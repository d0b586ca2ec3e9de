// Package policy says what a lease may reach. It is pure: it resolves and
// dials nothing. A Policy is immutable, its zero value denies everything, and
// nothing derived from it by Narrow allows what it does not.
//
// Only the rules with the most specific host apply to a name, so a rule for
// api.example.com overrides one for *.example.com. Among those, a request
// needs one rule that allows all of it.
package policy

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// MaxRules bounds a policy.
const MaxRules = 1024

var (
	// ErrInvalid is wrapped by the error for a rule that cannot be understood.
	ErrInvalid = errors.New("invalid egress rule")
	// ErrWider is wrapped by the error for a rule that asks for more than its policy allows.
	ErrWider = errors.New("egress can be narrowed but not widened")

	errTooMany = fmt.Errorf("%w: a policy holds at most %d rules", ErrInvalid, MaxRules)
)

// Policy is a checked set of rules.
type Policy struct {
	byHost  map[string]Rules
	rules   []Rule
	version string
	opened  []string
}

// New checks an operator's rules and fills in their defaults.
func New(rules []Rule) (Policy, error) {
	if len(rules) > MaxRules {
		return Policy{}, errTooMany
	}
	byHost := map[string]Rules{}
	for _, typed := range rules {
		rule, err := typed.clean()
		if err != nil {
			return Policy{}, err
		}
		rule.fillDefaults()
		for _, other := range byHost[rule.Host] {
			if err := rule.agreesWith(other); err != nil {
				return Policy{}, err
			}
		}
		byHost[rule.Host] = byHost[rule.Host].with(rule)
	}
	return seal(byHost), nil
}

// Restore is the policy whose Rules these were. It checks nothing.
func Restore(rules []Rule) Policy {
	byHost := map[string]Rules{}
	for _, rule := range rules {
		byHost[rule.Host] = append(byHost[rule.Host], rule)
	}
	return seal(byHost)
}

func seal(byHost map[string]Rules) Policy {
	p := Policy{byHost: byHost}
	for _, host := range slices.Sorted(maps.Keys(byHost)) {
		rules := byHost[host]
		slices.SortFunc(rules, func(a, b Rule) int { return strings.Compare(fmt.Sprint(a), fmt.Sprint(b)) })
		p.rules = append(p.rules, rules...)
		if rules.Limited() {
			p.opened = append(p.opened, host)
		}
	}
	p.version = digest(p.rules)
	return p
}

func digest(rules []Rule) string {
	text, _ := json.Marshal(rules) //nolint:errchkjson // Strings and integers always encode.
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:8])
}

// Rules returns the rules in their one canonical form, which New accepts. Do not change them.
func (p Policy) Rules() []Rule { return p.rules }

// Version is a digest of Rules: however it was typed, the same policy has the same version.
func (p Policy) Version() string {
	if p.version == "" {
		return digest(nil)
	}
	return p.version
}

// Opened lists, in order, the hosts whose rules can be enforced only by opening their TLS.
func (p Policy) Opened() []string { return p.opened }

// For returns the rules that apply to a host in canonical form, or to every
// name under a wildcard that has no more specific rule. None means denied.
func (p Policy) For(host string) Rules {
	rules, found := p.byHost[host]
	for rest, more := host, true; !found && more; {
		if _, rest, more = strings.Cut(rest, "."); more {
			rules, found = p.byHost["*."+rest]
		}
	}
	if !found || rules[0].Deny {
		return nil
	}
	return rules
}

// Covers reports whether pattern, a name or wildcard, includes all of host.
func Covers(pattern, host string) bool {
	suffix, wild := strings.CutPrefix(pattern, "*")
	return pattern == host || wild && strings.HasSuffix(host, suffix)
}

// Rules are those of one host.
type Rules []Rule

func (rs Rules) with(rule Rule) Rules {
	if slices.ContainsFunc(rs, func(r Rule) bool { return reflect.DeepEqual(r, rule) }) {
		return rs
	}
	return append(rs, rule)
}

// Equal reports whether both say the same.
func (rs Rules) Equal(other Rules) bool { return reflect.DeepEqual(rs, other) }

// Ports lists the ports that any rule allows.
func (rs Rules) Ports() []uint16 {
	var ports []uint16
	for _, r := range rs {
		ports = append(ports, r.Ports...)
	}
	return sortedSet(ports)
}

// OnPort keeps the rules that allow port. They all have one Address and one Cleartext.
func (rs Rules) OnPort(port uint16) Rules {
	var kept Rules
	for _, r := range rs {
		if slices.Contains(r.Ports, port) {
			kept = append(kept, r)
		}
	}
	return kept
}

// Limited reports whether any rule looks inside requests.
func (rs Rules) Limited() bool {
	return slices.ContainsFunc(rs, func(r Rule) bool { return r.Methods != nil || r.Paths != nil || r.MaxUpload > 0 })
}

// WithMethod keeps the rules that allow method.
func (rs Rules) WithMethod(method string) Rules {
	return slices.DeleteFunc(slices.Clone(rs), func(r Rule) bool { return r.Methods != nil && !slices.Contains(r.Methods, method) })
}

// ForPath returns the most generous rule that allows a path as it stands in a
// request, and the path to send on: under a rule with paths, the one that was matched.
func (rs Rules) ForPath(escaped string) (best Rule, send string, ok bool) {
	path, err := parsePath(escaped)
	for _, r := range rs {
		if r.Paths != nil && (err != nil || !underAny(r.Paths, path.canonical)) {
			continue
		}
		if !ok || best.MaxUpload > 0 && (r.MaxUpload == 0 || r.MaxUpload > best.MaxUpload) {
			best, ok = r, true
		}
	}
	if best.Paths == nil {
		return best, escaped, ok
	}
	return best, path.escaped, ok
}
