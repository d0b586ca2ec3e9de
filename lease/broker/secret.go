package broker

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/broker/policy"
)

// The ways in which a secret is added to a request.
const (
	KindBearer = "bearer"
	KindHeader = "header"
	KindBasic  = "basic"
)

const (
	maxSecrets     = 64
	maxSecretValue = 16 << 10
	maxSecretName  = 128
	defaultRefresh = 5 * time.Minute
	// gitUser is the name that GitHub wants beside a token. Other hosts take any.
	gitUser = "x-access-token"
)

// ErrSecret is wrapped by the error for a secret that cannot be understood or used.
var ErrSecret = errors.New("invalid secret")

// Secret is a value that the broker adds to every request for one host. It has
// one source: the operator's File or Command, or the caller's Value.
type Secret struct {
	Name, Host string
	// Kind is KindBearer unless set, or implied by Header or Username.
	Kind, Header, Username string
	// File is read for each request.
	File string
	// Command is a program and its arguments, whose output is kept for Refresh.
	Command []string
	Refresh time.Duration
	// Tenants, if set, are the only ones whose leases get the secret.
	Tenants []string
	Value   string `json:"-"`
}

// String keeps the value out of messages.
func (s Secret) String() string { return s.Name }

// LogValue keeps the value out of logs.
func (s Secret) LogValue() slog.Value { return slog.StringValue(s.Name) }

// Reference names a secret without its value.
type Reference struct {
	Name, Host, Kind string
	// Source is "file", "command" or "caller".
	Source string
}

func (s Secret) reference() Reference {
	source := "caller"
	if s.File != "" {
		source = "file"
	} else if len(s.Command) > 0 {
		source = "command"
	}
	return Reference{Name: s.Name, Host: s.Host, Kind: s.Kind, Source: source}
}

// CheckSecrets reports the first secret that is malformed, or whose host p does not allow.
func CheckSecrets(p policy.Policy, secrets []Secret) error {
	cleaned, err := cleanSecrets(secrets)
	for _, secret := range cleaned {
		if p.For(secret.Host) == nil {
			return fmt.Errorf("%w %q: egress does not allow its host, %s", ErrSecret, secret.Name, secret.Host)
		}
	}
	return err
}

// MergeSecrets returns a lease's secrets: those of the template's that are for
// its tenant, and the caller's, each of whose hosts p must allow.
func MergeSecrets(p policy.Policy, tenant string, template, caller []Secret) ([]Secret, error) {
	size := 0
	for _, secret := range caller {
		size += secret.storedSize(secret.Value)
		if secret.reference().Source != "caller" {
			return nil, fmt.Errorf("%w %.128q: only the operator names a file or a command", ErrSecret, secret.Name)
		}
	}
	if err := CheckSecrets(p, caller); err != nil {
		return nil, err
	}
	if size > account.SecretBytes {
		return nil, errSecretBytes
	}
	return cleanSecrets(slices.DeleteFunc(slices.Concat(template, caller), func(s Secret) bool {
		return len(s.Tenants) > 0 && !slices.Contains(s.Tenants, tenant)
	}))
}

var errSecretBytes = fmt.Errorf("%w: a lease's secrets, with their last %d values, may take %d KiB together", ErrSecret, valuesKept, account.SecretBytes>>10)

// storedSize is what the caller's text takes in a lease's record.
func (s Secret) storedSize(values ...string) int {
	text, _ := json.Marshal(append([]string{s.Header, s.Username}, values...)) //nolint:errchkjson // Strings always encode.
	return len(text)
}

func cleanSecrets(secrets []Secret) ([]Secret, error) {
	if len(secrets) > maxSecrets {
		return nil, fmt.Errorf("%w: a lease has at most %d", ErrSecret, maxSecrets)
	}
	var cleaned []Secret
	for _, secret := range secrets {
		err := cmp.Or(secret.cleanTarget(), secret.cleanKind(), secret.cleanSource())
		for _, other := range cleaned {
			err = cmp.Or(err, secret.clash(other))
		}
		if err != nil {
			return nil, fmt.Errorf("%w %.128q: %w", ErrSecret, secret.Name, err)
		}
		cleaned = append(cleaned, secret)
	}
	return cleaned, nil
}

func (s *Secret) cleanTarget() error {
	host, err := policy.CanonicalName(strings.TrimSpace(s.Host))
	if err != nil {
		return fmt.Errorf("host %.300q must be one name, as in github.com", s.Host)
	}
	s.Host, s.Name = host, cmp.Or(s.Name, host)
	if s.Name != host && (len(s.Name) > maxSecretName || !httpguts.ValidHeaderFieldName(s.Name)) {
		return fmt.Errorf("a name is one word of at most %d letters, digits, dots and dashes", maxSecretName)
	}
	return nil
}

func (s *Secret) cleanKind() error {
	switch s.Kind = strings.ToLower(s.Kind); {
	case s.Kind != "":
	case s.Username != "":
		s.Kind = KindBasic
	case s.Header != "":
		s.Kind = KindHeader
	default:
		s.Kind = KindBearer
	}
	framing := []string{"Host", "Forwarded", "X-Forwarded-Host", "Content-Length", "Transfer-Encoding", "Connection", "Upgrade", "Te", "Trailer", "Expect", "Accept-Encoding"}
	switch {
	case !slices.Contains([]string{KindBearer, KindHeader, KindBasic}, s.Kind):
		return fmt.Errorf("kind %.40q is not bearer, header or basic", s.Kind)
	case (s.Kind == KindHeader) != (s.Header != ""):
		return errors.New("kind header, and no other, takes the name of a header")
	case s.Kind == KindHeader && (!httpguts.ValidHeaderFieldName(s.Header) || slices.Contains(framing, s.header()) || overrides(s.Header)):
		return fmt.Errorf("%.100q is not a header that can carry it", s.Header)
	case s.Kind != KindBasic && s.Username != "", strings.Contains(s.Username, ":"):
		return errors.New("only kind basic takes a user name, and one without a colon")
	}
	return nil
}

func (s *Secret) cleanSource() (err error) {
	hasCommand := len(s.Command) > 0
	switch {
	case s.File != "" && hasCommand, s.Value != "" && (s.File != "" || hasCommand):
		return errors.New("give one of file, command and value")
	case s.Refresh < 0, s.Refresh > 0 && !hasCommand:
		return errors.New("refresh is how long a command's output is kept")
	case s.File == "" && !hasCommand:
		s.Value, err = cleanValue(s.Value)
	}
	return err
}

// cleanValue drops what editors and echo put around a value.
func cleanValue(typed string) (string, error) {
	value := strings.TrimSpace(strings.TrimPrefix(typed, "\ufeff"))
	switch {
	case value == "":
		return "", errors.New("its value is empty")
	case len(typed) > maxSecretValue:
		return "", errors.New("its value is longer than 16 KiB")
	case !httpguts.ValidHeaderFieldValue(value):
		return "", errors.New("its value is not one line of text")
	}
	return value, nil
}

func (s Secret) clash(other Secret) error {
	apart := len(s.Tenants) > 0 && len(other.Tenants) > 0 &&
		!slices.ContainsFunc(s.Tenants, func(tenant string) bool { return slices.Contains(other.Tenants, tenant) })
	switch {
	case apart:
	case s.Name == other.Name:
		return errors.New("another secret has that name")
	case s.Host == other.Host && s.header() == other.header():
		return fmt.Errorf("secret %q already sets %s for %s", other.Name, s.header(), s.Host)
	}
	return nil
}

func (s Secret) header() string { return http.CanonicalHeaderKey(cmp.Or(s.Header, "Authorization")) }

// ReplaceSecret gives a new value to a secret that the caller supplied. The
// next request gets it, also on a connection that is already open.
func (g *Grant) ReplaceSecret(name, value string) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.revoked {
		return ErrRevoked
	}
	i := slices.IndexFunc(g.secrets, func(s *heldSecret) bool { return s.Name == name && s.reference().Source == "caller" })
	if i < 0 {
		return fmt.Errorf("%w %.128q: the lease was given none of that name at acquire", ErrSecret, name)
	}
	value, err := cleanValue(value)
	if err != nil {
		return fmt.Errorf("%w %q: %w", ErrSecret, name, err)
	}
	growth := g.secrets[i].storedSize(rotated(g.secrets[i].kept(), value)...) - g.secrets[i].storedSize(g.secrets[i].kept()...)
	size := growth
	for _, s := range g.secrets {
		if s.reference().Source == "caller" {
			size += s.storedSize(s.kept()...)
		}
	}
	if growth > 0 && size > account.SecretBytes {
		return errSecretBytes
	}
	g.secrets[i].set(value)
	return nil
}
