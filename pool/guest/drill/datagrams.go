package drill

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"
)

// send sends datagrams to IPv4 loopback addresses, and gives each answer in hex.
func send(names []string) error {
	for _, name := range names {
		to, text, _ := strings.Cut(name, " ")
		addr, addrErr := netip.ParseAddrPort(to)
		payload, err := hex.DecodeString(text)
		if addrErr != nil || err != nil || !addr.Addr().Is4() || !addr.Addr().IsLoopback() {
			return fmt.Errorf("bad datagram %q", name)
		}
		if answer, err := exchange(addr, payload); err != nil {
			say(to, false, err.Error())
		} else {
			say(to, true, hex.EncodeToString(answer))
		}
	}
	return nil
}

func exchange(addr netip.AddrPort, payload []byte) ([]byte, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }()
	err = errors.Join(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 20}),
		unix.Connect(fd, &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}))
	if err != nil {
		return nil, err
	}
	if _, err := unix.Write(fd, payload); err != nil {
		return nil, err
	}
	answer := make([]byte, 256)
	for {
		if n, err := unix.Read(fd, answer); !errors.Is(err, unix.EINTR) {
			return answer[:max(n, 0)], err
		}
	}
}
