package qemu

import (
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/pool/driver/process"
)

func TestEventsThatAGuestCausesDoNotPileUpInQEMU(t *testing.T) {
	path := filepath.Join(t.TempDir(), monitorSocket)
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	socket, err := process.Listen(path)
	must(err)
	defer func() { _ = socket.Close() }()
	listener, err := net.FileListener(socket)
	must(err)
	defer func() { _ = listener.Close() }()
	ours, err := process.Dial(t.Context(), path)
	must(err)
	defer func() { _ = ours.Close() }()
	qemu, err := listener.Accept()
	must(err)
	defer func() { _ = qemu.Close() }()

	m := newMonitor(ours)
	must(qemu.SetWriteDeadline(time.Now().Add(time.Minute)))
	// Far more than the socket holds, while no call is under way.
	_, err = qemu.Write([]byte(strings.Repeat(`{"event": "BLOCK_IO_ERROR"}`+"\n", 1<<16) + `{"return": "up"}` + "\n"))
	must(err)
	var status string
	if must(m.run(t.Context(), command{Execute: "query-status", result: &status})); status != "up" {
		t.Errorf("the next call gave %q", status)
	}
}
