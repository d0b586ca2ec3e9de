package account

import "time"

const (
	kib = 1 << 10
	mib = 1 << 20
)

// What callers with no key may hold, all of them together.
const (
	// KeylessMemory is for their connections and calls. Past it, the address that holds the most loses its oldest connection.
	KeylessMemory = 64 * mib
	// KeylessTime is how long their call may take, with its body and its reply.
	KeylessTime = 10 * time.Second
	// HeaderBytes bounds the headers of any request.
	HeaderBytes = 32 * kib
)

// What one tenant may hold on a node.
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
	// MessageBytes bounds one request's message, and MessageTime the sending of it or the reading of its reply.
	MessageBytes = 1 * mib
	MessageTime  = time.Minute
)

// What one lease may add to the records.
const (
	// EgressRequestBytes bounds the rules of one request, and EgressHistoryBytes the policies that its tightenings leave.
	EgressRequestBytes = 64 * kib
	EgressHistoryBytes = 128 * kib
	Tightenings        = 32
	// SecretChanges may be made at once, and then one a second.
	SecretChanges = 64
)

// DiskMargin is the space that no lease or output may take, so that the records can always be written.
const DiskMargin = 64 * mib
