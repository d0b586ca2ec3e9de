package lease

import (
	"fmt"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

// bulk is the most output that the service puts in one event.
type bulk [128 << 10]byte

var bulks = sync.Pool{New: func() any { return new(bulk) }}

// The numbers of the fields that bulk output has.
const (
	fieldEvent  = 1
	fieldOffset = 2
	fieldStdout = 3
)

// eventCodec is Protobuf, except that it decodes bulk output into reused
// buffers. Allocating each would spend most of a large stream collecting garbage.
type eventCodec struct{}

func (eventCodec) Name() string { return "proto" }

func (eventCodec) Marshal(value any) ([]byte, error) {
	message, ok := value.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is not a message", value)
	}
	return proto.Marshal(message)
}

func (eventCodec) Unmarshal(data []byte, value any) error {
	var event *api.Event
	switch response := value.(type) {
	case *api.ExecResponse:
		event = bulkEvent(data)
		response.Event = event
	case *api.AttachResponse:
		event = bulkEvent(data)
		response.Event = event
	}
	if event != nil {
		return nil
	}
	message, ok := value.(proto.Message)
	if !ok {
		return fmt.Errorf("%T is not a message", value)
	}
	return proto.Unmarshal(data, message)
}

// bulkEvent decodes a response that holds an offset, standard output and nothing else. For any other it returns nil.
func bulkEvent(response []byte) *api.Event {
	event := lastField(response, fieldEvent)
	number, kind, n := protowire.ConsumeTag(event)
	if n < 0 || number != fieldOffset || kind != protowire.VarintType {
		return nil
	}
	offset, m := protowire.ConsumeVarint(event[n:])
	if m < 0 {
		return nil
	}
	stdout := lastField(event[n+m:], fieldStdout)
	if len(stdout) == 0 || len(stdout) > len(bulk{}) {
		return nil
	}
	buffer, _ := bulks.Get().(*bulk)
	return &api.Event{Offset: offset, Stdout: buffer[:copy(buffer[:], stdout)]}
}

// lastField returns a field's bytes if it is all that data holds.
func lastField(data []byte, want protowire.Number) []byte {
	number, kind, n := protowire.ConsumeTag(data)
	if n < 0 || number != want || kind != protowire.BytesType {
		return nil
	}
	if value, m := protowire.ConsumeBytes(data[n:]); n+m == len(data) {
		return value
	}
	return nil
}

// recycle takes back the buffer of an event that has been handled.
func recycle(event *api.Event) {
	if stdout := event.GetStdout(); cap(stdout) == len(bulk{}) {
		bulks.Put((*bulk)(stdout[:cap(stdout)]))
	}
}
