package lease

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// The files by which a service tells its own user where it is.
const (
	URLFile = "service.url"
	KeyFile = "admin.key"
)

// ErrNoService is returned by New when no URL is given and no local service has left one.
var ErrNoService = errors.New("no service: start one with `warmpool serve`, or set WARMPOOL_URL and WARMPOOL_KEY")

// systemStateDir is the one that the systemd unit makes.
const systemStateDir = "/var/lib/warmpool"

// StateDir is the local service's folder: WARMPOOL_STATE_DIR, or for root the system's
// if there is one, or else warmpool in the XDG state folder.
func StateDir() string {
	if dir := os.Getenv("WARMPOOL_STATE_DIR"); dir != "" {
		return dir
	}
	if _, err := os.Stat(systemStateDir); err == nil && os.Geteuid() == 0 {
		return systemStateDir
	}
	home, _ := os.UserHomeDir()
	states := cmp.Or(os.Getenv("XDG_STATE_HOME"), filepath.Join(home, ".local", "state"))
	return filepath.Join(states, "warmpool")
}

func discover(config Config) (address, key string, err error) {
	address = tidyURL(cmp.Or(config.URL, os.Getenv("WARMPOOL_URL")))
	key = strings.TrimSpace(cmp.Or(config.Key, os.Getenv("WARMPOOL_KEY")))
	if address == "" || key == "" {
		if address, key, err = completeLocally(cmp.Or(config.StateDir, StateDir()), address, key); err != nil {
			return "", "", err
		}
	}
	parsed, err := url.Parse(address)
	if err != nil || parsed.Host == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return "", "", fmt.Errorf("the service's URL is %q; write it like http://127.0.0.1:7420", address)
	}
	if strings.ContainsFunc(key, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", "", errors.New("the key holds a space or another character that no key has; copy it again")
	}
	return address, key, nil
}

func completeLocally(stateDir, address, key string) (string, string, error) {
	local, err := announced(stateDir)
	if err != nil {
		return "", "", fmt.Errorf("find the local service: %w", err)
	}
	if address = cmp.Or(address, local); address == "" {
		return "", "", ErrNoService
	}
	if key != "" {
		return address, key, nil
	}
	// The admin key goes to the service that wrote it, and to no other.
	if address != local && strings.Replace(address, "//localhost:", "//127.0.0.1:", 1) != local {
		return "", "", &Error{Reason: ErrUnauthenticated.Reason, Message: "no key for " + address + ": set WARMPOOL_KEY"}
	}
	saved, err := os.ReadFile(filepath.Join(stateDir, KeyFile))
	if err != nil {
		return "", "", fmt.Errorf("read the local service's key (or set WARMPOOL_KEY): %w", err)
	}
	return address, strings.TrimSpace(string(saved)), nil
}

// announced returns the URL of the service that runs from stateDir, if one does.
// It holds a lock on the file while it lives, so that after its death the admin
// key does not go to the port's next user.
func announced(stateDir string) (string, error) {
	file, err := os.Open(filepath.Join(stateDir, URLFile))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	defer file.Close()
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_SH|syscall.LOCK_NB); !errors.Is(err, syscall.EWOULDBLOCK) {
		return "", err
	}
	text, err := io.ReadAll(file)
	return tidyURL(string(text)), err
}

// tidyURL adds the scheme only on loopback, where leaving TLS out gives nothing away.
func tidyURL(address string) string {
	address = strings.TrimRight(strings.TrimSpace(address), "/")
	if strings.HasPrefix(address, "127.0.0.1:") || strings.HasPrefix(address, "localhost:") {
		return "http://" + address
	}
	return address
}
