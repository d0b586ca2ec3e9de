package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/warmpool/warmpool/lease/units"
)

// The limits of a file. maxExpanded bounds what its aliases multiply it to.
const (
	maxFileSize = units.MiB
	maxExpanded = 16 * units.MiB
	maxDepth    = 32
)

// source is a file, and where in it each setting stands.
type source struct {
	file string
	// lines is keyed by a setting's path, such as "templates.default.egress[0].host".
	lines map[string]int
	// blank holds the paths of keys that stand there without a value.
	blank map[string]bool
}

// errorAt makes the one line that names a fault's place.
func (s *source) errorAt(line int, path string, err error) error {
	if strings.ContainsFunc(path, func(r rune) bool { return !strconv.IsPrint(r) }) {
		path = strconv.Quote(path)
	}
	if path != "" {
		err = fmt.Errorf("%s: %w", path, err)
	}
	switch {
	case s.file == "":
		return err
	case line == 0:
		return fmt.Errorf("%s: %w", s.file, err)
	}
	return fmt.Errorf("%s:%d: %w", s.file, line, err)
}

// Errorf reports a fault in the setting at path, on its line or that of the nearest one around it.
func (s *source) Errorf(path, format string, args ...any) error {
	around := path
	for around != "" && s.lines[around] == 0 {
		around = around[:max(0, strings.LastIndexAny(around, ".["))]
	}
	return s.errorAt(s.lines[around], path, fmt.Errorf(format, args...))
}

// Sets reports whether the file gives the setting at path.
func (s *source) Sets(path string) bool { return s.lines[path] != 0 && !s.blank[path] }

// read returns the file's one YAML document, or nil if it has none.
func (s *source) read() (*yaml.Node, error) {
	file, err := os.Open(s.file)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, int64(maxFileSize)+1))
	if err != nil {
		return nil, err
	}
	if len(text) > int(maxFileSize) {
		return nil, s.Errorf("", "it is larger than %s: is it the configuration?", maxFileSize)
	}
	text, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n")
	for i, line := range lines {
		if !utf8.ValidString(line) || strings.ContainsAny(line, "\x00\uFFFD") {
			return nil, s.errorAt(i+1, "", errors.New("this is not UTF-8 text: save the file as UTF-8"))
		}
	}

	var root *yaml.Node
	for documents := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		switch err := documents.Decode(&document); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, s.syntaxError(err, lines)
		case isNull(document.Content[0]):
		case root != nil:
			return nil, s.errorAt(document.Line, "", errors.New("a second document starts here: remove the --- and join them"))
		default:
			root = document.Content[0]
		}
	}
}

// syntaxError adds the likely fix to the parser's complaint. The parser names
// the line of the fault or the one before it, and no line for the first.
func (s *source) syntaxError(err error, lines []string) error {
	parts := regexp.MustCompile(`^(?:yaml: )?(?:line (\d+): )?((?s).*)`).FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(parts[1])
	line, problem := max(line, 1), parts[2]
	if strings.Contains(problem, "exceeded max depth") {
		return s.errorAt(line, "", errTooDeep)
	}
	for _, slip := range []struct{ pattern, fix string }{
		{"^```", "remove the Markdown fence"},
		{`^ *\t`, "indent with spaces, not tabs"},
		{`^[^#]*\x{A0}`, "replace the no-break space with a plain one"},
		{`^[^#"']*\*\.`, `put quotes around a value that starts with *, as in "*.example.com"`},
		{`^\s*\w+:[^\s/]`, "put a space after the colon"},
		{`^[^#"']*: [^{\["']*: `, `put quotes around a value that contains ": "`},
	} {
		pattern := regexp.MustCompile(slip.pattern)
		for _, near := range []int{line, line + 1, line - 1} {
			if near >= 1 && near <= len(lines) && pattern.MatchString(lines[near-1]) {
				return s.errorAt(near, "", fmt.Errorf("not YAML: %s", slip.fix))
			}
		}
	}
	return s.errorAt(line, "", fmt.Errorf("not YAML (%s): check the indentation, quotes and brackets from here on", problem))
}

var errTooDeep = fmt.Errorf("settings nest more than %d deep: check the brackets, and that no alias is inside its own anchor", maxDepth)

// weigh walks a document as its aliases expand it, and stops at the first limit passed.
func (s *source) weigh(node *yaml.Node, depth int, total *units.Size) error {
	const perNode = 16
	if depth > maxDepth {
		return s.errorAt(node.Line, "", errTooDeep)
	}
	if *total += perNode + units.Size(len(node.Value)); *total > maxExpanded {
		return s.errorAt(node.Line, "", fmt.Errorf("aliases repeat this until the file exceeds %s: use fewer", maxExpanded))
	}
	for _, child := range followAlias(node).Content {
		if err := s.weigh(followAlias(child), depth+1, total); err != nil {
			return err
		}
	}
	return nil
}

func followAlias(node *yaml.Node) *yaml.Node {
	if node.Alias != nil {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }
