package work

import (
	"bytes"
	"context"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

func newStore(t *tenant) *store { return &store{replay: &t.replay, memory: t.newAllowance()} }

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
		p := processIn(newStore(newTenant()), true)
		var wrote, read [2]bytes.Buffer
		var offset uint64
		reader, _ := p.Follow(context.Background(), &offset, "r")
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
				if reader, err = p.Follow(context.Background(), &offset, "r"); err != nil {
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
	p := processIn(newStore(newTenant()), true)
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

func TestRetainedOutputStaysWithinTheTenantsLimit(t *testing.T) {
	owner := newTenant()
	s := newStore(owner)
	var ended []*Process
	for range 4 {
		p := processIn(s, false)
		fill(t, p, account.CommandOutput+1<<20)
		if start, end, _ := p.State(); end-start > account.CommandOutput || end-start < account.CommandOutput-2*wire.ChunkSize {
			t.Errorf("%d bytes are retained", end-start)
		}
		p.output.finish(&Exit{})
		ended = append(ended, p)
	}
	if _, err := ended[0].Follow(t.Context(), new(uint64), ""); api.ReasonOf(err) != api.ReasonOutputLost {
		t.Errorf("an offset that is gone gave %v", err)
	}

	quiet, modest := processIn(s, false), processIn(newStore(owner), false)
	offer(quiet, []byte("hello"), false)
	fill(t, modest, 1<<20)
	modest.output.finish(&Exit{})
	stores := []*store{s, modest.output.store}
	for range 6 {
		stores = append(stores, newStore(owner))
		fill(t, processIn(stores[len(stores)-1], false), account.CommandOutput)
	}
	kept := 0
	for _, s := range stores {
		kept += s.kept - account.LeaseOutputMemory
	}
	quietStart, _, _ := quiet.State()
	if start, _, _ := modest.State(); kept > account.OutputMemory || quietStart != 0 || start != 0 {
		t.Errorf("the tenant keeps %d bytes; a quiet command lost %d, and a modest lease %d", kept, quietStart, start)
	}
	for _, s := range stores {
		s.close()
	}
	if owner.replay.cost != 0 || len(owner.replay.over) != 0 {
		t.Errorf("leases that have ended still cost %d", owner.replay.cost)
	}
}

func TestUnreadOutputPausesItsCommandsAndNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		owner, frame := newTenant(), make([]byte, 32<<10)
		s := newStore(owner)
		var held []*Process
		for range 4 * account.OutputMemory / readAhead {
			p := processIn(s, true)
			for held = append(held, p); offer(p, frame, false); {
				continue
			}
		}
		if s.kept > account.OutputMemory+account.LeaseOutputMemory+len(held)*(len(frame)+2*blockOverhead) {
			t.Errorf("%d MiB wait to be read", s.kept>>20)
		}

		followed := processIn(s, true)
		reader, _ := followed.Follow(t.Context(), nil, "")
		go func() {
			for range 100 {
				_ = followed.output.write(t.Context(), frame, false)
			}
			followed.output.finish(&Exit{})
		}()
		read := 0
		for chunk := (Chunk{}); chunk.Exit == nil; read += len(chunk.Data) {
			chunk, _ = reader.Next(t.Context(), time.Hour)
		}
		if reader.Close(); read != 100*len(frame) {
			t.Errorf("a command that is being read gave %d bytes", read)
		}

		resumed := make(chan error, 1)
		go func() { resumed <- held[len(held)-1].output.write(t.Context(), frame, false) }()
		if synctest.Wait(); len(resumed) > 0 {
			t.Error("a command ran on though the tenant has no room")
		}
		for _, p := range held[:len(held)/2] {
			if p.output.drain(); !offer(p, frame, false) {
				t.Fatal("the end of a killed command waits behind its output")
			}
			p.output.finish(&Exit{})
		}
		if synctest.Wait(); len(resumed) == 0 {
			t.Error("a command still waits though the tenant has room")
		}
	})
}

func TestAReplacedReadersBytesAreNotReused(t *testing.T) {
	p := processIn(newStore(newTenant()), false)
	mine := bytes.Repeat([]byte{1}, wire.ChunkSize)
	offer(p, mine, false)
	stalled, _ := p.Follow(context.Background(), nil, "r")
	chunk, _ := stalled.Next(t.Context(), 0)
	newer, _ := p.Follow(context.Background(), nil, "r")
	newer.Close()
	fill(t, p, 2*account.CommandOutput)
	if !bytes.Equal(chunk.Data, mine) {
		t.Error("a chunk changed while it was being sent")
	}
}
