package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/lease/node"
)

// What a warden's owner may tell it.
const (
	// wordHold has it take hold of the machines now, and answer.
	wordHold = 'h'
	// wordHurry takes its patience away.
	wordHurry = '!'
)

// Warden is a process that outlives this one, however this one ends, and then
// ends the machines of a state folder unless another service takes them over.
type Warden struct {
	cmd     *exec.Cmd
	orders  io.WriteCloser
	answers io.Reader
}

// StartWarden relieves the folder's earlier warden. This program's `warden` command must call RunWarden.
func StartWarden(stateDir string, patience time.Duration) (*Warden, error) {
	watch, err := node.TakeWatch(stateDir)
	if stateDir, _ = filepath.Abs(stateDir); err != nil {
		return nil, err
	}
	// Under a name and session of its own, so that what is aimed at the service misses it.
	cmd := exec.Command("/proc/self/exe", "warden", fmt.Sprint(watch), patience.String()) //nolint:noctx // It outlives this process.
	cmd.Args[0], cmd.Env, cmd.Dir, cmd.SysProcAttr = "wp", []string{"WARMPOOL_STATE_DIR=" + stateDir}, "/", &syscall.SysProcAttr{Setsid: true}
	w := &Warden{cmd: cmd}
	var ordersErr, answersErr error
	w.orders, ordersErr = cmd.StdinPipe()
	w.answers, answersErr = cmd.StdoutPipe()
	if err := errors.Join(ordersErr, answersErr, cmd.Start()); err != nil {
		return nil, fmt.Errorf("start the warden: %w", err)
	}
	return w, nil
}

// Hurry has the machines ended as soon as this process has.
func (w *Warden) Hurry() { _, _ = w.orders.Write([]byte{wordHurry}) }

// HandOver returns once the warden holds the machines that this process is about to leave.
func (w *Warden) HandOver() {
	_, _ = w.orders.Write([]byte{wordHold})
	_, _ = w.answers.Read(make([]byte, 1))
}

// Dismiss ends the warden, whose folder has no machine left.
func (w *Warden) Dismiss() {
	_ = w.cmd.Process.Kill()
	_ = w.cmd.Wait()
}

// RunWarden is the warden's side. The end of orders is the end of its owner.
func RunWarden(ctx context.Context, stateDir string, watch node.Watch, patience time.Duration, orders io.Reader, answers io.Writer) error {
	var orphans *node.Orphans
	for word := make([]byte, 1); ; {
		if _, err := orders.Read(word); err != nil {
			break
		}
		if word[0] == wordHurry {
			patience = 0
		} else {
			orphans = node.FindOrphans(stateDir)
			_, _ = answers.Write(word)
		}
	}
	if orphans == nil {
		orphans = node.FindOrphans(stateDir)
	}
	return orphans.EndAfter(ctx, watch, patience)
}
