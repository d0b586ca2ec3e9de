// Package wire is the protocol between the host and a guest's agent: flow-
// controlled streams of small messages over one byte stream. Each side treats
// the other's bytes as hostile. It uses no reflection and no net package, so
// that the agent stays static and an emulator has little code to translate.
package wire

import "errors"

// Version changes with every change to framing or messages.
const Version = 1

const (
	// CellIDBase is the ID outside the cell of the cell's root. No host account lies this high.
	CellIDBase = 0x70000000
	// CellIDs is how many user and group IDs a cell has.
	CellIDs = 65536
	// VsockPort is where the agent listens when the channel is vsock.
	VsockPort = 1024
	// SerialName names the port when the channel is virtio-serial.
	SerialName = "warmpool"
)

// The cell's standing listeners, which the agent relays to the host.
const (
	ResolverAddr = "127.77.0.1:53"
	GatewayAddr  = "127.77.0.1:61080"
)

const (
	// MaxPayload bounds one message, and so a command's arguments and environment together.
	MaxPayload = 256 << 10
	// ChunkSize is the best size for a write of bulk data.
	ChunkSize = 128 << 10
	// MaxStreams bounds the streams that one side holds open on the other.
	MaxStreams = 256
	// window is the most that a stream may have sent and its reader not consumed.
	window = 1 << 20
	// firstWindow is what a guest starts with on each stream. Once that is being read, it grows out of sharedWindow.
	firstWindow  = 32 << 10
	sharedWindow = 16 << 20
	// minGrant is the least credit that is worth a frame.
	minGrant = firstWindow * 3 / 4
	// MaxHeld bounds the host's memory under one guest's frames. The windows keep an honest guest well below it.
	MaxHeld = 64 << 20
	// frameCost is charged against the window beside the payload, which bounds tiny frames too.
	frameCost = 64
)

var (
	// ErrProtocol means that the peer sent what the protocol forbids. It ends the session.
	ErrProtocol = errors.New("protocol violation")
	// ErrClosed is returned by a stream or session that this side closed.
	ErrClosed = errors.New("channel closed")
	// ErrAborted is returned by a stream that the peer closed before it was finished.
	ErrAborted = errors.New("stream closed by the other side")
	// ErrTooLarge is returned for a message above MaxPayload.
	ErrTooLarge = errors.New("request is larger than 256 KiB")
	// ErrBusy is returned when MaxStreams streams are open.
	ErrBusy = errors.New("256 commands, transfers and connections are already open")
)

// CanarySize is the length of a canary and of its seed.
const CanarySize = 48

// ExpandCanary writes the canary for seed into dst. Only the seed crosses the
// channel, so that the canary is nowhere but where it was planted.
func ExpandCanary(dst, seed []byte) {
	for i, b := range seed {
		dst[i] = 'a' + b&15
	}
}
