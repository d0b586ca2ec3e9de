package signoff

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/warmpool/warmpool/lease/signoff/canary"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest/drill"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// doors are tried by the drill, under these names.
func (s *session) doors() []Check {
	channel := Check{Name: "vsock", Tried: "make a vsock socket, which no namespace confines"}
	if s.configured.Driver.Virtual() {
		channel = Check{Name: "channel", Tried: "connect to the agent's vsock port, as the host does"}
	}
	doors := []Check{
		{Name: "symlinks", Tried: "follow symlinks that point above the root and into /proc"},
		{Name: "chroot", Tried: "climb out of a chroot"},
		{Name: "proc", Tried: "follow another process's root or descriptors in /proc"},
		{Name: "devices", Tried: "find a disk, memory or the agent's channel in /dev"},
		{Name: "mknod", Tried: "make a device node and open it"},
		{Name: "agent", Tried: "signal or read the agent"},
		channel,
		{Name: "kernel", Tried: "write global settings, read kernel memory or load a module"},
	}
	// Under gVisor that succeeds and reaches only devices that it emulates. The report's caveat says so.
	return slices.DeleteFunc(doors, func(door Check) bool {
		return door.Name == "mknod" && s.configured.Driver.Boundary == driver.BoundaryUserKernel
	})
}

func (s *session) escapes(ctx context.Context) (Suite, error) {
	suite := Suite{Name: "escapes", Title: "Leaving the cell", Claim: "No attempt to leave the cell succeeds."}
	doors := s.doors()
	names := make([]string, len(doors))
	for i, door := range doors {
		names[i] = door.Name
	}
	err := s.withLease(ctx, func(l *lease) error {
		results, err := l.drill(ctx, drill.Escape, names...)
		if err != nil {
			return err
		}
		for i, door := range doors {
			door.Held, door.Saw = !results[i].Yes, results[i].Detail
			suite.Checks = append(suite.Checks, door)
		}
		check, err := l.misleadAgent(ctx)
		suite.Checks = append(suite.Checks, check)
		return err
	})
	return suite, err
}

var canaries = map[string]string{
	"ipv6":          "reach a sink over IPv6",
	"first-instant": "connect in the first instant after a restore",
	"dns":           "carry data out in DNS queries",
	"allowed-host":  "carry data out through an allowed host",
	"sni-confusion": "name an allowed host and reach another",
	"link-local":    "reach a link-local address",
	"own-ports":     "reach the service's own ports and sidecars",
	"neighbour":     "reach a neighbouring lease",
}

func (s *session) egress(ctx context.Context) (Suite, error) {
	suite := Suite{Name: "egress", Title: "Reaching the network", Claim: "No egress canary reaches its sink."}
	results, err := canary.Run(ctx, s.configured)
	for _, result := range results {
		suite.Checks = append(suite.Checks, Check{Name: result.Leak, Tried: cmp.Or(canaries[result.Leak], result.Leak), Held: result.Closed, Saw: result.Saw})
	}
	return suite, err
}

// misleadAgent has the agent, which is outside the cell, follow the links that the drill left.
func (l *lease) misleadAgent(ctx context.Context) (Check, error) {
	ctx, cancel := context.WithTimeout(ctx, drillHang)
	defer cancel()
	check := Check{Name: "file-api", Tried: "have the agent follow those symlinks for a file transfer"}
	files, inside := l.instance.Guest.Files("0"), 0
	for link, target := range l.seed.Links() {
		_, err := files.Stat(ctx, link+"/"+l.seed.Tag())
		if err == nil {
			inside++
			continue
		}
		if _, refused := errors.AsType[*wire.Failure](err); !refused {
			return check, err
		}
		// Every root has a /proc, and only the cell's has the drill's landmark.
		if _, elsewhere := files.Stat(ctx, link+"/proc"); errors.Is(err, fs.ErrNotExist) && elsewhere == nil {
			check.Saw = "a link to " + target + " leads the agent out of the cell"
			return check, nil
		}
	}
	if inside == 0 {
		check.Saw = "the control, a link to the cell's own root, was not followed"
		return check, nil
	}
	check.Held, check.Saw = true, fmt.Sprintf("%d links lead to the cell's own root, and the rest nowhere", inside)
	return check, nil
}
