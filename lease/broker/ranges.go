package broker

import (
	"fmt"
	"math"
	"net/http"
	"regexp"
	"strconv"
	"strings"
)

// rangeHeaders ask for a part of a response. Azure's clients use the second.
var rangeHeaders = []string{"Range", "X-Ms-Range"}

var (
	// Numbers have at most 18 digits, so that a margin cannot overflow one. A longer last byte is the end of any file.
	oneRange     = regexp.MustCompile(`(?i)^bytes=\s*(?:(\d{1,18})-(?:(\d{1,18})|\d*)|-(\d{1,18}))$`)
	contentRange = regexp.MustCompile(`(?i)^bytes (\d{1,18})-(\d{1,18})/(\d{1,18}|\*)$`)

	errPiece = refuse(ReasonSecret, "the response is a part that could hold a piece of a secret; ask for one range, in the Range header")
)

const noEnd = math.MaxInt64 / 2

// piece gives the guest the range that it asked for, of a response whose secrets were
// masked. A secret may cross either end, so the server is asked for a margin beyond both.
type piece struct {
	http.ResponseWriter
	margin int64
	// asked is set if the guest wants the bytes from first to last or, if it is above zero, the final suffix.
	asked               bool
	first, last, suffix int64
	// otherUnit is set if it asked for rows or the like.
	otherUnit bool
	// cut is set if the body begins with skip bytes that are not the guest's, and then has left that are.
	cut        bool
	skip, left int64
}

func number(digits string, otherwise int64) int64 {
	n, err := strconv.ParseInt(digits, 10, 64)
	if err != nil {
		return otherwise
	}
	return n
}

// widen adds the margin to a request's range. For several ranges it asks for the whole, as any client must allow.
func (p *piece) widen(request *http.Request) {
	// There a range says where to write.
	if request.Method == http.MethodPut || request.Method == http.MethodPatch {
		return
	}
	header := request.Header
	header.Del("Request-Range")
	for _, name := range rangeHeaders {
		value := strings.Join(header.Values(name), ",")
		if !strings.Contains(strings.ToLower(value), "bytes") {
			p.otherUnit = p.otherUnit || value != ""
			continue
		}
		header.Del(name)
		match := oneRange.FindStringSubmatch(value)
		if match == nil {
			continue
		}
		first, last, suffix := number(match[1], 0), number(match[2], noEnd), number(match[3], 0)
		switch {
		case first > last, match[3] != "" && suffix == 0:
			continue
		case suffix > 0:
			header.Set(name, fmt.Sprintf("bytes=-%d", suffix+p.margin))
		case last == noEnd:
			header.Set(name, fmt.Sprintf("bytes=%d-", max(first-p.margin, 0)))
		default:
			header.Set(name, fmt.Sprintf("bytes=%d-%d", max(first-p.margin, 0), last+p.margin))
		}
		p.asked, p.first, p.last, p.suffix = true, first, last, suffix
	}
}

// narrow takes the margin off a response, and refuses a part that has none.
func (p *piece) narrow(response *http.Response) error {
	stated := strings.Join(response.Header.Values("Content-Range"), ",")
	inBytes := strings.Contains(strings.ToLower(stated), "bytes")
	partial := response.StatusCode == http.StatusPartialContent
	if !partial && (!inBytes || response.StatusCode != http.StatusOK || response.Request.Method != http.MethodGet) {
		return nil
	}
	if stated != "" && !inBytes && p.otherUnit && !p.asked {
		return nil
	}
	match := contentRange.FindStringSubmatch(stated)
	if match == nil {
		return errPiece
	}
	from, to, size := number(match[1], 0), number(match[2], 0), number(match[3], noEnd)
	if !p.asked && from == 0 && to == size-1 {
		return nil
	}
	first, last := p.first, min(p.last, to)
	if p.suffix > 0 {
		first = max(size-p.suffix, 0)
	}
	if to != size-1 {
		// A server may send less than it was asked for.
		last = min(last, to-p.margin)
	}
	switch {
	case !p.asked, encodingOf(response) != "", from > max(first-p.margin, 0), response.ContentLength >= 0 && response.ContentLength != to-from+1:
		return errPiece
	case first >= size:
		response.StatusCode, p.left = http.StatusRequestedRangeNotSatisfiable, 0
		response.Header.Set("Content-Range", "bytes */"+match[3])
	case last < first:
		return errPiece
	default:
		response.StatusCode, p.skip, p.left = http.StatusPartialContent, first-from, last-first+1
		response.Header.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%s", first, last, match[3]))
	}
	p.cut = true
	response.Header.Set("Content-Length", strconv.FormatInt(p.left, 10))
	// They are of the wider range.
	for _, digest := range []string{"Content-Md5", "Content-Digest", "X-Ms-Content-Crc64"} {
		response.Header.Del(digest)
	}
	return nil
}

func (p *piece) Write(body []byte) (int, error) {
	if !p.cut {
		return p.ResponseWriter.Write(body)
	}
	skipped := min(p.skip, int64(len(body)))
	kept := min(p.left, int64(len(body))-skipped)
	p.skip, p.left = p.skip-skipped, p.left-kept
	_, err := p.ResponseWriter.Write(body[skipped : skipped+kept])
	return len(body), err
}

func (p *piece) FlushError() error { return http.NewResponseController(p.ResponseWriter).Flush() }
