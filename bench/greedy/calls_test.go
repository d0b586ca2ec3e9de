package greedy

import (
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/broker"
)

func TestNoRPCIsLeftOut(t *testing.T) {
	if missing := rpcsLeftOut(calls); missing != nil {
		t.Errorf("the greedy tenant never calls %q: add the costliest use of each to calls", missing)
	}
	withoutRun := slices.DeleteFunc(slices.Clone(calls), func(c call) bool { return c.route == work+"Run" })
	if missing := rpcsLeftOut(withoutRun); !slices.Contains(missing, work+"Run") {
		t.Errorf("with Run left out, it finds %q", missing)
	}
}

// Routes have no descriptors, so they are read from the source.
func TestNoRouteIsLeftOut(t *testing.T) {
	pattern := regexp.MustCompile(`"((?:GET|PUT|POST|PATCH|DELETE) /[^" ]*)"`)
	e2bMethod := regexp.MustCompile(`(?m)^\t\t"(\w+)": +(?:unary|streamed|connect\.New)`)
	source, routes, methods := os.DirFS("../.."), 0, 0
	check := func(file string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(file, ".go") || strings.HasSuffix(file, "_test.go") || strings.HasPrefix(file, "lease/signoff/") {
			return err
		}
		text, err := fs.ReadFile(source, file)
		for _, match := range pattern.FindAllStringSubmatch(string(text), -1) {
			if routes++; !reaches(match[1]) {
				t.Errorf("the greedy tenant never calls %q, of %s", match[1], file)
			}
		}
		for _, match := range e2bMethod.FindAllStringSubmatch(string(text), -1) {
			if methods++; !slices.ContainsFunc(calls, func(c call) bool { return c.route == e2bProcess+match[1] || c.route == e2bFiles+match[1] }) {
				t.Errorf("the greedy tenant never calls E2B's %s, of %s", match[1], file)
			}
		}
		return err
	}
	for _, folder := range []string{"lease", "cmd"} {
		if err := fs.WalkDir(source, folder, check); err != nil {
			t.Fatal(err)
		}
	}
	if routes < 30 || methods < 15 || reaches("GET /no/such/route") {
		t.Errorf("it found only %d routes and %d of E2B's methods, or takes any route for called", routes, methods)
	}
}

func reaches(pattern string) bool {
	mux := http.NewServeMux()
	mux.Handle(pattern, http.NotFoundHandler())
	return slices.ContainsFunc(calls, func(c call) bool {
		method, path, _ := strings.Cut(c.route, " ")
		if rest, ok := strings.CutPrefix(path, strings.TrimSuffix(broker.PathPrefix, "/")); ok {
			path = rest
		}
		_, matched := mux.Handler(httptest.NewRequest(method, path, nil))
		return matched != ""
	})
}

func TestAReportNamesWhatWasNeverMadeOrNeverAccepted(t *testing.T) {
	r := Report{Calls: map[string]Count{}, Manners: map[string]Count{}}
	for _, c := range calls {
		r.Calls[c.name()] = Count{Made: 1, Accepted: 1}
	}
	for _, m := range manners {
		r.Manners[string(m)] = Count{Made: 1}
	}
	r.Calls["OperatorService/ListAudit"] = Count{Made: 1}
	if gaps := r.Gaps(); gaps != nil {
		t.Errorf("a whole run has the gaps %q", gaps)
	}
	r.Calls["WorkService/Exec"] = Count{Made: 1}
	delete(r.Calls, "OperatorService/ListAudit")
	delete(r.Manners, string(unread))
	if gaps := r.Gaps(); len(gaps) != 3 {
		t.Errorf("want three gaps: %q", gaps)
	}
}
