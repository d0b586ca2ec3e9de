package wire

import (
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
)

// charged connects a guest that answers every call with endless data to a host that reads nothing unasked.
func charged(t *testing.T, budget *Budget, accept func(*Stream)) (host, guest *Session, settle func()) {
	hosts, guests := net.Pipe()
	accepted := make(chan *Session)
	go func() {
		session, _ := NewLine(guests).Accept()
		accepted <- session
		_ = session.Serve(func(s *Stream) { go flood(s) })
	}()
	host, err := Connect(hosts, [NonceSize]byte{1}, false)
	if err != nil {
		t.Fatal(err)
	}
	settle = host.Charge(budget, nil)
	go func() { _ = host.Serve(accept) }()
	t.Cleanup(func() { host.Fail(ErrClosed) })
	return host, <-accepted, settle
}

var floodFrame [ChunkSize / 2]byte

func flood(s *Stream) {
	for err := error(nil); err == nil; {
		_, err = s.Write(floodFrame[:])
	}
}

func TestSessionsOfOneBudgetHoldABoundedSumAndLoseNoneOfTheHostsStreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const sessions, asked = 6, 20
		var budget Budget
		var hosts []*Session
		var settles []func()
		var downloads []*Stream
		connections := make(chan *Stream, sessions*MaxStreams)
		for range sessions {
			host, guest, settle := charged(t, &budget, func(s *Stream) { connections <- s })
			hosts, settles = append(hosts, host), append(settles, settle)
			for range MaxStreams {
				connection, _ := guest.Open(&Egress{})
				go flood(connection)
			}
			for range asked {
				download, _ := host.Open(&Echo{})
				_, _ = io.CopyN(io.Discard, download, 2*firstWindow)
				downloads = append(downloads, download)
			}
		}
		synctest.Wait()
		held := 0
		for _, host := range hosts {
			if held += host.held; host.Err() != nil {
				t.Errorf("an honest guest lost its session: %v", host.Err())
			}
		}
		if held > BudgetUnread+2*BudgetWindow+sessions*asked*StreamMemory {
			t.Errorf("%d MiB are held", held>>20)
		}
		for _, download := range downloads {
			if _, err := io.CopyN(io.Discard, download, 2*firstWindow); err != nil {
				t.Fatalf("a stream that the host opened gave %v", err)
			}
			_ = download.Close()
		}
		cut := 0
		for range len(connections) {
			if _, err := (<-connections).Recv(); errors.Is(err, ErrBacklog) {
				cut++
			}
		}
		if cut == 0 || cut > sessions*MaxStreams-BudgetUnread/StreamMemory {
			t.Errorf("%d connections were cut", cut)
		}
		for _, settle := range settles {
			settle()
		}
		if budget.window.Load() != 0 || budget.unread.Load() != 0 {
			t.Errorf("the budget still counts %d and %d", budget.window.Load(), budget.unread.Load())
		}
	})
}
