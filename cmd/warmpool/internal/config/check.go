package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/warmpool/warmpool/lease/units"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/template/image"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// The bounds of a template. The lower ones catch a wrong unit before a guest fails to boot.
const (
	maxTemplates = 1024
	maxCPUs      = 32
	minMemory    = 64 * units.MiB
	minDisk      = 16 * units.MiB
	maxDisk      = 8 * units.TiB
	minProcesses = 8
	maxProcesses = 1 << 22
	maxWarm      = 10_000
)

const positive = "it must be above zero; leave it out for the default"

// settle fills in what depends on other settings, and checks them all.
func (c *Config) settle() error {
	if !strings.Contains(c.Outputs.To, "://") {
		folder, err := c.resolve(c.Outputs.To)
		if c.Outputs.To = string(folder); err != nil {
			return c.Errorf("outputs.to", "%w", err)
		}
	}
	err := cmp.Or(
		c.checkListen(),
		c.checkCluster(),
		c.checkURL("url", c.URL),
		c.checkURL("outputs.endpoint", c.Outputs.Endpoint),
		c.require(!strings.Contains(c.Outputs.To, "://") || strings.HasPrefix(c.Outputs.To, "s3://"), "outputs.to", "name a folder, or s3://BUCKET/PREFIX"),
		c.require(c.Records.MaxSize >= units.MiB, "records.max_size", "it must be at least 1MiB"),
		c.require(c.Records.MinRetention > 0, "records.min_retention", positive),
		c.require(c.Outputs.MaxSize > 0, "outputs.max_size", positive),
		c.require(c.Outputs.Hold > 0, "outputs.hold", positive),
		c.require(c.Kernel.Modules == "" || c.Kernel.Image != "", "kernel.modules", "name their kernel too, in kernel.image"),
		c.checkExists("kernel.image", c.Kernel.Image, "correct the path, or leave kernel out to use the distribution's"),
		c.checkExists("kernel.modules", c.Kernel.Modules, "name the kernel's /lib/modules/RELEASE folder"),
		c.checkExists("firecracker.binary", c.Firecracker.Binary, "correct the path, or leave it out to search PATH"),
		c.checkExists("firecracker.jailer", c.Firecracker.Jailer, "correct the path, or leave it out to search PATH"),
		c.checkExists("upstream.ca", c.Upstream.CA, "name a file of PEM certificates"),
		c.require(len(c.Templates) <= maxTemplates, "templates", "there may be at most %d", maxTemplates),
	)
	for _, name := range slices.Sorted(maps.Keys(c.Owners)) {
		path := "owners." + string(name)
		err = cmp.Or(err, checkChoice(c, path, "proof", name, receipt.Names()),
			c.require(strings.TrimSpace(c.Owners[name]) != "", path, "name the team that answers for this proof"))
	}
	for _, name := range c.TemplateNames() {
		if err != nil {
			break
		}
		t := c.Templates[name]
		err = c.settleTemplate(name, &t)
		c.Templates[name] = t
	}
	return err
}

// TemplateNames lists the templates in order.
func (c *Config) TemplateNames() []string { return slices.Sorted(maps.Keys(c.Templates)) }

// Override applies the command line's flags, where they are set. The driver replaces `auto` only.
func (c *Config) Override(listen, driver string) error {
	if driver != "" && !slices.Contains(Drivers(), driver) {
		return fmt.Errorf("--driver: unknown driver %q: %s", driver, Suggest(driver, Drivers()))
	}
	for name, t := range c.Templates {
		if t.Driver == DriverAuto {
			t.Driver = cmp.Or(driver, t.Driver)
			c.Templates[name] = t
		}
		if err := c.checkLevel("templates."+name+".reset", &t); err != nil {
			return err
		}
	}
	if listen == "" {
		return nil
	}
	var err error
	if c.Listen, err = c.address(listen); err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	return nil
}

// Only drops every template but one.
func (c *Config) Only(name string) error {
	t, known := c.Templates[name]
	if !known {
		return c.errorAt(c.lines["templates"], "", fmt.Errorf("unknown template %q: %s", name, Suggest(name, c.TemplateNames())))
	}
	c.Templates = map[string]Template{name: t}
	return nil
}

func (c *Config) checkListen() (err error) {
	tls := c.TLS
	if err := cmp.Or(
		c.require((tls.Cert == "") == (tls.Key == ""), "tls", "set both cert and key"),
		c.require(tls.Cert == "" || !tls.ByProxy, "tls.by_proxy", "this says that the service has no certificate: remove it, or cert and key"),
		c.checkExists("tls.cert", tls.Cert, "name the certificate chain, in PEM"),
		c.checkExists("tls.key", tls.Key, "name the private key, in PEM"),
	); err != nil {
		return err
	}
	if c.Listen, err = c.address(c.Listen); err != nil {
		return c.Errorf("listen", "%w", err)
	}
	if c.Metrics.Listen == "" {
		return nil
	}
	if c.Metrics.Listen, err = hostPort(c.Metrics.Listen); err != nil {
		return c.Errorf("metrics.listen", "%w", err)
	}
	return c.require(c.Metrics.Listen != c.Listen || strings.HasSuffix(c.Listen, ":0"), "metrics.listen", "the API has that address: use another port, such as 7421")
}

// hostPort checks what to listen on. A port alone is on loopback.
func hostPort(typed string) (string, error) {
	if _, err := strconv.Atoi(typed); err == nil {
		typed = "127.0.0.1:" + typed
	}
	_, port, err := net.SplitHostPort(typed)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return "", fmt.Errorf("%q is not HOST:PORT, such as 127.0.0.1:7420", typed)
	}
	return typed, nil
}

// address is hostPort for a listener that keys are sent to.
func (c *Config) address(typed string) (string, error) {
	typed, err := hostPort(typed)
	if err != nil {
		return "", err
	}
	host, _, _ := net.SplitHostPort(typed)
	if ip, _ := netip.ParseAddr(host); !ip.IsLoopback() && host != "localhost" && c.TLS == (TLS{}) {
		return "", fmt.Errorf("%s is open to the network, and keys would cross it in the clear: set tls.cert and tls.key, or tls.by_proxy: true if a proxy in front provides TLS", typed)
	}
	return typed, nil
}

func (c *Config) settleTemplate(name string, t *Template) error {
	at := "templates." + name + "."
	if !regexp.MustCompile(`^[A-Za-z0-9][\w.-]{0,62}$`).MatchString(name) {
		return c.errorAt(c.lines["templates."+name], "templates", fmt.Errorf(`%.80q cannot be a name: use up to 63 letters, digits, ".", "_" and "-"`, name))
	}
	// A default gives way to the setting beside it.
	if !c.Sets(at + "warm.max") {
		t.Warm.Max = max(t.Warm.Max, t.Warm.Min)
	}
	if !c.Sets(at + "warm.min") {
		t.Warm.Min = min(t.Warm.Min, t.Warm.Max)
	}
	if !c.Sets(at + "lease.max_lifetime") {
		t.Lease.MaxLifetime = max(t.Lease.MaxLifetime, t.Lease.TTL)
	}
	if !c.Sets(at + "lease.ttl") {
		t.Lease.TTL = min(t.Lease.TTL, t.Lease.MaxLifetime)
	}
	err := cmp.Or(
		c.settleImage(at+"image", &t.Image),
		checkChoice(c, at+"driver", "driver", t.Driver, Drivers()),
		c.checkLevel(at+"reset", t),
		checkRange(c, at+"cpus", t.CPUs, 1, maxCPUs),
		checkRange(c, at+"memory", t.Memory, minMemory, units.TiB),
		checkRange(c, at+"disk", t.Disk, minDisk, maxDisk),
		checkRange(c, at+"processes", t.Processes, minProcesses, maxProcesses),
		c.require(t.Warm.Min <= t.Warm.Max, at+"warm.min", "%d is above warm.max (%d): lower it, or raise that", t.Warm.Min, t.Warm.Max),
		checkRange(c, at+"warm.max", t.Warm.Max, 1, maxWarm),
		c.require(t.Budget > 0, at+"budget", positive),
		c.require(t.Reuse.MaxLeases > 0, at+"reuse.max_leases", positive),
		c.require(t.Reuse.MaxAge > 0, at+"reuse.max_age", positive),
		c.require(t.Lease.MaxLifetime > 0, at+"lease.max_lifetime", positive),
		c.require(t.Lease.TTL > 0, at+"lease.ttl", positive),
		c.require(t.Lease.Retention > 0, at+"lease.retention", positive),
		c.require(t.Lease.TTL <= t.Lease.MaxLifetime, at+"lease.ttl", "%s is above lease.max_lifetime (%s): lower it, or raise that", t.Lease.TTL, t.Lease.MaxLifetime),
		c.require(t.WorkDir == "" || strings.HasPrefix(t.WorkDir, "/"), at+"workdir", "this is a path in the guest, so it starts with /"),
		c.require(c.Host.Disk == 0 || t.Disk <= c.Host.Disk, "host.disk", "%s holds no lease of template %s, whose disk is %s: raise it, or lower that", c.Host.Disk, name, t.Disk),
		c.settleTerms(at, t),
	)
	// Machines are sized in whole MiB, and 1.1GiB is not.
	t.Memory, t.Disk = t.Memory/units.MiB*units.MiB, t.Disk/units.MiB*units.MiB
	for _, key := range slices.Sorted(maps.Keys(t.Env)) {
		if key == "" || strings.ContainsAny(key, "=: \t\x00") || strings.Contains(t.Env[key], "\x00") {
			err = cmp.Or(err, c.errorAt(c.lines[at+"env."+key], at+"env", errors.New(`this cannot be a variable: write it as "NAME: value"`)))
		}
	}
	return err
}

func (c *Config) checkLevel(path string, t *Template) error {
	declared := driver.Info{Name: t.Driver, Levels: driver.Levels()}
	if t.Driver == DriverGVisor || t.Driver == DriverContainer {
		declared.Levels = oci.Levels()
	}
	refusal := declared.Honours(t.Reset)
	return cmp.Or(checkChoice(c, path, "level", t.Reset, driver.Levels()), c.require(refusal == nil, path, "%w", refusal))
}

// settleImage makes an image that is a file or folder absolute. What looks like a path must exist.
func (c *Config) settleImage(path string, ref *string) error {
	if *ref = strings.TrimSpace(*ref); *ref == "" {
		return c.Errorf(path, "name an image, such as builtin:busybox or python:3.12-slim")
	}
	if err := image.CheckBuiltin(*ref); err != nil {
		return c.Errorf(path, "there is no %s: %w", *ref, err)
	}
	file, _, _ := strings.Cut(*ref, "#")
	for _, typed := range []string{*ref, file} {
		if local, err := c.resolve(typed); err == nil && exists(local) {
			*ref = string(local) + (*ref)[len(typed):]
			return nil
		}
	}
	if regexp.MustCompile(`^[./~]|\.(tar|tgz|tar\.\w+)$`).MatchString(file) {
		local, _ := c.resolve(file)
		return c.checkExists(path, local, "a relative path starts at the configuration's folder")
	}
	return nil
}

func exists(path Path) bool {
	_, err := os.Stat(string(path))
	return err == nil
}

func (c *Config) checkExists(path string, file Path, fix string) error {
	_, err := os.Stat(string(file))
	switch {
	case file == "" || err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return c.Errorf(path, "%s does not exist: %s", file, fix)
	}
	return c.Errorf(path, "%w", err)
}

func (c *Config) checkURL(path, text string) error {
	parsed, err := url.Parse(text)
	valid := text == "" || err == nil && parsed.Host != "" && parsed.User == nil && (parsed.Scheme == "http" || parsed.Scheme == "https")
	return c.require(valid, path, "write it as https://HOST or http://HOST:PORT")
}

func (c *Config) require(holds bool, path, format string, args ...any) error {
	if holds {
		return nil
	}
	return c.Errorf(path, format, args...)
}

func checkRange[T cmp.Ordered](c *Config, path string, value, least, most T) error {
	return c.require(least <= value && value <= most, path, "%v is out of range: use %v to %v", value, least, most)
}

func checkChoice[T ~string](c *Config, path, kind string, word T, choices []T) error {
	if slices.Contains(choices, word) {
		return nil
	}
	return c.Errorf(path, "unknown %s %.60q: %s", kind, word, Suggest(word, choices))
}
