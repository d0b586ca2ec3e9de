package guest_test

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// hostile connects to an agent that was taken over, and answers every request with answer.
func hostile(t *testing.T, answer func(*wire.Stream)) *guest.Conn {
	t.Helper()
	hosts, guests := net.Pipe()
	go func() {
		if session, err := wire.NewLine(guests).Accept(); err == nil {
			_ = session.Serve(func(s *wire.Stream) { go answer(s) })
		}
	}()
	conn, err := guest.Connect(t.Context(), hosts, guest.Options{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestATreeThatLiesIsRefused(t *testing.T) {
	for name, c := range map[string]struct {
		entry   wire.Entry
		content string
	}{
		"a name that climbs":      {entry: wire.Entry{Name: "a/../../etc/passwd"}},
		"an absolute name":        {entry: wire.Entry{Name: "/etc/passwd"}},
		"a name with a NUL":       {entry: wire.Entry{Name: "a\x00b"}},
		"a hard link that climbs": {entry: wire.Entry{Name: "a", Link: "../key"}},
		"less than its size":      {wire.Entry{Name: "a", Size: 9}, "short"},
		"more than its size":      {wire.Entry{Name: "a", Size: 1}, "too long"},
	} {
		conn := hostile(t, func(s *wire.Stream) {
			tree := wire.TreeWriter{Stream: s}
			_ = tree.WriteEntry(&c.entry)
			_, _ = tree.Write([]byte(c.content))
			_ = s.CloseWrite()
		})
		download, err := conn.Files("").Read(t.Context(), "/", true)
		for err == nil {
			_, err = download.Next()
		}
		if !errors.Is(err, wire.ErrProtocol) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

func TestAHungGuestHoldsNoCallPastItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn := hostile(t, func(s *wire.Stream) {
			if request, _ := s.Recv(); request.Tag == wire.TagExec {
				_ = s.Send(&wire.Started{})
			}
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := conn.Stop(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a stop gave %v", err)
		}
		if _, err := conn.Run(t.Context(), wire.Exec{Timeout: time.Second}, io.Discard, io.Discard); !errors.Is(err, guest.ErrUnresponsive) {
			t.Errorf("a command with a timeout gave %v", err)
		}
	})
}

func TestAGuestThatAbandonsConnectionsCannotPileUpTheirHandlers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const opened = 20 * wire.MaxStreams
		hosts, guests := net.Pipe()
		connected := make(chan struct{})
		go func() {
			session, err := wire.NewLine(guests).Accept()
			<-connected
			for i := 0; i < opened && err == nil; i++ {
				var stream *wire.Stream
				if stream, err = session.Open(&wire.Egress{}); err == nil {
					err = stream.Finish(&wire.Done{})
				}
			}
		}()
		conn, err := guest.Connect(t.Context(), hosts, guest.Options{})
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = conn.Close() }()
		var busy atomic.Int64
		conn.OnEgress(func(wire.Egress, *wire.Stream) {
			busy.Add(1)
			<-conn.Done()
		})
		close(connected)
		time.Sleep(time.Minute)
		if n := busy.Load(); n < wire.MaxStreams || n > opened/4 {
			t.Errorf("%d handlers run at once", n)
		}
	})
}
