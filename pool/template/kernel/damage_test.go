package kernel_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/warmpool/warmpool/pool/template/kernel"
)

func TestAKernelOrModuleThatHasChangedIsFetchedAgain(t *testing.T) {
	ubuntuApt(t)
	cache := t.TempDir()
	must(kernel.Install(t.Context(), cache, nil))
	for _, c := range []struct {
		name         string
		firstRelease bool
	}{{"vmlinuz", false}, {"modules/overlay.ko", false}, {"modules/modules.builtin", false}, {"vmlinuz", true}} {
		path := filepath.Join(cache, "kernel", c.name)
		whole := must(os.ReadFile(path))
		changed := bytes.Clone(whole)
		changed[len(changed)-1]++
		check(os.Chmod(path, 0o600))
		check(os.WriteFile(path, changed, 0))
		if c.firstRelease { // which recorded no digest
			check(os.RemoveAll(filepath.Join(cache, "kernel", "manifest.json")))
		}
		must(kernel.Install(t.Context(), cache, nil))
		if !bytes.Equal(must(os.ReadFile(path)), whole) {
			t.Errorf("%+v was kept", c)
		}
	}
}

func TestAKernelThatCannotBeFetchedIsKeptWithoutDigestsAndBuildsNothingOnceDamaged(t *testing.T) {
	apt, cache := ubuntuApt(t), t.TempDir()
	must(kernel.Install(t.Context(), cache, nil))
	check(os.Remove(filepath.Join(cache, "kernel", "manifest.json")))
	packaged := filepath.Join(apt, "linux-image-"+release+".deb")
	check(os.Rename(packaged, packaged+".away"))
	must(must(kernel.Install(t.Context(), cache, nil)).Reopen(t.Context(), nil))

	module := filepath.Join(cache, "kernel", "modules", "overlay.ko")
	check(os.Chmod(module, 0o600))
	check(os.WriteFile(module, []byte("damaged"), 0))
	k := must(kernel.Install(t.Context(), cache, nil))
	_, err := k.Reopen(t.Context(), nil)
	expectError(t, err, "sudo apt-get update")

	check(os.Rename(packaged+".away", packaged))
	check(os.RemoveAll(cache))
	must(k.Reopen(t.Context(), nil))
}

func TestASpareKernelTakesThePlaceOfAptUnlessItIsDamaged(t *testing.T) {
	ubuntuApt(t)
	want := must(kernel.Install(t.Context(), t.TempDir(), nil))
	t.Setenv("PATH", t.TempDir())
	t.Setenv("WARMPOOL_SPARE_KERNEL", filepath.Dir(want.Image))
	cache := t.TempDir()
	must(kernel.Install(t.Context(), cache, nil))
	if got := must(kernel.Open(cache)); got.Digest != want.Digest {
		t.Errorf("got %+v, want %+v", got, want)
	}
	check(os.Remove(filepath.Join(filepath.Dir(want.Image), "modules", "overlay.ko")))
	_, err := kernel.Install(t.Context(), t.TempDir(), nil)
	expectError(t, err, "WARMPOOL_SPARE_KERNEL")
}
