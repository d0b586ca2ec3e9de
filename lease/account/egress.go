package account

// What the guests of one tenant may make the broker hold on a node.
const (
	// EgressMemory is for their connections, queries and headers, beyond the LeaseEgressMemory
	// that each lease has for itself. Past it, what would need more is refused.
	EgressMemory      = 64 << 20
	LeaseEgressMemory = 1 << 20
	// EgressBulkMemory is for large buffers. Past it, a transfer goes on through small ones.
	EgressBulkMemory = 8 << 20
	// Their sockets may be one in EgressSocketShare of the service's descriptors,
	// beyond the LeaseEgressSockets that each lease has for itself.
	EgressSocketShare  = 8
	LeaseEgressSockets = 8
	// EgressPerSecond bounds their dials and, apart from those, the TLS sessions that the broker opens. More wait.
	EgressPerSecond = 300
	EgressBurst     = 1000
	// EgressSavesPerSecond bounds the writes of records that their new names and uploads cause. More wait.
	EgressSavesPerSecond = 100
)

// What the broker may add to one lease's record.
const (
	// DenialBytes bounds its log. Past it, denials from the middle are dropped and only counted.
	DenialBytes = 64 << 10
	// NameBytes bounds the host names that it has used. Past it, a new name is refused.
	NameBytes = 64 << 10
	// SecretBytes bounds its caller's secrets, with the earlier values that are still masked.
	SecretBytes = 256 << 10
)
