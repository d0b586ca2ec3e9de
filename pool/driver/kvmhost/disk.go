package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

const (
	jobPath   = "/job.json"
	appletDir = "/busybox"
	busybox   = "/bin/busybox"
)

// job is what init runs.
type job struct {
	Argv, Env []string
	Dir       string
}

// library matches the paths in ldd's output.
var library = regexp.MustCompile(`(?m)(/\S+) \(0x[0-9a-f]+\)$`)

// tree is a folder that mirrors part of this host, each file at the path that it has here.
type tree string

// writeDisk makes the emulated host's root disk in dir.
func writeDisk(ctx context.Context, dir string, j job, paths []string) (string, error) {
	root, disk := tree(filepath.Join(dir, "root")), filepath.Join(dir, "root.ext4")
	for _, path := range append(paths, busybox, "/etc/ld.so.cache") {
		if err := root.add(ctx, path); err != nil {
			return "", fmt.Errorf("copy %s to the emulated host: %w", path, err)
		}
	}
	for _, folder := range []string{"/proc", "/sys", "/dev", "/run", "/tmp", "/root", appletDir, j.Dir} {
		if err := os.MkdirAll(root.at(folder), 0o755); err != nil {
			return "", err
		}
	}
	encoded, err := json.Marshal(j)
	if err != nil {
		return "", err
	}
	if err := os.WriteFile(root.at(jobPath), encoded, 0o600); err != nil {
		return "", err
	}
	output, err := exec.CommandContext(ctx, "mkfs.ext4", "-q", "-O", "^has_journal", "-d", string(root), disk, "16G").CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("mkfs.ext4: %w: %s", err, output)
	}
	return disk, nil
}

func (t tree) at(path string) string { return filepath.Join(string(t), path) }

// add copies a file or folder, or the program that a bare name finds on PATH.
func (t tree) add(ctx context.Context, path string) (err error) {
	if strings.Contains(path, "/") {
		path, err = filepath.Abs(path)
	} else {
		path, err = exec.LookPath(path)
	}
	if err != nil {
		return err
	}
	if path, err = t.addLinks(path); err != nil {
		return err
	}
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if info.IsDir() {
		return t.addFolder(ctx, path)
	}
	if _, err := os.Lstat(t.at(path)); err == nil {
		return nil
	}
	if err := t.copyFile(path, info.Mode()); err != nil || info.Mode()&0o100 == 0 && !strings.HasSuffix(path, ".so") {
		return err
	}
	listing, _ := exec.CommandContext(ctx, "ldd", path).Output() // It fails for what is static, or no program.
	for _, match := range library.FindAllStringSubmatch(string(listing), -1) {
		if err := t.add(ctx, match[1]); err != nil {
			return err
		}
	}
	return nil
}

func (t tree) addFolder(ctx context.Context, path string) error {
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		// A package may link to one that is not installed.
		if err := t.add(ctx, filepath.Join(path, entry.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// addLinks mirrors each folder and link on the way to path, and returns where they lead.
func (t tree) addLinks(path string) (string, error) {
	if path == "/" {
		return path, nil
	}
	parent, err := t.addLinks(filepath.Dir(path))
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(t.at(parent), 0o755); err != nil {
		return "", err
	}
	path = filepath.Join(parent, filepath.Base(path))
	if info, err := os.Lstat(path); err != nil || info.Mode()&fs.ModeSymlink == 0 {
		return path, err
	}
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return "", err
	}
	// Relative, so that it leads nowhere outside the tree while that is still a folder here.
	relative, err := filepath.Rel(parent, target)
	if err != nil {
		return "", err
	}
	if err := os.Symlink(relative, t.at(path)); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	return target, os.MkdirAll(t.at(filepath.Dir(target)), 0o755)
}

func (t tree) copyFile(path string, mode fs.FileMode) error {
	from, err := os.Open(path)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(t.at(path), os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode.Perm())
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	return errors.Join(err, to.Close())
}
