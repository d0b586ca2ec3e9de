package kernel_test

import (
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/pierrec/lz4/v4"

	"github.com/warmpool/warmpool/pool/template/kernel"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func write(dir, name string, data []byte) string {
	path := filepath.Join(dir, name)
	check(errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o755)))
	return path
}

func pipe(data []byte, command ...string) []byte {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin = bytes.NewReader(data)
	return must(cmd.Output())
}

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
		t.Errorf("got %v, want one line with %q", err, want)
	}
}

const release = "6.8.0-1-generic"

var vmlinux = []byte("\x7fELF Linux version " + release + " (builder) " + strings.Repeat("\xe8\x10\x00\x00\x00code", 500))

// bzImage wraps a payload in a setup header.
func bzImage(payload []byte) []byte {
	image := make([]byte, 1024)
	image[0x1f1] = 1
	copy(image[0x202:], "HdrS")
	binary.LittleEndian.PutUint16(image[0x20e:], 0x100)
	copy(image[0x300:], release+" (builder)")
	binary.LittleEndian.PutUint32(image[0x24c:], uint32(len(payload)))
	return slices.Concat(image, payload, []byte("trailing code"))
}

// module is an object file with nothing but a .modinfo section.
func module(release, depends string) []byte {
	names, info := "\x00.modinfo\x00", "depends="+depends+"\x00vermagic="+release+" SMP\x00"
	header := elf.Header64{Version: 1, Shoff: 64, Shentsize: 64, Shnum: 3, Shstrndx: 1}
	copy(header.Ident[:], "\x7fELF\x02\x01\x01")
	sections := []elf.Section64{
		{},
		{Type: uint32(elf.SHT_STRTAB), Off: 256, Size: uint64(len(names))},
		{Type: uint32(elf.SHT_PROGBITS), Name: 1, Off: uint64(256 + len(names)), Size: uint64(len(info))},
	}
	object := must(binary.Append(must(binary.Append(nil, binary.LittleEndian, header)), binary.LittleEndian, sections))
	return append(object, names+info...)
}

// unpackModules reads an initramfs with busybox's cpio, and returns its folder and its modules' names.
func unpackModules(t *testing.T, k *kernel.Kernel, modules ...string) (dir string, names []string) {
	var archive, again bytes.Buffer
	agent := write(t.TempDir(), "agent", []byte("agent"))
	check(errors.Join(k.WriteInitramfs(&archive, agent, modules), k.WriteInitramfs(&again, agent, modules)))
	if !bytes.Equal(archive.Bytes(), again.Bytes()) {
		t.Error("two initramfs of the same inputs differ")
	}
	if listing := string(pipe(archive.Bytes(), "busybox", "cpio", "-tv")); !strings.Contains(listing, "crw-------") {
		t.Errorf("no console in\n%s", listing)
	}
	dir = t.TempDir()
	cmd := exec.Command("busybox", "cpio", "-id", "init", "modules", "modules/*")
	cmd.Dir, cmd.Stdin = dir, &archive
	check(cmd.Run())
	if init := filepath.Join(dir, "init"); string(must(os.ReadFile(init))) != "agent" || must(os.Stat(init)).Mode()&0o100 == 0 {
		t.Error("/init is not the agent")
	}
	for _, entry := range must(os.ReadDir(filepath.Join(dir, "modules"))) {
		names = append(names, entry.Name())
	}
	return dir, names
}

func TestTheDistributionsKernelInstallsAndUnpacks(t *testing.T) {
	k := must(kernel.Install(t.Context(), filepath.Join(must(os.UserCacheDir()), "warmpool"), nil))
	if want := fmt.Sprintf("sha256:%x", sha256.Sum256(must(os.ReadFile(k.Image)))); k.Digest != want {
		t.Errorf("digest %s, want %s", k.Digest, want)
	}
	if _, names := unpackModules(t, k, append([]string{"kvm-amd"}, kernel.GuestModules...)...); len(names) < 3 {
		t.Errorf("modules %q", names)
	}
	var unpacked bytes.Buffer
	check(kernel.WriteELF(&unpacked, k.Image))
	object := must(elf.NewFile(bytes.NewReader(unpacked.Bytes())))
	if custom := must(kernel.OpenCustom(write(t.TempDir(), "vmlinux", unpacked.Bytes()), "")); object.Machine != elf.EM_X86_64 || custom.Release != k.Release {
		t.Errorf("an ELF for %v of release %q, from %q", object.Machine, custom.Release, k.Release)
	}
}

func TestTheELFComesOutOfEveryCompressionThatKernelsUse(t *testing.T) {
	var legacy bytes.Buffer
	w := lz4.NewWriter(&legacy)
	check(w.Apply(lz4.LegacyOption(true)))
	must(w.Write(vmlinux))
	check(w.Close())
	sized := func(packed []byte) []byte {
		return bzImage(binary.LittleEndian.AppendUint32(packed, uint32(len(vmlinux))))
	}
	for name, image := range map[string][]byte{
		"none": vmlinux,
		"gzip": bzImage(pipe(vmlinux, "gzip")),
		"xz":   sized(pipe(vmlinux, "xz", "--check=crc32", "--x86", "--lzma2=dict=1MiB")),
		"zstd": sized(pipe(vmlinux, "zstd", "--long=27")),
		"lz4":  sized(legacy.Bytes()),
	} {
		var out bytes.Buffer
		path := write(t.TempDir(), "vmlinuz", image)
		if err := kernel.WriteELF(&out, path); err != nil || !bytes.Equal(out.Bytes(), vmlinux) {
			t.Errorf("%s: %d bytes, %v", name, out.Len(), err)
		}
		if got := must(kernel.OpenCustom(path, "")).Release; got != release {
			t.Errorf("%s: release %q", name, got)
		}
	}
}

func TestWhatIsNotAKernelIsRefusedWithTheCause(t *testing.T) {
	dir := t.TempDir()
	_, err := kernel.Open(dir)
	if expectError(t, err, "run `warmpool setup`"); !errors.Is(err, kernel.ErrNotInstalled) {
		t.Errorf("%v is not ErrNotInstalled", err)
	}
	for data, want := range map[string]string{
		"":                              "not an x86-64 Linux kernel",
		"\x7fELF a program":             "not an x86-64 Linux kernel",
		string(bzImage(vmlinux)[:2000]): "cut short",
	} {
		_, err := kernel.OpenCustom(write(dir, "k", []byte(data)), "")
		expectError(t, err, want)
	}
	_, err = kernel.OpenCustom(write(dir, "k", vmlinux), filepath.Join(dir, "typo"))
	expectError(t, err, "typo")
	expectError(t, kernel.WriteELF(io.Discard, write(dir, "k", bzImage([]byte("\x89LZO and so on")))), "its compression is none of")
}

func TestModulesArriveDecompressedAfterWhatTheyDependOn(t *testing.T) {
	dir := t.TempDir()
	top := module(release, "mid-dle,base,builtin")
	write(dir, "kernel/a/top.ko.zst", pipe(top, "zstd"))
	write(dir, "kernel/b/mid-dle.ko.xz", pipe(module(release, "base"), "xz"))
	write(dir, "kernel/base.ko", module(release, ""))
	write(dir, "kernel/stale.ko", module("5.4.0", ""))
	write(dir, "kernel/orphan.ko", module(release, "gone"))
	write(dir, "modules.builtin", []byte("kernel/fs/builtin.ko\n"))
	image := write(t.TempDir(), "vmlinux", vmlinux)
	k := must(kernel.OpenCustom(image, dir))

	root, names := unpackModules(t, k, "top", "builtin", "base")
	if want := []string{"00-base.ko", "01-mid_dle.ko", "02-top.ko"}; !slices.Equal(names, want) {
		t.Fatalf("modules %q, want %q", names, want)
	}
	if !bytes.Equal(must(os.ReadFile(filepath.Join(root, "modules", "02-top.ko"))), top) {
		t.Error("the module was not decompressed")
	}
	expectError(t, k.WriteInitramfs(io.Discard, image, []string{"stale"}), "is for kernel 5.4.0, not "+release)
	expectError(t, k.WriteInitramfs(io.Discard, image, []string{"orphan"}), "gone is neither built in")
	if _, names := unpackModules(t, must(kernel.OpenCustom(image, "")), kernel.GuestModules...); names != nil {
		t.Errorf("a kernel without modules got %q", names)
	}
}

// ubuntuApt puts on PATH an apt that offers a kernel packaged as Ubuntu's is, and returns the folder
// of its packages and of its log of downloads.
func ubuntuApt(t *testing.T) string {
	dir := t.TempDir()
	modules := "usr/lib/modules/" + release
	for name, files := range map[string]map[string][]byte{
		"linux-image-" + release: {"boot/vmlinuz-" + release: bzImage(vmlinux)},
		"linux-modules-" + release: {
			modules + "/modules.builtin":                          []byte("virtio_mmio.ko\nvirtio_blk.ko\nvirtio_console.ko\nloop.ko\n"),
			modules + "/kernel/overlay.ko.zst":                    pipe(module(release, ""), "zstd"),
			modules + "/kernel/vmw_vsock_virtio_transport.ko.zst": pipe(module(release, ""), "zstd"),
			modules + "/kernel/kvm-amd.ko":                        module(release, "in_the_extra_package"),
			modules + "/kernel/sound.ko":                          module(release, ""),
		},
	} {
		root := t.TempDir()
		write(root, "DEBIAN/control", []byte("Package: "+name+"\nVersion: 1\nArchitecture: amd64\nMaintainer: test\nDescription: test\n"))
		for file, data := range files {
			write(root, file, data)
		}
		check(exec.Command("dpkg-deb", "--nocheck", "--build", root, filepath.Join(dir, name+".deb")).Run())
	}
	write(dir, "apt-cache", fmt.Appendf(nil, `#!/bin/sh
case $2 in
linux-image-cloud-amd64) echo 'E: No packages found' >&2; exit 100;;
linux-image-virtual) echo '  Depends: linux-image-%[1]s';;
linux-image-*) printf '  Depends: kmod\n  Depends: linux-modules-%[1]s\n  Suggests: linux-modules-extra-%[1]s\n';;
esac`, release))
	write(dir, "apt-get", fmt.Appendf(nil, "#!/bin/sh -e\nshift; echo $@ >>%[1]q/log; for p; do cp %[1]q/$p.deb .; done", dir))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	return dir
}

func TestConcurrentInstallsDownloadOnceAndKeepOnlyWhatIsNeeded(t *testing.T) {
	apt, cache := ubuntuApt(t), t.TempDir()
	var said bytes.Buffer // written under the lock
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() { must(kernel.Install(t.Context(), cache, &said)) })
	}
	callers.Wait()
	if log := string(must(os.ReadFile(filepath.Join(apt, "log")))); log != "linux-image-"+release+" linux-modules-"+release+"\n" {
		t.Errorf("downloads: %q", log)
	}
	if !strings.Contains(said.String(), "linux-modules-"+release) {
		t.Errorf("said %q", &said)
	}
	_, names := unpackModules(t, must(kernel.Open(cache)), kernel.GuestModules...)
	if kept := must(filepath.Glob(filepath.Join(cache, "kernel*", "*", "*.ko"))); len(names) != 2 || len(kept) != 2 {
		t.Errorf("loads %q, keeps %q", names, kept)
	}
}

func TestAFailedInstallNamesTheFixAndLeavesNoKernel(t *testing.T) {
	apt, cache := ubuntuApt(t), t.TempDir()
	check(os.Remove(filepath.Join(apt, "linux-modules-"+release+".deb")))
	_, err := kernel.Install(t.Context(), cache, nil)
	expectError(t, err, "sudo apt-get update")
	if left := must(os.ReadDir(cache)); len(left) != 1 {
		t.Errorf("left %v beside the lock", left)
	}
	t.Setenv("PATH", t.TempDir())
	_, err = kernel.Install(t.Context(), cache, nil)
	expectError(t, err, "this host has no apt")
}
