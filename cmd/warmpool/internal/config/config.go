// Package config reads the service's YAML file. Every setting has a safe
// default, so no file is needed. The first fault is reported in one line that
// names the file, the line and the fix.
//
// A new setting is a field with a yaml tag, a default if it has one, and a check.
package config

import (
	"reflect"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/units"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template/image"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// Config is a whole file, with its defaults filled in.
type Config struct {
	Listen string `yaml:"listen"`
	// URL is how others reach the service, which its OIDC tokens name as their issuer.
	URL         string                  `yaml:"url,omitempty"`
	TLS         TLS                     `yaml:"tls,omitempty"`
	Metrics     Metrics                 `yaml:"metrics,omitempty"`
	Store       StoreURL                `yaml:"store,omitempty"`
	Cluster     Cluster                 `yaml:"cluster,omitempty"`
	Kernel      Kernel                  `yaml:"kernel,omitempty"`
	Firecracker Firecracker             `yaml:"firecracker,omitempty"`
	Host        Host                    `yaml:"host,omitempty"`
	Owners      map[receipt.Name]string `yaml:"owners,omitempty"`
	Records     Records                 `yaml:"records"`
	Outputs     Outputs                 `yaml:"outputs"`
	Upstream    Upstream                `yaml:"upstream,omitempty"`
	Templates   map[string]Template     `yaml:"templates"`

	source `yaml:"-"`
}

// TLS is a certificate and its key, or the statement that a proxy in front has them.
type TLS struct {
	Cert    Path `yaml:"cert,omitempty"`
	Key     Path `yaml:"key,omitempty"`
	ByProxy bool `yaml:"by_proxy,omitempty"`
}

// Metrics may have a listener of their own, which asks for no key.
type Metrics struct {
	Listen string `yaml:"listen,omitempty"`
}

func (Metrics) abbreviated() {}

// Kernel is the operator's own guest kernel.
type Kernel struct {
	Image   Path `yaml:"image,omitempty"`
	Modules Path `yaml:"modules,omitempty"`
}

func (Kernel) abbreviated() {}

// Firecracker names its programs where they are not on PATH.
type Firecracker struct {
	Binary Path `yaml:"binary,omitempty"`
	Jailer Path `yaml:"jailer,omitempty"`
}

// Host is what all instances may use together. Zero is read from the machine.
type Host struct {
	CPUs   int        `yaml:"cpus,omitempty"`
	Memory units.Size `yaml:"memory,omitempty"`
	Disk   units.Size `yaml:"disk,omitempty"`
}

// Records bounds the records of ended leases in bytes. Lease.Retention bounds them in age.
type Records struct {
	MaxSize units.Size `yaml:"max_size"`
	// MinRetention is the least that a request can shorten a lease's retention to.
	MinRetention units.Duration `yaml:"min_retention"`
}

// Outputs says where declared outputs are kept.
type Outputs struct {
	// To is a folder or "s3://bucket/prefix". Empty is the state folder.
	To       string `yaml:"to,omitempty"`
	Endpoint string `yaml:"endpoint,omitempty"`
	Region   string `yaml:"region,omitempty"`
	// MaxSize bounds one lease's outputs. Hold is how long its instance is kept while they are retried.
	MaxSize units.Size     `yaml:"max_size"`
	Hold    units.Duration `yaml:"hold"`
}

func (Outputs) abbreviated() {}

// Upstream is the way out for allowed egress.
type Upstream struct {
	Proxy   ProxyURL `yaml:"proxy,omitempty"`
	NoProxy []string `yaml:"no_proxy,omitempty"`
	// CA holds roots to trust beside the system's.
	CA Path `yaml:"ca,omitempty"`
}

// Template is one kind of instance.
type Template struct {
	Image     string            `yaml:"image"`
	Driver    string            `yaml:"driver"`
	CPUs      int               `yaml:"cpus"`
	Memory    units.Size        `yaml:"memory"`
	Disk      units.Size        `yaml:"disk"`
	Processes int               `yaml:"processes"`
	Warm      Warm              `yaml:"warm,flow"`
	Budget    units.Duration    `yaml:"budget"`
	Reset     driver.Level      `yaml:"reset"`
	Reuse     Reuse             `yaml:"reuse,flow"`
	Env       map[string]string `yaml:"env,omitempty"`
	User      string            `yaml:"user,omitempty"`
	WorkDir   string            `yaml:"workdir,omitempty"`
	Setup     []string          `yaml:"setup,omitempty"`
	Warmup    []string          `yaml:"warmup,omitempty"`
	Lease     Lease             `yaml:"lease"`
	Egress    []Rule            `yaml:"egress"`
	// SetupEgress is what Setup may reach. It defaults to Egress.
	SetupEgress []Rule   `yaml:"setup_egress"`
	Secrets     []Secret `yaml:"secrets,omitempty"`
	Audiences   []string `yaml:"audiences,omitempty"`

	// Terms and SetupPolicy are made from the settings above.
	Terms       service.Terms `yaml:"-"`
	SetupPolicy policy.Policy `yaml:"-"`
}

// Warm bounds a pool. Min counts instances that anyone may take; Max counts all.
type Warm struct {
	Min int `yaml:"min"`
	Max int `yaml:"max"`
}

// Reuse bounds what an instance serves between two snapshot rungs.
type Reuse struct {
	MaxLeases int            `yaml:"max_leases"`
	MaxAge    units.Duration `yaml:"max_age"`
}

// Lease holds the lifetimes of service.Limits.
type Lease struct {
	TTL         units.Duration `yaml:"ttl"`
	IdleTimeout units.Duration `yaml:"idle_timeout,omitempty"`
	MaxLifetime units.Duration `yaml:"max_lifetime"`
	Authority   units.Duration `yaml:"authority,omitempty"`
	Retention   units.Duration `yaml:"retention"`
}

// The values of Template.Driver.
const (
	DriverAuto        = "auto"
	DriverFirecracker = "firecracker"
	DriverQEMU        = "qemu"
	DriverEmulated    = "qemu-emulated"
	DriverGVisor      = "gvisor"
	DriverContainer   = "container"
)

// Drivers lists them.
func Drivers() []string {
	return []string{DriverAuto, DriverFirecracker, DriverQEMU, DriverEmulated, DriverGVisor, DriverContainer}
}

func (t *Template) setDefaults() { *t = DefaultTemplate() }

// DefaultTemplate is a template that sets nothing.
func DefaultTemplate() Template {
	return Template{
		Image: image.Busybox, Driver: DriverAuto,
		CPUs: 1, Memory: 256 * units.MiB, Disk: units.GiB, Processes: 1024,
		Warm: Warm{Min: 2, Max: 8}, Budget: units.Duration(pool.DefaultBudget),
		Reset: driver.LevelSnapshot,
		Reuse: Reuse{MaxLeases: pool.DefaultMaxLeases, MaxAge: units.Duration(pool.DefaultMaxAge)},
		Lease: Lease{
			TTL:         units.Duration(service.DefaultTTL),
			MaxLifetime: units.Duration(service.DefaultMaxLifetime),
			Retention:   units.Duration(service.DefaultRetention),
		},
	}
}

// Load reads and checks a file. With no file it returns the defaults.
func Load(file string) (*Config, error) {
	c := &Config{
		Listen:  "127.0.0.1:7420",
		Records: Records{MaxSize: node.DefaultMaxRecordBytes, MinRetention: units.Duration(node.DefaultMinRetention)},
		Outputs: Outputs{MaxSize: node.DefaultMaxOutputBytes, Hold: units.Duration(node.DefaultOutputHold)},
		source:  source{file: file, lines: map[string]int{}, blank: map[string]bool{}},
	}
	if file != "" {
		root, err := c.read()
		if err == nil && root != nil {
			if err = c.weigh(root, 0, new(units.Size)); err == nil {
				err = c.decode(root, "", reflect.ValueOf(c).Elem())
			}
		}
		if err != nil {
			return nil, err
		}
	}
	if len(c.Templates) == 0 {
		c.Templates = map[string]Template{api.DefaultTemplate: DefaultTemplate()}
	}
	if err := c.settle(); err != nil {
		return nil, err
	}
	return c, nil
}
