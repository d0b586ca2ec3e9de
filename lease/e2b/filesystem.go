package e2b

import (
	"cmp"
	"context"
	"encoding/json"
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
	// maxListing bounds one ListDir, which is a single message, below what its tenant may hold.
	maxListing = 56 << 20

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
	// AllowNetworkMounts lifts a refusal that warmpool never makes.
	AllowNetworkMounts bool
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
	Entry json.RawMessage `json:"entry"`
}

// describe gives a symlink the type of its target, if it has one.
func (s *sandbox) describe(ctx context.Context, name string, file *wire.Entry) (*entry, error) {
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
		switch _, err := s.files.Stat(ctx, name+"/."); {
		case err == nil:
			e.Type = typeDirectory
		case api.ReasonOf(err) == api.ReasonFileNotFound:
			e.Type = typeSymlink
		case api.ReasonOf(err) == api.ReasonLeaseBusy:
			return nil, err
		}
	}
	return e, nil
}

// find makes a call that gives the file that it names.
func (s *sandbox) find(ctx context.Context, name string, call func(context.Context, string) (*wire.Entry, error)) (*entry, error) {
	name, err := s.resolve(ctx, name)
	if err != nil {
		return nil, err
	}
	file, err := call(ctx, name)
	if err != nil {
		return nil, err
	}
	return s.describe(ctx, name, file)
}

// on is find, for a reply.
func (s *sandbox) on(ctx context.Context, name string, call func(context.Context, string) (*wire.Entry, error)) (*entryResponse, error) {
	found, err := s.find(ctx, name, call)
	if err != nil {
		return nil, err
	}
	text, err := s.encode(ctx, found)
	if err != nil {
		return nil, err
	}
	// Connect makes a copy.
	return &entryResponse{text}, s.charge.Add(ctx, len(text))
}

func (s *sandbox) stat(ctx context.Context, request *fileRequest) (*entryResponse, error) {
	return s.on(ctx, request.Path, s.files.Stat)
}

func (s *sandbox) makeDir(ctx context.Context, request *fileRequest) (*entryResponse, error) {
	if old, err := s.find(ctx, request.Path, s.files.Stat); err == nil && old.Type == typeDirectory {
		return nil, api.Errorf(api.ReasonFileExists, "%s exists", old.Path)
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

func (s *sandbox) listDir(ctx context.Context, request *fileRequest) (*sent, error) {
	top, err := s.resolve(ctx, cmp.Or(request.Path, "."))
	if err != nil {
		return nil, err
	}
	l := listing{sandbox: s, top: top}
	if err := l.walk(ctx, top, request.Depth); err != nil {
		return nil, err
	}
	return s.sendArray(`{"entries":`, l.items, "}"), nil
}

// listing is a ListDir in progress.
type listing struct {
	*sandbox
	top   string
	items []json.RawMessage
	size  int
}

// child is a listed file, with its name if it is a folder to go into.
type child struct {
	item   json.RawMessage
	folder string
}

func (l *listing) walk(ctx context.Context, dir string, depth uint32) error {
	var children []child
	var refusal error
	err := l.files.List(ctx, dir, func(file *wire.Entry) bool {
		var next child
		if next.item, refusal = l.item(ctx, path.Join(dir, file.Name), file); file.Mode.IsDir() && depth > 1 {
			next.folder = file.Name
		}
		children = append(children, next)
		return refusal == nil
	})
	if dir != l.top && api.ReasonOf(err) == api.ReasonFileNotFound {
		err = nil
	}
	if err := cmp.Or(refusal, err); err != nil {
		return err
	}
	for _, next := range children {
		if l.items = append(l.items, next.item); next.folder != "" {
			if err := l.walk(ctx, path.Join(dir, next.folder), depth-1); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *listing) item(ctx context.Context, name string, file *wire.Entry) (json.RawMessage, error) {
	described, err := l.describe(ctx, name, file)
	if err != nil {
		return nil, err
	}
	item, err := l.encode(ctx, described)
	if l.size += cap(item) + itemCost; l.size > maxListing {
		return nil, api.Errorf(api.ReasonTooLarge, "the listing of %s is larger than %d MiB: list less deeply", l.top, maxListing>>20)
	}
	return item, err
}
