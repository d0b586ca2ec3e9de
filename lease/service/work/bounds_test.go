package work_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"runtime/metrics"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

func liveHeap() int {
	// HeapAlloc would also count the garbage made between the collection and the reading.
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	runtime.GC()
	runtime.GC() // Pools take two.
	metrics.Read(live)
	return int(live[0].Value.Uint64())
}

func TestUnreadRunRepliesStayWithinTheTenantsMemory(t *testing.T) {
	before := liveHeap()
	body := fmt.Sprintf(`{"lease": %q, "command": {"args": ["dd", "if=/dev/zero", "bs=1M", "count=16"]}, "max_output_bytes": %d}`, shared.ID(), api.MaxRunOutput)
	var replies []*bufio.Reader
	for i := range 8 {
		conn := must(net.Dial("tcp", strings.TrimPrefix(svc.URL, "http://")))
		defer conn.Close()
		must(fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s",
			api.WorkServiceRunProcedure, svc.Key, len(body), body))
		// The first has the memory to itself.
		if replies = append(replies, bufio.NewReader(conn)); i == 0 {
			must(replies[0].Peek(1))
		}
	}
	for _, reply := range replies {
		must(reply.Peek(1))
	}
	// The replies have 64 MiB, and the output that is retained 32.
	grown := (liveHeap() - before) >> 20
	if t.Logf("the heap grew by %d MiB", grown); grown > 64+32+4 {
		t.Fatal("that is more than a tenant may hold")
	}
	response := must(http.ReadResponse(replies[0], nil)) //nolint:bodyclose // The linter cannot see through must.
	defer response.Body.Close()
	if size := must(io.Copy(io.Discard, response.Body)); size < 6*api.MaxRunOutput {
		t.Errorf("the first reply has %d bytes", size)
	}
}

func TestALongRunReplyIsWholeInEveryProtocol(t *testing.T) {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	transport := &http.Transport{Protocols: &protocols}
	defer transport.CloseIdleConnections()
	want := append(bytes.Repeat([]byte{0}, 100_000), 0xff)
	for name, options := range map[string][]connect.ClientOption{
		"Connect": nil, "JSON": {connect.WithProtoJSON()}, "gRPC": {connect.WithGRPC()}, "gRPC-Web in JSON": {connect.WithGRPCWeb(), connect.WithProtoJSON()},
	} {
		ctx, call := connect.NewClientContext(t.Context())
		call.RequestHeader().Set("Authorization", "Bearer "+svc.Key)
		reply, err := api.NewWorkServiceClient(&http.Client{Transport: transport}, svc.URL, options...).Run(ctx, &api.RunRequest{
			Lease: shared.ID(), Command: &api.Command{Args: []string{"sh", "-c", `head -c 100000 /dev/zero; printf '\377'; echo é >&2; exit 3`}},
		})
		if err != nil || !bytes.Equal(reply.GetStdoutBytes(), want) || reply.GetStderr() != "é\n" || reply.GetExit().GetCode() != 3 {
			t.Errorf("%s gave %.200v, %v", name, reply, err)
		}
	}
}

func TestAnExecThatIsRefusedRunsNothing(t *testing.T) {
	client := api.NewWorkServiceClient(svc.HTTP, svc.URL)
	refused := func(id, reader string, want api.Reason) {
		t.Helper()
		stream := must(client.Exec(t.Context(), &api.ExecRequest{Lease: shared.ID(), Reader: reader, Command: &api.Command{Id: id, Args: []string{"true"}}}))
		defer stream.Close()
		if stream.Receive() || api.ReasonOf(stream.Err()) != want {
			t.Errorf("%s gave %v", id, stream.Err())
		}
		if listed := must(json.Marshal(must(shared.Processes(t.Context(), true)))); bytes.Contains(listed, []byte(id)) {
			t.Errorf("%s was refused, and ran", id)
		}
	}
	refused("long-name", strings.Repeat("x", 65), api.ReasonInvalid)

	followed := must(shared.Start(t.Context(), lease.Command{Args: []string{"sleep", "600"}}))
	for range 256 {
		stream := must(client.Attach(t.Context(), &api.AttachRequest{Lease: shared.ID(), Id: followed.ID()}))
		defer func() {
			for stream.Receive() {
				continue
			}
		}()
		stream.Receive()
	}
	refused("no-reader", "", api.ReasonLeaseBusy)
	check(followed.Signal(t.Context(), "KILL"))
}
