package process

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
)

// shortPath calls use with a name for path that fits a socket address, however deep its folder lies.
func shortPath(path string, use func(string) error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
}

// Listen makes a listening Unix socket to hand to a child. It can be dialled before the child runs.
func Listen(path string) (file *os.File, err error) {
	err = shortPath(path, func(short string) error {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: short, Net: "unix"})
		if err != nil {
			return err
		}
		listener.SetUnlinkOnClose(false)
		defer func() { _ = listener.Close() }()
		file, err = listener.File()
		return err
	})
	return file, err
}

// Dial connects to a Unix socket.
func Dial(ctx context.Context, path string) (conn *net.UnixConn, err error) {
	err = shortPath(path, func(short string) error {
		conn, err = new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Name: short, Net: "unix"})
		return err
	})
	return conn, err
}
