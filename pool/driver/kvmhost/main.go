// Command kvmhost runs a command on a host whose KVM works, for `make test-kvm`.
//
//	kvmhost [-emulate] [-with PATH]... COMMAND [ARG]...
//
// Where a kernel really boots under this host's KVM, the command runs here.
// Elsewhere it runs as root inside an emulated AMD machine with KVM, cgroup v2
// and no network. That machine holds busybox, the guest kernel, and copies of
// the command and of each PATH with the libraries that they load. Its init is
// this program, which must therefore be built with CGO_ENABLED=0.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

func main() {
	if os.Getpid() == 1 {
		runAsInit()
	}
	emulate := flag.Bool("emulate", false, "use the emulated host even where KVM works")
	var with []string
	flag.Func("with", "a file, folder or program that the emulated host needs", func(path string) error {
		with = append(with, path)
		return nil
	})
	flag.Parse()
	if flag.NArg() == 0 {
		fmt.Fprintln(os.Stderr, "usage: kvmhost [-emulate] [-with PATH]... COMMAND [ARG]...")
		os.Exit(2)
	}
	if err := run(flag.Args(), with, *emulate); err != nil {
		fmt.Fprintln(os.Stderr, "kvmhost:", err)
		os.Exit(1)
	}
}

func run(argv, with []string, emulate bool) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	dir, err := os.MkdirTemp("", "kvmhost-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	m, err := newMachine(ctx, dir)
	if err != nil {
		return err
	}
	if !emulate {
		why := m.tryKVM(ctx)
		if why == nil {
			fmt.Fprintln(os.Stderr, "kvmhost: KVM works here")
			cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
			cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
			cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
			return cmd.Run()
		}
		fmt.Fprintf(os.Stderr, "kvmhost: KVM does not work here: %v\n", why)
	}
	fmt.Fprintln(os.Stderr, "kvmhost: booting an emulated KVM host")
	return m.runEmulated(ctx, argv, with)
}
