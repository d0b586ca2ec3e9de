package agent

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// account is a user of the cell. The zero value is its root.
type account struct {
	uid, gid int
	groups   []uint32
	home     string
	// privileged gives root's rights to files.
	privileged bool
}

// accountFor finds the user that a request names. The caller holds mu.
func (c *cell) accountFor(user string) (found account, err error) {
	if c.root == nil {
		return account{}, errNoCell
	}
	if user == "" {
		return c.account, nil
	}
	err = c.root.as(account{}, "/", func() (err error) {
		found, err = lookUpAccount(user)
		return err
	})
	return found, err
}

// records reads /etc/passwd or /etc/group, which an image need not have.
func records(path string) [][]string {
	var rows [][]string
	fd, _, err := openStored(path)
	if err != nil {
		return nil
	}
	defer closeAll(fd)
	text, _ := linesOf(fd)
	for _, line := range text {
		if row := strings.Split(line, ":"); len(row) >= 4 {
			rows = append(rows, row)
		}
	}
	return rows
}

// findRecord takes a name or a number, and needs no record for a number.
func findRecord(rows [][]string, kind, key string) (id int, row []string, err error) {
	if at := slices.IndexFunc(rows, func(row []string) bool { return row[0] == key || row[2] == key }); at >= 0 {
		row, key = rows[at], rows[at][2]
	} else if key == "root" {
		key = "0"
	}
	if id, err = strconv.Atoi(key); err != nil || id < 0 || id >= wire.CellIDs {
		return 0, nil, fmt.Errorf("no %s %q in the image: name one that it has, or a number below %d: %w", kind, key, wire.CellIDs, unix.EINVAL)
	}
	return id, row, nil
}

// lookUpAccount reads "user[:group]" as Docker does. It runs inside as.
func lookUpAccount(spec string) (account, error) {
	user, group, hasGroup := strings.Cut(spec, ":")
	uid, row, err := findRecord(records("/etc/passwd"), "user", user)
	if err != nil {
		return account{}, err
	}
	found := account{uid: uid, home: "/"}
	if len(row) >= 6 && row[5] != "" {
		found.home = row[5]
	}
	groups := records("/etc/group")
	if !hasGroup {
		if group = "0"; row != nil {
			group = row[3]
		}
	}
	if found.gid, _, err = findRecord(groups, "group", group); err != nil {
		return account{}, err
	}
	found.groups = []uint32{uint32(found.gid)}
	for _, g := range groups {
		gid, err := strconv.ParseUint(g[2], 10, 16)
		if err == nil && !hasGroup && row != nil && int(gid) != found.gid && slices.Contains(strings.Split(g[3], ","), row[0]) {
			found.groups = append(found.groups, uint32(gid))
		}
	}
	return found, nil
}

// as runs work on a new thread that sees the cell's files, from dir, with one
// user's rights to them and no other power. Paths then resolve as in the cell.
func (r *root) as(user account, dir string, work func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // For good: the thread ends with the goroutine.
		err := confineThread(r.dir, user)
		if err == nil {
			_ = unix.Chdir(dir) // A lease may have removed it, which absolute paths survive.
			err = work()
		}
		result <- err
	}()
	return <-result
}

func confineThread(rootDir int, user account) error {
	groups := make([]int, len(user.groups))
	for i, gid := range user.groups {
		groups[i] = outer(int(gid))
	}
	var powers [2]unix.CapUserData
	if user.uid == 0 || user.privileged {
		const files = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID
		powers[0] = unix.CapUserData{Effective: files, Permitted: files}
	}
	// x/sys changes the calling thread alone with Setgroups and RawSyscall.
	setID := func(trap uintptr, id int) error {
		if _, _, errno := unix.RawSyscall(trap, ^uintptr(0), uintptr(outer(id)), ^uintptr(0)); errno != 0 {
			return errno
		}
		return nil
	}
	for _, step := range []func() error{
		func() error { return unix.Unshare(unix.CLONE_FS) },
		func() error { return unix.Fchdir(rootDir) },
		func() error { return unix.Chroot(".") },
		func() error { return unix.Setgroups(groups) },
		func() error { return setID(unix.SYS_SETRESGID, user.gid) },
		func() error { return setID(unix.SYS_SETRESUID, user.uid) },
		func() error {
			return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &powers[0])
		},
	} {
		if err := step(); err != nil {
			return os.NewSyscallError("enter the cell's files", err)
		}
	}
	unix.Umask(0)
	return nil
}
