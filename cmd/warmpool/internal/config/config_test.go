package config

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"

	"github.com/warmpool/warmpool/lease/units"
)

func write(t *testing.T, dir, name, text string) string {
	file := filepath.Join(dir, name)
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

func mustLoad(t *testing.T, text string) *Config {
	c, err := Load(write(t, t.TempDir(), "pool.yaml", text))
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func printed(t *testing.T, c *Config) string {
	text, err := yaml.Marshal(c)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// inTemplate puts settings on line 3 onward, under the default template.
func inTemplate(lines ...string) string {
	return "templates:\n  default:\n    " + strings.Join(lines, "\n    ") + "\n"
}

func TestDefaultsAreSafeAndNeedNoFile(t *testing.T) {
	c, err := Load("")
	if err != nil {
		t.Fatal(err)
	}
	only := c.Templates["default"]
	if c.Listen != "127.0.0.1:7420" || len(c.Templates) != 1 || only.Reset != "snapshot" || only.Driver != "auto" || len(only.Egress) != 0 {
		t.Errorf("the defaults are\n%s", printed(t, c))
	}
	for _, empty := range []string{"", "# nothing\n", "---\n", "templates:\n", "templates:\n  default:\n", inTemplate("memory:")} {
		if got := printed(t, mustLoad(t, empty)); got != printed(t, c) {
			t.Errorf("%q gives\n%s", empty, got)
		}
	}
}

func TestAFileMeansTheSameHoweverItWasSaved(t *testing.T) {
	clean := inTemplate("memory: 512MiB", "disk: 1536MiB", "budget: 250ms", "egress: [example.com]",
		"env: {GREETING: grüß, VERSION: '1.10'}", "setup:", "- |", "  echo a", "  echo b")
	utf16 := func(order unicode.Endianness) string {
		text, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(clean, "\n", "\r\n"))
		return text
	}
	want := printed(t, mustLoad(t, clean))
	for name, text := range map[string]string{
		"BOM":       "\ufeff" + clean,
		"CRLF":      strings.ReplaceAll(clean, "\n", "\r\n"),
		"UTF-16LE":  utf16(unicode.LittleEndian),
		"UTF-16BE":  utf16(unicode.BigEndian),
		"markers":   "---\n" + clean + "---\n",
		"spellings": strings.NewReplacer("512MiB", "512M", "1536MiB", "1.5 gb", "250ms", "0.25 s", "'1.10'", "1.10").Replace(clean),
		"lone item": strings.Replace(clean, "[example.com]", "example.com", 1),
		"long rule": strings.Replace(clean, "[example.com]", "[{host: example.com}]", 1),
		"anchors":   "x-base: &base {memory: 512Mi, disk: 9GiB}\n" + strings.Replace(clean, "memory: 512MiB", "<<: *base", 1),
		"printed":   want,
	} {
		if got := printed(t, mustLoad(t, text)); got != want {
			t.Errorf("%s gives\n%s\nwant\n%s", name, got, want)
		}
	}
	if got := mustLoad(t, clean).Templates["default"]; got.Memory != 512*units.MiB || got.Env["VERSION"] != "1.10" || got.Setup[0] != "echo a\necho b\n" {
		t.Errorf("the clean file gives %+v", got)
	}
}

func TestAFaultGetsOneLineWithItsPlaceAndFix(t *testing.T) {
	for _, c := range []struct{ text, want string }{
		{inTemplate("cpus: 1", "memroy: 1GiB"), `:4: templates.default: unknown key "memroy": did you mean "memory"?`},
		{inTemplate("reuse: {maxLeases: 3}"), `:3: templates.default.reuse: unknown key "maxLeases": did you mean "max_leases"?`},
		{inTemplate("warm: {colour: 3}"), `:3: templates.default.warm: unknown key "colour": use one of max, min`},
		{"templates:\nmemory: 1GiB\n", `:2: unknown key "memory": it belongs at templates.NAME.memory`},
		{inTemplate("memory: 512"), `:3: templates.default.memory: 512 needs a unit, such as 512MiB`},
		{inTemplate("memory: 512KiB"), `:3: templates.default.memory: 512KiB is out of range: use 64MiB to`},
		{inTemplate("budget: 300"), `:3: templates.default.budget: 300 needs a unit`},
		{inTemplate("cpus: 0.5"), `:3: templates.default.cpus: "0.5" is not a count`},
		{inTemplate("driver: firecraker"), `:3: templates.default.driver: unknown driver "firecraker": did you mean "firecracker"?`},
		{inTemplate("reset: page_cache"), `:3: templates.default.reset: unknown level "page_cache": did you mean "page-cache"?`},
		{inTemplate("driver: gvisor", "reset: page-cache"), `:4: templates.default.reset: driver gvisor cannot reset at page-cache: use one of filesystem,`},
		{inTemplate("warm: {min: 4, max: 2}"), `:3: templates.default.warm.min: 4 is above warm.max (2)`},
		{inTemplate("warm: 4"), `:3: templates.default.warm: this takes keys and values`},
		{inTemplate("lease: {ttl: 2h, max_lifetime: 1h}"), `:3: templates.default.lease.ttl: 2h is above lease.max_lifetime (1h)`},
		{inTemplate("cpus: 1", "cpus: 2"), `:4: templates.default: "cpus" is already set on line 3`},
		{inTemplate("env:", "  TOKEN:"), `:4: templates.default.env.TOKEN: this has no value`},
		{inTemplate("env: {A: “b”}"), `:3: templates.default.env.A: YAML does not read curly quotes`},
		{inTemplate("env: {A: !secret b}"), `:3: templates.default.env.A: the tag !secret means nothing here`},
		{inTemplate("setup:", "- echo note: this"), `:4: templates.default.setup[0]: this takes one value`},
		{inTemplate("image: ./rootfs.tar"), `rootfs.tar does not exist: a relative path starts at the configuration's folder`},
		{inTemplate("egress:", "- example.com", "- https://example.org/x"), `:5: templates.default.egress[1]: `},
		{inTemplate("egress: [{host: a.test, methods: []}]"), `:3: templates.default.egress[0].methods: an empty list could mean all or none`},
		{inTemplate("egress:", "- host: a.test", "  paths:", "  # - /docs"), `:5: templates.default.egress[0].paths: an empty list could mean`},
		{inTemplate("egress: [{host: a.test, ports: 65616}]"), `:3: templates.default.egress[0].ports: 65616 is out of range`},
		{inTemplate("secrets: [{host: a.test}]"), `:3: templates.default.secrets[0]: say where its value is`},
		{inTemplate("secrets: [{host: a.test, command: date}]"), `egress does not allow its host, a.test`},
		{inTemplate("egress:", "- *.example.com"), `:4: not YAML: put quotes around a value that starts with *`},
		{inTemplate("cpus: 1", "memory:1GiB", "disk: 1GiB"), `:4: not YAML: put a space after the colon`},
		{"templates:\n\tdefault:\n", `:2: not YAML: indent with spaces`},
		{"templates:\n  ../up:\n", `:2: templates: "../up" cannot be a name`},
		{"listen: 127.0.0.1:1\n---\nlisten: 127.0.0.1:2\n", `:2: a second document starts here`},
		{"# a\n# gr\xfc\xdf\n", `:2: this is not UTF-8 text`},
		{"kernel: no-vmlinuz\n", "no-vmlinuz does not exist: correct the path, or leave kernel out to use the distribution's"},
		{"owners: {memroy: ops}\n", `:1: owners.memroy: unknown proof "memroy": did you mean "memory"?`},
		{"\nlisten: 0.0.0.0:7420\n", `:2: listen: 0.0.0.0:7420 is open to the network`},
		{"listen: ':7420'\n", `:1: listen: :7420 is open to the network`},
		{"listen: http://localhost:7420\n", `is not HOST:PORT`},
		{"tls: {cert: pool.yaml}\n", `:1: tls: set both cert and key`},
		{"store: redis.internal:6379\n", `:1: store: write it as redis://HOST:PORT`},
		{"cluster: {listen: 7421}\n", `:1: cluster: nodes meet in Redis: set store`},
		{"store: redis://db\ncluster: {advertise: 'node1:7421'}\n", `:2: cluster.advertise: set cluster.listen too`},
		{"store: redis://db\ncluster: {lost_after: 0}\n", `:2: cluster.lost_after: it must be at least 1s`},
		{"outputs: gs://bucket\n", `:1: outputs.to: name a folder, or s3://`},
	} {
		file := write(t, t.TempDir(), "pool.yaml", c.text)
		_, err := Load(file)
		if got := fmt.Sprint(err); !regexp.MustCompile(`^`+regexp.QuoteMeta(file)+`:\d+: .*$`).MatchString(got) || !strings.Contains(got, c.want) {
			t.Errorf("%q\n got: %s\nwant: %s", c.text, got, c.want)
		}
	}
}

func TestAFilePastALimitIsRefused(t *testing.T) {
	multiplied := "x-0: &a0 [a, b, c, d, e, f, g, h]\n"
	for i := 1; i < 12; i++ {
		multiplied += fmt.Sprintf("x-%d: &a%[1]d [%s]\n", i, strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 8))
	}
	for text, want := range map[string]string{
		strings.Repeat("#", 1<<20+1):                                "larger than 1MiB",
		"x-a: " + strings.Repeat("[", 40) + strings.Repeat("]", 40): "nest more than 32 deep",
		"x-a: " + strings.Repeat("[", 500_000):                      "nest more than 32 deep",
		"x-a: &a {<<: *a}":                                          "inside its own anchor",
		multiplied:                                                  "exceeds 16MiB",
	} {
		if _, err := Load(write(t, t.TempDir(), "pool.yaml", text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q gives %v, want %q", text, err, want)
		}
	}
}

func TestRelativePathsStartAtTheFile(t *testing.T) {
	dir := t.TempDir()
	kernel, image := write(t, dir, "vmlinuz", ""), write(t, dir, "images.tar", "")
	c, err := Load(write(t, dir, "pool.yaml", "kernel: vmlinuz\noutputs: out\n"+inTemplate("image: images.tar#python")+"  remote: {image: 'python:3.12-slim'}\n"))
	if err != nil {
		t.Fatal(err)
	}
	got := []string{string(c.Kernel.Image), c.Outputs.To, c.Templates["default"].Image, c.Templates["remote"].Image}
	if want := []string{kernel, filepath.Join(dir, "out"), image + "#python", "python:3.12-slim"}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestADefaultGivesWayToTheSettingBesideIt(t *testing.T) {
	for text, want := range map[string]Warm{"warm: {min: 16}": {16, 16}, "warm: {max: 1}": {1, 1}, "warm: {min: 0}": {0, 8}} {
		if got := mustLoad(t, inTemplate(text)).Templates["default"].Warm; got != want {
			t.Errorf("%s gives %+v, want %+v", text, got, want)
		}
	}
}

func TestFlagsAreHeldToTheSameRules(t *testing.T) {
	c := mustLoad(t, "templates: {free: {}, fixed: {driver: gvisor}}\n")
	if err := c.Override("0.0.0.0:1", ""); err == nil || !strings.Contains(err.Error(), "--listen: 0.0.0.0:1 is open to the network") {
		t.Errorf("a public address without TLS gives %v", err)
	}
	if err := c.Override("9000", "container"); err != nil || c.Listen != "127.0.0.1:9000" {
		t.Errorf("a port alone gives %s, %v", c.Listen, err)
	}
	if free, fixed := c.Templates["free"].Driver, c.Templates["fixed"].Driver; free != "container" || fixed != "gvisor" {
		t.Errorf("--driver left %s and %s, and must replace only auto", free, fixed)
	}
	if err := c.Only("fre"); err == nil || !strings.Contains(err.Error(), `unknown template "fre": did you mean "free"?`) {
		t.Errorf("an unknown template gives %v", err)
	}
	if err := mustLoad(t, inTemplate("reset: page-cache")).Override("", "container"); !strings.Contains(fmt.Sprint(err), "container cannot reset at page-cache") {
		t.Errorf("a driver that cannot honour the level gives %v", err)
	}
	if err := mustLoad(t, "tls: {by_proxy: yes}\n").Override("0.0.0.0:1", ""); err != nil {
		t.Errorf("a public address behind a proxy gives %v", err)
	}
}

func TestNoPasswordIsPrinted(t *testing.T) {
	c := mustLoad(t, "upstream: {proxy: 'http://me:hunter2@proxy.test:3128'}\n")
	if text := printed(t, c); strings.Contains(text, "hunter2") || !strings.Contains(string(c.Upstream.Proxy), "hunter2") {
		t.Errorf("the proxy is %s, and prints as\n%s", string(c.Upstream.Proxy), text)
	}
	for _, text := range []string{"upstream: {proxy: 'ftp://me:hunter2@'}\n", inTemplate("secrets: [{name: a, host: a.test, value: hunter2}]")} {
		if _, err := Load(write(t, t.TempDir(), "pool.yaml", text)); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q gives %v", text, err)
		}
	}
}

func TestEverySettingIsInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	var walk func(reflect.Type)
	walk = func(group reflect.Type) {
		switch group.Kind() {
		case reflect.Map, reflect.Slice:
			walk(group.Elem())
		case reflect.Struct:
			for key, field := range fieldsOf(group) {
				if !regexp.MustCompile("[`.]" + key + "[`.]").Match(manual) {
					t.Errorf("docs/configuration.md lacks %s of %s", key, group.Name())
				}
				walk(field.Type)
			}
		}
	}
	walk(reflect.TypeFor[Config]())
}
