package greedy

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// call is one request, as costly as the documented limits allow. In its route and body, each {word} is filled in.
type call struct {
	route, body string
	as          credential
	// stream is set for a Connect stream, whose messages are in envelopes.
	stream bool
	// large is set where the reply is large, endless or late, and so worth leaving unread.
	large bool
	// hopeless is set for a call that the service may never accept.
	hopeless bool
}

type credential int

const (
	withKey credential = iota
	withPass
	withNothing
)

// name is the route without its query, and for an RPC only the method.
func (c call) name() string {
	route, _, _ := strings.Cut(c.route, "?")
	if method, ok := strings.CutPrefix(route, "POST /warmpool.v1."); ok {
		return method
	}
	return route
}

const (
	leases     = "POST /warmpool.v1.LeaseService/"
	work       = "POST /warmpool.v1.WorkService/"
	operator   = "POST /warmpool.v1.OperatorService/"
	e2bProcess = "POST /process.Process/"
	e2bFiles   = "POST /filesystem.Filesystem/"
)

func filler(size int) string { return strings.Repeat("x", size) }

// list joins count items, each of which has its number in place of #.
func list(count int, item string) string {
	items := make([]string, count)
	for i := range items {
		items[i] = strings.ReplaceAll(item, "#", fmt.Sprint(i))
	}
	return strings.Join(items, ",")
}

// on is the body of a call on a steady lease.
func on(fields string) string { return `{"lease": "{lease}", ` + fields + `}` }

var (
	// deepFolder makes each entry of a listing long.
	deepFolder = "/tmp/many" + strings.Repeat("/"+filler(250), 14)

	labels = `{` + list(64, `"label#": "`+filler(1024)+`"`) + `}`
	// heavyTerms make a lease's record as large as an acquire can.
	heavyTerms = `"subject": "` + filler(256) + `", "labels": ` + labels + `, "env": {` + list(60, `"V#": "`+filler(1000)+`"`) + `}, ` +
		`"secrets": [` + list(32, `{"name": "s#", "host": "s#.mock.test", "value": "`+filler(4<<10)+`"}`) + `]`

	uselessTightening = call{route: leases + "TightenEgress", hopeless: true, body: on(`"allow": [{"host": "*.mock.test"}, ` +
		list(1023, `{"deny": true, "host": "n{n}-#.mock.test"}`) + `]`)}
	waitingAcquire = call{route: leases + "Acquire", body: `{"ttl": "1s", "wait": "1h", ` + heavyTerms + `}`, large: true}
	endlessWait    = call{route: work + "Wait", body: on(`"id": "sink"`), large: true, hopeless: true}
	getStatus      = call{route: operator + "GetStatus", body: `{}`}
	wrongLink      = call{route: "GET /files?path=/tmp/{n}&signature=v1_{n}", as: withNothing, hopeless: true}
)

const (
	nuls       = `"args": ["sh", "-c", "head -c 16777216 /dev/zero; head -c 16777216 /dev/zero >&2"], "timeout": "10s"`
	e2bSink    = `"process": {"pid": {sink}}`
	theLease   = `{"lease": "{lease}"}`
	spentLease = `{"lease": "{spent}", "wait": true}`
)

// calls has every RPC and route of the service. Made once each in this order, all but the hopeless are accepted.
var calls = []call{
	{route: leases + "Renew", body: on(`"ttl": "{ttl}"`)},
	{route: leases + "GetLease", body: theLease, large: true},
	{route: leases + "ListLeases", body: `{"page_size": 1000}`, large: true},
	{route: leases + "ListLeases", body: `{"page_size": 1000, "labels": {"label0": "matches nothing"}}`},
	{route: leases + "GetReceipt", body: `{"lease": "{ended}", "signed": true}`, large: true},
	{route: leases + "GetSigningKey", body: `{}`},
	{route: leases + "IssueToken", body: theLease},
	{route: leases + "TightenEgress", body: on(`"allow": [{"host": "*.mock.test"}, {"host": "n{n}.mock.test", "deny": true}]`)},
	{route: "PUT /sandboxes/{lease}/network", body: `{"allowOut": ["*.mock.test"], "denyOut": ["0.0.0.0/0"]}`},
	uselessTightening,
	{route: leases + "ReplaceSecret", body: on(`"name": "s0", "value": "{n}` + filler(16000) + `"`)},
	{route: leases + "ListDenials", body: theLease, large: true},
	{route: "GET /v1/leases/{ended}/outputs/0", large: true},
	{route: "DELETE /sandboxes/{spent}"},
	{route: leases + "Release", body: spentLease},
	{route: leases + "DeleteOutputs", body: `{"lease": "{spent}"}`},
	waitingAcquire,

	{route: work + "Run", body: on(`"command": {` + nuls + `}, "max_output_bytes": 16777216`), large: true},
	{route: work + "Run", body: on(`"command": {"args": ["cat"], "input": "` + filler(900<<10) + `"}`), large: true},
	{route: work + "Exec", body: on(`"command": {` + nuls + `}`), stream: true, large: true},
	{route: work + "Start", body: on(`"command": {"args": ["echo", ` + list(4, `"`+filler(40<<10)+`"`) + `], "timeout": "10s"}`)},
	{route: work + "Start", body: on(`"command": {` + nuls + `}`)},
	{route: work + "Attach", body: on(`"id": "retained"`), stream: true, large: true},
	{route: work + "Wait", body: on(`"id": "prepare"`)},
	endlessWait,
	{route: work + "WriteStdin", body: on(`"id": "sink", "writer": "{n}", "offset": 0, "data": "` + filler(900<<10) + `"`)},
	{route: work + "Signal", body: on(`"id": "sink", "signal": "CONT"`)},
	{route: work + "Resize", body: on(`"id": "terminal", "terminal": {"cols": 1000, "rows": 1000}`)},
	{route: work + "ListProcesses", body: on(`"all": true`), large: true},
	{route: work + "StatFile", body: on(`"path": "` + deepFolder + `"`)},
	{route: work + "ListFiles", body: on(`"path": "` + deepFolder + `"`), large: true},
	{route: work + "MakeDir", body: on(`"path": "/tmp/watched/made"`)},
	{route: work + "MoveFile", body: on(`"path": "/tmp/watched/made", "to": "/tmp/watched/moved"`)},
	{route: work + "RemoveFile", body: on(`"path": "/tmp/watched/moved", "recursive": true`)},
	{route: "GET /v1/leases/{lease}/files/tmp/sparse", large: true},
	{route: "PUT /v1/leases/{lease}/files/tmp/upload", body: filler(1 << 20)},
	{route: "GET /v1/leases/{lease}/tar/tmp/many", large: true},
	{route: "PUT /v1/leases/{lease}/tar/tmp/unpacked", body: strings.Repeat("\x00", 1<<20)},
	{route: "GET /v1/leases/{lease}/processes/retained/output", large: true},
	{route: "PUT /v1/leases/{lease}/processes/sink/stdin?close=false", body: filler(1 << 20)},
	{route: "GET /v1/leases/{lease}/ports/8000", large: true},

	getStatus,
	{route: operator + "GetUsage", body: `{}`, large: true},
	{route: operator + "SetDraining", body: `{}`, hopeless: true},
	{route: operator + "CreateTenant", body: `{}`, hopeless: true},
	{route: operator + "UpdateTenant", body: `{}`, hopeless: true},
	{route: operator + "ListTenants", body: `{}`, hopeless: true},
	{route: operator + "RotateKey", body: `{}`, hopeless: true},
	{route: operator + "RevokeKey", body: `{}`, hopeless: true},
	{route: operator + "ListAudit", body: `{"page_size": 1000}`, hopeless: true},
	{route: operator + "Reload", body: `{}`, hopeless: true},

	{route: "POST /sandboxes", body: `{"timeout": 1, "metadata": ` + labels + `}`},
	{route: "GET /v2/sandboxes", large: true},
	{route: "GET /sandboxes/{lease}"},
	{route: "POST /sandboxes/{lease}/connect", body: `{"timeout": 1}`},
	{route: "POST /sandboxes/{lease}/timeout", body: `{"timeout": {seconds}}`},
	{route: "GET /sandboxes/{lease}/metrics", large: true},
	{route: "POST /sandboxes/{lease}/pause", hopeless: true},
	{route: "POST /sandboxes/{lease}/resume", hopeless: true},
	{route: "POST /sandboxes/{lease}/fork", hopeless: true},
	{route: "POST /sandboxes/{lease}/snapshots", hopeless: true},
	{route: "GET /health"},
	{route: "GET /files?path=/tmp/sparse", large: true},
	{route: "POST /files?path=/tmp/upload", body: filler(1 << 20)},
	wrongLink,
	{route: e2bProcess + "Start", body: `{"process": {"cmd": "timeout", "args": ["10", "cat", "/dev/zero"]}}`, stream: true, large: true},
	{route: e2bProcess + "Connect", body: `{` + e2bSink + `}`, stream: true, large: true},
	{route: e2bProcess + "List", body: `{}`, large: true},
	{route: e2bProcess + "SendInput", body: `{` + e2bSink + `, "input": {"stdin": "` + filler(64<<10) + `"}}`},
	{route: e2bProcess + "SendInput", body: `{` + e2bSink + `, "input": {"stdin": "` + filler(15<<20) + `"}}`, hopeless: true},
	{route: e2bProcess + "StreamInput", body: `{"start": {` + e2bSink + `}}`, stream: true},
	{route: e2bProcess + "CloseStdin", body: `{"process": {"pid": {closable}}}`},
	{route: e2bProcess + "SendSignal", body: `{` + e2bSink + `, "signal": "SIGNAL_SIGCONT"}`},
	{route: e2bProcess + "Update", body: `{"process": {"pid": {terminal}}, "pty": {"size": {"cols": 1000, "rows": 1000}}}`},
	{route: e2bFiles + "Stat", body: `{"path": "` + deepFolder + `"}`},
	{route: e2bFiles + "MakeDir", body: `{"path": "/tmp/watched/e2b-made"}`},
	{route: e2bFiles + "Move", body: `{"source": "/tmp/watched/e2b-made", "destination": "/tmp/watched/e2b-moved"}`},
	{route: e2bFiles + "Remove", body: `{"path": "/tmp/watched/e2b-moved"}`},
	{route: e2bFiles + "ListDir", body: `{"path": "/tmp/many", "depth": 2}`},
	{route: e2bFiles + "ListDir", body: `{"path": "/tmp/many", "depth": 100}`, large: true, hopeless: true},
	{route: e2bFiles + "GetWatcherEvents", body: `{"watcherId": "{watcher}"}`, large: true},
	{route: e2bFiles + "RemoveWatcher", body: `{"watcherId": "{removable}"}`},
	{route: e2bFiles + "WatchDir", body: watchAll, stream: true, large: true},
	createWatcher,

	{route: "GET /healthz", as: withNothing},
	{route: "GET /readyz", as: withNothing, hopeless: true},
	{route: "GET /metrics", large: true, hopeless: true},
	{route: "GET /oidc/.well-known/openid-configuration", as: withNothing},
	{route: "GET /oidc/jwks", as: withNothing},
	{route: "POST /oidc/introspect", body: "token={n}" + filler(8<<10), as: withNothing, hopeless: true},
	{route: "GET /", as: withNothing},
	{route: "GET /dashboard/app.js", as: withNothing, large: true},
	{route: "GET /dashboard/style.css", as: withNothing},
	{route: "GET /dashboard/icon.svg", as: withNothing},
	{route: "POST /dashboard/ticket"},
	issuePass,
	{route: "GET /dashboard/receipts/{ended}", as: withPass, large: true},
	{route: "GET /dashboard/views/", as: withPass},
	{route: "GET /dashboard/views/leases", as: withPass, large: true},
	{route: "GET /dashboard/views/leases/{lease}", as: withPass, large: true},
	{route: "GET /dashboard/views/tenants", as: withPass},
}

const watchAll = `{"path": "/tmp/watched", "recursive": true, "includeEntry": true}`

var (
	createWatcher = call{route: e2bFiles + "CreateWatcher", body: watchAll}
	issuePass     = call{route: "POST /dashboard/pass"}
)

// rpcsLeftOut compares calls with the descriptors that package api has registered.
func rpcsLeftOut(calls []call) (missing []string) {
	protoregistry.GlobalFiles.RangeFilesByPackage("warmpool.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				route := fmt.Sprintf("POST /%s/%s", service.FullName(), service.Methods().Get(j).Name())
				if !slices.ContainsFunc(calls, func(c call) bool { return c.route == route }) {
					missing = append(missing, route)
				}
			}
		}
		return true
	})
	return missing
}
