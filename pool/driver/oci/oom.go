package oci

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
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
	// regrowth, in that time, shows that a process is living on the loan.
	regrowth = 32 << 20
)

// loanTurn holds a token while any sandbox has a loan. It is the process's, since a reload makes new drivers.
var loanTurn = make(chan struct{}, 1)

// oomKiller keeps a gVisor sandbox alive at its memory cap. All of a command's
// memory is gVisor's kernel's, which the host's killer would therefore choose.
// So the sandbox is stalled instead, and lent enough for the agent to kill a command.
type oomKiller struct {
	sandbox *os.Process
	stall   *cgroup.Stall
	agent   *net.UnixConn
	// asking guards kills, and is held from a request to its answer.
	asking sync.Mutex
	kills  int
	// lending is held while the cap is raised.
	lending sync.Mutex
	cancel  context.CancelFunc
	done    chan struct{}
}

func (m *machine) startOOMKiller(ctx context.Context, limit int64) error {
	conn, err := net.FileConn(m.oomChannel)
	if err != nil {
		return err
	}
	k := &oomKiller{sandbox: m.sandbox, done: make(chan struct{})}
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
	fits, err := k.stall.Recall()
	k.lending.Unlock()
	for err == nil {
		if fits && k.stall.Wait() != nil {
			return
		}
		fits, err = true, k.relieve(ctx)
	}
	if ctx.Err() == nil {
		_ = k.sandbox.Kill()
	}
}

// relieve has processes killed until the sandbox fits under its cap.
func (k *oomKiller) relieve(ctx context.Context) error {
	select {
	case loanTurn <- struct{}{}:
		defer func() { <-loanTurn }()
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
	for request := wire.KillIfFull; ; {
		killed, err := k.ask(ctx, request, loan)
		if err != nil {
			return err
		}
		switch memory, err := k.awaitRepayment(ctx); {
		case err != nil || memory == repaid:
			return err
		case memory == growing:
			request = wire.KillIfFull
		case !killed && request == wire.KillAnyway:
			return errors.New("no process holds the memory")
		default:
			request = wire.KillAnyway
		}
	}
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

// ask sends a request, and lends the memory with which the sandbox can answer.
func (k *oomKiller) ask(ctx context.Context, request byte, loan int64) (killed bool, err error) {
	k.asking.Lock()
	defer k.asking.Unlock()
	deadline, _ := ctx.Deadline()
	raw, err := k.agent.SyscallConn()
	if err := errors.Join(err, k.agent.SetDeadline(deadline)); err != nil {
		return false, err
	}
	// An answer may be left that an earlier service did not live to read.
	_ = raw.Control(func(fd uintptr) { _, _, _ = unix.Recvfrom(int(fd), make([]byte, 16), unix.MSG_DONTWAIT) })
	// The request goes first, so that it is waiting when the sandbox wakes.
	message := []byte{request}
	_, err = k.agent.Write(message)
	if err := errors.Join(err, k.stall.Lend(loan)); err != nil {
		return false, err
	}
	if _, err := k.agent.Read(message); err != nil || message[0] != wire.Killed {
		return false, err
	}
	k.kills++
	return true, nil
}

// count waits for an answer that is due, since the command's end may be heard of first.
func (k *oomKiller) count() int {
	k.asking.Lock()
	defer k.asking.Unlock()
	return k.kills
}

// trend is what a sandbox's memory did after a request to kill.
type trend int

const (
	steady trend = iota
	growing
	repaid
)

// awaitRepayment polls for as long as gVisor keeps giving pages back.
func (k *oomKiller) awaitRepayment(ctx context.Context) (trend, error) {
	least, fell := int64(1<<62), time.Now()
	for time.Since(fell) < freeingTime {
		if fits, err := k.stall.Recall(); fits || err != nil {
			return repaid, err
		}
		switch held, err := k.stall.Held(); {
		case err != nil:
			return steady, err
		case held < least:
			least, fell = held, time.Now()
		case held > least+regrowth:
			return growing, nil
		}
		select {
		case <-ctx.Done():
			return steady, context.Cause(ctx)
		case <-time.After(2 * time.Millisecond):
		}
	}
	return steady, nil
}

// stop may be repeated.
func (k *oomKiller) stop() {
	k.cancel()
	_, _ = k.stall.Close(), k.agent.Close()
	<-k.done
}
