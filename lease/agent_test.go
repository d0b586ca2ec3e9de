package lease_test

import (
	"os"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/pool/template/image/imagetest"
)

func TestTheCodingAgentsExampleDoesItsHoursWork(t *testing.T) {
	python := svc.Config.Templates[0]
	python.Build.Name, python.Build.Image, python.Build.User = "python", imagetest.DebianImage(t), "user"
	python.Build.WorkDir, python.Pool.WarmMax = "/home/user", 1
	svc.Node.Reload([]node.Template{svc.Config.Templates[0], python})
	eventually(t, "the template is built", func() bool {
		for _, template := range must(client.Operator.GetStatus(t.Context(), &api.GetStatusRequest{})).GetTemplates() {
			if template.GetName() == "python" {
				return template.GetReady() > 0
			}
		}
		return false
	})

	dir := t.TempDir()
	check(os.CopyFS(dir, os.DirFS("testdata")))
	t.Chdir(dir)
	printed := must(os.Create("printed"))
	defer printed.Close()
	func() {
		defer func(stdout *os.File) { os.Stdout = stdout }(os.Stdout)
		os.Stdout = printed
		Example_codingAgent()
	}()
	equal(t, "what it printed", string(must(os.ReadFile("printed"))), "tests: exit status 0\nserver: 5\n")
	if results := string(must(os.ReadFile("results/tests.xml"))); !strings.Contains(results, `name="test_total"`) {
		t.Errorf("the results are %s", results)
	}
}
