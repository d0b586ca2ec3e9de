package broker_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"
)

const (
	pieceSecret = "QWERTYUIOPASDFGHJKLZXCVNM"
	pageStart   = "a page that begins well before the secret, and has "
	pageEnd     = " in it, and goes on for a good while after the secret."
)

// servePieces serves any range of a page that repeats the secret.
func servePieces(w http.ResponseWriter, request *http.Request) {
	page := []byte(pageStart + strings.TrimPrefix(request.Header.Get("Authorization"), "Bearer ") + pageEnd)
	for _, alias := range []string{request.Header.Get("Request-Range"), request.Header.Get("X-Ms-Range"), request.URL.Query().Get("range")} {
		if alias != "" {
			request.Header.Set("Range", alias)
		}
	}
	switch request.URL.Path {
	case "/lenient":
		request.Header.Set("Range", strings.Replace(request.Header.Get("Range"), "octets", "bytes", 1))
	case "/capped":
		var first int
		_, _ = fmt.Sscanf(request.Header.Get("Range"), "bytes=%d-", &first)
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", first, first+len(pageStart)+9))
	case "/gzip":
		var packed bytes.Buffer
		stored, _ := gzip.NewWriterLevel(&packed, gzip.NoCompression)
		_, _ = stored.Write(page)
		_ = stored.Close()
		page = packed.Bytes()
		w.Header().Set("Content-Encoding", "gzip")
	case "/rows":
		w.Header().Set("Content-Range", request.Header.Get("Range")+"/100")
		w.WriteHeader(http.StatusPartialContent)
		fmt.Fprint(w, "rows")
		return
	case "/write":
		fmt.Fprint(w, request.Header.Get("X-Ms-Range"))
		return
	case "/charset":
		fmt.Fprint(w, "charset:", request.Header.Get("Accept-Charset"), ".")
		return
	case "/trailer":
		w.Header().Set("Trailer", pieceSecret)
		_ = http.NewResponseController(w).Flush()
		return
	}
	w.Header().Set("ETag", `"v1"`)
	http.ServeContent(w, request, "page.txt", time.Time{}, bytes.NewReader(page))
}

func TestASecretNeverComesBackInPieces(t *testing.T) {
	r := newRig(t)
	r.operatorsSecret(pieceSecret, servePieces)
	client := r.client()
	get := func(method, path string, headers ...string) (*http.Response, string) {
		t.Helper()
		request, err := http.NewRequestWithContext(t.Context(), method, "http://api.test"+path, nil)
		r.must(err)
		for i := 0; i < len(headers); i += 2 {
			request.Header.Set(headers[i], headers[i+1])
		}
		response, err := client.Do(request)
		r.must(err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err != nil {
			t.Errorf("%s %q: %v", path, headers, err)
		}
		return response, string(body)
	}
	whole := pageStart + strings.Repeat("*", len(pieceSecret)) + pageEnd
	size, middle := len(whole), len(pageStart)+10
	from := fmt.Sprintf("bytes=%d-", middle)

	// Each range is that part of the whole page, masked.
	for asked, want := range map[string][2]int{
		fmt.Sprintf("0-%d", middle-1): {0, middle}, fmt.Sprintf("%d-", middle): {middle, size}, fmt.Sprintf("-%d", size-middle): {middle, size},
		fmt.Sprintf("%d-%[1]d", middle): {middle, middle + 1}, "0-": {0, size}, "3-9999": {3, size}, "-9999": {0, size}, "-1": {size - 1, size},
		"3-9223372036854775807": {3, size},
	} {
		for _, header := range []string{"Range", "X-Ms-Range"} {
			response, body := get("GET", "/", header, "bytes="+asked, "If-Range", `"v1"`) //nolint:bodyclose // get has.
			if got := response.Header.Get("Content-Range"); response.StatusCode != http.StatusPartialContent ||
				body != whole[want[0]:want[1]] || got != fmt.Sprintf("bytes %d-%d/%d", want[0], want[1]-1, size) {
				t.Errorf("%s %s: %s, %s, %q", header, asked, response.Status, got, body)
			}
		}
	}
	const withheld = "(secret_withheld)\n"
	for _, c := range []struct {
		path    string
		headers []string
		status  int
		end     string
	}{
		{"/", []string{"Range", from, "If-Range", `"v0"`}, 200, whole},
		{"/", []string{"Range", fmt.Sprintf("bytes=0-%d,%d-", middle-1, middle)}, 200, whole},
		{"/", []string{"Request-Range", from}, 200, whole},
		{"/", []string{"Range", fmt.Sprintf("bytes=%d-", size)}, 416, ""},
		{"/?range=" + from, nil, 403, withheld},
		{"/?range=" + from, []string{"Range", from}, 403, withheld},
		{fmt.Sprintf("/?range=bytes=0-%d,%d-", middle-1, middle), nil, 403, withheld},
		{"/lenient", []string{"Range", fmt.Sprintf("octets=%d-", middle)}, 403, withheld},
		{"/gzip", []string{"Range", from}, 403, withheld},
		{"/capped", []string{"Range", "bytes=0-"}, 206, whole[:middle-len(pieceSecret)]},
		{"/rows", []string{"Range", "0-9"}, 206, "rows"},
		{"/charset", []string{"Accept-Charset", "utf-16"}, 200, "charset:."},
	} {
		response, body := get("GET", c.path, c.headers...) //nolint:bodyclose // get has.
		if response.StatusCode != c.status || !strings.HasSuffix(body, c.end) || c.status != 403 && strings.ContainsAny(body, pieceSecret) {
			t.Errorf("%s %q: %s, %q", c.path, c.headers, response.Status, body)
		}
	}
	r.expect(client, "PUT", "http://api.test/write", nil, 200, "bytes=512-1023", "X-Ms-Range", "bytes=512-1023")
	if response, _ := get("HEAD", "/", "Range", from); response.Header.Get("Content-Length") != strconv.Itoa(size-middle) { //nolint:bodyclose // get has.
		t.Errorf("HEAD: %v", response.Header)
	}
	if response, _ := get("GET", "/trailer"); strings.Contains(strings.ToUpper(fmt.Sprint(response.Header, response.Trailer)), pieceSecret) { //nolint:bodyclose // get has.
		t.Errorf("the name of a trailer: %v", response.Trailer)
	}
}

func TestAResponseThatIsCutShortGivesNoStartOfASecret(t *testing.T) {
	r := newRig(t)
	secret := strings.Repeat(pieceSecret, 400)
	r.operatorsSecret(secret, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(len(secret)))
		fmt.Fprint(w, secret[:len(secret)-1])
	})
	conn := r.tunnel("api.test:80")
	fmt.Fprint(conn, "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
	if answer, _ := io.ReadAll(conn); strings.Contains(string(answer), pieceSecret) {
		t.Errorf("%.200q", answer)
	}
}
