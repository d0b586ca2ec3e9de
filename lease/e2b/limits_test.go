package e2b

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

func TestAFloodOfWrongLinksIsRefusedUncheckedAndSparesOtherAddresses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := front{wrongLinks: newWrongLinks()}
		flood := func(address string) (checked int) {
			for port := range 2 * wrongPerNode {
				if wrong, err := f.wrongLinks.admit(fmt.Sprint(address, ":", port)); err == nil {
					wrong()
					checked++
				}
			}
			return checked
		}
		if first, second := flood("a"), flood("b"); first != wrongPerAddress || second != wrongPerAddress {
			t.Errorf("%d were checked from one address, and then %d from another", first, second)
		}
		// This front has no service, so it could not search.
		r := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/files?path=a&signature=v1_x", nil)
		r.RemoteAddr = "a:1"
		if err := f.signed("read", download)(httptest.NewRecorder(), r); api.ReasonOf(err) != api.ReasonRateLimited {
			t.Errorf("one more gave %v", err)
		}

		time.Sleep(time.Second)
		checked := 0
		for _, address := range "abcdefghijklmnop" {
			checked += flood(string(address))
		}
		if checked != wrongPerNode {
			t.Errorf("a second later, %d were checked from many addresses", checked)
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
