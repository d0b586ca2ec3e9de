package work_test

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
)

// The tests share one service and one lease.
var (
	svc    *servicetest.Service
	shared *lease.Lease
)

func TestMain(m *testing.M) {
	// The command line is parsed later, so its flags still win.
	check(errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.nofailfile", "true")))
	os.Exit(run(m))
}

func run(m *testing.M) int {
	svc = must(servicetest.New(func(c *node.Config) { c.Templates[0].Build.Caps.Disk, c.Templates[0].Pool.WarmMax = 4<<30, 2 }))
	defer func() { check(svc.Close()) }()
	check(svc.Node.WaitReady(context.Background()))
	shared = must(must(lease.New(lease.Config{URL: svc.URL, Key: svc.Key})).Acquire(context.Background(), lease.Request{}))
	return m.Run()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(err error) { must(0, err) }

// prelude is how the manual calls the service.
const prelude = `
call() { curl -sS "$url/warmpool.v1.WorkService/$1" -H "Authorization: Bearer $key" -d "{\"lease\": \"$lease\", $2}"; }
at() { route=$1; shift; curl -sS "$url/v1/leases/$lease/$route" -H "Authorization: Bearer $key" "$@"; }
`

// script runs real curl in a folder of its own, and returns the trimmed output.
func script(t *testing.T, text string) string {
	t.Helper()
	command := exec.Command("sh", "-ec", prelude+text)
	command.Dir, command.Env = t.TempDir(), append(os.Environ(), "url="+svc.URL, "key="+svc.Key, "lease="+shared.ID(), "no_proxy=*")
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", text, err, output)
	}
	return strings.TrimSpace(string(output))
}

func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%.2000s", part, text)
		}
	}
}

func TestRunFlagsTruncationAndKeepsTheStatus(t *testing.T) {
	var reply struct {
		Exit           struct{ Code int }
		Stdout, Stderr string
		Truncated      bool
	}
	check(json.Unmarshal([]byte(script(t, `call Run '"command": {"args": ["sh", "-c", "yes | head -c 3000000; cat >&2; exit 7"], "input": "héllo"}'`)), &reply))
	if !reply.Truncated || reply.Exit.Code != 7 || len(reply.Stdout) != 1<<20 || reply.Stderr != "héllo" {
		t.Errorf("truncated %t, status %d, %d bytes, stderr %q", reply.Truncated, reply.Exit.Code, len(reply.Stdout), reply.Stderr)
	}
	wantAll(t, script(t, `call Run '"command": {"args": ["printf", "\\377"]}'`), `"stdout_bytes":"/w=="`, `"code":0`, `"truncated":false`)
	wantAll(t, script(t, `call Run '"command": {"args": ["true"], "timeout": "5"}'`), "invalid_argument", "unit")
}

func TestCurlFeedsAndFollowsACommand(t *testing.T) {
	wantAll(t, script(t, `
		call Start '"command": {"id": "fed", "args": ["sh", "-c", "cat; echo oops >&2; exit 3"], "open_stdin": true}'
		printf 'one ' | at 'processes/fed/stdin?offset=0&close=false' -T -
		printf 'one two' | at 'processes/fed/stdin?offset=0&close=false' -T -
		printf 'gap' | at 'processes/fed/stdin?offset=99' -T -
		printf ' three' | at processes/fed/stdin -T -
		echo "[$(at 'processes/fed/output?stream=stdout')] [$(at 'processes/fed/output?stream=stderr' -D headers)]"
		cat headers
		call Wait '"id": "fed"'`),
		"would leave a gap", "[one two three] [oops]", "Warmpool-Exit-Code: 3", "nosniff", `"reason":"exited","code":3`)
}

func TestCurlMovesFilesAndFolders(t *testing.T) {
	wantAll(t, script(t, `
		: > empty; head -c 19000 /dev/urandom > small; echo '<script>' > page.html
		for name in empty small page.html; do
			at files/tmp/curl/ -f -T $name
			at files/tmp/curl/$name -f -o back -D headers
			cmp $name back
		done
		cat headers
		mkdir tree copy; mv empty small tree; ln tree/small tree/hard; ln -s small tree/soft
		tar -cz -C tree . | at tar/tmp/curl/tree -f -T -
		at tar/tmp/curl/tree -f | tar -x -C copy
		diff -r --no-dereference tree copy/tree
		at tar/tmp/curl/tree/ -f | tar -t
		at files/tmp/absent -i`),
		"Content-Type: application/octet-stream", "X-Content-Type-Options: nosniff", "./soft", "404 Not Found", "file_not_found")
}

func TestBadTransfersAreRefusedWithTheirCause(t *testing.T) {
	for want, text := range map[string]string{
		"cut short":         `echo a > a; echo b > b; tar -c a b | head -c 1024 | at tar/tmp/bad -T -`,
		"not a tar":         `head -c 5000 /dev/urandom | at tar/tmp/bad -T -`,
		"leads out":         `mkdir in; echo a > a; cd in; tar -cP ../a | at tar/tmp/bad -T -`,
		"device":            `tar -c -C /dev null | at tar/tmp/bad -T -`,
		"unknown parameter": `echo | at 'files/tmp/bad?usr=1' -T -`,
		"in octal":          `echo | at 'files/tmp/bad?mode=rw' -T -`,
		"is a directory":    `at files/etc`,
		"Upgrade":           `at ports/80`,
	} {
		wantAll(t, script(t, text), want)
	}
}

func TestCommandsWorkOverGRPC(t *testing.T) {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	transport := &http.Transport{Protocols: &protocols}
	defer transport.CloseIdleConnections()
	client := api.NewWorkServiceClient(&http.Client{Transport: transport}, svc.URL, connect.WithGRPC())
	authorised := func() context.Context {
		ctx, call := connect.NewClientContext(t.Context())
		call.RequestHeader().Set("Authorization", "Bearer "+svc.Key)
		return ctx
	}
	stream := must(client.Exec(authorised(), &api.ExecRequest{Lease: shared.ID(), Command: &api.Command{Args: []string{"cat"}, OpenStdin: true}}))
	defer stream.Close()
	var output []byte
	var exit *api.Exit
	for stream.Receive() {
		event := stream.Msg().GetEvent()
		if started := event.GetProcess(); started != nil {
			must(client.WriteStdin(authorised(), &api.WriteStdinRequest{Lease: shared.ID(), Id: started.GetId(), Data: []byte{0, 255}, Close: true}))
		}
		output, exit = append(output, event.GetStdout()...), event.GetExit()
	}
	if stream.Err() != nil || string(output) != "\x00\xff" || exit.GetReason() != api.ExitExited {
		t.Errorf("%x, %v, %v", output, exit, stream.Err())
	}
}

func TestATimeoutIsReportedThoughNobodyReadsTheOutput(t *testing.T) {
	wantAll(t, script(t, `
		call Start '"command": {"id": "unread", "args": ["cat", "/dev/zero"], "timeout": "1s"}, "hold_output": true'
		call Wait '"id": "unread"'`), "killed at its timeout of 1s", `"output_start":"0"`)
}

func TestALeaseRunsOnlySoManyCommandsAtOnce(t *testing.T) {
	var running []*lease.Process
	for range account.Commands {
		running = append(running, must(shared.Start(t.Context(), lease.Command{Args: []string{"sleep", "600"}})))
	}
	if _, err := shared.Run(t.Context(), "true"); !errors.Is(err, lease.ErrBusy) {
		t.Errorf("one more gave %v", err)
	}
	must(shared.Files().Stat(t.Context(), "/"))
	for _, process := range running {
		check(process.Signal(t.Context(), "TERM"))
		must(process.Wait(t.Context()))
	}
	must(shared.Run(t.Context(), "true"))
}

func TestALongListingComesInPages(t *testing.T) {
	const count = 1000
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for i := range count {
		check(w.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: fmt.Sprintf("%04d", i), Linkname: strings.Repeat("x", 4000)}))
	}
	check(w.Close())
	check(shared.Files().WriteTar(t.Context(), "/tmp/long", &archive))
	first := must(api.NewWorkServiceClient(svc.HTTP, svc.URL).ListFiles(t.Context(), &api.ListFilesRequest{Lease: shared.ID(), Path: "/tmp/long"}))
	all := must(shared.Files().List(t.Context(), "/tmp/long"))
	if len(first.GetFiles()) == count || len(all) != count || all[count-1].GetName() != "0999" {
		t.Errorf("%d on the first page and %d in all", len(first.GetFiles()), len(all))
	}
}

func TestACallerThatStallsIsCutOffAfterItsLease(t *testing.T) {
	t.Parallel()
	id := svc.Acquire(t, &api.AcquireRequest{Wait: "2m"}).GetId()
	conn := must(net.Dial("tcp", strings.TrimPrefix(svc.URL, "http://")))
	defer conn.Close()
	must(fmt.Fprintf(conn, "PUT /v1/leases/%s/files/tmp/stalled HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer %s\r\n"+
		"Content-Length: 10\r\nExpect: 100-continue\r\n\r\n", id, svc.Key))
	must(conn.Read(make([]byte, 1))) // The service is waiting for the body.
	must(svc.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: id}))
	check(conn.SetDeadline(time.Now().Add(2 * time.Minute)))
	wantAll(t, string(must(io.ReadAll(conn))), "lease_ended")
}

// repeated is one block without end, which is quicker to make than noise.
type repeated struct {
	block []byte
	at    int
}

func (r *repeated) Read(p []byte) (int, error) {
	n := copy(p, r.block[r.at:])
	r.at = (r.at + n) % len(r.block)
	return n, nil
}

func TestAGibibytePassesThroughFlatMemory(t *testing.T) {
	t.Parallel()
	const size, allowance = 1 << 30, 48 << 20
	before := liveHeap()
	ctx, stop := context.WithCancel(t.Context())
	peak := make(chan int)
	go func() {
		most := before
		for ; ctx.Err() == nil; time.Sleep(500 * time.Millisecond) {
			most = max(most, liveHeap())
		}
		peak <- most
	}()

	content := &repeated{block: make([]byte, 1_000_003)}
	must(rand.NewChaCha8([32]byte{}).Read(content.block))
	sent, downloaded, printed := crc32.NewIEEE(), crc32.NewIEEE(), crc32.NewIEEE()
	check(shared.Files().Write(ctx, "/tmp/large", io.TeeReader(io.LimitReader(content, size), sent), 0))
	download := must(shared.Files().Open(ctx, "/tmp/large"))
	defer download.Close()
	must(io.Copy(downloaded, download))
	must(shared.Exec(ctx, lease.Command{Args: []string{"dd", "if=/tmp/large", "bs=1M", "count=128"}, Stdout: printed}))
	stop()

	start := crc32.NewIEEE()
	must(io.CopyN(start, &repeated{block: content.block}, 128<<20))
	if downloaded.Sum32() != sent.Sum32() || printed.Sum32() != start.Sum32() {
		t.Errorf("sent %x and downloaded %x; printed %x of %x", sent.Sum32(), downloaded.Sum32(), printed.Sum32(), start.Sum32())
	}
	if most := <-peak; most > before+allowance {
		t.Errorf("the service and its client went from %d MiB to %d", before>>20, most>>20)
	}
}
