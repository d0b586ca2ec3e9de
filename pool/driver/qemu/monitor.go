package qemu

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// monitor speaks QMP, until its connection is closed.
type monitor struct {
	mu     sync.Mutex
	conn   *net.UnixConn
	broken error
	// heard has replies, and the events that a call may wait for. It is closed once deaf is set.
	heard chan message
	deaf  error
}

// command is one request. Its result is stored in result, unless that is nil.
type command struct {
	Execute   string `json:"execute"`
	Arguments any    `json:"arguments,omitempty"`
	result    any
	// file is passed beside the command.
	file *os.File
}

type object = map[string]any

// The events that the driver waits for.
const (
	resumeEvent    = "RESUME"
	migrationEvent = "MIGRATION"
)

type message struct {
	Return json.RawMessage `json:"return"`
	Error  *struct {
		Desc string `json:"desc"`
	} `json:"error"`
	Event string `json:"event"`
	Data  struct {
		Status string `json:"status"`
	} `json:"data"`
}

func newMonitor(conn *net.UnixConn) *monitor {
	const moreThanACallBrings = 32
	m := &monitor{conn: conn, heard: make(chan message, moreThanACallBrings)}
	go func() {
		defer close(m.heard)
		m.deaf = m.listen()
	}()
	return m
}

// listen reads between calls too: a guest can cause events, such as disk
// errors, without end, and QEMU keeps in memory all that nobody has read.
func (m *monitor) listen() error {
	// The scanner's limit on a line bounds a QEMU that was taken over.
	lines := bufio.NewScanner(m.conn)
	for lines.Scan() {
		var got message
		if err := json.Unmarshal(lines.Bytes(), &got); err != nil {
			return err
		}
		if got.Return == nil && got.Error == nil && got.Event != resumeEvent && got.Event != migrationEvent {
			continue
		}
		select {
		case m.heard <- got:
		default:
			return errors.New("QEMU answers what it was not asked")
		}
	}
	return errors.Join(errors.New("QEMU has gone"), lines.Err())
}

// run sends commands in one write and waits for their results.
func (m *monitor) run(ctx context.Context, commands ...command) error {
	return m.runUntil(ctx, "", commands...)
}

// runUntil also waits for an event, or for a migration to reach that status.
func (m *monitor) runUntil(ctx context.Context, event string, commands ...command) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.broken != nil {
		return m.broken
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	stop := context.AfterFunc(ctx, func() { _ = m.conn.Close() })
	err := m.exchange(event, commands)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		// Replies may be outstanding, and would be taken for the next call's.
		m.broken = fmt.Errorf("QEMU's monitor: %w", err)
	}
	return m.broken
}

func (m *monitor) exchange(event string, commands []command) error {
	var batch, rights []byte
	for _, c := range commands {
		line, err := json.Marshal(c)
		if err != nil {
			return err
		}
		if batch = append(batch, line...); c.file != nil {
			rights = unix.UnixRights(int(descriptor(c.file)))
		}
	}
	if _, _, err := m.conn.WriteMsgUnix(batch, rights, nil); err != nil {
		return err
	}
	for len(commands) > 0 || event != "" {
		switch got, ok := <-m.heard; {
		case !ok:
			return m.deaf
		case got.Error != nil:
			return errors.New(wire.Printable(got.Error.Desc))
		case got.Event == migrationEvent && got.Data.Status == "failed":
			return errors.New("the machine's state did not transfer")
		case got.Event != "" && (got.Event == event || got.Data.Status == event):
			event = ""
		case got.Return != nil && len(commands) > 0:
			if result := commands[0].result; result != nil {
				if err := json.Unmarshal(got.Return, result); err != nil {
					return err
				}
			}
			commands = commands[1:]
		}
	}
	return nil
}
