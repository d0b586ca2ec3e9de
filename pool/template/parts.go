package template

import (
	"bytes"
	"context"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template/kernel"
)

// scratchFormat leaves out the journal and all but one superblock, so that an
// empty disk of any size is a few blocks to copy. Without a journal, each new file
// costs a look at every inode of its group that was deleted lately, so the groups are small.
var scratchFormat = []string{
	"-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "8192", "-g", "4096", "-m", "0",
	"-O", "none,extent,filetype,dir_index,dir_nlink,ext_attr,extra_isize,flex_bg,huge_file,large_file,sparse_super2,uninit_bg",
	"-E", "num_backup_sb=0,lazy_itable_init=1,nodiscard",
}

// gatherParts puts all that a machine needs beside its image into the cache,
// where an upgrade of the installed files cannot change it.
func (t *Template) gatherParts(ctx context.Context) error {
	config, virtual := t.Config, t.Driver.Virtual()
	agent, err := readAgent(config.Agent)
	if err != nil {
		return err
	}
	// Read once, so that the key stands for the very bytes that are stored.
	parts := map[string][]byte{"agent": agent}
	if virtual {
		if parts["kernel"], parts["initrd"], err = t.readKernel(ctx); err != nil {
			return err
		}
	}
	digests := map[string][sha256.Size]byte{}
	for name, data := range parts {
		digests[name] = sha256.Sum256(data)
	}
	// Firecracker boots the ELF that it finds beside the kernel, so that is in the manifest too.
	needsELF := t.Driver.Name == "firecracker"
	t.partsKey = digestOf(digests, needsELF, config.Caps.Disk, scratchFormat)
	dir, _, err := t.cached(ctx, partsFolder, t.partsKey, func(dir string) error {
		err := formatScratch(ctx, dir+"/scratch", config.Caps.Disk)
		for name, data := range parts {
			err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		}
		if err != nil || !needsELF {
			return err
		}
		unpacked, err := os.Create(dir + "/kernel.elf")
		if err != nil {
			return err
		}
		return errors.Join(kernel.WriteELF(unpacked, dir+"/kernel"), unpacked.Close())
	})
	t.spec = driver.Spec{Caps: config.Caps, Agent: filepath.Join(dir, "agent"), Scratch: filepath.Join(dir, "scratch")}
	if virtual {
		t.spec.Kernel, t.spec.Initrd = filepath.Join(dir, "kernel"), filepath.Join(dir, "initrd")
		// Bookkeeping that nothing in a guest reads, and security modules that have no policy there.
		t.spec.KernelArgs = []string{"psi=0", "audit=0", "noautogroup", "cgroup_disable=cpu,cpuset,hugetlb,rdma,misc,perf_event", "lsm=landlock,yama"}
	}
	if config.Level == driver.LevelPageCache {
		// Kernel and agent overwrite what they free. That slows every command, so only this level pays for it.
		t.spec.KernelArgs = append(t.spec.KernelArgs, "init_on_free=1", "GODEBUG=clobberfree=1")
	}
	return err
}

func (t *Template) readKernel(ctx context.Context) (image, initrd []byte, err error) {
	if t.Config.Kernel == nil {
		return nil, nil, kernel.ErrNotInstalled
	}
	k, err := t.Config.Kernel.Reopen(ctx, t.progress)
	if err != nil {
		return nil, nil, err
	}
	var archive bytes.Buffer
	if err := k.WriteInitramfs(&archive, t.Config.Agent, kernel.GuestModules); err != nil {
		return nil, nil, err
	}
	image, err = os.ReadFile(k.Image)
	return image, archive.Bytes(), err
}

func readAgent(path string) ([]byte, error) {
	agent, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("the guest agent: %w", err)
	}
	program, err := elf.NewFile(bytes.NewReader(agent))
	if err != nil || program.Machine != elf.EM_X86_64 || program.Section(".interp") != nil {
		return nil, fmt.Errorf("the guest agent %s is not a static x86-64 Linux program: build it with `make build`", path)
	}
	return agent, nil
}

func formatScratch(ctx context.Context, path string, size int64) error {
	// Debian keeps it off an ordinary user's PATH.
	const mke2fs = "/sbin/mke2fs"
	if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, size)); err != nil {
		return err
	}
	output, err := exec.CommandContext(ctx, mke2fs, append(slices.Clip(scratchFormat), path)...).CombinedOutput()
	if errors.Is(err, os.ErrNotExist) {
		return errors.New(mke2fs + " is not installed: run `sudo apt-get install e2fsprogs`")
	} else if err != nil {
		return fmt.Errorf("format the scratch disk: %w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}
