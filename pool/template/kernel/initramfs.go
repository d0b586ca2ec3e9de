package kernel

import (
	"bufio"
	"fmt"
	"io"
	"os"
)

// File types as cpio, like stat, encodes them.
const (
	typeChar = 0o020000
	typeDir  = 0o040000
	typeFile = 0o100000
)

type cpioEntry struct {
	name         string
	mode         int
	major, minor int
	data         []byte
}

// WriteInitramfs writes an uncompressed newc archive: the program at agentPath as /init,
// /dev/console, empty /proc and /sys, and the named modules with their dependencies as
// /modules/NN-name.ko, to be loaded in the order of their names. Built-in modules are left out.
// The same inputs give the same bytes.
func (k *Kernel) WriteInitramfs(w io.Writer, agentPath string, modules []string) error {
	agent, err := os.ReadFile(agentPath)
	if err != nil {
		return fmt.Errorf("guest agent: %w", err)
	}
	entries := []cpioEntry{
		{name: "dev", mode: typeDir | 0o755},
		{name: "dev/console", mode: typeChar | 0o600, major: 5, minor: 1},
		{name: "proc", mode: typeDir | 0o755},
		{name: "sys", mode: typeDir | 0o755},
		{name: "init", mode: typeFile | 0o755, data: agent},
		{name: "modules", mode: typeDir | 0o755},
	}
	if k.modulesDir != "" {
		set, err := scanModules(k.modulesDir, k.Release)
		if err == nil {
			err = set.add(modules...)
		}
		if err != nil {
			return fmt.Errorf("guest kernel's modules in %s: %w", k.modulesDir, err)
		}
		for i, m := range set.order {
			name := fmt.Sprintf("modules/%02d-%s.ko", i, m.name)
			entries = append(entries, cpioEntry{name: name, mode: typeFile | 0o644, data: m.code})
		}
	}
	return writeCPIO(w, entries)
}

func writeCPIO(w io.Writer, entries []cpioEntry) error {
	const headerSize = 110
	padding := func(n int) []byte { return make([]byte, -n&3) }
	out := bufio.NewWriter(w) // keeps the first error for Flush
	for i, e := range append(entries, cpioEntry{name: "TRAILER!!!"}) {
		name := e.name + "\x00"
		_, _ = out.WriteString("070701")
		// inode, mode, uid, gid, links, mtime, size, device (2), special device (2), name size, checksum
		for _, field := range []int{i + 1, e.mode, 0, 0, 1, 0, len(e.data), 0, 0, e.major, e.minor, len(name), 0} {
			_, _ = fmt.Fprintf(out, "%08X", field)
		}
		for _, part := range [][]byte{[]byte(name), padding(headerSize + len(name)), e.data, padding(len(e.data))} {
			_, _ = out.Write(part)
		}
	}
	return out.Flush()
}
