package clients

import (
	"archive/tar"
	"archive/zip"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/http/cgi"
	"os/exec"
	"path/filepath"
	"testing"
)

// site is a Python index, an npm registry, a git host and a file server in one.
func site(t *testing.T) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/hello", func(w http.ResponseWriter, r *http.Request) {
		n, _ := io.Copy(io.Discard, r.Body)
		fmt.Fprintf(w, "hello %d\n", n)
	})
	mux.HandleFunc("/simple/greet/", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		fmt.Fprint(w, `<a href="https://files.test/greet-1.0-py3-none-any.whl">greet-1.0-py3-none-any.whl</a>`)
	})
	mux.HandleFunc("/greet-1.0-py3-none-any.whl", func(w http.ResponseWriter, _ *http.Request) {
		wheel := zip.NewWriter(w)
		defer wheel.Close()
		for name, text := range map[string]string{
			"greet.py": "print('from pip')", "greet-1.0.dist-info/RECORD": "",
			"greet-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n",
			"greet-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		} {
			file, _ := wheel.Create(name)
			fmt.Fprint(file, text)
		}
	})
	mux.HandleFunc("/npm/@team%2fgreet", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"name": "@team/greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
			{"name": "@team/greet", "version": "1.0.0", "dist": {"tarball": "https://%s/npm/greet.tgz"}}}}`, r.Host)
	})
	mux.HandleFunc("/npm/greet.tgz", func(w http.ResponseWriter, _ *http.Request) {
		packed := gzip.NewWriter(w)
		defer packed.Close()
		archive := tar.NewWriter(packed)
		defer archive.Close()
		for name, text := range map[string]string{
			"package/package.json": `{"name": "@team/greet", "version": "1.0.0"}`, "package/index.js": "console.log('from npm')",
		} {
			_ = archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(text))})
			fmt.Fprint(archive, text)
		}
	})

	repositories := t.TempDir()
	git, err := exec.LookPath("git")
	if err == nil {
		err = exec.Command(git, "init", "--bare", "--initial-branch=main", filepath.Join(repositories, "repo.git")).Run()
	}
	if err != nil {
		t.Fatal(err)
	}
	mux.Handle("/git/", &cgi.Handler{
		Path: git, Args: []string{"http-backend"}, Root: "/git",
		Env: []string{"GIT_PROJECT_ROOT=" + repositories, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=lease"},
	})
	return mux
}
