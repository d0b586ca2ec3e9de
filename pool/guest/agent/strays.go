package agent

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// strays is the kernel's log of the TCP connections that the cell attempts to addresses
// other than loopback. They fail for want of a route, which nothing else would hear of.
type strays struct {
	ring *os.File
	// The kernel advances produced, and the agent consumed. records is mapped twice over, so that none wraps.
	consumed, produced *atomic.Uint64
	records            []byte
}

const (
	strayRing = 4096
	// strayPause keeps a program that retries in a loop below the host's limit on
	// connections, past which the whole channel waits. A full ring drops attempts instead.
	strayPause = time.Millisecond
	// A record is the ring's header, the network namespace's cookie, an IPv6 or mapped address, and a port.
	strayHeader, strayBody = unix.BPF_RINGBUF_HDR_SZ, 32
)

// logStrays attaches the log to a cgroup, for good.
func logStrays(cgroup string) (*strays, error) {
	dir, err := openDir(unix.AT_FDCWD, cgroup)
	if err != nil {
		return nil, err
	}
	defer closeAll(dir)
	ring, err := makeMap(unix.BPF_MAP_TYPE_RINGBUF, 0, 0, strayRing)
	if err != nil {
		return nil, err
	}
	for _, hook := range []uint32{unix.BPF_CGROUP_INET4_CONNECT, unix.BPF_CGROUP_INET6_CONNECT} {
		program, err := loadProgram(unix.BPF_PROG_TYPE_CGROUP_SOCK_ADDR, hook, strayLogging(int32(ring), hook))
		if err == nil {
			_, err = bpf(unix.BPF_PROG_ATTACH, &struct{ target, program, attach, flags uint32 }{uint32(dir), uint32(program), hook, 0})
		}
		if closeAll(program); err != nil {
			return nil, err
		}
	}
	page := os.Getpagesize()
	ours, oursErr := unix.Mmap(ring, 0, page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	kernels, err := unix.Mmap(ring, int64(page), page+2*strayRing, unix.PROT_READ, unix.MAP_SHARED)
	if err := errors.Join(oursErr, err); err != nil {
		return nil, err
	}
	return &strays{
		ring: pollable(ring), records: kernels[page:],
		consumed: (*atomic.Uint64)(unsafe.Pointer(&ours[0])), produced: (*atomic.Uint64)(unsafe.Pointer(&kernels[0])),
	}, nil
}

// strayLogging is a program for a connect hook. It lets every call go ahead.
func strayLogging(ring int32, hook uint32) []instruction {
	const (
		ip4, ip6, port, kind     = 4, 8, 24, 32 // Fields of the call.
		cookieOf, output         = 122, 130
		record, address, loopNet = -strayBody, -strayBody + 8, 127
	)
	code := []instruction{
		{dup, 0x16, 0, 0}, // r6 = the call
		{load, 0x62, kind, 0},
		{ifUnequal, 0x02, toEnd, unix.SOCK_STREAM},
	}
	if hook == unix.BPF_CGROUP_INET4_CONNECT {
		code = append(code, []instruction{
			{storeWide, 0x0a, address, 0},
			{store, 0x0a, address + 8, -1 << 16},
			{load, 0x62, ip4, 0},
			{save, 0x2a, address + 12, 0},
			{and, 0x02, 0, 0xff},
			{ifEqual, 0x02, toEnd, loopNet},
		}...)
	} else {
		for at := int16(0); at < 16; at += 4 {
			code = append(code, instruction{load, 0x62, ip6 + at, 0}, instruction{save, 0x2a, address + at, 0})
		}
	}
	return endingInPass(append(code, []instruction{
		{load, 0x62, port, 0},
		{saveWide, 0x2a, address + 16, 0},
		{call, 0, 0, cookieOf},
		{saveWide, 0x0a, record, 0},
		{loadWide, unix.BPF_PSEUDO_MAP_FD<<4 | 1, 0, ring},
		{},
		{dup, 0xa2, 0, 0},
		{add, 0x02, 0, record},
		{set, 0x03, 0, strayBody},
		{set, 0x04, 0, 0},
		{call, 0, 0, output},
	}...))
}

// next waits for an attempt, and gives the cookie of the network namespace that it was made in.
func (s *strays) next() (network uint64, to netip.AddrPort, err error) {
	err = whenReadable(s.ring, func(int) error {
		at := s.consumed.Load()
		record := s.records[at%strayRing:]
		if at == s.produced.Load() || atomic.LoadUint32((*uint32)(unsafe.Pointer(&record[0])))&unix.BPF_RINGBUF_BUSY_BIT != 0 {
			return unix.EAGAIN
		}
		record = record[strayHeader:]
		network = binary.NativeEndian.Uint64(record)
		to = netip.AddrPortFrom(netip.AddrFrom16([16]byte(record[8:])).Unmap(), binary.BigEndian.Uint16(record[24:]))
		s.consumed.Store(at + strayHeader + strayBody)
		return nil
	})
	return network, to, err
}

// reportStrays gives the host each attempt as a connection that has already ended, for it to deny.
func (c *cell) reportStrays(log *strays) {
	for {
		network, to, err := log.next()
		if err != nil {
			return
		}
		if to.Addr().IsLoopback() || !c.lacksRoute(network, to) {
			continue
		}
		if stream, err := c.session.Load().Open(&wire.Egress{Addr: to.String()}); err == nil {
			_ = stream.Close()
		}
		time.Sleep(strayPause)
	}
}

// lacksRoute is false for the addresses and networks that a lease has made for itself.
func (c *cell) lacksRoute(network uint64, to netip.AddrPort) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	fd, address, err := c.socketFor(to.String(), unix.SOCK_DGRAM)
	if err != nil {
		return false
	}
	defer closeAll(fd)
	cookie, _ := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return cookie == network && unix.Connect(fd, address) != nil // It sends nothing.
}
