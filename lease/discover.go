package lease

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
)

// The files by which a service tells its own user where it is.
const (
	URLFile = "service.url"
	KeyFile = "admin.key"
)

// ErrNoService is returned by New when no URL is given and no local service has left one.
var ErrNoService = errors.New("no service: start one with `warmpool serve`, or set WARMPOOL_URL and WARMPOOL_KEY")

// StateDir is the local service's folder: WARMPOOL_STATE_DIR, or warmpool in the XDG state folder.
func StateDir() string {
	home, _ := os.UserHomeDir()
	states := cmp.Or(os.Getenv("XDG_STATE_HOME"), filepath.Join(home, ".local", "state"))
	return cmp.Or(os.Getenv("WARMPOOL_STATE_DIR"), filepath.Join(states, "warmpool"))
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
	saved, err := os.ReadFile(filepath.Join(stateDir, URLFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", "", fmt.Errorf("find the local service: %w", err)
	}
	local := tidyURL(string(saved))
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
	if saved, err = os.ReadFile(filepath.Join(stateDir, KeyFile)); err != nil {
		return "", "", fmt.Errorf("read the local service's key (or set WARMPOOL_KEY): %w", err)
	}
	return address, strings.TrimSpace(string(saved)), nil
}

func tidyURL(address string) string { return strings.TrimRight(strings.TrimSpace(address), "/") }
