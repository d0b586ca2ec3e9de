// Package templatetest gives tests real guests. The kernel, the agent and the
// snapshots are kept in the user's cache folder, so only the first run boots.
package templatetest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/qemu"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/image"
	"github.com/warmpool/warmpool/pool/template/kernel"
)

// CacheDir is WARMPOOL_CACHE_DIR or its default.
func CacheDir() string {
	if dir := os.Getenv("WARMPOOL_CACHE_DIR"); dir != "" {
		return dir
	}
	dir, _ := os.UserCacheDir()
	return filepath.Join(dir, "warmpool")
}

// Agent is the path of the agent of this source tree, or WARMPOOL_AGENT where there is no Go.
var Agent = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("WARMPOOL_AGENT"); path != "" {
		return path, nil
	}
	module, err := exec.CommandContext(context.Background(), "go", "list", "-m", "-f", "{{.Dir}}").Output()
	if err != nil {
		return "", fmt.Errorf("find the module: %w", err)
	}
	root := strings.TrimSpace(string(module))
	path := filepath.Join(root, "bin", "warmpool-agent")
	build := exec.CommandContext(context.Background(), "flock", root, "go", "build", "-trimpath", "-ldflags=-s", "-o", path, "./cmd/warmpool-agent")
	build.Dir = root
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build the agent: %w: %s", err, output)
	}
	return path, nil
})

// Emulator is the emulated QEMU driver.
var Emulator = sync.OnceValues(func() (driver.Driver, error) {
	return qemu.New(context.Background(), qemu.Config{Emulated: true})
})

// Defaults is a busybox template on the emulator, with its instances in runDir. It suits TestMain.
func Defaults(runDir string) (template.Config, error) {
	config := template.Config{
		Name: "default", Image: image.Busybox, Level: driver.LevelSnapshot, CacheDir: CacheDir(), RunDir: runDir,
		Caps: driver.Caps{CPUs: 1, Memory: 256 << 20, Disk: 1 << 30, Processes: 512},
	}
	var err error
	if config.Agent, err = Agent(); err != nil {
		return config, err
	}
	if config.Driver, err = Emulator(); err != nil {
		return config, err
	}
	config.Kernel, err = kernel.Install(context.Background(), config.CacheDir, os.Stderr)
	return config, err
}

// Config is Defaults, in a folder that ends with the test.
func Config(tb testing.TB) template.Config {
	tb.Helper()
	config, err := Defaults(tb.TempDir())
	if err != nil {
		tb.Fatal(err)
	}
	return config
}

// Build makes a template that ends with the test.
func Build(tb testing.TB, config template.Config) *template.Template {
	tb.Helper()
	t, err := template.Build(tb.Context(), config)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = t.Close() })
	return t
}

// Start restores an instance that ends with the test.
func Start(tb testing.TB, t *template.Template) *template.Instance {
	tb.Helper()
	instance, err := t.Start(tb.Context())
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := instance.Destroy(context.Background()); err != nil {
			tb.Error(err)
		}
	})
	return instance
}

// Shell runs a script that must succeed, and returns its output without the final newline.
func Shell(tb testing.TB, instance *template.Instance, script string) string {
	tb.Helper()
	var output strings.Builder
	exit, err := instance.Guest.Run(tb.Context(), wire.Exec{Argv: []string{"sh", "-c", script}}, &output, &output)
	if err != nil || exit.Code != 0 {
		tb.Fatalf("%q %s (%v): %s", script, &exit, err, &output)
	}
	return strings.TrimSuffix(output.String(), "\n")
}
