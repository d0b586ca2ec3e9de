package policy_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/broker/policy"
)

func TestARequestForMoreIsRefusedAndSaysWhat(t *testing.T) {
	p := mustNew(t, policy.Rule{Host: "api.a.com", Methods: []string{"GET"}, Paths: []string{"/v1"}, MaxUpload: 100}, policy.Rule{Host: "b.com"})
	for want, rule := range map[string]policy.Rule{
		"c.com is not allowed":   {Host: "c.com"},
		"*.a.com is not allowed": {Host: "*.a.com"},
		"on port 22":             {Host: "b.com", Ports: []uint16{22, 443}},
		"does not allow POST":    {Host: "api.a.com", Methods: []string{"GET", "POST"}},
		"all of /":               {Host: "api.a.com", Paths: []string{"/"}},
		"all of /v2":             {Host: "api.a.com", Paths: []string{"/v1/../v2"}},
		"101 bytes":              {Host: "api.a.com", MaxUpload: 101},
		"only the operator":      {Host: "b.com", Address: "127.0.0.1"},
	} {
		if _, err := p.Narrow(rules{rule}); !errors.Is(err, policy.ErrWider) || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func TestNarrowingKeepsPinsLimitsAndExceptions(t *testing.T) {
	p := mustNew(t, policy.Rule{Host: "*.a.com", Address: "10.0.0.1", MaxUpload: 100},
		policy.Rule{Host: "read.a.com", Methods: []string{"GET"}}, policy.Rule{Host: "b.com"})
	narrow, err := p.Narrow(rules{{Host: "*.a.com", Methods: []string{"POST"}}, {Host: "x.a.com"}})
	if err != nil {
		t.Fatal(err)
	}
	if narrow.For("read.a.com") != nil || narrow.For("b.com") != nil {
		t.Errorf("too much is left: %+v", narrow.Rules())
	}
	if x := narrow.For("x.a.com")[0]; x.Address != "10.0.0.1" || x.MaxUpload != 100 || x.Meter != narrow.For("y.a.com")[0].Meter {
		t.Errorf("x.a.com lost its pin or has an allowance of its own: %+v", x)
	}
}

func some[T any](r *rand.Rand, from ...T) []T {
	if r.IntN(2) == 0 {
		return nil
	}
	return slices.DeleteFunc(from, func(T) bool { return r.IntN(2) == 0 })
}

func randomRules(r *rand.Rand, pinned bool) rules {
	patterns := []string{"*.a.com", "*.a.com", "x.a.com", "*.x.a.com", "y.x.a.com", "b.com"}
	list := make(rules, 1+r.IntN(4))
	for i := range list {
		list[i] = policy.Rule{Host: patterns[r.IntN(len(patterns))], Deny: r.IntN(8) == 0}
		if list[i].Deny {
			continue
		}
		list[i].Ports, list[i].Methods = some[uint16](r, 80, 443), some(r, "GET", "POST")
		list[i].Paths, list[i].MaxUpload = some(r, "/p", "/p/q", "/r"), int64(r.IntN(3)*r.IntN(2)*10)
		if r.IntN(10) == 0 || pinned && r.IntN(3) == 0 {
			list[i].Address = "10.0.0.1"
		}
	}
	return list
}

func TestNoSeriesOfNarrowingsAllowsAnythingNew(t *testing.T) {
	r := rand.New(rand.NewPCG(7, 7))
	allowed := 0
	for range 4000 {
		wide, err := policy.New(randomRules(r, true))
		for attempt := 0; err == nil && attempt < 6; attempt++ {
			asked := randomRules(r, false)
			narrow, refused := wide.Narrow(asked)
			if refused != nil {
				continue
			}
			allowed += checkWithin(t, narrow, wide, asked)
			if again, err := policy.New(narrow.Rules()); err != nil || again.Version() != narrow.Version() {
				t.Fatalf("%+v does not read back: %v", narrow.Rules(), err)
			}
			wide = narrow
		}
	}
	if allowed < 10_000 {
		t.Errorf("only %d allowed requests were compared", allowed)
	}
}

func checkWithin(t *testing.T, narrow, wide policy.Policy, asked rules) (allowed int) {
	for _, host := range []string{"a.com", "w.a.com", "x.a.com", "y.x.a.com", "z.x.a.com", "b.com"} {
		for _, port := range []uint16{22, 80, 443} {
			for _, method := range []string{"GET", "POST", "PUT"} {
				for _, path := range []string{"/", "/p", "/p/q/z", "/r"} {
					now, _, ok := narrow.For(host).OnPort(port).WithMethod(method).ForPath(path)
					if !ok {
						continue
					}
					allowed++
					before, _, was := wide.For(host).OnPort(port).WithMethod(method).ForPath(path)
					wanted := slices.ContainsFunc(asked, func(r policy.Rule) bool { return !r.Deny && policy.Covers(r.Host, host) })
					if !was || !wanted || now.Address != before.Address || before.MaxUpload > 0 && (now.MaxUpload == 0 || now.MaxUpload > before.MaxUpload) {
						t.Fatalf("%s %s:%d%s\nwide   %+v\nasked  %+v\nnarrow %+v", method, host, port, path, wide.Rules(), asked, narrow.Rules())
					}
				}
			}
		}
	}
	return allowed
}
