package image

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/warmpool/warmpool/pool/template/internal/debian"
)

var e2bRecipe = debian.Recipe(
	[]string{"python3", "python-is-python3", "python3-pip", "git", "curl", "ca-certificates", "sudo", "procps"},
	`usermod --shell /bin/bash user; chmod 755 /home/user`,
	`echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user; chmod 440 /etc/sudoers.d/user`,
	// The SDKs run every command in a login shell. The stock profiles start programs and replace PATH.
	`echo 'for i in /etc/profile.d/*.sh; do if [ -r "$i" ]; then . "$i"; fi; done; unset i' >/etc/profile`,
	`echo 'case $- in *i*) . ~/.bashrc ;; esac' | tee /root/.profile >/home/user/.profile; rm /home/user/.bash_logout`,
)

func (c *cache) e2bBase(ctx context.Context) (*Image, error) {
	defaults := Image{User: "user", WorkDir: "/home/user", Env: []string{defaultPath + ":/home/user/.local/bin", "LANG=C.UTF-8"}}
	return c.once(ctx, fmt.Sprintf("e2b-base %q %q", e2bRecipe, defaults.Env), func(b *build) (*Image, error) {
		b.progress.Begin("Building "+E2BBase+" from this host's apt sources, once", 0)
		rootfs, t := filepath.Join(b.dir, "rootfs.tar"), b.newTree()
		if err := debian.Bootstrap(ctx, e2bRecipe, rootfs); err != nil {
			return nil, err
		}
		if err := b.read(ctx, t, rootfs); err != nil {
			return nil, err
		}
		if err := os.Remove(rootfs); err != nil {
			return nil, err
		}
		return b.finish(ctx, t, defaults)
	})
}
