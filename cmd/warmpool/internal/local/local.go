// Package local knows where warmpool keeps its files on this machine, and how
// the CLI finds a service that runs here.
package local

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// StateDir is the folder of records, keys and instances.
func StateDir() (string, error) {
	return folder("WARMPOOL_STATE_DIR", "XDG_STATE_HOME", ".local/state")
}

// CacheDir is the folder of the guest kernel, images and snapshots.
func CacheDir() (string, error) {
	return folder("WARMPOOL_CACHE_DIR", "XDG_CACHE_HOME", ".cache")
}

func folder(ours, xdg, underHome string) (string, error) {
	if dir := os.Getenv(ours); dir != "" {
		return filepath.Abs(dir)
	}
	if dir := os.Getenv(xdg); filepath.IsAbs(dir) {
		return filepath.Join(dir, "warmpool"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", fmt.Errorf("%w: set %s", err, ours)
	}
	return filepath.Join(home, underHome, "warmpool"), nil
}

// The files of a state folder that the CLI reads.
const (
	urlFile      = "service.url"
	adminKeyFile = "admin.key"
)

// Announce says where the service of stateDir listens, until withdraw is
// called or the process ends. The caller holds the state folder's lock.
func Announce(stateDir, url string) (withdraw func() error, err error) {
	file, err := os.CreateTemp(stateDir, urlFile+".*")
	if err != nil {
		return nil, err
	}
	path := filepath.Join(stateDir, urlFile)
	_, err = fmt.Fprintln(file, url)
	if err = errors.Join(err, unix.Flock(int(file.Fd()), unix.LOCK_EX)); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(file.Name()), file.Close())
	}
	return func() error { return errors.Join(os.Remove(path), file.Close()) }, nil
}

// ErrNoService means that no service runs on the state folder.
var ErrNoService = errors.New("no service is running here: start one with `warmpool serve`, or set WARMPOOL_URL and WARMPOOL_KEY")

// Find returns the URL of the service that runs on stateDir. The file of one
// that died is not locked, so the admin key never goes to the port's next user.
func Find(stateDir string) (url string, err error) {
	file, err := os.Open(filepath.Join(stateDir, urlFile))
	if errors.Is(err, fs.ErrNotExist) {
		return "", ErrNoService
	} else if err != nil {
		return "", err
	}
	defer file.Close()
	if err := unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
		return "", ErrNoService
	}
	text, err := io.ReadAll(file)
	return strings.TrimSpace(string(text)), err
}

// AdminKeyPath is where the service of stateDir writes the operator's key.
func AdminKeyPath(stateDir string) string { return filepath.Join(stateDir, adminKeyFile) }

// AdminKey reads that key.
func AdminKey(stateDir string) (string, error) {
	key, err := os.ReadFile(AdminKeyPath(stateDir))
	return strings.TrimSpace(string(key)), err
}
