package lease_test

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

func TestALostReplyToAcquireAllocatesOnce(t *testing.T) {
	n, flaky := badNetwork(t, 0)
	n.cut(3, 0, unlimited)
	l := acquire(t, flaky, lease.Request{RunID: t.Name()})
	equal(t, "replies still to lose", n.cuts.Load(), 0)
	var found []string
	for info, err := range client.List(t.Context(), &lease.Filter{RunId: t.Name(), PageSize: 1}) {
		found = append(found, must(info, err).GetId())
	}
	equal(t, "the leases", strings.Join(found, " "), l.ID())
}

func TestALeaseIsRenewedPastItsTTLAndLostWhenTheServiceFallsSilent(t *testing.T) {
	t.Parallel()
	n, flaky := badNetwork(t, 0)
	// A stall of two thirds of the TTL would rightly lose the lease.
	l := acquire(t, flaky, lease.Request{TTL: 15 * time.Second})
	first := l.Info().GetExpiresAt().AsTime()
	eventually(t, "the first expiry has passed", func() bool { return time.Now().After(first) })
	equal(t, "the state", must(l.Get(t.Context())).GetState(), api.StateActive)
	check(l.Err())

	exit, err := l.Exec(t.Context(), lease.Command{Args: sh("echo; sleep 600"), Stdout: writerFunc(func([]byte) error {
		n.silent.Store(true)
		return nil
	})})
	is(t, err, lease.ErrEnded)
	equal(t, "the reason", exit.Reason, lease.LeaseEnded)
	<-l.Done()
	is(t, l.Err(), lease.ErrEnded)
}

func TestEndingALeaseEndsItsWorkAndTellsItsHolders(t *testing.T) {
	t.Parallel()
	// The attached handle hears of the end when it next renews, within a third of the TTL.
	l := acquire(t, client, lease.Request{TTL: 30 * time.Second, Outputs: []string{"/tmp/result"}})
	attached, bare := must(client.Attach(t.Context(), l.ID())), client.Lease(l.ID())
	equal(t, "verdicts before the lease", len(attached.Info().GetVerdicts()), 7)
	shell(t, l, "echo done > /tmp/result")
	conn := listen(t, bare, 7000, "sleep 600")

	exit, err := bare.Exec(t.Context(), lease.Command{
		Args: sh("echo; sleep 600"), Stdout: writerFunc(func([]byte) error { return l.Release(t.Context()) }),
	})
	is(t, err, lease.ErrEnded)
	if exit.Reason != lease.LeaseEnded || exit.Code != 125 || !strings.Contains(exit.Message, "released") {
		t.Errorf("the command ended with %+v", exit)
	}
	_, _ = io.ReadAll(conn) // It would never return if the connection outlived the lease.
	<-attached.Done()
	is(t, attached.Err(), lease.ErrEnded)
	is(t, errOf(bare.Run(t.Context(), "true")), lease.ErrEnded)
	is(t, errOf(bare.Files().ReadFile(t.Context(), "/tmp/result")), lease.ErrEnded)
	is(t, errOf(client.Attach(t.Context(), l.ID())), lease.ErrEnded)

	var receipt struct{ Proofs []any }
	check(json.Unmarshal(must(l.Receipt(t.Context())), &receipt))
	equal(t, "proofs in the receipt", len(receipt.Proofs), 7)
	var envelope struct{ Signatures []any }
	check(json.Unmarshal(must(l.SignedReceipt(t.Context())), &envelope))
	equal(t, "signatures", len(envelope.Signatures), 1)
	output := must(l.OpenOutput(t.Context(), 0))
	defer output.Close()
	equal(t, "the output", string(must(io.ReadAll(output))), "done\n")
}

func TestARunningCommandKeepsALeaseFromIdling(t *testing.T) {
	t.Parallel()
	// The guest's waking counts as idle time, and takes seconds on a busy machine.
	l := acquire(t, client, lease.Request{IdleTimeout: 10 * time.Second})
	equal(t, "the end of a long command", must(must(l.Start(t.Context(), lease.Command{Args: sh("sleep 11")})).Wait(t.Context())).OK(), true)
	eventually(t, "the lease idles", func() bool { return must(l.Get(t.Context())).GetEndReason() == api.EndIdle })
}

func TestAFullPoolSaysWhenToRetry(t *testing.T) {
	var err error
	for err == nil {
		var l *lease.Lease
		if l, err = client.Acquire(t.Context(), lease.Request{Wait: lease.NoWait}); err == nil {
			defer l.Close()
		}
	}
	is(t, err, lease.ErrExhausted)
	if refusal, ok := errors.AsType[*lease.Error](err); !ok || refusal.RetryAfter <= 0 {
		t.Errorf("%#v has no hint", err)
	}
}

func TestRefusalsAreTyped(t *testing.T) {
	ctx := t.Context()
	is(t, errOf(client.Acquire(ctx, lease.Request{Template: "absent"})), lease.ErrUnknownTemplate)
	is(t, errOf(client.Acquire(ctx, lease.Request{Env: map[string]string{"A": "\xff"}})), lease.ErrInvalid)
	is(t, errOf(must(lease.New(lease.Config{Key: "wrong"})).Lease("any").Get(ctx)), lease.ErrUnauthenticated)
	is(t, errOf(must(lease.New(lease.Config{Key: "wrong"})).Lease("any").Files().Open(ctx, "/")), lease.ErrUnauthenticated)
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	is(t, errOf(shared.Get(cancelled)), context.Canceled)

	n, flaky := badNetwork(t, 0)
	n.cut(unlimited, 0, 0)
	is(t, errOf(flaky.Lease(shared.ID()).Get(ctx)), lease.ErrUnavailable)
}

func TestOnlyALeasesTenantOrTokenCanWorkInIt(t *testing.T) {
	ctx := t.Context()
	stranger := must(lease.New(lease.Config{Key: svc.Tenant(t).Key})).Lease(shared.ID())
	for _, err := range []error{
		errOf(stranger.Run(ctx, "true")), errOf(stranger.Exec(ctx, lease.Command{Args: sh("true")})),
		errOf(stranger.Processes(ctx, true)), stranger.Process("any").Signal(ctx, "KILL"), errOf(stranger.Dial(ctx, 80)),
		errOf(stranger.Files().Stat(ctx, "/")), errOf(stranger.Files().OpenTar(ctx, "/etc")), stranger.Files().WriteFile(ctx, "/x", nil, 0),
	} {
		is(t, err, lease.ErrNotFound)
	}
	worker := must(lease.New(lease.Config{Key: must(shared.Token(ctx))})).Lease(shared.ID())
	check(worker.Files().WriteFile(ctx, "/tmp/by-token", []byte("hello"), 0))
	equal(t, "the file", shell(t, worker, "cat /tmp/by-token"), "hello")
}

func TestTheAdminKeyGoesOnlyToTheLivingServiceThatWroteIt(t *testing.T) {
	state := t.TempDir()
	t.Setenv("WARMPOOL_URL", "")
	t.Setenv("WARMPOOL_KEY", "")
	t.Setenv("WARMPOOL_STATE_DIR", state)
	is(t, errOf(lease.New(lease.Config{})), lease.ErrNoService)
	check(os.WriteFile(filepath.Join(state, lease.KeyFile), []byte(svc.Key+"\n"), 0o600))
	check(os.WriteFile(filepath.Join(state, lease.URLFile), []byte(svc.URL+"\n"), 0o600))
	is(t, errOf(lease.New(lease.Config{})), lease.ErrNoService)

	announcement := must(os.Open(filepath.Join(state, lease.URLFile)))
	defer announcement.Close()
	check(syscall.Flock(int(announcement.Fd()), syscall.LOCK_EX))
	for _, url := range []string{"", svc.URL + "/", strings.TrimPrefix(svc.URL, "http://")} {
		must(must(lease.New(lease.Config{URL: url})).Lease(shared.ID()).Get(t.Context()))
	}
	is(t, errOf(lease.New(lease.Config{URL: svc.URL + "0"})), lease.ErrUnauthenticated)
	if _, err := lease.New(lease.Config{URL: "ftp://127.0.0.1", Key: "key"}); err == nil {
		t.Error("a URL that is not HTTP was taken")
	}
}
