package api

// Why a command ended.
const (
	ExitExited        = "exited"
	ExitSignalled     = "signalled"
	ExitTimedOut      = "timed_out"
	ExitOutOfMemory   = "out_of_memory"
	ExitLeaseEnded    = "lease_ended"
	ExitNotFound      = "not_found"
	ExitNotExecutable = "not_executable"
)

// The statuses of a command that did not get to choose its own.
const (
	CodeTimedOut   = 124
	CodeLeaseEnded = 125
)

// The types of a file.
const (
	TypeFile    = "file"
	TypeFolder  = "folder"
	TypeSymlink = "symlink"
	TypeOther   = "other"
)

// MaxRunOutput is the highest cap on each of a Run's two outputs.
const MaxRunOutput = 16 << 20

// PortProtocol is what a connection to a lease's port upgrades to: bare bytes, both ways.
const PortProtocol = "tcp"
