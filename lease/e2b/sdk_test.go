package e2b_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/pool/template/image"
)

// `make test` installs what these run.
const (
	python     = "../../.tools/python/bin/python"
	typescript = "../../.make/run-typescript"
)

func TestPublishedSDKsWorkUnchanged(t *testing.T) {
	t.Parallel()
	svc := servicetest.Start(t, func(c *node.Config) { c.Templates[0].Build.Image = image.E2BBase })
	tenant := svc.Tenant(t)
	run := func(t *testing.T, interpreter, file string) string {
		var stderr strings.Builder
		cmd := exec.CommandContext(t.Context(), interpreter, file)
		// Nothing else is inherited, so no call can go to a proxy or to E2B's own hosts.
		cmd.Env, cmd.Stderr = []string{
			"PATH=" + os.Getenv("PATH"), "E2B_DOMAIN=localhost",
			"E2B_API_URL=" + svc.URL, "E2B_SANDBOX_URL=" + svc.URL, "E2B_API_KEY=" + tenant.Key,
		}, &stderr
		stdout, err := cmd.Output()
		if err != nil {
			t.Fatalf("%s: %v\n%s%s", file, err, stdout, &stderr)
		}
		return string(stdout)
	}

	manual := string(must(os.ReadFile("../../docs/e2b.md")))
	for file, interpreter := range map[string]string{"example.py": python, "example.mts": typescript} {
		t.Run(file, func(t *testing.T) {
			if !strings.Contains(manual, string(must(os.ReadFile("testdata/"+file)))) {
				t.Error("the manual shows something else")
			}
			sum, id, _ := strings.Cut(strings.TrimSpace(run(t, interpreter, "testdata/"+file)), "\n")
			got, err := tenant.Leases.GetReceipt(t.Context(), &api.GetReceiptRequest{Lease: id})
			receipt := got.GetReceipt().GetFields()
			subject := receipt["contract"].GetStructValue().GetFields()["subject"].GetStringValue()
			if sum != "45" || subject != "customer-7" || receipt["reason"].GetStringValue() != api.EndReleased {
				t.Errorf("it printed %q, and the receipt is %v, %v", sum, got, err)
			}
		})
	}
	t.Run("tour.py", func(t *testing.T) { run(t, python, "testdata/tour.py") })
}
