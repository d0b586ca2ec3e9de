package serve

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/config"
	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/account"
)

// front is the service's listeners. The main one speaks HTTP/1.1 and HTTP/2, in the clear or over TLS.
type front struct {
	// url is the main listener's. localURL is plain and on loopback, so that the
	// operator's CLI works whatever names the certificate has.
	url, localURL string

	// listeners has the main one first. metrics is nil unless they have one of their own.
	listeners   []*net.TCPListener
	metrics     *net.TCPListener
	certificate atomic.Pointer[tls.Certificate]
}

func listen(ctx context.Context, c *config.Config) (_ *front, err error) {
	f := &front{}
	defer func() {
		if err != nil {
			f.close()
		}
	}()
	if err := f.loadCertificate(c); err != nil {
		return nil, err
	}
	main, err := listenTCP(ctx, c.Listen, "--listen")
	if err != nil {
		return nil, err
	}
	f.listeners = append(f.listeners, main)
	if c.Metrics.Listen != "" {
		if f.metrics, err = listenTCP(ctx, c.Metrics.Listen, "metrics.listen"); err != nil {
			return nil, err
		}
	}
	address := main.Addr().(*net.TCPAddr)
	f.url = "http://" + address.String()
	if c.TLS.Cert != "" {
		f.url = "https://" + address.String()
	}

	switch {
	case c.TLS.Cert == "" && address.IP.IsLoopback():
		f.localURL = f.url
	case c.TLS.Cert == "" && address.IP.IsUnspecified():
		f.localURL = fmt.Sprint("http://127.0.0.1:", address.Port)
	default:
		local, err := listenTCP(ctx, "127.0.0.1:0", "--listen")
		if err != nil {
			return nil, err
		}
		f.listeners, f.localURL = append(f.listeners, local), "http://"+local.Addr().String()
	}
	return f, nil
}

func listenTCP(ctx context.Context, address, setting string) (*net.TCPListener, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("%s is in use: stop what listens there, or choose another address with %s", address, setting)
	} else if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

// counted returns the API's listeners as they are served: behind the gate, and the main one with its TLS.
func (f *front) counted(gate *account.Gate) (listeners []net.Listener) {
	for _, listener := range f.listeners {
		listeners = append(listeners, gate.Listener(listener))
	}
	if f.certificate.Load() != nil {
		listeners[0] = tls.NewListener(listeners[0], &tls.Config{
			NextProtos:     []string{"h2", "http/1.1"},
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return f.certificate.Load(), nil },
		})
	}
	return listeners
}

// loadCertificate gives new connections the certificate that is now on disk.
func (f *front) loadCertificate(c *config.Config) error {
	if c.TLS.Cert == "" {
		return nil
	}
	certificate, err := tls.LoadX509KeyPair(string(c.TLS.Cert), string(c.TLS.Key))
	if err != nil {
		return c.Errorf("tls", "cert and key must be a pair, in PEM: %w", err)
	}
	f.certificate.Store(&certificate)
	return nil
}

func (f *front) close() {
	for _, listener := range f.listeners {
		_ = listener.Close() // The server has closed those that it served.
	}
	if f.metrics != nil {
		_ = f.metrics.Close()
	}
}

// newHTTPServer leaves deadlines on bodies to the gate: commands and transfers last as long as they need.
func newHTTPServer(logger *slog.Logger) *http.Server {
	server := account.NewServer()
	server.ErrorLog = slog.NewLogLogger(logger.Handler(), slog.LevelDebug)
	return server
}

// announce tells clients on this machine where the service of stateDir listens.
// They heed the file only while it is locked. So it stays between services and
// is overwritten in place, which a full disk allows.
func announce(stateDir, url string) (withdraw func() error, err error) {
	file, err := os.OpenFile(filepath.Join(stateDir, lease.URLFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	length, err := fmt.Fprintln(file, url)
	if err == nil {
		err = errors.Join(file.Truncate(int64(length)), unix.Flock(int(file.Fd()), unix.LOCK_EX))
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file.Close, nil
}

// forbidCoreDumps keeps secrets and guests' memory off the disk, for this process and all that it
// starts. A dump that is piped to a collector ignores the limit, and obeys the filter.
func forbidCoreDumps() error {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_CORE, &limit)
	// One byte holds no dump, and a container needs that very value.
	limit = unix.Rlimit{Max: min(limit.Max, 1)}
	return errors.Join(err, unix.Setrlimit(unix.RLIMIT_CORE, &limit), os.WriteFile("/proc/self/coredump_filter", []byte("0"), 0))
}
