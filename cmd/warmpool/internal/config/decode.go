package config

import (
	"encoding"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v3"
)

// The YAML library's own decoder names no line for a bad value and no near
// miss for a bad key, so settings are filled in from its nodes here.

// defaulter is a group of settings in a list or map, which starts from its defaults.
type defaulter interface{ setDefaults() }

// abbreviated is a group of settings that may be written as its first one's value alone.
type abbreviated interface{ abbreviated() }

// Path is a file or folder. It is absolute once loaded: a relative one starts at the configuration's folder.
type Path string

// decode fills target from node. A value that is left empty keeps its default.
func (s *source) decode(node *yaml.Node, path string, target reflect.Value) error {
	if node = followAlias(node); isNull(node) {
		return nil
	}
	_, short := reflect.TypeAssert[abbreviated](target)
	switch kind := target.Kind(); {
	case kind == reflect.Struct && short && node.Kind == yaml.ScalarNode:
		return s.decode(node, path, target.Field(0))
	case kind == reflect.Struct:
		return s.decodeStruct(node, path, target)
	case kind == reflect.Map:
		return s.decodeMap(node, path, target)
	case kind == reflect.Slice:
		return s.decodeList(node, path, target)
	case node.Kind == yaml.MappingNode:
		return s.errorAt(node.Line, path, errors.New(`this takes one value: check the indentation, or put quotes around text that contains ": "`))
	case node.Kind == yaml.SequenceNode:
		return s.errorAt(node.Line, path, errors.New("this takes one value, not a list"))
	}
	if err := s.decodeScalar(node, target); err != nil {
		return s.errorAt(node.Line, path, err)
	}
	return nil
}

func (s *source) decodeScalar(node *yaml.Node, target reflect.Value) (err error) {
	text := node.Value
	if node.Style == 0 && (strings.HasPrefix(text, "“") || strings.HasPrefix(text, "‘")) {
		return errors.New(`YAML does not read curly quotes: use straight ones (")`)
	}
	if node.Style&yaml.TaggedStyle != 0 && node.Tag != "!!str" {
		return fmt.Errorf("the tag %s means nothing here: remove it, or put quotes around the value", node.Tag)
	}
	switch value := target.Addr().Interface().(type) {
	case encoding.TextUnmarshaler:
		return value.UnmarshalText([]byte(text))
	case *Path:
		*value, err = s.resolve(text)
	case *bool:
		on, known := map[string]bool{"true": true, "yes": true, "on": true, "false": false, "no": false, "off": false}[strings.ToLower(text)]
		if *value = on; !known {
			return fmt.Errorf("%.60q is not true or false", text)
		}
	case *int:
		if *value, err = strconv.Atoi(strings.TrimSuffix(strings.TrimSpace(text), ".0")); err != nil || *value < 0 {
			return fmt.Errorf("%.60q is not a count: write a whole number, in digits only", text)
		}
	default:
		target.SetString(text)
	}
	return err
}

// resolve makes a path absolute.
func (s *source) resolve(path string) (Path, error) {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		home, err := os.UserHomeDir()
		return Path(filepath.Join(home, rest)), err
	}
	if path == "" || filepath.IsAbs(path) {
		return Path(path), nil
	}
	absolute, err := filepath.Abs(filepath.Join(filepath.Dir(s.file), path))
	return Path(absolute), err
}

// decodeList takes a lone item for a list of one.
func (s *source) decodeList(node *yaml.Node, path string, target reflect.Value) error {
	items := node.Content
	if node.Kind != yaml.SequenceNode {
		items = []*yaml.Node{node}
	}
	target.SetZero()
	for i, item := range items {
		itemPath := fmt.Sprintf("%s[%d]", path, i)
		s.lines[itemPath] = item.Line
		if isNull(item) {
			return s.errorAt(item.Line, itemPath, errors.New("this item is empty: fill it in or remove it"))
		}
		value := newValue(target.Type().Elem())
		if err := s.decode(item, itemPath, value); err != nil {
			return err
		}
		target.Set(reflect.Append(target, value))
	}
	return nil
}

func (s *source) decodeMap(node *yaml.Node, path string, target reflect.Value) error {
	entries, err := s.entries(node, path)
	if err != nil {
		return err
	}
	target.Set(reflect.MakeMap(target.Type()))
	for _, entry := range entries {
		value := newValue(target.Type().Elem())
		if isNull(entry.value) && value.Kind() == reflect.String {
			return s.errorAt(entry.line, entry.path, errors.New(`this has no value: give it one, or "" for an empty one`))
		}
		s.lines[entry.path] = entry.line
		if err := s.decode(entry.value, entry.path, value); err != nil {
			return err
		}
		target.SetMapIndex(reflect.ValueOf(entry.key).Convert(target.Type().Key()), value)
	}
	return nil
}

func (s *source) decodeStruct(node *yaml.Node, path string, target reflect.Value) error {
	entries, err := s.entries(node, path)
	if err != nil {
		return err
	}
	fields := fieldsOf(target.Type())
	for _, entry := range entries {
		field, known := fields[entry.key]
		switch {
		case path == "" && strings.HasPrefix(entry.key, "x-"): // A place for anchors, as in Compose.
			continue
		case !known:
			return s.errorAt(entry.line, path, fmt.Errorf("unknown key %.60q: %s", entry.key, adviseOn(entry.key, fields)))
		}
		s.lines[entry.path], s.blank[entry.path] = entry.line, isNull(entry.value)
		if err := s.decode(entry.value, entry.path, target.FieldByIndex(field.Index)); err != nil {
			return err
		}
	}
	return nil
}

type entry struct {
	key, path string
	line      int
	value     *yaml.Node
}

// entries lists a mapping's keys, and then those that it merges in with "<<" and does not set itself.
func (s *source) entries(node *yaml.Node, path string) ([]entry, error) {
	if node = followAlias(node); node.Kind != yaml.MappingNode {
		return nil, s.errorAt(node.Line, path, errors.New(`this takes keys and values: write each as "key: value", with a space after the colon and no "-" before it`))
	}
	var own []entry
	var merges []*yaml.Node
	seen := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, value := followAlias(pair[0]), followAlias(pair[1])
		if first, repeated := seen[key.Value]; repeated {
			return nil, s.errorAt(key.Line, path, fmt.Errorf("%.60q is already set on line %d: keep one", key.Value, first))
		}
		seen[key.Value] = key.Line
		switch {
		case key.ShortTag() != "!!merge":
			own = append(own, entry{key.Value, strings.TrimPrefix(path+"."+key.Value, "."), key.Line, value})
		case value.Kind == yaml.SequenceNode:
			merges = value.Content
		default:
			merges = []*yaml.Node{value}
		}
	}
	for _, merge := range merges {
		merged, err := s.entries(merge, path)
		if err != nil {
			return nil, err
		}
		for _, entry := range merged {
			if seen[entry.key] == 0 {
				own, seen[entry.key] = append(own, entry), entry.line
			}
		}
	}
	return own, nil
}

func newValue(t reflect.Type) reflect.Value {
	pointer := reflect.New(t)
	if group, ok := reflect.TypeAssert[defaulter](pointer); ok {
		group.setDefaults()
	}
	return pointer.Elem()
}

func fieldsOf(t reflect.Type) map[string]reflect.StructField {
	fields := map[string]reflect.StructField{}
	for field := range t.Fields() {
		if key, _, _ := strings.Cut(field.Tag.Get("yaml"), ","); key != "" && key != "-" {
			fields[key] = field
		}
	}
	return fields
}

// adviseOn says what to do about a key that is not one of fields.
func adviseOn(key string, fields map[string]reflect.StructField) string {
	keys := slices.Sorted(maps.Keys(fields))
	switch home := homeOf(key, reflect.TypeFor[Config](), ""); {
	case strings.ContainsRune(key, '\u00a0'):
		return "replace the no-break space with a plain one"
	case strings.Contains(key, ":"):
		return "put a space after the colon"
	case home != "" && nearest(key, keys) == "":
		return "it belongs at " + home + ", so check the indentation"
	}
	return Suggest(key, keys)
}

// homeOf finds the shallowest setting under t that is named key.
func homeOf(key string, t reflect.Type, path string) string {
	switch t.Kind() {
	case reflect.Map:
		return homeOf(key, t.Elem(), path+"NAME.")
	case reflect.Slice:
		return homeOf(key, t.Elem(), path)
	case reflect.Struct:
		fields := fieldsOf(t)
		if _, ok := fields[key]; ok && path == "" {
			return "the top level"
		} else if ok {
			return path + key
		}
		for _, name := range slices.Backward(slices.Sorted(maps.Keys(fields))) {
			if home := homeOf(key, fields[name].Type, path+name+"."); home != "" {
				return home
			}
		}
	}
	return ""
}

// Suggest says what to write in place of a word that is not one of choices.
func Suggest[T ~string](word T, choices []T) string {
	if meant := nearest(word, choices); meant != "" {
		return fmt.Sprintf("did you mean %q?", meant)
	}
	return "use one of " + strings.ReplaceAll(strings.Trim(fmt.Sprint(choices), "[]"), " ", ", ")
}

// nearest returns the choice that word is a slip for, or "".
func nearest[T ~string](word T, choices []T) (meant T) {
	plain := strings.NewReplacer("_", "", "-", "", " ", "")
	typed := plain.Replace(strings.ToLower(fmt.Sprintf("%.60s", word)))
	best := min(2+len(typed)/4, len(typed))
	for _, choice := range choices {
		spelt := plain.Replace(strings.ToLower(string(choice)))
		distance := levenshtein.ComputeDistance(typed, spelt)
		if min(len(typed), len(spelt)) >= 3 && (strings.HasPrefix(spelt, typed) || strings.HasPrefix(typed, spelt)) {
			distance = min(distance, 1)
		}
		if distance < best {
			meant, best = choice, distance
		}
	}
	return meant
}
