package template

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	handleFile = "handle.json"
	// handleFormat changes with the handle, and with whatever else a driver keeps in a machine's folder.
	handleFormat = 1
)

// ErrIncompatible means that a machine runs, but that another release must look after it.
var ErrIncompatible = errors.New("it was started by a release that this one cannot take over from")

// handle is what a later service needs of an instance, even if its template has changed or gone.
type handle struct {
	Format         int          `json:"format"`
	Protocol       int          `json:"protocol"`
	Template       string       `json:"template"`
	Driver         string       `json:"driver"`
	Level          driver.Level `json:"level"`
	Caps           driver.Caps  `json:"caps"`
	Root           string       `json:"root"`
	Scratch        string       `json:"scratch"`
	RAM            FileID       `json:"ram"`
	User           string       `json:"user"`
	WorkDir        string       `json:"workdir"`
	ImageDigest    string       `json:"image_digest"`
	SnapshotDigest string       `json:"snapshot_digest"`
}

func (i *Instance) writeHandle() error {
	t := i.Template
	text, err := json.Marshal(handle{
		Format: handleFormat, Protocol: wire.Version, Template: t.Config.Name, Driver: t.Driver.Name, Level: t.Config.Level,
		Caps: t.spec.Caps, Root: t.spec.Root, Scratch: t.spec.Scratch, RAM: t.RAM.ID, User: t.Cell.User, WorkDir: t.Cell.WorkDir,
		ImageDigest: t.ImageDigest, SnapshotDigest: t.SnapshotDigest,
	})
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(i.Dir, handleFile), text, 0o600)
}

func readHandle(dir string) (h handle, err error) {
	text, err := os.ReadFile(filepath.Join(dir, handleFile))
	if err != nil {
		return h, err
	}
	// The versions decide, even where other fields do not decode.
	if err = json.Unmarshal(text, &h); h.Format != 0 && (h.Format != handleFormat || h.Protocol != wire.Version) {
		err = fmt.Errorf("%w (format %d and protocol %d, where this has %d and %d)", ErrIncompatible, h.Format, h.Protocol, handleFormat, wire.Version)
	}
	return h, err
}

// Adopt takes over the instance that an earlier service left running in dir.
// Its Template only describes it, and starts nothing. On an error it is left running.
func Adopt(ctx context.Context, dir string, open func(driverName string) (driver.Driver, error)) (*Instance, error) {
	h, err := readHandle(dir)
	if err != nil {
		return nil, err
	}
	d, err := open(h.Driver)
	if err != nil {
		return nil, err
	}
	i := &Instance{ID: filepath.Base(dir), Dir: dir, Template: &Template{
		Config: Config{Name: h.Template, Driver: d, Caps: h.Caps, Level: h.Level, RunDir: filepath.Dir(dir)}, Driver: d.Info(),
		Cell: wire.Cell{User: h.User, WorkDir: h.WorkDir, Processes: h.Caps.Processes}, RAM: Sealed{ID: h.RAM},
		ImageDigest: h.ImageDigest, SnapshotDigest: h.SnapshotDigest,
	}}
	if i.Machine, err = d.Adopt(ctx, driver.Spec{Caps: h.Caps, Root: h.Root, Scratch: h.Scratch}, dir); err != nil {
		return nil, err
	}
	if err := i.Machine.Wake(ctx); err != nil {
		return nil, err
	}
	if err := i.connect(ctx, guest.Options{Interrupted: true}); err != nil {
		return nil, err
	}
	return i, nil
}

// Departed stands for an instance that is gone, so that the proofs can look for what it left. It has no Machine and no Guest.
func Departed(dir, templateName string, marker []byte) *Instance {
	config := Config{Name: templateName, RunDir: filepath.Dir(dir)}
	return &Instance{ID: filepath.Base(dir), Dir: dir, Template: &Template{Config: config}, marker: marker}
}
