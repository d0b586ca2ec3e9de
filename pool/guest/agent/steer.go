package agent

import (
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

const steeredPrefix = "127.77."

// steer has the kernel hand every TCP connection for 127.77.0.0/16 to the
// gateway's listener, until the returned file is closed. The relay then binds
// no port, so a lease can serve on 0.0.0.0:443 and still reach other hosts' 443.
// It needs a kernel of the agent's own.
func (n *network) steer() (*os.File, error) {
	sockets, err := makeMap(unix.BPF_MAP_TYPE_SOCKMAP, 4, 8, 1)
	if err != nil {
		return nil, err
	}
	defer closeAll(sockets)
	err = control(n.gateway, func(fd int) error {
		_, err := bpf(unix.BPF_MAP_UPDATE_ELEM, &struct {
			sockets uint64
			key     *uint32
			value   *int
			flags   uint64
		}{sockets: uint64(sockets), key: new(uint32), value: &fd})
		return err
	})
	if err != nil {
		return nil, err
	}
	program, err := loadProgram(unix.BPF_PROG_TYPE_SK_LOOKUP, unix.BPF_SK_LOOKUP, steering(int32(sockets)))
	if err != nil {
		return nil, err
	}
	defer closeAll(program)
	link, err := bpf(unix.BPF_LINK_CREATE, &struct{ program, target, attach, flags uint32 }{uint32(program), uint32(n.netNS), unix.BPF_SK_LOOKUP, 0})
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(link), "steering"), nil
}

// steering is an sk_lookup program. For UDP the assignment fails, and the usual lookup goes ahead.
func steering(sockets int32) []instruction {
	const (
		lookUp, release, assign   = 1, 86, 124
		localAddress, relayPrefix = 40, 127 | 77<<8
	)
	return endingInPass([]instruction{
		{dup, 0x16, 0, 0},             // r6 = the lookup
		{load, 0x12, localAddress, 0}, // r2 = its destination
		{and, 0x02, 0, 0xffff},
		{ifUnequal, 0x02, toEnd, relayPrefix},
		{store, 0x0a, -4, 0}, // the key, on the stack
		{dup, 0xa2, 0, 0},
		{add, 0x02, 0, -4},
		{loadWide, unix.BPF_PSEUDO_MAP_FD<<4 | 1, 0, sockets},
		{},
		{call, 0, 0, lookUp},
		{ifEqual, 0x00, toEnd, 0},
		{dup, 0x07, 0, 0}, // r7 = the gateway
		{dup, 0x61, 0, 0},
		{dup, 0x72, 0, 0},
		{set, 0x03, 0, 0},
		{call, 0, 0, assign},
		{dup, 0x71, 0, 0},
		{call, 0, 0, release},
	})
}

// dialled is the address that an accepted connection was made to.
func dialled(fd int) string {
	if local, _ := unix.Getsockname(fd); local != nil {
		if v4, ok := local.(*unix.SockaddrInet4); ok {
			return netip.AddrPortFrom(netip.AddrFrom4(v4.Addr), uint16(v4.Port)).String()
		}
	}
	return ""
}
