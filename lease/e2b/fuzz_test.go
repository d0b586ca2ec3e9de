package e2b

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
)

func FuzzARestrictionIsNeverDropped(f *testing.F) {
	f.Add(`{"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"]}`)
	f.Add(`{"allowOut": ["::/0"], "allow_internet_access": false}`)
	f.Add(`{"allowOut": ["::/0"], "denyOut": ["0.0.0.0/0"]}`)
	f.Add(`{"denyOut": ["a.test"], "rules": {}}`)
	f.Fuzz(func(t *testing.T, body string) {
		var asked network
		if json.Unmarshal([]byte(body), &asked) != nil {
			return
		}
		policy, err := asked.policy()
		if err == nil && policy == nil && (len(asked.DenyOut) > 0 || asked.Internet != nil && !*asked.Internet) {
			t.Error("the template's policy is left as it is")
		}
		for _, rule := range policy.GetAllow() {
			if !slices.Contains(asked.AllowOut, rule.GetHost()) || everything(rule.GetHost()) {
				t.Errorf("it allows %v", rule)
			}
		}
	})
}

func FuzzAnUploadToOnePathWritesNoOther(f *testing.F) {
	const part = "--B\r\nContent-Disposition: form-data; name=file; filename=\"../b%22\"\r\n\r\ntext\r\n"
	f.Add("multipart/form-data; boundary=B", "", part+part+"--B--\r\n")
	f.Add("multipart/form-data; boundary=B", "", part)
	f.Add("text/plain", "gzip", "\x1f\x8b")
	f.Fuzz(func(t *testing.T, kind, encoding, body string) {
		r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/files?path=a", strings.NewReader(body))
		r.Header = http.Header{"Content-Type": {kind}, "Content-Encoding": {encoding}}
		var names []string
		err := eachFile(r, func(name string, _ io.Reader) error {
			names = append(names, name)
			return nil
		})
		if len(names) > 1 || len(names) == 1 && names[0] != "a" || err != nil && api.ReasonOf(err) != api.ReasonInvalid {
			t.Errorf("it wrote %q, %v", names, err)
		}
	})
}

func FuzzLabelsAreReadAsTheSDKsSpellThem(f *testing.F) {
	f.Add("a b+c", "100% & =;")
	f.Fuzz(func(t *testing.T, name, value string) {
		labels, err := labelsOf(url.Values{url.PathEscape(name): {url.PathEscape(value)}}.Encode())
		if got, ok := labels[name]; !ok || got != value || len(labels) != 1 {
			t.Errorf("it read %q, %v", labels, err)
		}
	})
}
