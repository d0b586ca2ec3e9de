package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

// asUser gives --user to a command that acts on a lease's files.
type asUser struct {
	User string `short:"u" placeholder:"USER" help:"Act with this user's rights. By default, the image's user's."`
}

// files splits LEASE:PATH.
func (u asUser) files(client *lease.Client, place string) (lease.Files, string, error) {
	id, path, inLease := splitPlace(place)
	if !inLease || path == "" {
		return lease.Files{}, "", fmt.Errorf("%q is no place in a lease: write LEASE:/path", place)
	}
	return client.Lease(id).Files().As(u.User), path, nil
}

// splitPlace takes a name with a slash before its colon, such as ./a:b, to be local.
func splitPlace(place string) (id, path string, inLease bool) {
	id, path, found := strings.Cut(place, ":")
	return id, path, found && id != "" && !strings.Contains(id, "/") && !strings.HasPrefix(id, ".")
}

type cpCmd struct {
	From string `arg:"" name:"src" help:"A file or folder, LEASE:/path, or - for a tar on standard input."`
	To   string `arg:"" name:"dst" help:"Likewise; - writes a tar to standard output."`
	asUser
}

func (*cpCmd) Help() string {
	return "As with docker cp, SRC goes into DST if that is a folder, and otherwise takes its name. SRC/. copies a folder's contents."
}

func (c *cpCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	_, _, out := splitPlace(c.From)
	if _, _, in := splitPlace(c.To); in == out {
		return errors.New("exactly one of SRC and DST must be LEASE:/path; write a local name that has a colon as ./name")
	}
	place := c.To
	if out {
		place = c.From
	}
	files, path, err := c.files(client, place)
	if err != nil {
		return err
	}
	var copied lease.Copied
	switch {
	case c.From == "-":
		err = files.WriteTar(ctx, path, con.stdin)
	case c.To == "-":
		err = con.pour(files.OpenTar(ctx, path))
	case out:
		copied, err = files.CopyOut(ctx, path, c.To)
	default:
		copied, err = files.CopyIn(ctx, c.From, path)
	}
	for _, skipped := range copied.Skipped {
		con.say("left out %s", printable(skipped))
	}
	if copied.SkippedMore > 0 {
		con.say("left out %d more", copied.SkippedMore)
	}
	return err
}

// pour copies a download to standard output.
func (c *console) pour(content io.ReadCloser, err error) error {
	if err != nil {
		return err
	}
	defer content.Close()
	return copyOut(c.stdout, content)
}

type filesCmd struct {
	List  filesListCmd  `cmd:"" name:"ls" help:"List a folder."`
	Stat  filesStatCmd  `cmd:"" help:"Describe a file."`
	Read  filesReadCmd  `cmd:"" help:"Write a file to standard output."`
	Write filesWriteCmd `cmd:"" help:"Write standard input to a file."`
	Mkdir filesMkdirCmd `cmd:"" help:"Make a folder and its parents."`
	Move  filesMoveCmd  `cmd:"" name:"mv" help:"Rename a file or folder."`
	Rm    filesRmCmd    `cmd:"" help:"Remove a file or folder."`
}

// placeArg gives a command a place in a lease to act on.
type placeArg struct {
	Place string `arg:"" name:"lease:path" help:"The lease's ID, a colon, and a path in it."`
	asUser
}

func (a placeArg) with(client *lease.Client, act func(files lease.Files, path string) error) error {
	files, path, err := a.files(client, a.Place)
	if err != nil {
		return err
	}
	return act(files, path)
}

func fileTable(files ...*lease.FileInfo) *table {
	rows := newTable("TYPE", "MODE", "OWNER", "BYTES", "MODIFIED", "NAME")
	for _, file := range files {
		name := file.Name
		if file.Type == api.TypeSymlink {
			name += " -> " + file.Link
		}
		rows.row(file.Type, file.Mode, file.Owner+":"+file.Group, file.SizeBytes, clock(file.ModifiedAt), name)
	}
	return rows
}

type filesListCmd struct {
	placeArg
	report
}

func (c *filesListCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	return c.with(client, func(files lease.Files, path string) error {
		children, err := files.List(ctx, path)
		if err != nil {
			return err
		}
		return c.printTable(con, &api.ListFilesResponse{Files: children}, fileTable(children...))
	})
}

type filesStatCmd struct {
	placeArg
	report
}

func (c *filesStatCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	return c.with(client, func(files lease.Files, path string) error {
		file, err := files.Stat(ctx, path)
		if err != nil {
			return err
		}
		return c.printTable(con, file, fileTable(file))
	})
}

type filesReadCmd struct{ placeArg }

func (c *filesReadCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	return c.with(client, func(files lease.Files, path string) error { return con.pour(files.Open(ctx, path)) })
}

type filesWriteCmd struct{ placeArg }

func (c *filesWriteCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	return c.with(client, func(files lease.Files, path string) error { return files.Write(ctx, path, con.stdin, 0) })
}

type filesMkdirCmd struct{ placeArg }

func (c *filesMkdirCmd) Run(ctx context.Context, client *lease.Client) error {
	return c.with(client, func(files lease.Files, path string) error { return files.Mkdir(ctx, path) })
}

type filesMoveCmd struct {
	placeArg
	To string `arg:"" name:"new-path" help:"Its new path in the same lease."`
}

func (c *filesMoveCmd) Run(ctx context.Context, client *lease.Client) error {
	id, _, _ := splitPlace(c.Place)
	return c.with(client, func(files lease.Files, path string) error {
		return files.Move(ctx, path, strings.TrimPrefix(c.To, id+":"))
	})
}

type filesRmCmd struct {
	placeArg
	Recursive bool `short:"r" help:"Remove a folder with all that it holds."`
}

func (c *filesRmCmd) Run(ctx context.Context, client *lease.Client) error {
	return c.with(client, func(files lease.Files, path string) error {
		if c.Recursive {
			return files.RemoveAll(ctx, path)
		}
		return files.Remove(ctx, path)
	})
}
