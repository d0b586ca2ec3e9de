package kernel

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/warmpool/warmpool/pool/template/internal/decompress"
)

const builtinList = "modules.builtin"

var errNoModule = errors.New("is neither built in nor among the kernel's modules")

type module struct {
	name string
	code []byte // decompressed
}

// moduleSet orders modules so that each follows those it depends on. It reads each module's own
// .modinfo, since packages ship no modules.dep.
type moduleSet struct {
	release string
	files   map[string]string // by module name
	settled map[string]bool   // built in, or in order
	order   []module
}

// moduleName gives the kernel's name for a module file or dependency: kvm-amd.ko.xz is kvm_amd.
func moduleName(file string) string {
	name, _, _ := strings.Cut(filepath.Base(file), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

func scanModules(dir, release string) (*moduleSet, error) {
	set := &moduleSet{release: release, files: map[string]string{}, settled: map[string]bool{}}
	builtin, err := os.ReadFile(filepath.Join(dir, builtinList))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for file := range strings.FieldsSeq(string(builtin)) {
		set.settled[moduleName(file)] = true
	}
	return set, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && strings.Contains(entry.Name(), ".ko") {
			set.files[moduleName(path)] = filepath.Join(dir, path)
		}
		return err
	})
}

func (s *moduleSet) add(names ...string) error {
	for _, name := range names {
		name = moduleName(name)
		if s.settled[name] {
			continue
		}
		file, ok := s.files[name]
		if !ok {
			return fmt.Errorf("%s %w", name, errNoModule)
		}
		code, info, err := readModule(file)
		if err != nil {
			return fmt.Errorf("module %s: %w", file, err)
		}
		if release, _, _ := strings.Cut(info["vermagic"], " "); release != s.release {
			return fmt.Errorf("module %s is for kernel %s, not %s", file, release, s.release)
		}
		s.settled[name] = true
		if err := s.add(strings.FieldsFunc(info["depends"], func(r rune) bool { return r == ',' })...); err != nil {
			delete(s.settled, name)
			return err
		}
		s.order = append(s.order, module{name, code})
	}
	return nil
}

func readModule(file string) (code []byte, info map[string]string, err error) {
	packed, err := os.ReadFile(file)
	if err != nil {
		return nil, nil, err
	}
	r, err := decompress.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil, nil, err
	}
	defer r.Close()
	if code, err = io.ReadAll(r); err != nil {
		return nil, nil, err
	}
	object, err := elf.NewFile(bytes.NewReader(code))
	if err != nil {
		return nil, nil, err
	}
	section := object.Section(".modinfo")
	if section == nil {
		return nil, nil, errors.New("no .modinfo section")
	}
	fields, err := section.Data()
	info = map[string]string{}
	for field := range strings.SplitSeq(string(fields), "\x00") {
		key, value, _ := strings.Cut(field, "=")
		info[key] = value
	}
	return code, info, err
}
