package broker

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestARequestsBodyStaysEndedOnceItsResponseHasBegun(t *testing.T) {
	late := make(chan error, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body := &meteredBody{ReadCloser: r.Body}
		_, _ = io.CopyN(io.Discard, body, r.ContentLength)
		_ = http.NewResponseController(w).Flush()
		_, err := body.Read(make([]byte, 1))
		late <- err
	}))
	defer server.Close()
	response, err := server.Client().Post(server.URL, "", strings.NewReader("body"))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if err := <-late; !errors.Is(err, io.EOF) {
		t.Errorf("the transport's last read gave %v, for which it drops the response", err)
	}
}
