//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/coreos/go-oidc/v3/oidc"

	"github.com/warmpool/warmpool/lease/broker/outside"
)

func TestEgressSecretsAndIdentityWorkFromTheFileToTheGuest(t *testing.T) {
	t.Parallel()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	world, err := outside.New(t.TempDir())
	check(err)
	defer world.Close()
	server, err := world.Serve(netip.MustParseAddr("127.0.0.1"), nil)
	check(err)
	u := newUser(t)
	u.write(t, "token", "from-the-file\r\n")
	s, err := u.startService(fmt.Sprintf(`
templates:
  default:
    warm: {min: 1, max: 1}
    audiences: vault
    egress:
      - {host: "*.api.test", address: %q, cleartext: true, methods: [get], max_upload: 1MiB}
    secrets:
      - {host: file.api.test, header: X-Key, file: token}
      - {host: command.api.test, command: "echo for-$WARMPOOL_SUBJECT"}
`, server.Addr))
	check(err)
	defer func() { check(s.stop()) }()

	id := s.with("MINE=first-value").ok(t, "acquire", "--wait", "3m", "--subject", "ann", "--secret", "name=mine,host=mine.api.test,env=MINE")
	run := func(script string) string { return s.ok(t, "exec", id, "--", "sh", "-c", script) }
	got := run("wget -qO- http://file.api.test/ http://command.api.test/ http://mine.api.test/")
	s.typing("second-value\n").ok(t, "secret", id, "mine")
	if got += run("wget -qO- http://mine.api.test/"); got != "okokokok" {
		t.Errorf("got %q", got)
	}
	for _, want := range []string{"X-Key: from-the-file\r\n", "Bearer for-ann", "Bearer first-value", "Bearer second-value"} {
		if !server.Saw(want) {
			t.Errorf("the server did not get %q", want)
		}
	}

	var issued struct{ Token string }
	check(json.Unmarshal([]byte(run(`wget -qO- --header "Authorization: Bearer $WARMPOOL_IDENTITY_TOKEN" $WARMPOOL_IDENTITY_URL`)), &issued))
	provider, err := oidc.NewProvider(t.Context(), s.url+"/oidc")
	check(err)
	_, err = provider.Verifier(&oidc.Config{ClientID: "vault"}).Verify(t.Context(), issued.Token)
	check(err)

	s.ok(t, "egress", "tighten", id, "mine.api.test")
	run("! wget -qO- http://file.api.test/ && ! wget -qO- --post-data x http://mine.api.test/")
	denials, receipt := s.ok(t, "denials", id), s.ok(t, "release", id, "--wait", "--json")
	for _, want := range []string{"host_not_allowed", "method_not_allowed"} {
		if !strings.Contains(denials, want) || !strings.Contains(receipt, want) {
			t.Errorf("no %s in\n%s\n%s", want, denials, receipt)
		}
	}
	if r := s.run(t, "run", "--wait", "3m", "--", "wget", "http://denied.test/"); r.status != 1 || !strings.Contains(r.stderr, "egress denied: denied.test") {
		t.Errorf("run does not say why it failed: %+v", r)
	}
	if all := receipt + s.job.stderr.String(); strings.Contains(all, "-value") || strings.Contains(all, "from-the-file") || strings.Contains(all, issued.Token) {
		t.Errorf("a secret is in the receipt or the log:\n%s", all)
	}
}
