package image

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// BenchmarkBuild makes a disk from an OCI layout of 64 KiB files in one gzip layer. A linear build
// has the same MB/s at every size.
func BenchmarkBuild(b *testing.B) {
	for _, megabytes := range []int{100, 1000} {
		b.Run(fmt.Sprintf("%dMB", megabytes), func(b *testing.B) {
			const fileSize = 64 << 10
			rootfs := must(os.Create(filepath.Join(b.TempDir(), "layer.tar")))
			w, noise := tar.NewWriter(rootfs), rand.NewChaCha8([32]byte{})
			for i := range megabytes * 1e6 / fileSize {
				check(w.WriteHeader(&tar.Header{Name: fmt.Sprintf("d%d/f%d", i/100, i), Size: fileSize}))
				must(io.CopyN(w, io.MultiReader(io.LimitReader(noise, fileSize/2), zeros{}), fileSize))
			}
			check(errors.Join(w.Close(), rootfs.Close()))
			img := must(mutate.AppendLayers(imageOf(v1.Config{}), must(tarball.LayerFromFile(rootfs.Name()))))
			ref, opts := layoutOf(b, mutate.IndexAddendum{Add: img}), Options{CacheDir: b.TempDir()}

			b.SetBytes(int64(megabytes) * 1e6)
			var peak uint64
			for b.Loop() {
				peak = max(peak, peakHeap(func() { check(must(Resolve(b.Context(), ref, opts)).Close()) }))
				b.StopTimer()
				must(Collect(opts.CacheDir, 0))
				b.StartTimer()
			}
			b.ReportMetric(float64(peak)/(1<<20), "peak-heap-MiB")
		})
	}
}

// peakHeap samples the live heap while work runs.
func peakHeap(work func()) (peak uint64) {
	runtime.GC()
	done := make(chan struct{})
	go func() { defer close(done); work() }()
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	for tick := time.Tick(5 * time.Millisecond); ; {
		select {
		case <-done:
			return peak
		case <-tick:
			metrics.Read(live)
			peak = max(peak, live[0].Value.Uint64())
		}
	}
}
