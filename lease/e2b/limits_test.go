package e2b

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
)

// manyTokens also returns a link that the last of them signed.
func manyTokens(count int) (tokens []service.Token, right link) {
	for i := range count {
		tokens = append(tokens, service.Token{Text: fmt.Appendf(nil, "wpl_%090d", i)})
	}
	sum := sha256.Sum256([]byte("a:read::" + string(tokens[count-1].Text)))
	return tokens, link{sum: sum[:], before: []byte("a:read::")}
}

func TestRightLinksPassAHundredWrongOnesASecondAmongThousandsOfLeases(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSearches()
		tokens, right := manyTokens(5000)
		var calls sync.WaitGroup
		for i := range 200 {
			calls.Go(func() { _, _ = s.run(t.Context(), "proxy:1", link{}, tokens) })
			if i%20 == 0 {
				if token, err := s.run(t.Context(), "proxy:2", right, tokens); token == nil {
					t.Errorf("a right link gave %v", err)
				}
			}
			time.Sleep(time.Second / 100)
		}
		calls.Wait()
	})
}

func TestAFloodOfWrongLinksGetsBoundedWorkAndSparesOtherAddresses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSearches()
		// A slower node, so that the test hashes less.
		const perSecond = 10_000
		s.hashes.SetLimit(perSecond)
		s.hashes.SetBurst(perSecond / 10)
		tokens, right := manyTokens(2000)
		var calls sync.WaitGroup
		var checked atomic.Int64
		for range 1000 {
			calls.Go(func() {
				if _, err := s.run(t.Context(), "a:1", link{}, tokens); api.ReasonOf(err) != api.ReasonRateLimited {
					checked.Add(1)
				}
			})
		}
		synctest.Wait()
		if token, err := s.run(t.Context(), "b:1", right, tokens); token == nil {
			t.Errorf("another address's right link gave %v", err)
		}
		calls.Wait()
		if hashes := checked.Load() * int64(len(tokens)); hashes == 0 || hashes > perSecond*int64(searchWait/time.Second+1) {
			t.Errorf("the flood cost %d hashes", hashes)
		}
	})
}

func TestAnUploadHoldsABoundedNumberOfFiles(t *testing.T) {
	const part = "--B\r\nContent-Disposition: form-data; name=file; filename=a\r\n\r\n\r\n"
	for sent, want := range map[int]api.Reason{maxUploadFiles: "", maxUploadFiles + 1: api.ReasonTooLarge} {
		r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/files", strings.NewReader(strings.Repeat(part, sent)+"--B--\r\n"))
		r.Header.Set("Content-Type", "multipart/form-data; boundary=B")
		files := 0
		err := eachFile(r, func(string, io.Reader) error {
			files++
			return nil
		})
		if files != maxUploadFiles || api.ReasonOf(err) != want {
			t.Errorf("of %d files it wrote %d: %v", sent, files, err)
		}
	}
}
