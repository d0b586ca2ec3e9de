package work

import (
	"bytes"
	"context"
	"testing"

	"pgregory.net/rapid"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

func processIn(s *store, hold bool) *Process { return &Process{ID: "p", output: s.open(hold)} }

// offer writes unless the command would be held back, and reports whether it did.
func offer(p *Process, data []byte, stderr bool) bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return p.output.write(ctx, data, stderr) == nil
}

func fill(t *testing.T, p *Process, size int) {
	t.Helper()
	for chunk := make([]byte, wire.ChunkSize); size > 0; size -= len(chunk) {
		if !offer(p, chunk, false) {
			t.Fatal("a command that nobody reads was held back")
		}
	}
}

func TestAReaderThatComesAndGoesGetsEveryByteInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := processIn(&store{}, true)
		var wrote, read [2]bytes.Buffer
		var offset uint64
		reader, _ := p.Follow(&offset, "r")
		next := func() Chunk {
			chunk, err := reader.Next(context.Background(), 0)
			if err != nil || chunk.Offset != offset {
				t.Fatalf("a chunk at %d, not %d: %v", chunk.Offset, offset, err)
			}
			read[map[bool]int{true: 1}[chunk.Stderr]].Write(chunk.Data)
			offset += uint64(len(chunk.Data))
			return chunk
		}
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				size := rapid.SampledFrom([]int{1, 100, smallBlock - 1, smallBlock, 70_000, wire.MaxPayload}).Draw(t, "size")
				data, stream := bytes.Repeat([]byte{rapid.Byte().Draw(t, "byte")}, size), rapid.IntRange(0, 1).Draw(t, "stream")
				if offer(p, data, stream == 1) {
					wrote[stream].Write(data)
				}
			},
			"read": func(*rapid.T) { next() },
			"lose a chunk and reconnect": func(t *rapid.T) {
				old := reader
				_, _ = old.Next(context.Background(), 0)
				var err error
				if reader, err = p.Follow(&offset, "r"); err != nil {
					t.Fatal(err)
				}
				if _, err := old.Next(context.Background(), 0); err == nil {
					t.Fatal("a reader that was replaced reads on")
				}
				old.Close()
			},
		})
		p.output.finish(&Exit{})
		for next().Exit == nil {
			continue
		}
		reader.Close()
		if !bytes.Equal(read[0].Bytes(), wrote[0].Bytes()) || !bytes.Equal(read[1].Bytes(), wrote[1].Bytes()) || p.output.store.readers != 0 {
			t.Fatal("what was read is not what was written")
		}
	})
}

func TestAFloodOfTinyWritesIsHeldBackByItsCost(t *testing.T) {
	p := processIn(&store{}, true)
	writes := 0
	for offer(p, []byte{1}, writes%2 == 0) {
		writes++
	}
	if writes > readAhead/blockOverhead {
		t.Errorf("%d blocks were kept", writes)
	}
	if p.output.drain(); !offer(p, []byte{1}, false) {
		t.Error("a dying command is still held back")
	}
}

func TestRetainedOutputStaysWithinTheLeasesLimits(t *testing.T) {
	var s store
	var ended []*Process
	for range 3 {
		p := processIn(&s, false)
		fill(t, p, MaxReplay+1<<20)
		if start, end, _ := p.State(); end-start > MaxReplay || end-start < MaxReplay-2*wire.ChunkSize {
			t.Errorf("%d bytes are retained", end-start)
		}
		p.output.finish(&Exit{})
		ended = append(ended, p)
	}
	if start, end, _ := ended[0].State(); s.endedCost > MaxEndedReplay || end-start > 2*wire.ChunkSize {
		t.Errorf("ended commands keep %d bytes, and the oldest %d", s.endedCost, end-start)
	}
	if _, err := ended[0].Follow(new(uint64), ""); api.ReasonOf(err) != api.ReasonOutputLost {
		t.Errorf("an offset that is gone gave %v", err)
	}

	quiet := processIn(&s, false)
	offer(quiet, []byte("hello"), false)
	for range 6 {
		fill(t, processIn(&s, false), MaxReplay)
	}
	if start, _, _ := quiet.State(); s.cost > MaxLeaseReplay || start != 0 {
		t.Errorf("the lease keeps %d bytes, and a quiet command lost %d", s.cost, start)
	}
}

func TestAReplacedReadersBytesAreNotReused(t *testing.T) {
	p := processIn(&store{}, false)
	mine := bytes.Repeat([]byte{1}, wire.ChunkSize)
	offer(p, mine, false)
	stalled, _ := p.Follow(nil, "r")
	chunk, _ := stalled.Next(t.Context(), 0)
	newer, _ := p.Follow(nil, "r")
	newer.Close()
	fill(t, p, 2*MaxReplay)
	if !bytes.Equal(chunk.Data, mine) {
		t.Error("a chunk changed while it was being sent")
	}
}
