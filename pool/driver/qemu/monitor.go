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
)

// monitor speaks QMP. Nothing reads between calls; QEMU keeps events until the next.
type monitor struct {
	mu     sync.Mutex
	conn   *net.UnixConn
	lines  *bufio.Scanner
	broken error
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
	// The scanner's limit on a line bounds a QEMU that was taken over.
	return &monitor{conn: conn, lines: bufio.NewScanner(conn)}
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
		if !m.lines.Scan() {
			return errors.Join(errors.New("QEMU has gone"), m.lines.Err())
		}
		var got message
		if err := json.Unmarshal(m.lines.Bytes(), &got); err != nil {
			return err
		}
		switch {
		case got.Error != nil:
			return errors.New(got.Error.Desc)
		case got.Event == "MIGRATION" && got.Data.Status == "failed":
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
