package agent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

func (*machine) serve(handle func(*wire.Session)) error {
	arguments, err := os.ReadFile("/proc/cmdline")
	if err != nil {
		return err
	}
	if !strings.Contains(string(arguments), "warmpool.channel=vsock") {
		return serveSerial(handle)
	}
	fd, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err == nil {
		err = errors.Join(unix.Bind(fd, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: wire.VsockPort}), unix.Listen(fd, 4))
	}
	if err != nil {
		return fmt.Errorf("listen on vsock: %w", err)
	}
	return serveListener(os.NewFile(uintptr(fd), "vsock"), handle)
}

// serveListener gives each connection from the host the place of the one before.
func serveListener(listener *os.File, handle func(*wire.Session)) error {
	var current *os.File
	for {
		accepted, peer := -1, unix.Sockaddr(nil)
		err := whenReadable(listener, func(fd int) (err error) {
			accepted, peer, err = unix.Accept4(fd, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return err
		})
		if err != nil {
			return err
		}
		// Namespaces do not confine vsock, so the cell can reach this port by loopback.
		if vsock, ok := peer.(*unix.SockaddrVM); accepted < 0 || ok && vsock.CID != unix.VMADDR_CID_HOST {
			closeAll(accepted)
			continue
		}
		_ = current.Close()
		conn := os.NewFile(uintptr(accepted), "channel")
		current = conn
		go func() {
			if session, err := wire.NewLine(conn).Accept(); err == nil {
				handle(session)
			}
		}()
	}
}

func serveSerial(handle func(*wire.Session)) error {
	var port *os.File
	err := await("the serial port", func() (_ bool, err error) {
		ports, _ := filepath.Glob("/dev/vport*p1")
		if len(ports) == 0 {
			return false, nil
		}
		port, err = os.OpenFile(ports[0], os.O_RDWR|unix.O_NONBLOCK, 0)
		return true, err
	})
	if err != nil {
		return err
	}
	line := wire.NewLine(lasting{port})
	for {
		switch session, err := line.Accept(); {
		case err == nil:
			handle(session)
		case errors.Is(err, io.EOF):
			// While the host is away a read returns at once, and nothing signals its return.
			time.Sleep(50 * time.Millisecond)
		case !errors.Is(err, wire.ErrProtocol):
			return err
		}
	}
}

// lasting is a channel that outlives its sessions.
type lasting struct{ io.ReadWriter }

func (lasting) Close() error { return nil }
