package image

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// pathLike matches what is meant as a path even when nothing is there.
var pathLike = regexp.MustCompile(`^[/.]|[#\\]|^[^:]*(/|\.(tar|tgz|txz|gz|zst|xz|bz2|lz4))$`)

// localSource returns the file or folder that ref names and the name after its '#', or no path if
// ref is a registry's. Where a slip could fetch a stranger's image in place of a folder, or the
// reverse, it asks for a spelling that can mean only one.
func localSource(ref string) (path, pick string, err error) {
	if rest, ok := strings.CutPrefix(ref, "~/"); ok {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", "", err
		}
		ref = filepath.Join(home, rest)
	}
	path = ref
	if at := strings.LastIndexByte(ref, '#'); at > 0 && !exists(ref) {
		path, pick = ref[:at], ref[at+1:]
	}
	_, err = os.Stat(path)
	switch folder, _, nested := strings.Cut(ref, "/"); {
	case pathLike.MatchString(ref) && errors.Is(err, fs.ErrNotExist):
		absolute, _ := filepath.Abs(path)
		return "", "", fmt.Errorf("there is no file or folder %s", absolute)
	case pathLike.MatchString(ref):
		return path, pick, err
	case err == nil && !nested && !holdsImage(func(name string) bool { return exists(filepath.Join(path, name)) }):
		return "", "", fmt.Errorf("ambiguous: write ./%s for what is in this folder, or %[1]s:latest for the registry's image", ref)
	case err == nil:
		return path, pick, nil
	case nested && exists(folder) && !strings.Contains(ref, ":"):
		return "", "", fmt.Errorf("the folder %s has no such entry; for the registry's image write %s:latest", folder, ref)
	}
	return "", "", nil
}

// holdsImage tells whether a folder, whose entries has reports, looks like a root or an image archive.
func holdsImage(has func(name string) bool) bool {
	return has(layoutMarker) || has(savedManifest) && has("repositories") || holdsRoot(has)
}

func holdsRoot(has func(name string) bool) bool { return has("etc") && (has("bin") || has("usr")) }

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
