package api

import (
	"bytes"
	"encoding/json"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// JSONCodec spells messages for people: snake_case names, zeros written out,
// and a misspelt field refused instead of ignored. Its value is the name that
// it is registered under, such as "json".
type JSONCodec string

// Name implements connect.Codec.
func (c JSONCodec) Name() string { return string(c) }

// Marshal implements connect.Codec.
func (JSONCodec) Marshal(value any) ([]byte, error) {
	message, ok := value.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is not a message", value)
	}
	loose, err := protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Marshal(message)
	if err != nil {
		return nil, err
	}
	// protojson varies its spacing from build to build.
	compact := bytes.NewBuffer(make([]byte, 0, len(loose)))
	err = json.Compact(compact, loose)
	return compact.Bytes(), err
}

// Unmarshal implements connect.Codec. An empty body is an empty message.
func (JSONCodec) Unmarshal(data []byte, value any) error {
	message, ok := value.(proto.Message)
	if !ok {
		return fmt.Errorf("%T is not a message", value)
	}
	data = bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\ufeff")))
	if len(data) == 0 {
		proto.Reset(message)
		return nil
	}
	return protojson.Unmarshal(data, message)
}
