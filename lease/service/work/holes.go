package work

import (
	"io"
	"net/http"
	"strings"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest"
)

// decoded gives a request's body, with zeros for the holes that it may state.
func decoded(r *http.Request) io.Reader {
	if r.Header.Get("Content-Encoding") != api.HolesEncoding {
		return r.Body
	}
	return &api.HoleReader{Body: r.Body}
}

func hasHoles(content io.Reader) bool {
	_, stated := content.(*api.HoleReader)
	return stated
}

// sendContent fills an upload's current file. Zeros become holes only if the sender spoke of holes: a swap file must have none.
func sendContent(upload *guest.Upload, content io.Reader, holes bool) error {
	if holes {
		return upload.ReadSparse(source{content})
	}
	_, err := upload.ReadFrom(source{content})
	return err
}

// encoded answers with what write writes, stating its holes to a caller that accepts that.
func (x *exchange) encoded(write func(io.Writer) error) error {
	if !strings.Contains(x.Header.Get("Accept-Encoding"), api.HolesEncoding) {
		return write(x)
	}
	x.w.Header().Set("Content-Encoding", api.HolesEncoding)
	body := &api.HoleWriter{Body: x}
	err := write(body)
	if err == nil {
		err = body.Flush()
	}
	if !x.replying {
		x.w.Header().Del("Content-Encoding")
	}
	return err
}
