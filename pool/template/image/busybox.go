package image

import (
	"archive/tar"
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

const (
	hostBusybox = "/bin/busybox"

	busyboxPasswd = "root:x:0:0:root:/root:/bin/sh\nuser:x:1000:1000:user:/home/user:/bin/sh\n" +
		"nobody:x:65534:65534:nobody:/:/bin/false\n"
	busyboxGroup = "root:x:0:\nuser:x:1000:\nnogroup:x:65534:\n"
)

func (c *cache) busybox(ctx context.Context) (*Image, error) {
	digest, err := cachefile.Digest(hostBusybox)
	if err != nil {
		return nil, fmt.Errorf("%w: run `sudo apt-get install busybox-static`", err)
	}
	return c.once(ctx, "busybox "+digest, func(b *build) (*Image, error) {
		b.progress.Begin("Building "+Busybox+" from "+hostBusybox, 0)
		t := b.newTree()
		if err := t.addBusybox(ctx); err != nil {
			return nil, err
		}
		return b.finish(ctx, t, Image{WorkDir: "/workspace"})
	})
}

func (t *tree) addBusybox(ctx context.Context) error {
	program, err := os.ReadFile(hostBusybox)
	if err != nil {
		return err
	}
	object, err := elf.NewFile(bytes.NewReader(program))
	if err != nil || object.Machine != elf.EM_X86_64 ||
		slices.ContainsFunc(object.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return errors.New(hostBusybox + " is not a static x86-64 program: run `sudo apt-get install busybox-static`")
	}
	applets, err := exec.CommandContext(ctx, hostBusybox, "--list").Output()
	if err != nil {
		return fmt.Errorf("list the applets of %s: %w", hostBusybox, err)
	}

	add := func(header tar.Header, body []byte) {
		header.Size, header.ModTime = int64(len(body)), time.Unix(0, 0)
		err = errors.Join(err, t.add(&header, bytes.NewReader(body)))
	}
	// Every applet is in /bin, to which the other usual folders lead: scripts name any of them.
	for applet := range strings.FieldsSeq(string(applets)) {
		add(tar.Header{Typeflag: tar.TypeSymlink, Name: "bin/" + applet, Linkname: "busybox"}, nil)
	}
	add(tar.Header{Typeflag: tar.TypeReg, Name: "bin/busybox", Mode: 0o755}, program)
	for name, target := range map[string]string{"sbin": "bin", "usr/bin": "../bin", "usr/sbin": "../bin"} {
		add(tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}, nil)
	}
	add(tar.Header{Typeflag: tar.TypeReg, Name: "etc/passwd", Mode: 0o644}, []byte(busyboxPasswd))
	add(tar.Header{Typeflag: tar.TypeReg, Name: "etc/group", Mode: 0o644}, []byte(busyboxGroup))
	add(tar.Header{Typeflag: tar.TypeDir, Name: "home/user", Mode: 0o755, Uid: 1000, Gid: 1000}, nil)
	for name, mode := range map[string]int64{
		"root": 0o700, "run": 0o755, "usr/local/bin": 0o755, "var/tmp": 0o1777, "workspace": 0o1777,
	} {
		add(tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: mode}, nil)
	}
	return err
}
