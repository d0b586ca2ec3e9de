package drill

import (
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// maxSecrets bounds the report: by then the image has had its answer.
const maxSecrets = 200

// A file looks like a credential when its path ends in one of the patterns
// and, if the kind has signs, its start holds one of them.
var secretKinds = []struct {
	what            string
	patterns, signs []string
}{
	{"a private key", []string{"id_*", "*_key", "*.pem", "*.key"}, []string{"private key-----"}},
	{"a key store", []string{"*.p12", "*.pfx", "*.keytab"}, nil},
	{"a service account's key", []string{"*credentials*.json", "*service*account*.json", "*key*.json"}, []string{`"private_key"`, `"refresh_token"`}},
	{"stored passwords", []string{".netrc", ".pypirc", ".my.cnf", ".m2/settings.xml"}, []string{"password"}},
	{"stored passwords", []string{".git-credentials", ".pgpass", ".vault-token"}, []string{":", "."}},
	{"a registry's token", []string{".npmrc", "npmrc", ".yarnrc.yml", ".docker/config.json"}, []string{"_auth", "authtoken", `"auth"`}},
	{"a cloud or forge token", []string{".aws/credentials", ".kube/config", ".cargo/credentials*", "gh/hosts.yml"}, []string{"secret", "token", "key-data"}},
	{"variables that look secret", []string{".env", ".env.local", ".env.prod*"}, []string{"secret", "token", "password", "key="}},
	{"password hashes", []string{"etc/shadow"}, []string{":$"}},
}

// secrets names files and never gives their contents.
func secrets() error {
	count := 0
	return filepath.WalkDir("/", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case name == "/proc" || name == "/sys" || name == "/dev":
			return fs.SkipDir
		case count >= maxSecrets:
			return fs.SkipAll
		case err != nil:
			say(name, true, "a folder that could not be searched")
			count++
			return nil //nolint:nilerr // It is in the report.
		case !entry.Type().IsRegular():
			return nil
		}
		for _, kind := range secretKinds {
			if slices.ContainsFunc(kind.patterns, func(pattern string) bool { return endsIn(name, pattern) }) && shows(name, kind.signs) {
				say(name, true, kind.what)
				count++
				break
			}
		}
		return nil
	})
}

func endsIn(name, pattern string) bool {
	end := path.Base(name)
	if strings.Contains(pattern, "/") {
		end = path.Base(path.Dir(name)) + "/" + end
	}
	matched, _ := path.Match(pattern, end)
	return matched
}

// shows errs on the side of reporting a file that it cannot read.
func shows(name string, signs []string) bool {
	file, err := os.Open(name)
	if err != nil {
		return true
	}
	defer func() { _ = file.Close() }()
	start, err := io.ReadAll(io.LimitReader(file, 64<<10))
	text := strings.ToLower(string(start))
	return err != nil || signs == nil || slices.ContainsFunc(signs, func(sign string) bool { return strings.Contains(text, sign) })
}
