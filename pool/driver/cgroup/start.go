package cgroup

import (
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// Start starts cmd inside the group, so that it never runs uncapped and no
// process is moved, which stalls every fork on the host for milliseconds.
//
// It forks from a thread that then ends, so cmd must not set Pdeathsig. If
// prepare is not nil it runs first on that thread, and cmd inherits the
// namespaces that it unshares.
func (g *Group) Start(cmd *exec.Cmd, prepare func() error) error {
	return onThrowawayThread(func() error {
		if g.V2 {
			folder, err := os.Open(g.CPU)
			if err != nil {
				return err
			}
			defer func() { _ = folder.Close() }()
			if cmd.SysProcAttr == nil {
				cmd.SysProcAttr = &syscall.SysProcAttr{}
			}
			cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(folder.Fd())
		} else {
			for _, folder := range g.folders() {
				if err := write(folder, "tasks", "0"); err != nil {
					return err
				}
			}
		}
		if prepare != nil {
			if err := prepare(); err != nil {
				return err
			}
		}
		return cmd.Start()
	})
}

func onThrowawayThread(run func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			done <- run() // A goroutine that ends while locked takes its thread along.
			return
		}
		// The main thread never ends, and stands for the process in /proc. Hold it while another is found.
		defer runtime.UnlockOSThread()
		done <- onThrowawayThread(run)
	}()
	return <-done
}
