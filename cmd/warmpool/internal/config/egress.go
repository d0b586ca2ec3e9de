package config

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/units"
)

// Rule is a policy.Rule as it is written.
type Rule struct {
	Host      string     `yaml:"host"`
	Address   string     `yaml:"address,omitempty"`
	Ports     []int      `yaml:"ports,omitempty,flow"`
	Methods   []string   `yaml:"methods,omitempty,flow"`
	Paths     []string   `yaml:"paths,omitempty,flow"`
	MaxUpload units.Size `yaml:"max_upload,omitempty"`
	Deny      bool       `yaml:"deny,omitempty"`
	Cleartext bool       `yaml:"cleartext,omitempty"`
}

func (Rule) abbreviated() {}

// Secret is a broker.Secret as it is written. The file never holds a value.
type Secret struct {
	Name   string `yaml:"name,omitempty"`
	Host   string `yaml:"host"`
	Kind   string `yaml:"kind,omitempty"`
	Header string `yaml:"header,omitempty"`
	User   string `yaml:"user,omitempty"`
	File   Path   `yaml:"file,omitempty"`
	// Command is one line for the shell, or a program and its arguments.
	Command []string       `yaml:"command,omitempty,flow"`
	Refresh units.Duration `yaml:"refresh,omitempty"`
	Tenants []string       `yaml:"tenants,omitempty,flow"`
}

// ProxyURL may hold a password, so it is printed without one and quoted in no error.
type ProxyURL string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *ProxyURL) UnmarshalText(text []byte) error {
	if *p = ProxyURL(strings.TrimSpace(string(text))); *p != "" && !strings.Contains(string(*p), "://") {
		*p = "http://" + *p
	}
	if parsed, err := url.Parse(string(*p)); *p != "" && (err != nil || parsed.Host == "") {
		return errors.New("write it as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT")
	}
	return nil
}

// MarshalText implements encoding.TextMarshaler.
func (p ProxyURL) MarshalText() ([]byte, error) {
	parsed, err := url.Parse(string(p))
	return []byte(parsed.Redacted()), err
}

// settleTerms turns what a template says of its leases into what the service and the broker take.
func (c *Config) settleTerms(at string, t *Template) (err error) {
	t.Terms = service.Terms{Audiences: t.Audiences, Limits: service.Limits{
		TTL: time.Duration(t.Lease.TTL), IdleTimeout: time.Duration(t.Lease.IdleTimeout), MaxLifetime: time.Duration(t.Lease.MaxLifetime),
		Authority: time.Duration(t.Lease.Authority), Retention: time.Duration(t.Lease.Retention),
	}}
	if t.Terms.Egress, err = c.policyOf(at+"egress", t.Egress); err != nil {
		return err
	}
	if !c.Sets(at+"setup_egress") && len(t.Setup) > 0 {
		t.SetupEgress = t.Egress
	}
	if t.SetupPolicy, err = c.policyOf(at+"setup_egress", t.SetupEgress); err != nil {
		return err
	}
	for i, typed := range t.Secrets {
		path := fmt.Sprintf("%ssecrets[%d]", at, i)
		if err := cmp.Or(
			c.require((typed.File == "") != (typed.Command == nil), path, "say where its value is, with one of file and command"),
			c.checkExists(path+".file", typed.File, "name the file that holds the value"),
			c.requireItems(path+".tenants", len(typed.Tenants)),
			c.require(!slices.Contains(typed.Tenants, "*"), path+".tenants", `"*" names no tenant: list those that get the secret`),
		); err != nil {
			return err
		}
		t.Terms.Secrets = append(t.Terms.Secrets, broker.Secret{
			Name: typed.Name, Host: typed.Host, Kind: typed.Kind, Header: typed.Header, Username: typed.User, Tenants: typed.Tenants,
			File: string(typed.File), Command: c.inFolder(typed.Command), Refresh: time.Duration(typed.Refresh),
		})
		if err := broker.CheckSecrets(t.Terms.Egress, t.Terms.Secrets); err != nil {
			return c.Errorf(path, "%w", err)
		}
	}
	return nil
}

// inFolder makes a command run in the configuration's folder, where its relative paths start.
func (c *Config) inFolder(command []string) []string {
	switch len(command) {
	case 0:
		return nil
	case 1:
		command = []string{"/bin/sh", "-c", command[0]}
	}
	folder, _ := filepath.Abs(filepath.Dir(c.file))
	return append([]string{"/bin/sh", "-c", `cd "$0" && exec "$@"`, folder}, command...)
}

func (c *Config) policyOf(path string, typed []Rule) (policy.Policy, error) {
	rules := make([]policy.Rule, len(typed))
	for i, r := range typed {
		at := fmt.Sprintf("%s[%d]", path, i)
		rules[i] = policy.Rule{
			Host: r.Host, Address: r.Address, Methods: r.Methods, Paths: r.Paths,
			MaxUpload: int64(r.MaxUpload), Deny: r.Deny, Cleartext: r.Cleartext,
		}
		err := cmp.Or(
			c.requireItems(at+".ports", len(r.Ports)), c.requireItems(at+".methods", len(r.Methods)), c.requireItems(at+".paths", len(r.Paths)),
			c.require(r.MaxUpload > 0 || !c.Sets(at+".max_upload"), at+".max_upload", "no request fits in zero bytes: raise it, or leave it out for no limit"),
		)
		for _, port := range r.Ports {
			err = cmp.Or(err, checkRange(c, at+".ports", port, 1, math.MaxUint16))
			rules[i].Ports = append(rules[i].Ports, uint16(port))
		}
		if err != nil {
			return policy.Policy{}, err
		}
		if _, err := policy.New(rules[i : i+1]); err != nil {
			return policy.Policy{}, c.Errorf(at, "%w", err)
		}
	}
	all, err := policy.New(rules)
	if err != nil {
		err = c.Errorf(path, "%w", err)
	}
	return all, err
}

// requireItems refuses an empty list where leaving it out allows everything: it may have been meant to allow nothing.
func (c *Config) requireItems(path string, count int) error {
	return c.require(count > 0 || c.lines[path] == 0, path, "an empty list could mean all or none: name some, or leave it out for the default")
}
