package account

import (
	"time"

	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// This file is every fixed bound on what the service holds for someone else, by owner. The
// operator sets the rest: instances, disk, storage and records. docs/limits.md says what
// happens at each bound, and a test holds that page to this file.

const (
	kib = 1 << 10
	mib = 1 << 20
)

// All callers with no key, together.
const (
	// KeylessMemory is for their connections and calls.
	KeylessMemory = 64 * mib
	// KeylessTime is how long their call may take, with its body and its reply.
	KeylessTime = 10 * time.Second
	// WrongLinkHashes is how many hashes a second go to searches for E2B links that find nothing.
	WrongLinkHashes = 2_000_000
)

// One request.
const (
	HeaderBytes  = 32 * kib
	MessageBytes = 1 * mib
	// MessageTime is for the sending of a message, and again for the reading of a reply.
	MessageTime = time.Minute
	// EgressRequestBytes bounds its egress rules.
	EgressRequestBytes = 64 * kib
	// PageBytes is the size at which no further lease is added to a page, and PageWork the bytes of records searched for one.
	PageBytes = 2 * mib
	PageWork  = 32 * mib
	// UsageBytes is the size of a tenant's part of a report of usage.
	UsageBytes = 8 * mib
)

// One tenant's calls, on a node.
const (
	// Connections and Calls each grow by PerLease for every lease that the tenant has.
	Connections = 1024
	Calls       = 1024
	PerLease    = 32
	// HTTP2Window is the unread data of one HTTP/2 connection.
	HTTP2Window = 512 * kib
	// RequestMemory is for the headers and messages of its calls in flight.
	RequestMemory = 64 * mib
	// ReplyMemory is for its large replies, from when they are built until they are read.
	ReplyMemory = 32 * mib
	// WorkMemory is for the commands, streams, transfers and watches of its leases, and their replies.
	WorkMemory = 64 * mib
	// OutputMemory is for the output that its commands wrote, which is kept for readers that come late.
	OutputMemory = 32 * mib
	// EndedCommands is how many of those are remembered.
	EndedCommands = 4096
	// It may use one in CPUShare of the service's CPUs, for NeighbourTime after any other tenant's acquire.
	CPUShare      = 8
	NeighbourTime = 30 * time.Second
	// SignInLinks is how many unused links to the dashboard it may have.
	SignInLinks = 100
)

// One tenant's guests, on a node.
const (
	// EgressMemory is for their connections, queries and headers, and EgressBulkMemory for large buffers.
	EgressMemory     = 64 * mib
	EgressBulkMemory = 8 * mib
	// Their sockets may be one in EgressSocketShare of the service's descriptors.
	EgressSocketShare = 8
	// EgressPerSecond bounds their dials and, apart from those, the TLS sessions that the broker opens.
	EgressPerSecond = 300
	EgressBurst     = 1000
	// EgressSavesPerSecond bounds the writes of records that their new names and uploads cause.
	EgressSavesPerSecond = 100
	// UnreadFrames is what they sent on outbound connections and nobody has taken. GrownWindows is what their streams' windows grow by.
	UnreadFrames = wire.BudgetUnread
	GrownWindows = wire.BudgetWindow
)

// One tenant's history, in the whole pool.
const (
	// HistoryAge is how long usage and audit events are kept: a year's bills, and time to check them.
	HistoryAge = 400 * 24 * time.Hour
	// LeaseEvents bounds the audit events about its leases, and TenantEvents those about it and its keys.
	LeaseEvents  = 1_000_000
	TenantEvents = 100_000
	// UsageRows bounds its rows of usage, one for each day, subject and template.
	UsageRows = 250_000
)

// One lease.
const (
	// These are its own, beside its tenant's, so that small work goes on whatever the tenant's other leases hold.
	LeaseWorkMemory    = 512 * kib
	LeaseOutputMemory  = 256 * kib
	LeaseEndedCommands = wire.MaxRemembered
	LeaseEgressMemory  = 1 * mib
	LeaseEgressSockets = 8

	// Streams are its commands, transfers and port connections. Commands leaves half of them to files and ports.
	Streams  = wire.MaxStreams
	Commands = Streams / 2
	// CommandOutput is kept of each command. It exceeds what two sockets can have in flight when a connection drops.
	CommandOutput = 16 * mib
	// Readers are its open streams of output.
	Readers = 256
	// Watches each cost its agent a thread.
	Watches = 16
	// EgressConnections leaves some of the channel's streams for queries.
	EgressConnections = 200
	// GuestFrames is the host's memory under all that its guest sent, and GuestHandlers the connections being served for it.
	GuestFrames   = wire.MaxHeld
	GuestHandlers = guest.MaxHandlers
)

// One lease's record.
const (
	// Tightenings bounds the policies that are added to its contract, and EgressHistoryBytes their size.
	Tightenings        = 32
	EgressHistoryBytes = 128 * kib
	// SecretChanges may be made at once, and then one a second.
	SecretChanges = 64
	// SecretBytes bounds its caller's secrets, with the earlier values that are still masked.
	SecretBytes = 256 * kib
	// DenialBytes bounds its log of denials, and NameBytes the host names that it has used.
	DenialBytes = 64 * kib
	NameBytes   = 64 * kib
)

// DiskMargin is the space that no lease or output may take, so that the records can always be written.
const DiskMargin = 64 * mib
