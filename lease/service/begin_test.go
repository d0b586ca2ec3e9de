package service

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"
)

func TestWorkThatAnAcquireSetsOffStartsOnceTheClientHasItsWholeReply(t *testing.T) {
	received, worked := make(chan struct{}), make(chan struct{})
	server := httptest.NewServer(replyFirst(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		afterReply(r.Context(), func() {
			<-received
			close(worked)
		})
		w.WriteHeader(http.StatusTeapot)
		_, _ = io.WriteString(w, "the ")
		_, _ = io.WriteString(w, "lease")
	})))
	defer server.Close()
	defer func() {
		close(received)
		<-worked
	}()
	response, err := (&http.Client{Timeout: time.Minute}).Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); string(body) != "the lease" || err != nil || response.StatusCode != http.StatusTeapot {
		t.Errorf("%s: %q, %v", response.Status, body, err)
	}
}

func TestGuestsWakeInTurnAfterTheRepliesUnlessTheyAreNeeded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &Service{waking: waking{turn: make(chan struct{}, 1)}}
		turns := make(chan func(), 4)
		want := func(count int, when string) {
			t.Helper()
			if synctest.Wait(); len(turns) != count {
				t.Fatalf("%s, %d guests wake", when, len(turns))
			}
		}
		s.waking.hold()
		var last *Live
		for range cap(turns) {
			l := &Live{service: s, needed: make(chan struct{})}
			go func() { turns <- l.awaitTurn() }()
			want(0, "before the reply")
			last = l
		}
		close(last.needed)
		want(1, "once one is called")
		(<-turns)()
		s.waking.release()
		want(1, "after the reply")
		(<-turns)()
		want(1, "after the first has woken")
		time.Sleep(turnLimit)
		want(2, "beside one that hangs")
		(<-turns)()
		(<-turns)()
	})
}
