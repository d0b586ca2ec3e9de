//go:build linux

package deploy

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/coreos/go-systemd/v22/unit"
	"go.yaml.in/yaml/v3"
)

func contentOf(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func decoded[T any](t *testing.T, path string) (value T) {
	if err := yaml.Unmarshal([]byte(contentOf(t, path)), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

func TestTheUnitHasAHomeInWhichItSeesItsCredentials(t *testing.T) {
	options, err := unit.DeserializeOptions(strings.NewReader(contentOf(t, "systemd/warmpool.service")))
	if err != nil {
		t.Fatal(err)
	}
	set, home := map[string][]string{}, ""
	for _, option := range options {
		set[option.Name] = append(set[option.Name], strings.Fields(option.Value)...)
	}
	for _, variable := range set["Environment"] {
		if value, ok := strings.CutPrefix(variable, "HOME="); ok {
			home = value
		}
	}
	// Under ProtectHome=yes, systemd binds nothing into a home folder.
	if home == "" || slices.Contains(set["ProtectHome"], "yes") {
		t.Fatalf("HOME is %q, and ProtectHome %q", home, set["ProtectHome"])
	}
	for _, folder := range []string{".docker", ".aws"} {
		// Without the dash, a host that lacks the folder could not start the service.
		if !slices.Contains(set["BindReadOnlyPaths"], "-"+filepath.Join(home, folder)) {
			t.Errorf("%s is not among %q", folder, set["BindReadOnlyPaths"])
		}
	}
}

func TestThePackageLeavesItsProfileOnlyWhereAppArmorCanParseIt(t *testing.T) {
	root := t.TempDir()
	write := func(name, text string) {
		path := filepath.Join(root, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	profile := contentOf(t, "debian/apparmor")
	expect := func(script, action string, installed bool) {
		t.Helper()
		cmd := exec.Command("sh", "-c", contentOf(t, "debian/"+script), script, action)
		cmd.Env = append(os.Environ(), "DPKG_ROOT="+root)
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s %s: %v: %s", script, action, err, output)
		}
		text, err := os.ReadFile(filepath.Join(root, "etc/apparmor.d/usr.bin.warmpool"))
		if installed && string(text) != profile || !installed && !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("after %s %s, the profile is %q, %v", script, action, text, err)
		}
	}
	write("usr/share/warmpool/apparmor", profile)
	expect("postinst", "configure", false)
	write("etc/apparmor.d/abi/3.0", "")
	expect("postinst", "configure", false)
	write("etc/apparmor.d/abi/4.0", "")
	expect("postinst", "triggered", true)
	expect("postrm", "upgrade", true)
	expect("postrm", "remove", false)
	expect("postrm", "purge", false)
}

type port struct {
	Name          string
	ContainerPort int    `yaml:"containerPort"`
	TargetPort    string `yaml:"targetPort"`
}

type manifest struct {
	Spec struct {
		Ports           []port
		PublishNotReady *bool  `yaml:"publishNotReadyAddresses"`
		TrafficPolicy   string `yaml:"internalTrafficPolicy"`
		Template        struct {
			Spec struct{ Containers []struct{ Ports []port } }
		}
	}
}

func TestPodsServeMetricsOnAPortThatTheServiceLeavesOut(t *testing.T) {
	ports := decoded[manifest](t, "kubernetes/daemonset.yaml").Spec.Template.Spec.Containers[0].Ports
	for _, folder := range []string{"kubernetes", "kubernetes-pool"} {
		listen := decoded[struct{ Metrics struct{ Listen string } }](t, folder+"/warmpool.yaml").Metrics.Listen
		host, number, _ := net.SplitHostPort(listen)
		at := slices.IndexFunc(ports, func(p port) bool { return strconv.Itoa(p.ContainerPort) == number })
		if at < 0 || !net.ParseIP(host).IsUnspecified() {
			t.Fatalf("%s: metrics are on %q, and the pod has %+v", folder, listen, ports)
		}
		for _, exposed := range decoded[manifest](t, folder+"/service.yaml").Spec.Ports {
			if exposed.TargetPort == ports[at].Name || exposed.TargetPort == number {
				t.Errorf("%s: the Service has %+v", folder, exposed)
			}
		}
	}
}

func TestOnePoolUndoesTheRoutingOfPoolsThatStandAlone(t *testing.T) {
	type patch struct{ Path string }
	patches := decoded[struct{ Patches []patch }](t, "kubernetes-pool/kustomization.yaml").Patches
	service := decoded[manifest](t, "kubernetes-pool/service.yaml").Spec
	// A field that the patch leaves out keeps the value that it has in ../kubernetes.
	if !slices.Contains(patches, patch{"service.yaml"}) || service.PublishNotReady == nil || *service.PublishNotReady || service.TrafficPolicy != "Cluster" {
		t.Errorf("the patches are %v, and the Service's is %+v", patches, service)
	}
}
