package template_test

import (
	"archive/tar"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

// BenchmarkStart loads four cached templates of 512 MiB each at once, as a service does when it starts.
func BenchmarkStart(b *testing.B) {
	const size = 512 << 20
	config := templatetest.Config(b)
	config.CacheDir = b.TempDir()
	var configs []template.Config
	for i := range byte(4) {
		config.Image = filepath.Join(b.TempDir(), "root.tar")
		file := must(os.Create(config.Image))
		archive := tar.NewWriter(file)
		must(0, archive.WriteHeader(&tar.Header{Name: "noise", Size: size}))
		must(io.CopyN(archive, rand.NewChaCha8([32]byte{i}), size))
		must(0, errors.Join(archive.Close(), file.Close()))
		configs = append(configs, config)
	}
	start := func() {
		var all sync.WaitGroup
		for _, config := range configs {
			all.Go(func() { must(0, must(template.Build(b.Context(), config)).Close()) })
		}
		all.Wait()
	}
	start()
	b.Run("unchanged", func(b *testing.B) {
		for b.Loop() {
			start()
		}
	})
	b.Run("touched", func(b *testing.B) {
		for b.Loop() {
			for _, disk := range must(filepath.Glob(filepath.Join(config.CacheDir, "images", "builds", "*", "root.ext4"))) {
				must(0, os.Chmod(disk, 0o444))
			}
			start()
		}
	})
}
