//go:build linux

package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/warmpool/warmpool"

const caller = `package main

import (
	"fmt"

	"` + module + `/lease"
)

func main() {
	_, err := lease.New(lease.Config{StateDir: "."})
	fmt.Print(err == lease.ErrNoService)
}
`

func TestAnotherModuleBuildsAgainstTheClientAndLinksNoServer(t *testing.T) {
	t.Parallel()
	// It requires what we do, so that nothing need be downloaded.
	dir, ours := t.TempDir(), string(must(os.ReadFile("../go.mod")))
	for name, text := range map[string]string{
		"main.go": caller,
		"go.sum":  string(must(os.ReadFile("../go.sum"))),
		"go.mod":  strings.Replace(ours, module, "caller.test", 1),
	} {
		must(0, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	goTool := func(args ...string) string {
		command := exec.CommandContext(t.Context(), "go", args...)
		command.Dir, command.Env = dir, append(os.Environ(), "CGO_ENABLED=0", "GOPROXY=off", "GOWORK=off", "WARMPOOL_URL=")
		output, err := command.CombinedOutput()
		if err != nil {
			t.Fatalf("go %q: %v\n%s", args, err, output)
		}
		return string(output)
	}
	goTool("mod", "edit", "-require="+module+"@v0.0.0", "-replace="+module+"="+must(filepath.Abs("..")))
	if got := goTool("run", "."); got != "true" {
		t.Errorf("the program printed %q", got)
	}

	// Our own code by package, and others' by module.
	linked := strings.Fields(goTool("list", "-deps", "-f", `{{with .Module}}{{if .Replace}}{{$.ImportPath}}{{else}}{{.Path}}{{end}}{{end}}`, "."))
	slices.Sort(linked)
	want := []string{
		"caller.test", "connectrpc.com/connect", "github.com/cenkalti/backoff/v4", module + "/lease", module + "/lease/api",
		"golang.org/x/sys", // For holes and extended attributes, on Linux and macOS.
		"google.golang.org/protobuf",
	}
	if linked = slices.Compact(linked); !slices.Equal(linked, want) {
		t.Errorf("it links %q, want %q", linked, want)
	}
}
