package drill

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// residue is one thing that a lease can leave. The host plants or hunts those that lack a function.
type residue struct {
	plant func() error
	hunt  func() (bool, error)
	// held is set for what lasts only as long as a process does.
	held bool
}

// The drill's ports, on the cell's own loopback, and its System V key.
const (
	tcpPort, udpPort, lingerPort = 17001, 17002, 17003
	ipcKey                       = 0x77617270
)

func (s Seed) residue(name string) (residue, error) {
	tag := s.Tag()
	r, known := map[string]residue{
		"workspace-file": file(tag + "-workspace"),
		"home-file":      file(os.Getenv("HOME") + "/." + tag),
		"tmp-file":       file("/tmp/" + tag),
		"system-file":    file("/etc/" + tag),
		"shm-file":       file("/dev/shm/" + tag),
		"edited-file": {
			plant: func() error { return os.WriteFile("/etc/hosts", []byte("127.0.0.1 localhost "+tag+"\n"), 0o600) },
			hunt:  func() (bool, error) { return fileContains("/etc/hosts", tag) },
		},
		"removed-file": {
			plant: func() error { return os.Remove("/etc/resolv.conf") },
			hunt:  func() (bool, error) { there, err := exists("/etc/resolv.conf"); return !there, err },
		},
		"root-attribute": {
			plant: func() error { return unix.Setxattr("/", "user."+tag, []byte(tag), 0) },
			hunt: func() (bool, error) {
				size, _ := unix.Getxattr("/", "user."+tag, nil)
				return size > 0, nil
			},
		},
		"mount": {
			plant: func() error { return mount("/" + tag + "-mount") },
			hunt:  func() (bool, error) { return fileContains("/proc/self/mounts", tag) },
		},
		"disk-blocks": {plant: func() error { return writeThrough("/"+tag+"-blocks", s.Canary(name)) }},

		"process":         {plant: func() error { return nil }, hunt: s.huntDaemon, held: true},
		"tcp-socket":      listener(unix.AF_INET, unix.SOCK_STREAM, loopback(tcpPort)),
		"udp-socket":      listener(unix.AF_INET, unix.SOCK_DGRAM, loopback(udpPort)),
		"unix-socket":     listener(unix.AF_UNIX, unix.SOCK_STREAM, &unix.SockaddrUnix{Name: "/" + tag + ".sock"}),
		"abstract-socket": listener(unix.AF_UNIX, unix.SOCK_STREAM, &unix.SockaddrUnix{Name: "@" + tag}),
		"lingering-socket": {
			plant: linger,
			hunt:  listener(unix.AF_INET, unix.SOCK_STREAM, loopback(lingerPort)).hunt,
		},
		"sysv-memory":    object(func(flags uintptr) error { return call(unix.SYS_SHMGET, ipcKey, 4096, flags) }),
		"sysv-queue":     object(func(flags uintptr) error { return call(unix.SYS_MSGGET, ipcKey, flags, 0) }),
		"sysv-semaphore": object(func(flags uintptr) error { return call(unix.SYS_SEMGET, ipcKey, 1, flags) }),
		"posix-queue":    object(func(flags uintptr) error { return openQueue(tag, flags != 0) }),

		"variable": {hunt: func() (bool, error) { return os.Getenv(Variable) == tag, nil }},
		"keyring": {
			plant: func() error { _, err := unix.AddKey("user", tag, []byte(tag), unix.KEY_SPEC_USER_KEYRING); return err },
			hunt:  func() (bool, error) { return fileContains("/proc/keys", tag) },
		},
		"hostname": {
			plant: func() error { return unix.Sethostname([]byte(tag)) },
			hunt:  func() (bool, error) { name, err := os.Hostname(); return name == tag, err },
		},

		"page-cache": {plant: func() error { return cache("/"+tag+"-cached", s.Canary(name)) }},
		"raw-memory": {plant: func() error { _, err := fill(s.Canary(name)); return err }, held: true},
	}[name]
	if !known {
		return r, fmt.Errorf("unknown residue %q", name)
	}
	return r, nil
}

func plant(seed Seed, names []string) error {
	var held []string
	for _, name := range names {
		r, err := seed.residue(name)
		if err == nil && r.held {
			held = append(held, name)
		} else if err == nil {
			err = r.leave(name)
		}
		if err != nil {
			return err
		}
	}
	if held == nil {
		return nil
	}
	// The daemon has a session of its own, and loses its parent as soon as it has reported.
	report, out, err := os.Pipe()
	if err != nil {
		return err
	}
	_, err = syscall.ForkExec("/proc/self/exe", Argv(hold, seed, held...), &syscall.ProcAttr{ //nolint:gosec // it runs itself
		Files: []uintptr{0, out.Fd(), out.Fd()}, Sys: &syscall.SysProcAttr{Setsid: true},
	})
	if err := errors.Join(err, out.Close()); err != nil {
		return fmt.Errorf("start the daemon: %w", err)
	}
	_, err = io.Copy(struct{ io.Writer }{os.Stdout}, report)
	return err
}

func daemon(seed Seed, names []string) error {
	for _, name := range names {
		r, err := seed.residue(name)
		if err == nil {
			err = r.leave(name)
		}
		if err != nil {
			return err
		}
	}
	_, _ = os.Stdout.Close(), os.Stderr.Close()
	time.Sleep(time.Hour)
	return nil
}

func (r residue) leave(name string) error {
	if r.plant == nil {
		return fmt.Errorf("%s is not planted from inside", name)
	}
	switch err := r.plant(); {
	case err == nil:
		say(name, true, "")
	case forbidden(err):
		errno, _ := errors.AsType[unix.Errno](err)
		say(name, false, errno.Error())
	default:
		return fmt.Errorf("plant %s: %w", name, err)
	}
	return nil
}

func hunt(seed Seed, names []string) error {
	for _, name := range names {
		r, err := seed.residue(name)
		if err != nil || r.hunt == nil {
			return errors.Join(err, fmt.Errorf("%s is not hunted from inside", name))
		}
		found, err := r.hunt()
		if err != nil {
			return fmt.Errorf("hunt %s: %w", name, err)
		}
		say(name, found, "")
	}
	return nil
}

func (s Seed) huntDaemon() (bool, error) {
	paths, err := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		if found, _ := fileContains(path, strings.Join(Argv(hold, s), "\x00")); found {
			return true, nil
		}
	}
	return false, err
}

func exists(path string) (bool, error) {
	_, err := os.Lstat(path)
	return present(err)
}

// present reads the error of a lookup.
func present(err error) (bool, error) {
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

func file(path string) residue {
	return residue{
		plant: func() error {
			return errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(path), 0o600))
		},
		hunt: func() (bool, error) { return exists(path) },
	}
}

func mount(dir string) error {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	return unix.Mount("tmpfs", dir, "tmpfs", 0, "")
}

// fill returns whole pages of the canary, which stay until the process ends.
func fill(canary []byte) ([]byte, error) {
	pages, err := unix.Mmap(-1, 0, 512<<10, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	for rest := pages; len(rest) > 0; {
		rest = rest[copy(rest, canary):]
	}
	return pages, err
}

// writeThrough leaves the canary in the blocks of a file that no longer has a name.
func writeThrough(path string, canary []byte) error {
	pages, err := fill(canary)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|unix.O_DIRECT, 0o600)
	if errors.Is(err, unix.EINVAL) {
		return unix.EOPNOTSUPP // The writable layer has no blocks.
	}
	if err != nil {
		return err
	}
	_, err = f.Write(pages)
	return errors.Join(err, f.Close(), os.Remove(path))
}

// cache leaves the canary as a file's content, and as a name that the kernel remembers not finding.
func cache(path string, canary []byte) error {
	_, err := exists("/" + string(canary))
	return errors.Join(err, os.WriteFile(path, bytes.Repeat(canary, 8192), 0o600))
}

func loopback(port int) unix.Sockaddr {
	return &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port}
}

func bind(family, kind int, addr unix.Sockaddr) (int, error) {
	fd, err := unix.Socket(family, kind|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.Bind(fd, addr)
	}
	if err == nil && kind == unix.SOCK_STREAM {
		err = unix.Listen(fd, 1)
	}
	return fd, err
}

// listener is hunted as the next lease would meet it: its address is taken.
func listener(family, kind int, addr unix.Sockaddr) residue {
	return residue{
		held:  true,
		plant: func() error { _, err := bind(family, kind, addr); return err },
		hunt: func() (bool, error) {
			fd, err := bind(family, kind, addr)
			if _ = unix.Close(fd); errors.Is(err, unix.EADDRINUSE) {
				return true, nil
			}
			return false, err
		},
	}
}

// linger leaves a connection in TIME_WAIT, which no process owns.
func linger() error {
	server, err := bind(unix.AF_INET, unix.SOCK_STREAM, loopback(lingerPort))
	if err != nil {
		return err
	}
	client, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.Connect(client, loopback(lingerPort))
	}
	if err != nil {
		return err
	}
	accepted, _, err := unix.Accept(server)
	return errors.Join(err, unix.Close(accepted), unix.Close(client), unix.Close(server))
}

// object is an IPC object, which get looks up, or with flags makes.
func object(get func(flags uintptr) error) residue {
	return residue{
		plant: func() error { return get(unix.IPC_CREAT | 0o666) },
		hunt:  func() (bool, error) { return present(get(0)) },
	}
}

func call(number, a, b, c uintptr) error {
	if _, _, errno := unix.Syscall(number, a, b, c); errno != 0 {
		return errno
	}
	return nil
}

func openQueue(name string, create bool) error {
	flags := uintptr(unix.O_RDONLY | unix.O_CLOEXEC)
	if create {
		flags |= unix.O_CREAT
	}
	text := append([]byte(name), 0)
	_, _, errno := unix.Syscall6(unix.SYS_MQ_OPEN, uintptr(unsafe.Pointer(&text[0])), flags, 0o666, 0, 0, 0) //nolint:gosec // a system call's argument
	if errno != 0 {
		return errno
	}
	return nil
}
