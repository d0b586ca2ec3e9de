package oci

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

func (m *machine) ScratchFile() string { return filepath.Join(m.dir, "scratch.img") }

// LostWrites reads counters that the host's ext4 keeps for as long as the disk
// is mounted. It warns when it fails to write a file's data, and counts an
// error when it meets tables that it failed to write. A full filesystem causes
// neither. Unlike syncfs, this flushes nothing, and no guest can take the news first.
func (m *machine) LostWrites(context.Context) (bool, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(m.scratch.Fd()), &stat); err != nil {
		return false, fmt.Errorf("find the scratch disk's device: %w", err)
	}
	device, err := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev)))
	if err != nil {
		return false, err
	}
	for _, counter := range []string{"warning_count", "errors_count"} {
		count, err := os.ReadFile(filepath.Join("/sys/fs/ext4", filepath.Base(device), counter))
		if err != nil {
			return false, err
		}
		if strings.TrimSpace(string(count)) != "0" {
			return true, nil
		}
	}
	return false, nil
}
