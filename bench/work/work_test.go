package work

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const smallSize, mediumSize = 19_000, 32 << 20

func (r *rig) bareRun(stdout io.Writer, args ...string) {
	if exit := must(r.bare.Run(r.ctx, wire.Exec{Argv: args}, stdout, os.Stderr)); exit.Code != 0 {
		r.Fatalf("%q: %+v", args, exit)
	}
}

func (r *rig) bareShell(script string) { r.bareRun(io.Discard, "sh", "-ec", script) }

// zeros is a command that writes size bytes, and drain one that reads and drops them.
func zeros(size int64) string {
	block := min(size, 1<<20)
	return fmt.Sprintf("dd if=/dev/zero bs=%d count=%d status=none", block, size/block)
}

const drain = "dd of=/dev/null bs=128k status=none"

func (r *rig) exec(command lease.Command) {
	if exit := must(r.lease.Exec(r.ctx, command)); !exit.OK() {
		r.Fatalf("%q: %s", command.Args, exit)
	}
}

func (r *rig) requestFor(command *api.Command) string {
	return string(must(json.Marshal(map[string]any{"lease": r.lease.ID(), "command": command})))
}

// post is JSON over a kept connection, as any language's HTTP client would send it.
func (r *rig) post(procedure, body string) {
	r.call(http.MethodPost, procedure, strings.NewReader(body))
}

func (r *rig) call(method, procedure string, body io.Reader) {
	request := must(http.NewRequest(method, r.url+procedure, body))
	request.Header.Set("Authorization", "Bearer "+r.key)
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	check(err)
	defer response.Body.Close()
	if reply := must(io.ReadAll(response.Body)); response.StatusCode != http.StatusOK {
		r.Fatalf("%s: %s", procedure, reply)
	}
}

func BenchmarkExec(b *testing.B) {
	r := newRig(b)
	for _, args := range [][]string{{"true"}, {"sh", "-c", "echo hello"}} {
		body := r.requestFor(&api.Command{Args: args})
		bare := way{"the agent alone", func() { r.bareRun(io.Discard, args...) }}
		r.compareTimes(strings.Join(args, " "), 100**rounds, func() {}, bare,
			way{"library", func() { r.exec(lease.Command{Args: args, Stdout: io.Discard}) }},
			way{"plain HTTP", func() { r.post(api.WorkServiceRunProcedure, body) }},
			way{"an empty HTTP call, then the agent alone", func() { r.call(http.MethodGet, "/healthz", nil); bare.do() }},
		)
		const repeats = 100
		loop := race(*rounds, func() {}, []way{{do: func() {
			r.bareRun(io.Discard, append([]string{"sh", "-c", `for i in $(seq $0); do "$@"; done`, strconv.Itoa(repeats), "/bin/" + args[0]}, args[1:]...)...)
		}}})
		fmt.Printf("  a shell in the guest starts it in %.3f ms\n", loop[0].Seconds()*1000/repeats)
		// A program pays for its own start, which the rows that do nothing show.
		r.compareTimes(strings.Join(args, " ")+", from a new process", 10**rounds, func() {}, bare,
			way{"warmpool exec", func() { r.cli(append([]string{"exec", r.lease.ID(), "--"}, args...)...) }},
			way{"warmpool version", func() { r.cli("version") }},
			way{"curl", func() { r.curl(api.WorkServiceRunProcedure, "-d", body) }},
			way{"curl --version", func() { r.run(nil, "curl", "--version") }},
		)
	}
}

// sized runs a comparison on inputs of three sizes, and reports the service's memory after each.
func (r *rig) sized(compare func(size int64, rounds int)) {
	compare(smallSize, 10**rounds)
	small := r.peakMiB()
	// These fill what a lease keeps of its output for replay.
	compare(mediumSize, *rounds)
	medium := r.peakMiB()
	compare(*largeMiB<<20, *rounds)
	fmt.Printf("\nthe service's peak memory: %d MiB after the small transfers, %d after the medium, %d after the large\n", small, medium, r.peakMiB())
}

// counter checks that a transfer was whole.
type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

func (r *rig) expect(size int64, transfer func(io.Writer)) func() {
	return func() {
		var got counter
		if transfer(&got); int64(got) != size {
			r.Fatalf("got %d bytes of %d", got, size)
		}
	}
}

func BenchmarkFiles(b *testing.B) {
	r := newRig(b)
	const remote = "/tmp/data"
	files, local := r.lease.Files(), r.path("data")
	r.sized(func(size int64, rounds int) {
		file, sent := must(os.Create(local)), sha256.New()
		defer file.Close()
		must(io.CopyN(io.MultiWriter(file, sent), rand.NewChaCha8([32]byte{}), size))
		r.compareSpeeds("a file in", size, rounds,
			way{"the raw channel", func() { check(r.bare.Echo(r.ctx, size, 0)) }},
			way{"the agent alone", func() { check(r.bare.Files("").WriteFile(r.ctx, remote, 0, io.NewSectionReader(file, 0, size))) }},
			way{"library", func() { must(files.CopyIn(r.ctx, local, remote)) }},
			way{"curl -T", func() { r.curl(r.route("/files"+remote), "-T", local) }},
			way{"warmpool cp", func() { r.cli("cp", local, r.lease.ID()+":"+remote) }},
			way{"dd in the guest, to its disk", func() { r.bareShell("rm -f /tmp/own; " + zeros(size) + " of=/tmp/own") }},
		)
		read := func(w io.Writer) {
			content := must(files.Open(r.ctx, remote))
			defer content.Close()
			must(io.Copy(w, content))
		}
		r.compareSpeeds("a file out, to nowhere", size, rounds,
			way{"the raw channel", func() { check(r.bare.Echo(r.ctx, 0, size)) }},
			way{"the agent alone", r.expect(size, func(w io.Writer) {
				download := must(r.bare.Files("").Read(r.ctx, remote, false))
				defer download.Close()
				must(download.Next())
				must(download.WriteTo(w))
			})},
			way{"library", r.expect(size, read)},
			way{"curl", func() { r.curl(r.route("/files" + remote)) }},
			way{"warmpool cp", func() { r.cli("cp", r.lease.ID()+":"+remote, os.DevNull) }},
			way{"dd in the guest, from its disk", func() { r.bareShell(drain + " if=" + remote) }},
		)
		received := sha256.New()
		if read(received); string(received.Sum(nil)) != string(sent.Sum(nil)) {
			b.Fatal("the file came back changed")
		}
	})
}

// memoryGauge reads the service's memory each time that the output has doubled.
type memoryGauge struct {
	rig          *rig
	seen, nextAt int64
	readings     string
}

func (g *memoryGauge) Write(p []byte) (int, error) {
	if g.seen += int64(len(p)); g.seen >= g.nextAt {
		g.readings += fmt.Sprintf(" %d: %d;", g.nextAt>>20, g.rig.peakMiB())
		g.nextAt = max(2*g.nextAt, 16<<20)
	}
	return len(p), nil
}

func BenchmarkOutput(b *testing.B) {
	r := newRig(b)
	// First, while the service is fresh: its memory in the course of one command.
	gauge := &memoryGauge{rig: r}
	r.exec(lease.Command{Args: strings.Fields(zeros(*largeMiB << 20)), Stdout: gauge})
	fmt.Printf("\nthe service's peak memory in MiB, after so many MiB of one command's output:%s\n", gauge.readings)
	started := 0
	r.sized(func(size int64, rounds int) {
		args := strings.Fields(zeros(size))
		r.compareSpeeds("a command's output", size, rounds,
			way{"the raw channel", func() { check(r.bare.Echo(r.ctx, 0, size)) }},
			way{"the agent alone", r.expect(size, func(w io.Writer) { r.bareRun(w, args...) })},
			way{"library", r.expect(size, func(w io.Writer) { r.exec(lease.Command{Args: args, Stdout: w}) })},
			way{"curl", func() {
				started++
				body := r.requestFor(&api.Command{Args: args, Id: strconv.Itoa(started)})
				r.post(api.WorkServiceStartProcedure, `{"hold_output":true,`+body[1:])
				r.curl(r.route(fmt.Sprintf("/processes/%d/output?offset=0", started)))
			}},
			way{"warmpool exec", func() { r.cli(append([]string{"exec", r.lease.ID(), "--"}, args...)...) }},
			way{"dd in the guest, through a pipe", func() { r.bareShell(zeros(size) + " | " + drain) }},
		)
	})
}

// BenchmarkSmallFiles sets a folder's copy against packing it with tar, sending that, and unpacking it with tar.
func BenchmarkSmallFiles(b *testing.B) {
	r := newRig(b)
	const count, remote = 10_000, "/tmp/tree"
	files, local, back, archive := r.lease.Files(), r.path("tree"), r.path("back"), r.path("tree.tar")
	for i := range count {
		name := filepath.Join(local, strconv.Itoa(i/100), strconv.Itoa(i))
		check(os.MkdirAll(filepath.Dir(name), 0o755))
		check(os.WriteFile(name, make([]byte, 100+i%2000), 0o644))
	}
	r.compareTimes("10,000 small files in", *rounds, func() { r.shell("rm -rf " + remote + "; sync") },
		way{"one tar", func() {
			r.run(nil, "tar", "-cf", archive, "-C", local, ".")
			must(files.CopyIn(r.ctx, archive, "/tmp"))
			r.shell("mkdir " + remote + "; tar -xf /tmp/tree.tar -C " + remote)
		}},
		way{"tar and curl -T", func() {
			r.run(nil, "tar", "-cf", archive, "-C", local, ".")
			r.curl(r.route("/tar"+remote), "-T", archive)
		}},
		way{"library", func() { must(files.CopyIn(r.ctx, local, remote)) }},
		way{"warmpool cp", func() { r.cli("cp", local, r.lease.ID()+":"+remote) }},
	)
	unpack := func() {
		check(os.Mkdir(back, 0o755))
		r.run(nil, "tar", "-xf", archive, "-C", back)
	}
	r.compareTimes("10,000 small files out", *rounds, func() { check(os.RemoveAll(back)) },
		way{"one tar", func() {
			r.shell("tar -cf /tmp/tree.tar -C " + remote + " .")
			must(files.CopyOut(r.ctx, "/tmp/tree.tar", archive))
			unpack()
		}},
		way{"curl -o and tar", func() {
			r.curl(r.route("/tar"+remote+"/"), "-o", archive)
			unpack()
		}},
		way{"library", func() { must(files.CopyOut(r.ctx, remote, back)) }},
		way{"warmpool cp", func() { r.cli("cp", r.lease.ID()+":"+remote, back) }},
	)
	r.run(os.Stdout, "diff", "-r", local, back)
}
