package oci

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver/cgroup"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// maxLoan lets gVisor finish the largest read or write, of 2 GiB, which no signal interrupts.
	maxLoan = 2<<30 + 64<<20
	// loanTerm is how long a sandbox has to fit under its cap again, before it is killed whole.
	loanTerm = 20 * time.Second
	// freeingTime is how long gVisor may give nothing back after a kill, before another process is killed.
	freeingTime = 2 * time.Second
)

// oomKiller keeps a gVisor sandbox alive at its memory cap. All of a command's
// memory is gVisor's kernel's, which the host's killer would therefore choose.
// So the sandbox is stalled instead, and lent enough for the agent to kill a command.
type oomKiller struct {
	sandbox *os.Process
	stall   *cgroup.Stall
	agent   *net.UnixConn
	// turn is the driver's, and holds a token while any of its sandboxes has a loan.
	turn  chan struct{}
	kills atomic.Int64
	// lending is held while the cap is raised.
	lending sync.Mutex
	cancel  context.CancelFunc
	done    chan struct{}
}

func (m *machine) startOOMKiller(ctx context.Context, d *Driver, limit int64) error {
	conn, err := net.FileConn(m.oomChannel)
	if err != nil {
		return err
	}
	k := &oomKiller{sandbox: m.sandbox, turn: d.loanTurn, done: make(chan struct{})}
	k.agent, _ = conn.(*net.UnixConn)
	if k.stall, err = m.group.StallAt(limit); err != nil {
		return errors.Join(err, conn.Close())
	}
	ctx, k.cancel = context.WithCancel(context.WithoutCancel(ctx))
	m.oom = k
	go k.run(ctx)
	return nil
}

func (k *oomKiller) run(ctx context.Context) {
	defer close(k.done)
	// An earlier service may have died during a loan.
	k.lending.Lock()
	repaid, err := k.stall.Recall()
	k.lending.Unlock()
	for err == nil {
		if repaid && k.stall.Wait() != nil {
			return
		}
		repaid, err = true, k.relieve(ctx)
	}
	if ctx.Err() == nil {
		_ = k.sandbox.Kill()
	}
}

// relieve has processes killed until the sandbox fits under its cap.
func (k *oomKiller) relieve(ctx context.Context) error {
	select {
	case k.turn <- struct{}{}:
		defer func() { <-k.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	k.lending.Lock()
	defer k.lending.Unlock()
	ctx, cancel := context.WithTimeout(ctx, loanTerm)
	defer cancel()
	loan, err := affordableLoan()
	if err != nil {
		loan = maxLoan / 4 // The service is short of descriptors, which is no reason to end a lease.
	}
	// The request goes first, so that it is waiting when the sandbox wakes.
	for repaid := false; !repaid; {
		if err := errors.Join(k.ask(ctx), k.stall.Lend(loan)); err != nil {
			return err
		}
		answer := make([]byte, 1)
		if _, err := k.agent.Read(answer); err != nil {
			return err
		}
		if repaid, err = k.awaitRepayment(ctx); err != nil {
			return err
		}
		if !repaid && answer[0] != wire.Killed {
			return errors.New("no process holds the memory")
		}
	}
	return nil
}

// affordableLoan leaves the host half of what it has free.
func affordableLoan() (int64, error) {
	host, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	memory, err := host.Meminfo()
	if err != nil || memory.MemAvailableBytes == nil {
		return 0, fmt.Errorf("read the host's free memory: %w", err)
	}
	return min(maxLoan, int64(*memory.MemAvailableBytes/2)), nil
}

func (k *oomKiller) ask(ctx context.Context) error {
	deadline, _ := ctx.Deadline()
	raw, err := k.agent.SyscallConn()
	if err != nil {
		return err
	}
	// An answer may be left that an earlier service did not live to read.
	_ = raw.Control(func(fd uintptr) { _, _, _ = unix.Recvfrom(int(fd), make([]byte, 16), unix.MSG_DONTWAIT) })
	k.kills.Add(1) // Before the command's end can be heard of.
	if err := k.agent.SetDeadline(deadline); err != nil {
		return err
	}
	_, err = k.agent.Write([]byte{0})
	return err
}

// awaitRepayment polls for as long as gVisor keeps giving pages back.
func (k *oomKiller) awaitRepayment(ctx context.Context) (bool, error) {
	least, fell := int64(1<<62), time.Now()
	for time.Since(fell) < freeingTime {
		if repaid, err := k.stall.Recall(); repaid || err != nil {
			return repaid, err
		}
		if held, err := k.stall.Held(); err == nil && held < least {
			least, fell = held, time.Now()
		}
		select {
		case <-ctx.Done():
			return false, context.Cause(ctx)
		case <-time.After(2 * time.Millisecond):
		}
	}
	return false, nil
}

// stop may be repeated.
func (k *oomKiller) stop() {
	k.cancel()
	_, _ = k.stall.Close(), k.agent.Close()
	<-k.done
}
