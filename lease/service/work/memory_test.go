package work

import (
	"bytes"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
)

func TestATenantAtItsBoundWaitsAndIsThenRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		owner := newTenant()
		greedy, other := &Charge{from: owner.newAllowance()}, &Charge{from: owner.newAllowance()}
		if err := greedy.Add(t.Context(), account.WorkMemory+1); api.ReasonOf(err) != api.ReasonTooLarge {
			t.Errorf("what can never fit gave %v", err)
		}
		if !greedy.Try(account.WorkMemory) || !other.Try(account.LeaseWorkMemory) {
			t.Fatal("a lease lost its own memory to another")
		}
		if err := other.Add(t.Context(), 1); api.ReasonOf(err) != api.ReasonLeaseBusy {
			t.Errorf("one byte more gave %v", err)
		}
		time.AfterFunc(roomWait/2, greedy.Close)
		if err := other.Add(t.Context(), account.WorkMemory); err != nil {
			t.Errorf("room that came free gave %v", err)
		}
		other.Close()
		other.Try(account.WorkMemory)
		if !owner.memory.TryAcquire(account.WorkMemory) {
			t.Error("a closed charge holds memory")
		}
	})
}

func TestAReplyInPiecesIsTheSameMessage(t *testing.T) {
	piece := rapid.Custom(func(t *rapid.T) []byte {
		text := rapid.SampledFrom([]string{"a", "\x00", `"`, "é", "😀", "\xff", "\xf0\x9f", "\uFFFD", "<\n"}).Draw(t, "text")
		return bytes.Repeat([]byte(text), rapid.SampledFrom([]int{1, 2, builtOutput - 1, builtOutput + 1}).Draw(t, "times"))
	})
	rapid.Check(t, func(t *rapid.T) {
		result := &Result{
			ID: "p", Exit: &Exit{Message: `,"stdout":"","stderr":""`}, Truncated: rapid.Bool().Draw(t, "truncated"),
			Stdout: slices.Concat(rapid.SliceOfN(piece, 0, 4).Draw(t, "stdout")...), Stderr: slices.Concat(rapid.SliceOfN(piece, 0, 2).Draw(t, "stderr")...),
		}
		rest := &api.RunResponse{Id: result.ID, Exit: result.Exit, Truncated: result.Truncated}
		var text, binary bytes.Buffer
		var fromText, fromBinary api.RunResponse
		encoded, _ := api.JSONCodec("json").Marshal(rest)
		result.writeJSON(&text, encoded)
		if err := api.JSONCodec("json").Unmarshal(text.Bytes(), &fromText); err != nil || !proto.Equal(&fromText, result.message()) {
			t.Fatalf("as JSON it differs: %v", err)
		}
		encoded, _ = proto.Marshal(rest)
		result.writeProto(&binary, encoded)
		if err := proto.Unmarshal(binary.Bytes(), &fromBinary); err != nil || !proto.Equal(&fromBinary, result.message()) {
			t.Fatalf("as Protobuf it differs: %v", err)
		}
	})
}
