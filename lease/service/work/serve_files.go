package work

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// pageBytes bounds a page of a listing, below the 4 MiB that gRPC clients take by default.
	pageBytes = 3 << 20
	// entryBytes is about what a listed file takes beside its names.
	entryBytes = 64
)

// fileRequest is any request that acts on files.
type fileRequest interface {
	GetLease() string
	GetUser() string
}

func (s server) files(ctx context.Context, request fileRequest) (Files, error) {
	space, err := s.open(ctx, request.GetLease())
	if err != nil {
		return Files{}, err
	}
	return space.Files(request.GetUser()), nil
}

var fileTypes = map[fs.FileMode]string{0: api.TypeFile, fs.ModeDir: api.TypeFolder, fs.ModeSymlink: api.TypeSymlink}

func describeFile(entry *wire.Entry) *api.File {
	if entry == nil {
		return nil
	}
	kind, known := fileTypes[entry.Mode.Type()]
	if !known {
		kind = api.TypeOther
	}
	return &api.File{
		Name: pathText(entry.Name), Type: kind, SizeBytes: uint64(entry.Size), Mode: fmt.Sprintf("%04o", wire.UnixMode(entry.Mode)),
		ModifiedAt: timestamppb.New(time.Unix(0, entry.ModTime)),
		Owner:      pathText(entry.Owner), Group: pathText(entry.Group), Link: pathText(entry.Link),
	}
}

// replyWith describes one file. Its call has taken effect, and has just given back more than this takes, so nothing is refused.
func replyWith(ctx context.Context, entry *wire.Entry) *api.File {
	file := describeFile(entry)
	replyOf(ctx).charge.Try(ReplyCost([]string{file.GetName(), file.GetLink(), file.GetOwner(), file.GetGroup()}))
	return file
}

// pathText cuts what no real file has, which keeps the reply about one file small whatever the guest says.
func pathText(text string) string {
	return validText(text[:min(len(text), 2*guest.MaxPathLength)])
}

func (s server) StatFile(ctx context.Context, request *api.StatFileRequest) (*api.StatFileResponse, error) {
	files, err := s.files(ctx, request)
	if err != nil {
		return nil, err
	}
	entry, err := files.Stat(ctx, request.GetPath())
	return &api.StatFileResponse{File: replyWith(ctx, entry)}, err
}

func (s server) ListFiles(ctx context.Context, request *api.ListFilesRequest) (*api.ListFilesResponse, error) {
	files, err := s.files(ctx, request)
	if err != nil {
		return nil, err
	}
	response, room, after := &api.ListFilesResponse{}, pageBytes, string(request.GetPageToken())
	var refusal error
	err = files.List(ctx, request.GetPath(), func(entry *wire.Entry) bool {
		if entry.Name <= after {
			return true
		}
		if refusal = replyOf(ctx).charge.Add(ctx, ReplyCost([]string{entry.Name, entry.Link, entry.Owner, entry.Group})); refusal != nil {
			// A short page lets the listing go on.
			if len(response.GetFiles()) > 0 {
				response.NextPageToken, refusal = []byte(after), nil
			}
			return false
		}
		response.Files, after = append(response.Files, describeFile(entry)), entry.Name
		if room -= entryBytes + len(entry.Name) + len(entry.Link) + len(entry.Owner) + len(entry.Group); room < 0 {
			response.NextPageToken = []byte(entry.Name)
		}
		return room >= 0
	})
	return response, cmp.Or(err, refusal)
}

func (s server) MakeDir(ctx context.Context, request *api.MakeDirRequest) (*api.MakeDirResponse, error) {
	files, err := s.files(ctx, request)
	if err != nil {
		return nil, err
	}
	entry, err := files.Mkdir(ctx, request.GetPath())
	return &api.MakeDirResponse{File: replyWith(ctx, entry)}, err
}

func (s server) MoveFile(ctx context.Context, request *api.MoveFileRequest) (*api.MoveFileResponse, error) {
	files, err := s.files(ctx, request)
	if err != nil {
		return nil, err
	}
	entry, err := files.Move(ctx, request.GetPath(), request.GetTo())
	return &api.MoveFileResponse{File: replyWith(ctx, entry)}, err
}

func (s server) RemoveFile(ctx context.Context, request *api.RemoveFileRequest) (*api.RemoveFileResponse, error) {
	files, err := s.files(ctx, request)
	if err != nil {
		return nil, err
	}
	return &api.RemoveFileResponse{}, files.Remove(ctx, request.GetPath(), request.GetRecursive())
}
