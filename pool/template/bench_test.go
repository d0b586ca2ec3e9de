package template_test

import (
	"archive/tar"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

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
	disks := must(filepath.Glob(filepath.Join(config.CacheDir, "images", "builds", "*", "root.ext4")))
	for name, touched := range map[string][]string{"unchanged": nil, "touched": disks} {
		b.Run(name, func(b *testing.B) {
			before := cpuTime()
			for b.Loop() {
				for _, disk := range touched {
					must(0, os.Chmod(disk, 0o444))
				}
				start()
			}
			b.ReportMetric(float64((cpuTime()-before).Milliseconds())/float64(b.N), "cpu-ms/op")
		})
	}
}

func cpuTime() time.Duration {
	var used syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &used))
	return time.Duration(used.Utime.Nano() + used.Stime.Nano())
}
