package e2b

import (
	"cmp"
	"context"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// metadataPrefix starts the extended attributes that hold a file's metadata.
	metadataPrefix = "user.e2b."
	// maxListing bounds the memory of one ListDir, which is a single message. Each entry counts its texts and entryCost.
	maxListing = 64 << 20
	entryCost  = 256

	typeFile      = "FILE_TYPE_FILE"
	typeDirectory = "FILE_TYPE_DIRECTORY"
	typeSymlink   = "FILE_TYPE_SYMLINK"
)

func (f front) filesystem() handler {
	return methods{
		"Stat":             unary(f, (*sandbox).stat),
		"MakeDir":          unary(f, (*sandbox).makeDir),
		"Move":             unary(f, (*sandbox).move),
		"ListDir":          unary(f, (*sandbox).listDir),
		"Remove":           unary(f, (*sandbox).remove),
		"WatchDir":         streamed(f, (*sandbox).watchDir),
		"CreateWatcher":    unary(f, (*sandbox).createWatcher),
		"GetWatcherEvents": unary(f, (*sandbox).watcherEvents),
		"RemoveWatcher":    unary(f, (*sandbox).removeWatcher),
	}.serve
}

// fileRequest is any call on files.
type fileRequest struct {
	Path, Source, Destination string
	Depth                     uint32
	Recursive, IncludeEntry   bool
	WatcherID                 string
}

type entry struct {
	Name          string            `json:"name"`
	Path          string            `json:"path"`
	Type          string            `json:"type"`
	Size          int64             `json:"size,string"`
	Mode          uint32            `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	IsSymlink     bool              `json:"isSymlink,omitempty"`
	SymlinkTarget string            `json:"symlinkTarget,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

type entryResponse struct {
	Entry   *entry   `json:"entry,omitempty"`
	Entries []*entry `json:"entries,omitempty"`
}

// describe gives a symlink the type of its target, if it has one.
func (s *sandbox) describe(ctx context.Context, name string, file *wire.Entry) *entry {
	e := &entry{
		Name: path.Base(name), Path: name, Type: typeFile, Size: file.Size, Mode: uint32(file.Mode.Perm()), Permissions: file.Mode.String(),
		Owner: file.Owner, Group: file.Group, ModifiedTime: time.Unix(0, file.ModTime).UTC(), Metadata: map[string]string{},
	}
	for pair := range slices.Chunk(file.Xattrs, 2) {
		if key, ok := strings.CutPrefix(pair[0], metadataPrefix); ok {
			e.Metadata[key] = pair[1]
		}
	}
	if file.Mode.IsDir() {
		e.Type = typeDirectory
	}
	if e.IsSymlink = file.Mode.Type() == fs.ModeSymlink; e.IsSymlink {
		if e.SymlinkTarget = file.Link; !path.IsAbs(file.Link) {
			e.SymlinkTarget = path.Join(path.Dir(name), file.Link)
		}
		if _, err := s.files.Stat(ctx, name+"/."); err == nil {
			e.Type = typeDirectory
		} else if api.ReasonOf(err) == api.ReasonFileNotFound {
			e.Type = typeSymlink
		}
	}
	return e
}

// on makes a call that answers with the file that it names.
func (s *sandbox) on(ctx context.Context, name string, call func(context.Context, string) (*wire.Entry, error)) (*entryResponse, error) {
	name, err := s.resolve(ctx, name)
	if err != nil {
		return nil, err
	}
	file, err := call(ctx, name)
	if err != nil {
		return nil, err
	}
	return &entryResponse{Entry: s.describe(ctx, name, file)}, nil
}

func (s *sandbox) stat(ctx context.Context, request *fileRequest) (*entryResponse, error) {
	return s.on(ctx, request.Path, s.files.Stat)
}

func (s *sandbox) makeDir(ctx context.Context, request *fileRequest) (*entryResponse, error) {
	if old, err := s.stat(ctx, request); err == nil && old.Entry.Type == typeDirectory {
		return nil, api.Errorf(api.ReasonFileExists, "%s exists", old.Entry.Path)
	}
	return s.on(ctx, request.Path, s.files.Mkdir)
}

func (s *sandbox) move(ctx context.Context, request *fileRequest) (*entryResponse, error) {
	from, err := s.resolve(ctx, request.Source)
	if err != nil {
		return nil, err
	}
	return s.on(ctx, request.Destination, func(ctx context.Context, to string) (*wire.Entry, error) { return s.files.Move(ctx, from, to) })
}

func (s *sandbox) remove(ctx context.Context, request *fileRequest) (*empty, error) {
	name, err := s.resolve(ctx, request.Path)
	if err == nil {
		err = s.files.Remove(ctx, name, true)
	}
	if api.ReasonOf(err) == api.ReasonFileNotFound {
		err = nil
	}
	return &empty{}, err
}

func (s *sandbox) listDir(ctx context.Context, request *fileRequest) (*entryResponse, error) {
	top, err := s.resolve(ctx, cmp.Or(request.Path, "."))
	if err != nil {
		return nil, err
	}
	response, left := &entryResponse{}, maxListing
	var walk func(dir string, depth uint32) error
	walk = func(dir string, depth uint32) error {
		var children []*wire.Entry
		err := s.files.List(ctx, dir, func(child *wire.Entry) bool {
			children = append(children, child)
			left -= entryCost + len(dir) + len(child.Name) + len(child.Link) + len(child.Owner) + len(child.Group) + len(strings.Join(child.Xattrs, " "))
			return left > 0
		})
		switch {
		case left <= 0:
			return api.Errorf(api.ReasonTooLarge, "the listing of %s is larger than 64 MiB: list less deeply", top)
		case err != nil && (dir == top || api.ReasonOf(err) != api.ReasonFileNotFound):
			return err
		}
		for _, child := range children {
			name := path.Join(dir, child.Name)
			response.Entries = append(response.Entries, s.describe(ctx, name, child))
			if child.Mode.IsDir() && depth > 1 {
				if err := walk(name, depth-1); err != nil {
					return err
				}
			}
		}
		return nil
	}
	return response, walk(top, request.Depth)
}
