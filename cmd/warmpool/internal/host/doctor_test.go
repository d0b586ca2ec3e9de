package host

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAdviceNamesEachWeakSettingAndNoOther(t *testing.T) {
	root := t.TempDir()
	set := func(path, text string) {
		path = filepath.Join(root, path)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	settings := []struct{ path, sound, weak, finding string }{
		{"proc/swaps", "Filename Type", "Filename Type\n/swap file", "Swap"},
		{"sys/kernel/mm/ksm/run", "0", "1", "merging"},
		{"sys/devices/system/cpu/smt/active", "0", "1", "SMT"},
		{"sys/devices/system/cpu/vulnerabilities/mds", "Mitigation: Clear CPU buffers", "Vulnerable: no microcode", "mds"},
		{"sys/fs/cgroup/cgroup.controllers", "cpu memory", "", "version 1"},
	}
	for _, s := range settings {
		set(s.path, s.sound)
	}
	for _, s := range settings {
		set(s.path, s.weak)
		if advice := adviseOn(root); len(advice) != 1 || !strings.Contains(advice[0].Finding, s.finding) {
			t.Errorf("with %s weak: %+v", s.path, advice)
		}
		set(s.path, s.sound)
	}
}
