// Package api is the service's protocol: the messages and stubs generated from
// warmpool/v1, the names of states and reasons, and how errors and JSON are
// spelt. Client and server both import it, so it imports nothing of either.
package api

//go:generate buf generate

// The states of a lease.
const (
	StateActive = "active"
	// StateEnding is a lease that is revoked, and whose receipt is still to come.
	StateEnding = "ending"
	StateEnded  = "ended"
)

// Why a lease ended.
const (
	EndReleased     = "released"
	EndExpired      = "expired"
	EndIdle         = "idle"
	EndDeadline     = "deadline"
	EndInstanceDied = "instance_died"
	EndGuestFault   = "guest_fault"
	EndShutdown     = "shutdown"
	// EndLost is a lease whose machine a restarted service could not take over.
	EndLost = "lost"
)

// The states of a declared output.
const (
	OutputDeclared = "declared"
	OutputRetrying = "retrying"
	OutputStored   = "stored"
	OutputMissing  = "missing"
	OutputFailed   = "failed"
	// OutputDeleted was stored, and then deleted on request. The receipt still says "stored".
	OutputDeleted = "deleted"
)

// What the host saw of an ended lease's disk.
const (
	DiskIntact     = "intact"
	DiskWritesLost = "writes-lost"
	DiskUnknown    = "unknown"
)

// The states of a template.
const (
	TemplateBuilding = "building"
	TemplateServing  = "serving"
	TemplateFailing  = "failing"
	// TemplateRemoved is one that is no longer configured, and still has leases.
	TemplateRemoved = "removed"
)

// The states of a node.
const (
	NodeStarting = "starting"
	NodeServing  = "serving"
	NodeDraining = "draining"
	// NodeStopped has left its leases running, for its next start.
	NodeStopped = "stopped"
	// NodeCutOff answers other nodes, but Redis does not hear it. NodeSilent is heard by neither.
	NodeCutOff = "cut_off"
	NodeSilent = "silent"
	NodeLost   = "lost"
)

// DefaultTemplate is the template of a request that names none.
const DefaultTemplate = "default"

// Pending reports whether the output has no final state yet.
func (o *Output) Pending() bool {
	return o.GetState() == OutputDeclared || o.GetState() == OutputRetrying
}
