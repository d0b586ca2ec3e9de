package config

import (
	"strings"
	"testing"
	"unicode"
)

func FuzzAFileIsRefusedInOneLineOrPrintedAsItWasRead(f *testing.F) {
	for _, text := range []string{
		"listen: 7420\nrecords: {max_size: 2g}\noutputs: s3://b/p\nowners: {memory: ops}\nhost: {cpus: 2}\n",
		"x-a: &a {cpus: 2, warm: {min: 1}}\ntemplates: {a: {<<: *a, reset: env}, b: *a}\n",
		inTemplate("env: {A: b}", "setup: make", "warmup: [a, b]", "lease: {ttl: 1m, retention: 2d}", "audiences: a"),
		inTemplate(`egress: [a.test, {host: "*.b.test", ports: 8443, methods: get, paths: /x, max_upload: 1k}]`),
		"\xff\xfel\x00:\x00", "templates:\n\ta: b", `templates: {"a\nb": {cpus: x}}`, `owners: {"\e": ""}`,
	} {
		f.Add(text)
	}
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, text string) {
		file := write(t, dir, "pool.yaml", text)
		c, err := Load(file)
		if err != nil {
			if !strings.HasPrefix(err.Error(), file) || strings.ContainsFunc(err.Error(), unicode.IsControl) {
				t.Errorf("not one line that names the file: %q", err)
			}
			return
		}
		first := printed(t, c)
		if c, err = Load(write(t, dir, "pool.yaml", first)); err != nil {
			t.Fatalf("%v, in\n%s", err, first)
		}
		if second := printed(t, c); second != first {
			t.Errorf("%s\nreads back as\n%s", first, second)
		}
	})
}
