package suite

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/firecracker"
	"github.com/warmpool/warmpool/pool/driver/qemu"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/image/imagetest"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func atRest() {}

// peers runs a command in the other ways there are. rootfs is a tar, or empty for busybox.
func peers(b *testing.B, rootfs string, command []string) {
	b.Helper()
	for _, name := range drivers() {
		if name == "container" || name == "gvisor" {
			continue
		}
		b.Run("restore-on-demand-"+name, func(b *testing.B) { offer(b, bench.OnDemand(build(b, name, rootfs).Start, command), 2, atRest) })
		b.Run("cold-boot-"+name, func(b *testing.B) {
			count := max(3, int(timeFor(b)/(12*time.Second)))
			record(b, bench.Repeat(b.Context(), "", 1, count, bench.OnDemand(build(b, name, rootfs).Boot, command)))
		})
	}
	b.Run("runc-run", func(b *testing.B) { offer(b, runtimeRun(b, rootfs, command, "runc"), 4, atRest) })
	b.Run("runsc-run", func(b *testing.B) { offer(b, runtimeRun(b, rootfs, command, "runsc", "--network=none"), 4, atRest) })
	b.Run("llm-sandbox", func(b *testing.B) { offer(b, llmSandbox(b, command), 4, atRest) })
}

func build(b *testing.B, name, rootfs string) *template.Template {
	b.Helper()
	config := templatetest.Config(b)
	var err error
	var chosen driver.Driver
	if name == firecracker.Name {
		chosen, err = firecracker.New(b.Context(), firecracker.Config{})
	} else {
		chosen, err = qemu.New(b.Context(), qemu.Config{Emulated: name == emulated})
	}
	must(b, err)
	if config.Driver = chosen; rootfs != "" {
		config.Image = rootfs
	}
	return templatetest.Build(b, config)
}

func run(b *testing.B, dir string, argv ...string) {
	b.Helper()
	cmd := exec.CommandContext(b.Context(), argv[0], argv[1:]...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		b.Fatalf("%q: %v: %s", argv, err, output)
	}
}

// runtimeRun starts a container for each arrival, from the runtime's own default bundle.
func runtimeRun(b *testing.B, rootfs string, command []string, runtime ...string) bench.Cycle {
	b.Helper()
	bundle := b.TempDir()
	if rootfs == "" {
		run(b, bundle, "sh", "-c", "mkdir -p rootfs/bin && cp /bin/busybox rootfs/bin && ln -s busybox rootfs/bin/"+command[0])
	} else {
		run(b, bundle, "sh", "-c", `mkdir rootfs && tar -xf "$0" -C rootfs`, rootfs)
	}
	run(b, bundle, runtime[0], "spec")
	var spec specs.Spec
	path := filepath.Join(bundle, "config.json")
	text, err := os.ReadFile(path)
	must(b, errors.Join(err, json.Unmarshal(text, &spec)))
	spec.Process.Args, spec.Process.Terminal = command, false
	spec.Mounts = append(spec.Mounts, specs.Mount{Destination: "/tmp", Type: "tmpfs", Source: "tmp"})
	text, err = json.Marshal(spec)
	must(b, errors.Join(err, os.WriteFile(path, text, 0o600)))
	state := b.TempDir()
	return program(func(ctx context.Context, number int) *exec.Cmd {
		name := fmt.Sprintf("bench-%d-%d", os.Getpid(), number)
		return exec.CommandContext(ctx, runtime[0], slices.Concat(runtime[1:], []string{"--root", state, "run", "--bundle", bundle, name})...)
	})
}

// llmSandbox is that library's pool, on a Podman of its own.
func llmSandbox(b *testing.B, command []string) bench.Cycle {
	b.Helper()
	dir := b.TempDir()
	settings := filepath.Join(dir, "containers.conf")
	must(b, os.WriteFile(settings, []byte("[containers]\ndefault_ulimits = []\n[engine]\nruntime = \"runc\"\ncgroup_manager = \"cgroupfs\"\n"), 0o600))
	b.Setenv("CONTAINERS_CONF", settings)
	// In namespaces of its own, so that its containers, monitors and mounts all end with it.
	const serve = `mount -t tmpfs run /run && podman --root "$0/root" import "$1" localhost/python &&
		podman --root "$0/root" system service --time=0 "unix://$0/s"`
	server := exec.CommandContext(b.Context(), "unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", serve, dir, imagetest.Debian(b))
	must(b, server.Start())
	b.Cleanup(func() { _ = server.Wait() })
	return script(b, nil, append([]string{*python, "peers/llm_sandbox_pool.py", "unix://" + dir + "/s"}, command...)...)
}

// script has a long-lived program of another language do each cycle. It says
// "ready", is sent an arrival's number, and answers with that number and
// "acquired", then "ran", then "done" or an error.
func script(b *testing.B, env []string, argv ...string) bench.Cycle {
	b.Helper()
	cmd := exec.Command(argv[0], argv[1:]...) // It ends with its input.
	cmd.Env, cmd.Stderr = append(os.Environ(), env...), os.Stderr
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	must(b, errors.Join(inErr, outErr, cmd.Start()))
	b.Cleanup(func() { _, _ = stdin.Close(), cmd.Wait() })
	lines := bufio.NewScanner(stdout)
	if !lines.Scan() || lines.Text() != "ready" {
		b.Fatalf("%q did not start", argv)
	}
	type pending struct {
		lap  *bench.Lap
		done chan error
	}
	var laps sync.Map
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		for lines.Scan() {
			number, event, _ := strings.Cut(lines.Text(), " ")
			found, _ := laps.Load(number)
			switch p := found.(pending); event {
			case "acquired":
				p.lap.Acquired()
			case "ran":
				p.lap.Ran()
			case "done":
				p.done <- nil
			default:
				p.done <- errors.New(event)
			}
		}
	}()
	return func(_ context.Context, lap *bench.Lap) error {
		p := pending{lap, make(chan error, 1)}
		laps.Store(strconv.Itoa(lap.Number), p)
		_, _ = fmt.Fprintln(stdin, lap.Number)
		select {
		case err := <-p.done:
			return err
		case <-ended:
			return fmt.Errorf("%q has ended", argv)
		}
	}
}
