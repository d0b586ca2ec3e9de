package signoff

import (
	"context"
	"regexp"
	"strings"

	"github.com/warmpool/warmpool/pool/guest/drill"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// baked finds what every tenant of the template could read. It never gives a value.
func (s *session) baked(ctx context.Context) ([]Baked, error) {
	found := bakedVariables(s.configured.Cell.Env)
	err := s.withLease(ctx, func(l *lease) error {
		files, err := l.drill(ctx, drill.Secrets)
		for _, file := range files {
			found = append(found, Baked{Kind: "file", Name: file.Name, Why: file.Detail})
		}
		return err
	})
	return found, err
}

func bakedVariables(env []string) []Baked {
	var (
		secretName = regexp.MustCompile(`(?i)(^|_)(secret|token|pass|passphrase|credentials?|auth|pat|(api|access|private|license)?key)(_|$)|passw(or)?d`)
		// These name where a secret is, or hold a public fingerprint as language images' GPG_KEY does.
		harmlessName = regexp.MustCompile(`(?i)_(file|path|dir|sock|url|endpoint)$|(^|_)(gpg|pgp|public)_key$`)
		secretValue  = regexp.MustCompile(`://[^/@\s]*:[^/@\s]+@|PRIVATE KEY-----|^(gh[opsu]_|github_pat_|glpat-|xox[abp]-|sk-|AKIA|pypi-|npm_|hf_)[\w-]{16,}`)
	)
	found := []Baked{}
	for _, variable := range env {
		switch name, value, _ := strings.Cut(variable, "="); {
		case secretValue.MatchString(value):
			found = append(found, Baked{"variable", wire.Printable(name), "its value has the form of a credential"})
		case value != "" && secretName.MatchString(name) && !harmlessName.MatchString(name):
			found = append(found, Baked{"variable", wire.Printable(name), "its name suggests a credential"})
		}
	}
	return found
}
