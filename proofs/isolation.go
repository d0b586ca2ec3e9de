package proofs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
)

func (r *round) isolation(_ context.Context, n *notes) {
	r.noteConfinement(n)
	r.noteReach(n)
	facts, err := r.facts()
	if err != nil {
		n.host("machine", "the machine's devices and caps").erred(err)
		return
	}
	t := r.Instance.Template
	root := n.host("image", "the file that the root disk is opened from")
	if facts.RootReadOnly {
		noteIdentity(root, facts.Root, t.Root)
	} else {
		root.fail("the root disk is writable")
	}
	if t.Driver.Virtual() {
		r.noteMapping(n)
	}
	noteCaps(n.host("caps", facts.CapsSource), facts.Caps, t.Config.Caps)
	held, err := r.holdings()
	if err != nil {
		n.host("sharing", "the process's descriptors, mappings and namespaces").erred(err)
		return
	}
	r.noteNamespaces(n, held)
	r.noteSharing(n, held)
}

func noteIdentity(o observer, path string, sealed template.Sealed) {
	switch id, err := template.Identify(path); {
	case err != nil:
		o.erred(err)
	case !id.SameFile(sealed.ID):
		o.fail("%s, where the template has %s", id, sealed.ID)
	case id != sealed.ID:
		o.fail("%s was written to after it was checked", id)
	default:
		o.pass("%s, unchanged since it was checked as %.19s", id, sealed.Digest)
	}
}

func noteCaps(o observer, have, want driver.Caps) {
	within := func(have, want int64) bool { return have > 0 && have <= want }
	if within(int64(have.CPUs), int64(want.CPUs)) && within(have.Memory, want.Memory) && within(have.Disk, want.Disk) &&
		have.Processes <= want.Processes {
		o.pass("%s", spellCaps(have))
		return
	}
	o.fail("%s, where the contract has %s", spellCaps(have), spellCaps(want))
}

func spellCaps(c driver.Caps) string {
	text := fmt.Sprintf("%d CPU, %s of memory, %s of disk", c.CPUs, size(c.Memory), size(c.Disk))
	if c.Processes > 0 {
		text += fmt.Sprintf(", %d processes", c.Processes)
	}
	return text
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

func (r *round) noteConfinement(n *notes) {
	o := n.host("confinement", "the process's user, capabilities, seccomp mode and no_new_privs")
	first, err := r.status()
	threads := []status{first}
	// A VMM may filter thread by thread. A runtime confines a sandbox before it starts any.
	if err == nil && r.Instance.Template.Driver.Virtual() {
		threads, err = r.process.threads()
	}
	if err != nil {
		o.erred(err)
		return
	}
	// The namespaces observation shows that a declared namespace is really its own.
	ownUsers := slices.Contains(r.Instance.Template.Driver.Namespaces, "user")
	powers := "no capabilities"
	for _, thread := range threads {
		var fault string
		switch {
		case !thread.filtered:
			fault = "has no seccomp filter"
		case !thread.noNewPriv:
			fault = "may gain privileges"
		case thread.uid == 0:
			fault = "runs as the host's root"
		case thread.capable && !ownUsers:
			fault = "has capabilities on the host"
		case thread.capable:
			powers = "capabilities only in its own user namespace"
		}
		if fault != "" {
			o.fail("thread %q of process %d %s", thread.name, r.process.pid, fault)
			return
		}
	}
	o.pass("process %d runs as user %d under seccomp, with %s and no way to gain more", r.process.pid, first.uid, powers)
}

func (r *round) noteNamespaces(n *notes, held holdings) {
	o := n.host("namespaces", "the process's namespaces, beside the service's")
	kinds := r.Instance.Template.Driver.Namespaces
	for _, kind := range kinds {
		ours, err := os.Readlink("/proc/thread-self/ns/" + kind)
		if err != nil {
			o.erred(err)
			return
		}
		if ours == held.namespaces[kind] {
			o.fail("it is in the service's %s namespace", kind)
			return
		}
	}
	o.pass("its own: %s", strings.Join(kinds, ", "))
}

func (r *round) noteReach(n *notes) {
	o := n.host("reach", "the service's private folders, from the process's root")
	private := append([]string{r.Instance.Template.Config.RunDir}, r.prover.config.Private...)
	for _, path := range private {
		path, err := filepath.Abs(path)
		if err != nil {
			o.erred(err)
			return
		}
		// The control: the same lookup from the service's root has to find it.
		ours, err := process{pid: os.Getpid()}.resolve(path)
		if err != nil {
			o.fail("the search missed its live control: %v", err)
			return
		}
		// An image may have a folder of the same name.
		theirs, err := r.process.resolve(path)
		absent := errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
		if err != nil && !absent {
			o.erred(err)
			return
		}
		if err == nil && theirs == ours {
			o.fail("it reaches the folder %q", filepath.Base(path))
			return
		}
	}
	o.pass("none resolves, though each does for the service")
}

func (r *round) noteSharing(n *notes, held holdings) {
	o := n.host("sharing", "its scratch disk, files open for writing, shared mappings and namespaces, beside every other instance's")
	scratch, err := r.scratch()
	switch {
	case err != nil:
		o.erred(err)
	case held.shared != nil:
		o.fail("it shares %s", listed(held.shared, len(held.shared)))
	case held.descriptors == 0, r.Instance.Template.Driver.Virtual() && !held.writable[inodeOf(scratch.id)]:
		o.fail("the search missed its live control, the machine's own open files")
	default:
		o.pass("it holds %d, and no other instance holds any of them", len(held.names))
	}
}
