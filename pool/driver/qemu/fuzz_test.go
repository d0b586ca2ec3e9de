package qemu

import (
	"bytes"
	"encoding/json"
	"net"
	"os"
	"strings"
	"testing"
	"unicode"

	"golang.org/x/sys/unix"
)

func FuzzAMonitorCallEndsAndSucceedsOnlyOnAReply(f *testing.F) {
	f.Add([]byte(`{"QMP": {}}` + "\n" + `{"event": "RESUME"}` + "\r\n" + `{"return": {}}` + "\n"))
	f.Add([]byte(`{"return": {}}` + "\n" + `{"event": "MIGRATION", "data": {"status": "failed"}}`))
	f.Add([]byte(`{"error": {"desc": "\u001b[2J"}}`))
	f.Add(bytes.Repeat([]byte(`{"return": 1}`+"\n"), 40))
	f.Fuzz(func(t *testing.T, said []byte) {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			t.Fatal(err)
		}
		ours, qemu := os.NewFile(uintptr(pair[0]), "ours"), os.NewFile(uintptr(pair[1]), "qemu")
		defer func() { _, _ = ours.Close(), qemu.Close() }()
		conn, err := net.FileConn(ours)
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = conn.Close() }()
		const fitsTheSocket = 16 << 10
		_, _ = qemu.Write(said[:min(len(said), fitsTheSocket)])
		_ = unix.Shutdown(pair[1], unix.SHUT_WR)

		var result json.RawMessage
		err = newMonitor(conn.(*net.UnixConn)).runUntil(t.Context(), resumeEvent, command{Execute: "cont", result: &result})
		if err == nil && (result == nil || !bytes.Contains(said, result)) {
			t.Errorf("it succeeded with %q", result)
		}
		if err != nil && strings.ContainsFunc(strings.ReplaceAll(err.Error(), "\n", ""), unicode.IsControl) {
			t.Errorf("a QEMU that was taken over reaches the terminal: %q", err)
		}
	})
}
