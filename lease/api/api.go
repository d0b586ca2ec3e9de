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
)

// The states of a template.
const (
	TemplateBuilding = "building"
	TemplateServing  = "serving"
	TemplateFailing  = "failing"
	// TemplateRemoved is one that is no longer configured, and still has leases.
	TemplateRemoved = "removed"
)

// DefaultTemplate is the template of a request that names none.
const DefaultTemplate = "default"
