package suite

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/pool/driver"
)

// usage is what a service holds at rest.
type usage struct{ mebibytes, descriptors, goroutines float64 }

func (s *service) usage() usage {
	s.closeIdleConnections()
	s.await("rest", func() bool { t := s.status(); return t.GetLeased()+t.GetResetting()+t.GetStarting() == 0 })
	return usage{s.metric("process_resident_memory_bytes") / (1 << 20), s.metric("process_open_fds"), s.metric("go_goroutines")}
}

// BenchmarkSoak leases for -soak, in place and across tenants. It fails if the service grows after the first third.
func BenchmarkSoak(b *testing.B) {
	if *soakTime == 0 {
		return
	}
	const samples, allowance = 6, 1.25
	eachDriver(b, func(b *testing.B, name string) {
		rate := 1.0
		if name == "container" {
			rate = 8
		}
		s := serve(b, pool{driver: name, level: driver.LevelEnv, min: 4, max: 4})
		var early, last usage
		leases := 0
		for sample := range uint64(samples) {
			r := sound(b, bench.Run(b.Context(), "", bench.Poisson(rate, int(rate*soakTime.Seconds()/samples), 0, *seed+sample), s.mixedWork))
			if leases, last = leases+r.Arrivals, s.usage(); sample == samples/3-1 {
				early = last
			}
			fmt.Printf("%s after %d leases: %.1f MiB resident, %g descriptors, %g goroutines\n", name, leases, last.mebibytes, last.descriptors, last.goroutines)
		}
		if last.mebibytes > allowance*early.mebibytes || last.descriptors > allowance*early.descriptors || last.goroutines > allowance*early.goroutines {
			b.Errorf("the service grew from %+v to %+v", early, last)
		}
		figure(b, "leases", float64(leases))
	})
}

// mixedWork copies a file in, prints it, is denied a connection and leaves a process running. Every tenth lease is another tenant's.
func (s *service) mixedWork(ctx context.Context, lap *bench.Lap) error {
	client := s.tenants[0]
	if lap.Number%10 == 0 {
		client = s.tenants[1]
	}
	l, err := client.Acquire(ctx, s.request())
	if err != nil {
		return err
	}
	text := strings.Repeat("a line of work\n", 10_000)
	err = l.Files().WriteFile(ctx, "/tmp/work", []byte(text), 0o644)
	result, runErr := l.Run(ctx, "sh", "-c", "sleep 999 >/dev/null 2>&1 & nslookup denied.invalid >/dev/null 2>&1; cat /tmp/work")
	if err == nil && runErr == nil && result.Stdout != text {
		err = fmt.Errorf("%d bytes came back, of %d", len(result.Stdout), len(text))
	}
	return errors.Join(err, runErr, l.Release(ctx))
}
