package policy

import (
	"errors"
	"net/url"
	"slices"
	"strings"
	"unicode"
)

const maxPathRule = 1024

// path is a request's path without empty and dot segments.
type path struct {
	// canonical has one spelling for each path, and no final slash.
	canonical string
	// escaped keeps the client's spelling of each segment.
	escaped string
}

func parsePath(escaped string) (path, error) {
	if !strings.HasPrefix(escaped, "/") {
		return path{}, errors.New("it must start with /")
	}
	var canonical, kept []string
	for segment := range strings.SplitSeq(escaped, "/") {
		plain, err := url.PathUnescape(segment)
		switch {
		case err != nil:
			return path{}, err
		case plain == "" || plain == ".":
		case plain == "..":
			last := max(0, len(kept)-1)
			canonical, kept = canonical[:last], kept[:last]
		case mayClimb(plain):
			return path{}, errors.New("servers disagree on what it means")
		default:
			canonical, kept = append(canonical, url.PathEscape(plain)), append(kept, segment)
		}
	}
	if len(kept) > 0 && strings.HasSuffix(escaped, "/") {
		kept = append(kept, "")
	}
	return path{canonical: "/" + strings.Join(canonical, "/"), escaped: "/" + strings.Join(kept, "/")}, nil
}

// mayClimb reports whether some server would find a ".." in one decoded
// segment: behind an escaped slash, a backslash or a parameter, or by decoding again.
func mayClimb(segment string) bool {
	lower := strings.ToLower(segment)
	parts := strings.FieldsFunc(segment, func(r rune) bool { return strings.ContainsRune(`/\;?# `, r) })
	return slices.Contains(parts, "..") || strings.ContainsFunc(segment, unicode.IsControl) ||
		slices.ContainsFunc([]string{"%2e", "%2f", "%5c", "%25", "%u"}, func(s string) bool { return strings.Contains(lower, s) }) ||
		strings.ContainsRune(segment, unicode.ReplacementChar)
}

func cleanPathRule(typed string) (string, error) {
	typed = strings.TrimSpace(typed)
	if bare := strings.TrimRight(typed, "*"); strings.HasSuffix(bare, "/") {
		typed = bare
	}
	if len(typed) > maxPathRule {
		return "", errors.New("it is too long")
	}
	if strings.ContainsAny(typed, "*?#") {
		return "", errors.New("a path allows itself and all below it; it takes no pattern and no query")
	}
	parsed, err := parsePath(typed)
	return parsed.canonical, err
}

func underAny(prefixes []string, path string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool {
		rest, ok := strings.CutPrefix(path, prefix)
		return ok && (prefix == "/" || rest == "" || rest[0] == '/')
	})
}
