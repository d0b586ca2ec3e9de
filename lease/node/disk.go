package node

import (
	"math"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/outputs"
	"github.com/warmpool/warmpool/lease/service"
)

// openDisks gives the service one account for each filesystem that leases write to.
func (n *Node) openDisks(parts *service.Config) {
	state, device := nearestFolder(n.config.StateDir)
	parts.Disk = account.NewDisk(freeSpace(state), n.config.MaxDiskBytes)
	folder, local := parts.Outputs.(outputs.Folder)
	if !local {
		return
	}
	parts.OutputsDisk = parts.Disk
	if path, other := nearestFolder(string(folder)); other != device {
		parts.OutputsDisk = account.NewDisk(freeSpace(path), 0)
	}
}

// nearestFolder is path or, until that is made, the folder that it will be in.
func nearestFolder(path string) (folder string, device uint64) {
	var stat unix.Stat_t
	for unix.Stat(path, &stat) != nil && path != filepath.Dir(path) {
		path = filepath.Dir(path)
	}
	return path, stat.Dev
}

// freeSpace finds no bound on a filesystem that reports no size, and no space on one that does not answer.
func freeSpace(path string) func() int64 {
	return func() int64 {
		var disk unix.Statfs_t
		switch err := unix.Statfs(path, &disk); {
		case err != nil:
			return 0
		case disk.Blocks == 0:
			return math.MaxInt64 / 4
		default:
			return int64(min(disk.Bavail, math.MaxInt64/4/uint64(disk.Bsize))) * disk.Bsize
		}
	}
}

// descriptorLimit is how many files this process may have open.
func descriptorLimit() (int, error) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return int(min(limit.Cur, math.MaxInt32)), err
}
