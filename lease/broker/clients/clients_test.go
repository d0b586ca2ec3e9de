package clients

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/outside"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/signoff/canary"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/image/imagetest"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func on(t *testing.T, runtime oci.Runtime) template.Config {
	config := templatetest.Config(t)
	var err error
	if config.Driver, err = oci.New(t.Context(), runtime); err != nil {
		t.Fatal(err)
	}
	return config
}

// Each script is given a host, and no proxy or certificate setting.
var clients = []struct{ name, script, want string }{
	{"curl", `head -c 3000000 /dev/zero | curl -sS --data-binary @- https://$1/hello`, "hello 3000000"},
	{"fetch", `node --no-warnings -e "fetch('https://$1/hello').then(r => r.text()).then(console.log)"`, "hello 0"},
	{"pip", `pip install -q --retries 0 --index-url https://$1/simple greet && python3 -m greet`, "from pip"},
	{"npm", `npm install --fetch-retries 0 --registry https://$1/npm/ @team/greet && node -e "require('@team/greet')"`, "from npm"},
	{"git", `git clone -q https://$1/git/repo.git a && git -C a -c user.name=n -c user.email=n@a.test commit -q --allow-empty -m "from git" &&
		git -C a push -q origin HEAD:main && git clone -q https://$1/git/repo.git b && git -C b log --format=%s`, "from git"},
}

func TestUnconfiguredClientsReachAllowedHostsAndFailAtOnceOnOthers(t *testing.T) {
	config := on(t, oci.Container)
	config.Image, config.Caps.Memory = imagetest.DebianImage(t), 512<<20
	debian := templatetest.Build(t, config)
	for _, opened := range []bool{false, true} {
		t.Run(fmt.Sprint("opened=", opened), func(t *testing.T) {
			t.Parallel()
			instance, grant := leased(t, debian, opened)
			run := func(script, host string) (int, string) {
				var output strings.Builder
				argv := []string{"sh", "-c", `cd "$(mktemp -d)" && ` + script, "sh", host}
				return must(instance.Guest.Run(t.Context(), wire.Exec{Argv: argv, User: "user"}, &output, &output)).Code, output.String()
			}
			for _, client := range clients {
				denied := client.name + ".denied.test"
				code, output := run(client.script, denied)
				if code == 0 || !slices.ContainsFunc(grant.Usage().Denials, func(d broker.Denial) bool { return d.Target == denied }) {
					t.Errorf("%s to a denied host: status %d: %s", client.name, code, output)
				}
				if code, output := run(client.script, "site.test"); code != 0 || !strings.Contains(output, client.want) {
					t.Errorf("%s: status %d: %s\n%+v", client.name, code, output, grant.Usage().Denials)
				}
			}
			if _, output := run(`env -i /usr/bin/curl -sS https://$1/hello`, "site.test"); output != "hello 0\n" {
				t.Errorf("without variables: %s", output)
			}
		})
	}
}

// leased allows site.test, which if opened wants a secret, and files.test, which passes through.
func leased(t *testing.T, from *template.Template, opened bool) (*template.Instance, *broker.Grant) {
	world := must(outside.New(t.TempDir()))
	t.Cleanup(func() { _ = world.Close() })
	serve := site(t)
	server := must(world.Serve(netip.MustParseAddr("127.0.0.1"), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); (password == "the-secret") != (opened && r.Host == "site.test") {
			http.Error(w, "wrong credentials", http.StatusForbidden)
			return
		}
		serve.ServeHTTP(w, r)
	})))
	lease := broker.Lease{ID: "lease-1", Policy: must(policy.New([]policy.Rule{
		{Host: "site.test", Address: server.Addr.String()}, {Host: "files.test", Address: server.Addr.String()},
	}))}
	if opened {
		lease.Secrets = []broker.Secret{{Host: "site.test", Kind: broker.KindBasic, Value: "the-secret"}}
	}

	// The world's authority stands for the public ones that the image came with.
	instance := templatetest.Start(t, from)
	templatetest.Shell(t, instance, fmt.Sprintf(`cd /etc/ssl/certs; echo '%s' | tee world.pem >>ca-certificates.crt
		ln -s world.pem "$(openssl x509 -hash -noout -in world.pem).0"`, must(os.ReadFile(world.RootFile))))
	grant := must(must(broker.New(world.BrokerConfig())).Open(instance.Guest, lease))
	if err := instance.Begin(t.Context(), grant.Env()); err != nil {
		t.Fatal(err)
	}
	if err := grant.Install(t.Context()); err != nil {
		t.Fatal(err)
	}
	return instance, grant
}

func TestAllEightLeaksAreClosedOnTheOCIDrivers(t *testing.T) {
	for _, runtime := range []oci.Runtime{oci.Container, oci.GVisor} {
		t.Run(string(runtime), func(t *testing.T) {
			results := must(canary.Run(t.Context(), templatetest.Build(t, on(t, runtime))))
			if len(results) != 8 || slices.ContainsFunc(results, func(r canary.Result) bool { return !r.Closed }) {
				t.Errorf("%+v", results)
			}
		})
	}
}

func TestWhereAServerHoldsAPortTheLogSaysSoAndOtherPortsWork(t *testing.T) {
	config := on(t, oci.Container)
	config.Image = imagetest.DebianImage(t)
	instance, grant := leased(t, templatetest.Build(t, config), false)
	got := templatetest.Shell(t, instance,
		`python3 -c 'import os, socket; s = socket.create_server(("", 80)); os.system("curl -sS https://site.test/hello")'`)
	if log := fmt.Sprint(grant.Usage().Denials); got != "hello 0" || !strings.Contains(log, "holds ports [80]") {
		t.Errorf("%q; %s", got, log)
	}
}
