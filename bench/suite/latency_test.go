package suite

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template/image"
	"github.com/warmpool/warmpool/pool/template/image/imagetest"
)

var (
	trivial = []string{"echo", "hello"}
	// pythonJob imports a few modules, and sums a table that it writes and reads back.
	pythonJob = []string{"python3", "-c", "import csv, json, statistics; " +
		"f = open('/tmp/t.csv', 'w'); csv.writer(f).writerows([i, i * i] for i in range(2000)); f.close(); " +
		"print(json.dumps(statistics.mean(int(r[1]) for r in csv.reader(open('/tmp/t.csv')))))"}
)

// offer plays random arrivals at a quarter of the system's own capacity, so that all are equally busy.
func offer(b *testing.B, cycle bench.Cycle, workers int, settle func()) {
	b.Helper()
	rate := capacity(b, cycle, workers, time.Second, settle) / 4
	count := max(20, min(bench.SamplesForP99, int(rate*timeFor(b).Seconds())))
	record(b, bench.Run(b.Context(), "", bench.Poisson(rate, count, 0, *seed), cycle))
}

// timeFor gives -row to the rows that are compared with a peer, a quarter of it to the Python job's, and a twentieth to the many others.
func timeFor(b *testing.B) time.Duration {
	switch name := b.Name(); {
	case strings.Contains(name, "/python/"):
		return *rowTime / 4
	case strings.HasSuffix(name, "/snapshot/go"), strings.Count(name, "/") == 2:
		return *rowTime
	default:
		return *rowTime / 20
	}
}

func record(b *testing.B, r bench.Result) {
	b.Helper()
	r.Name = strings.TrimPrefix(b.Name(), "BenchmarkLatency/")
	results.Latency = append(results.Latency, sound(b, r))
	figure(b, "samples", float64(r.Arrivals))
	figure(b, "offered/s", r.Rate)
	for name, latency := range map[string]bench.Latency{"acquire": r.Acquire, "first": r.FirstCommand} {
		if len(latency.Samples) > 0 {
			figure(b, name+"-p50-ms", latency.P50)
			figure(b, name+"-p95-ms", latency.P95)
		}
		if len(latency.Samples) >= bench.SamplesForP99 {
			figure(b, name+"-p99-ms", latency.P99)
		}
	}
}

func BenchmarkLatency(b *testing.B) {
	b.Run("trivial", func(b *testing.B) {
		eachDriver(b, func(b *testing.B, name string) {
			eachLevel(b, name, func(b *testing.B, level driver.Level) {
				byImage := map[string]*service{}
				for _, through := range interfaces {
					b.Run(through.name, func(row *testing.B) {
						if byImage[through.image] == nil {
							byImage[through.image] = serve(b, pool{driver: name, level: level, image: through.image, min: 8, max: 12})
						}
						s := byImage[through.image]
						offer(row, through.cycle(s, trivial), s.max, s.settle)
					})
				}
			})
		})
		peers(b, "", trivial)
	})
	b.Run("python", func(b *testing.B) {
		eachDriver(b, func(b *testing.B, name string) {
			warmup, _ := json.Marshal([]string{`python3 -c "` + pythonJob[2] + `"`})
			s := serve(b, pool{driver: name, level: driver.LevelSnapshot, image: imagetest.Debian(b), min: 4, max: 6, more: ", warmup: " + string(warmup)})
			offer(b, s.library(pythonJob), s.max, s.settle)
		})
		peers(b, imagetest.Debian(b), pythonJob)
	})
}

var interfaces = []struct {
	name, image string
	cycle       func(*service, []string) bench.Cycle
}{
	{"go", image.Busybox, (*service).library},
	{"http", image.Busybox, (*service).plainHTTP},
	{"cli", image.Busybox, (*service).commandLine},
	// E2B's SDKs run every command in a login shell, so this is the row to compare theirs with.
	{"go-login", image.E2BBase, func(s *service, command []string) bench.Cycle {
		return s.library([]string{"/bin/bash", "-l", "-c", strings.Join(command, " ")})
	}},
	{"e2b-python", image.E2BBase, func(s *service, command []string) bench.Cycle { return s.sdk(command, *python, "peers/e2b_sdk.py") }},
	{"e2b-js", image.E2BBase, func(s *service, command []string) bench.Cycle {
		return s.sdk(command, "../../.make/run-typescript", "peers/e2b_sdk.mts")
	}},
}

// sdk leases through a program that uses one of E2B's SDKs.
func (s *service) sdk(command []string, interpreter, file string) bench.Cycle {
	env := []string{"E2B_API_URL=" + s.url, "E2B_SANDBOX_URL=" + s.url, "E2B_DOMAIN=localhost", "E2B_API_KEY=" + s.keys[0], "no_proxy=*"}
	return script(s.b, env, interpreter, file, s.request().Subject, strings.Join(command, " "))
}

// plainHTTP makes the three JSON calls that curl would, on a kept-alive connection.
func (s *service) plainHTTP(command []string) bench.Cycle {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}}
	call := func(ctx context.Context, method string, request map[string]any, reply any) error {
		body, _ := json.Marshal(request)
		post, _ := http.NewRequestWithContext(ctx, http.MethodPost, s.url+"/warmpool.v1."+method, bytes.NewReader(body))
		post.Header = http.Header{"Authorization": {"Bearer " + s.keys[0]}, "Content-Type": {"application/json"}}
		response, err := client.Do(post)
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }()
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s", method, response.Status)
		}
		return json.NewDecoder(response.Body).Decode(reply)
	}
	return func(ctx context.Context, lap *bench.Lap) error {
		var acquired struct{ Lease struct{ ID string } }
		if err := call(ctx, "LeaseService/Acquire", map[string]any{"subject": s.request().Subject, "wait": "1m"}, &acquired); err != nil {
			return err
		}
		lap.Acquired()
		var ran struct{ Stdout string }
		err := call(ctx, "WorkService/Run", map[string]any{"lease": acquired.Lease.ID, "command": map[string]any{"args": command}}, &ran)
		if lap.Ran(); err == nil && ran.Stdout == "" {
			err = errors.New("the command printed nothing")
		}
		return errors.Join(err, call(ctx, "LeaseService/Release", map[string]any{"lease": acquired.Lease.ID}, &struct{}{}))
	}
}

// commandLine starts `warmpool run` for each arrival.
func (s *service) commandLine(command []string) bench.Cycle {
	arguments := []string{"run"}
	if subject := s.request().Subject; subject != "" {
		arguments = append(arguments, "--subject", subject)
	}
	return program(func(ctx context.Context, _ int) *exec.Cmd {
		cmd := exec.CommandContext(ctx, *binary, slices.Concat(arguments, []string{"--"}, command)...)
		cmd.Env = []string{"WARMPOOL_URL=" + s.url, "WARMPOOL_KEY=" + s.keys[0]}
		return cmd
	})
}

// program starts a process for each arrival, whose first command is done at its first line of output.
func program(command func(ctx context.Context, number int) *exec.Cmd) bench.Cycle {
	return func(ctx context.Context, lap *bench.Lap) error {
		var stderr bytes.Buffer
		cmd := command(ctx, lap.Number)
		cmd.Stderr = &stderr
		stdout, err := cmd.StdoutPipe()
		if err := errors.Join(err, cmd.Start()); err != nil {
			return err
		}
		_, err = bufio.NewReader(stdout).ReadString('\n')
		lap.Ran()
		if err := errors.Join(err, cmd.Wait()); err != nil {
			return fmt.Errorf("%w: %s", err, &stderr)
		}
		return nil
	}
}
