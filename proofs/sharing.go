package proofs

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/template"
)

type inode struct{ device, number uint64 }

func inodeOf(id template.FileID) inode { return inode{id.Device, id.Inode} }

func (i inode) String() string { return template.FileID{Device: i.device, Inode: i.number}.String() }

// holdings is what a machine could leave data in for another to find.
type holdings struct {
	// names has every file that it can write, and its namespaces.
	names map[string]bool
	// descriptors counts all that are open; writable has the files among them that are open for writing.
	descriptors int
	writable    map[inode]bool
	// sharedMappings counts mappings whose writes reach a file.
	sharedMappings int
	namespaces     map[string]string
	// shared names what another machine holds too.
	shared []string
}

// holder is one machine, as other machines' proofs see it. It never changes.
type holder struct {
	instance *template.Instance
	process  process
	scratch  string
}

func (h holder) look(mappings []*procfs.ProcMap) (holdings, error) {
	held := holdings{names: map[string]bool{}, writable: map[inode]bool{}, namespaces: map[string]string{}}
	if err := h.lookAtDescriptors(&held); err != nil {
		return held, err
	}
	// An older QEMU opens the snapshot for writing. The memory proof shows that no write can succeed.
	ram := inodeOf(h.instance.Template.RAM.ID)
	for file := range held.writable {
		if file != ram {
			held.names[file.String()] = true
		}
	}
	for _, m := range mappings {
		// The kernel gives all anonymous inodes, such as a vCPU's, one number.
		if m.Perms.Shared && m.Perms.Write && !strings.HasPrefix(m.Pathname, "anon_inode:") {
			held.sharedMappings++
			held.names[inode{m.Dev, m.Inode}.String()] = true
		}
	}
	for _, kind := range h.instance.Template.Driver.Namespaces {
		name, err := h.process.namespace(kind)
		if err != nil {
			return held, err
		}
		held.namespaces[kind], held.names[name] = name, true
	}
	scratch, err := template.Identify(h.scratch)
	held.names[scratch.String()] = true
	return held, err
}

func (h holder) lookAtDescriptors(held *holdings) error {
	dir, fds, err := h.process.list("fd")
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	held.descriptors = len(fds)
	for _, fd := range fds {
		var link, file unix.Stat_t
		err := unix.Fstatat(int(dir.Fd()), fd, &file, 0)
		if kind := file.Mode & unix.S_IFMT; kind == unix.S_IFREG || kind == unix.S_IFBLK {
			// A descriptor's link has the mode that it was opened with.
			err = unix.Fstatat(int(dir.Fd()), fd, &link, unix.AT_SYMLINK_NOFOLLOW)
		}
		if vanished(err) {
			continue
		}
		if err != nil {
			return fmt.Errorf("descriptor %s: %w", fd, err)
		}
		if link.Mode&unix.S_IWUSR != 0 {
			held.writable[inode{file.Dev, file.Ino}] = true
		}
	}
	return nil
}

func (h holder) exited() bool {
	select {
	case <-h.instance.Machine.Exited():
		return true
	default:
		return false
	}
}

// stillHolds looks again, because the kernel hands a number out anew once its file or namespace is gone.
func (h holder) stillHolds(name string) bool {
	if h.exited() {
		return false
	}
	mappings, _ := h.process.mappings() // one that is exiting holds what can still be seen
	held, _ := h.look(mappings)
	return held.names[name]
}

// holders remembers which machine was last seen to hold each thing.
type holders struct {
	mu      sync.Mutex
	byName  map[string]holder
	sweepAt int
}

// claim records what a machine holds, and returns the part that a living other holds too.
func (hs *holders) claim(h holder, names map[string]bool) (shared []string) {
	for name, other := range hs.swap(h, names) {
		if other.stillHolds(name) {
			shared = append(shared, name+" with "+other.instance.ID)
			// This machine is about to be destroyed, and the next to share must meet the other too.
			hs.swap(other, map[string]bool{name: true})
		}
	}
	slices.Sort(shared)
	return shared
}

func (hs *holders) swap(h holder, names map[string]bool) map[string]holder {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if hs.byName == nil {
		hs.byName = map[string]holder{}
	}
	if len(hs.byName) >= hs.sweepAt {
		maps.DeleteFunc(hs.byName, func(_ string, h holder) bool { return h.exited() })
		hs.sweepAt = 2*len(hs.byName) + 32
	}
	earlier := map[string]holder{}
	for name := range names {
		if other, ok := hs.byName[name]; ok && other.instance != h.instance {
			earlier[name] = other
		}
		hs.byName[name] = h
	}
	return earlier
}

func (r *round) claimHoldings() (holdings, error) {
	mappings, err := r.mappings()
	if err != nil {
		return holdings{}, err
	}
	facts, err := r.facts()
	if err != nil {
		return holdings{}, err
	}
	h := holder{r.Instance, r.process, facts.Scratch}
	held, err := h.look(mappings)
	if err == nil {
		held.shared = r.prover.holders.claim(h, held.names)
	}
	return held, err
}
