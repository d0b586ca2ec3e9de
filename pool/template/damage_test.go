package template_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// firstByte adds to the first byte of a file, and returns it. The time of modification stays.
func firstByte(path string, add byte) byte {
	info, b := must(os.Stat(path)), []byte{0}
	must(0, os.Chmod(path, 0o600))
	f := must(os.OpenFile(path, os.O_RDWR, 0))
	must(f.ReadAt(b, 0))
	b[0] += add
	must(f.WriteAt(b, 0))
	must(0, errors.Join(f.Close(), os.Chmod(path, info.Mode()), os.Chtimes(path, info.ModTime(), info.ModTime())))
	return b[0]
}

func TestNothingStartsFromAChangedFileAndTheNextBuildMendsIt(t *testing.T) {
	t.Parallel()
	config := templatetest.Config(t)
	config.CacheDir = t.TempDir()
	built := templatetest.Build(t, config)
	for _, pattern := range []string{"parts/*/agent", "parts/*/kernel", "parts/*/initrd", "parts/*/scratch", "images/builds/*/root.ext4"} {
		path := must(filepath.Glob(filepath.Join(config.CacheDir, pattern)))[0]
		changed := firstByte(path, 1)
		if instance, err := built.Start(t.Context()); err == nil {
			t.Errorf("an instance started beside a changed %s", pattern)
			must(0, instance.Destroy(t.Context()))
		}
		var both [2]*template.Template
		var builders sync.WaitGroup
		for i := range both {
			builders.Go(func() { both[i] = must(template.Build(t.Context(), config)) })
		}
		builders.Wait()
		// Neither has discarded the other's files.
		for _, built = range both {
			defer built.Close()
			must(0, must(built.Start(t.Context())).Destroy(t.Context()))
		}
		file, first := must(os.Open(path)), []byte{0}
		must(file.Read(first))
		must(0, file.Close())
		if first[0] == changed {
			t.Errorf("the changed %s was kept", pattern)
			firstByte(path, 255)
		}
	}
	expectDecayToBeFound(t, config, built.Root.Path)
}

// expectDecayToBeFound writes through a mapping whose page is dirty already, which changes none of the file's times.
func expectDecayToBeFound(t *testing.T, config template.Config, disk string) {
	must(0, os.Chmod(disk, 0o600))
	file := must(os.OpenFile(disk, os.O_RDWR, 0))
	defer file.Close()
	page := must(unix.Mmap(int(file.Fd()), 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	defer func() { must(0, unix.Munmap(page)) }()
	page[0] = 0
	built := templatetest.Build(t, config)
	page[0] = 1
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 25*time.Hour)
		defer cancel()
		if built.Watch(ctx) == nil || built.Check() == nil {
			t.Error("a day's watch did not find the decay")
		}
	})
	if must(os.ReadFile(templatetest.Build(t, config).Root.Path))[0] != 0 {
		t.Error("the decayed disk was kept")
	}
}

// withoutLocks runs work on a thread of its own, whose every flock fails with ENOLCK.
func withoutLocks(work func()) {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_FLOCK, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOLCK)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	var thread sync.WaitGroup
	thread.Go(func() {
		runtime.LockOSThread() // It is never unlocked, so the thread ends with the goroutine.
		must(0, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(program))); errno != 0 {
			panic(errno)
		}
		work()
	})
	thread.Wait()
}

func TestACacheThatCannotBeLockedIsReported(t *testing.T) {
	t.Parallel()
	config := templatetest.Config(t)
	config.CacheDir = t.TempDir()
	must(0, os.Mkdir(filepath.Join(config.CacheDir, "parts"), 0o700))
	must(0, os.WriteFile(filepath.Join(config.CacheDir, "parts", "unused.lock"), nil, 0o600))
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	withoutLocks(func() {
		if _, err := template.Build(ctx, config); !errors.Is(err, unix.ENOLCK) {
			t.Errorf("a build said %v", err)
		}
		if _, err := template.Collect(config.CacheDir, 0); !errors.Is(err, unix.ENOLCK) {
			t.Errorf("a collection said %v", err)
		}
	})
}

func TestAChattySetupGivesFewLinesAndEachNamesTheTemplateAndTheStep(t *testing.T) {
	t.Parallel()
	var said bytes.Buffer
	config := templatetest.Config(t)
	config.Name, config.Progress, config.Setup = "chatty", &said, []string{"seq 1001 1200; exit 1"}
	if _, err := template.Build(t.Context(), config); err == nil {
		t.Fatal("it was built")
	}
	lines := strings.Count(said.String(), "\n")
	if lines > 50 || strings.Count("\n"+said.String(), "\ntemplate chatty: step ") != lines || !strings.Contains(said.String(), "step 3 of 4: setup 1 of 1: 1200\n") {
		t.Errorf("said %d lines: %.600s", lines, &said)
	}
}
