package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/work"
)

const (
	// envdVersion tells the SDKs which calls they may make.
	envdVersion = "0.6.4"
	// These are the templates that the SDKs ask for unless they are told otherwise.
	baseTemplate        = "base"
	interpreterTemplate = "code-interpreter-v1"
	// subjectKey is the metadata that names the lease's subject.
	subjectKey = "subject"
	// defaultTimeout is the SDKs' own, in seconds.
	defaultTimeout = 300
)

type identity struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
}

func identityOf(lease *api.Lease) identity {
	return identity{lease.GetId(), lease.GetContract().GetTemplate(), "warmpool", envdVersion}
}

type session struct {
	identity
	Token string `json:"envdAccessToken"`
	// Domain keeps getHost from naming a host of E2B's.
	Domain string `json:"domain"`
}

func sessionOf(lease *api.Lease, token string) session {
	return session{identityOf(lease), token, "ports-are-not-served.invalid"}
}

type info struct {
	identity
	StartedAt  time.Time         `json:"startedAt"`
	EndAt      time.Time         `json:"endAt"`
	State      string            `json:"state"`
	CPUCount   uint32            `json:"cpuCount"`
	MemoryMB   uint64            `json:"memoryMB"`
	DiskSizeMB uint64            `json:"diskSizeMB"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	// These are about pausing, and always null. Python fails without them.
	PausedRetentionSeconds *int       `json:"pausedRetentionSeconds"`
	ExpiresAt              *time.Time `json:"expiresAt"`
}

func infoOf(lease *api.Lease) info {
	caps := lease.GetContract().GetCaps()
	return info{
		identity: identityOf(lease), StartedAt: lease.GetAcquiredAt().AsTime(), EndAt: lease.GetExpiresAt().AsTime(), State: "running",
		CPUCount: caps.GetCpus(), MemoryMB: caps.GetMemoryBytes() >> 20, DiskSizeMB: caps.GetDiskBytes() >> 20,
		Metadata: lease.GetContract().GetLabels(),
	}
}

type timeout struct {
	Seconds int32 `json:"timeout"`
}

func (t timeout) ttl() string { return fmt.Sprintf("%ds", t.Seconds) }

// size is what a request asks of a machine. Zero asks nothing.
type size struct{ CPUCount, MemoryMB uint64 }

func sizeOf(lease *api.Lease) size {
	caps := lease.GetContract().GetCaps()
	return size{uint64(caps.GetCpus()), caps.GetMemoryBytes() >> 20}
}

// check refuses any size but the one that a template's machines have.
func (s size) check(template string, has size) error {
	if cmp.Or(s.CPUCount, has.CPUCount) != has.CPUCount || cmp.Or(s.MemoryMB, has.MemoryMB) != has.MemoryMB {
		return invalid("template %s has cpuCount %d and memoryMB %d, and a sandbox cannot have another size: leave both out, or use another template",
			template, has.CPUCount, has.MemoryMB)
	}
	return nil
}

func (f front) checkSize(ctx context.Context, template string, asked size) error {
	if asked == (size{}) {
		return nil
	}
	caps, known := f.svc.CapsOf(ctx, template)
	if !known {
		return invalid("this node has no template %.80q, so it cannot promise a cpuCount or memoryMB: leave both out", template)
	}
	return asked.check(template, size{uint64(caps.CPUs), uint64(caps.Memory) >> 20})
}

func (f front) template(id string) string {
	if id = cmp.Or(id, baseTemplate); id == baseTemplate && !f.svc.HasTemplate(id) {
		return api.DefaultTemplate
	}
	return id
}

func (f front) create(w http.ResponseWriter, r *http.Request) error {
	asked := struct {
		timeout
		size
		TemplateID             string
		Metadata, EnvVars      map[string]string
		Internet               *bool `json:"allow_internet_access"`
		Network                network
		AutoPause              bool
		AutoResume             struct{ Enabled bool }
		VolumeMounts           []any
		IAM                    map[string]any
		PausedRetentionSeconds *int64
		// AutoPauseMemory only qualifies AutoPause. The SDKs send the token whatever
		// Secure says, and start MCP's gateway themselves, with a command.
		AutoPauseMemory, Secure bool
		MCP                     json.RawMessage
	}{timeout: timeout{defaultTimeout}}
	if err := decode(w, r, &asked); err != nil {
		return err
	}
	switch {
	case asked.AutoPause || asked.AutoResume.Enabled || asked.PausedRetentionSeconds != nil:
		return unsupported(pausing)
	case len(asked.VolumeMounts) > 0:
		return unsupported(volumes)
	case len(asked.IAM) > 0:
		return unsupported("iam (a template grants identity tokens)")
	case asked.TemplateID == interpreterTemplate && !f.svc.HasTemplate(interpreterTemplate):
		return unsupported(runCode)
	}
	if asked.Internet != nil && !*asked.Internet {
		asked.Network.Internet = asked.Internet
	}
	egress, err := asked.Network.policy()
	if err := cmp.Or(err, f.checkSize(r.Context(), f.template(asked.TemplateID), asked.size)); err != nil {
		return err
	}
	lease, token, err := f.svc.AcquireWithToken(r.Context(), &api.AcquireRequest{
		Template: f.template(asked.TemplateID), Subject: asked.Metadata[subjectKey], Labels: asked.Metadata, Env: asked.EnvVars,
		Ttl: asked.ttl(), Egress: egress, IdempotencyKey: r.Header.Get("Idempotency-Key"),
	})
	if err != nil {
		return err
	}
	// The machine may be another node's, or from before a reload.
	if refusal := asked.check(lease.GetContract().GetTemplate(), sizeOf(lease)); refusal != nil {
		_, err := f.svc.Release(context.WithoutCancel(r.Context()), &api.ReleaseRequest{Lease: lease.GetId()})
		return cmp.Or(err, refusal)
	}
	return reply(w, http.StatusCreated, sessionOf(lease, token))
}

// running returns the active lease that the request's path names.
func (f front) running(r *http.Request) (*api.Lease, error) {
	got, err := f.svc.GetLease(r.Context(), &api.GetLeaseRequest{Lease: r.PathValue("id")})
	lease := got.GetLease()
	if err == nil && lease.GetState() != api.StateActive {
		err = api.Errorf(api.ReasonLeaseEnded, "sandbox %s has ended (%s)", lease.GetId(), lease.GetEndReason())
	}
	return lease, err
}

func (f front) info(w http.ResponseWriter, r *http.Request) error {
	lease, err := f.running(r)
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, infoOf(lease))
}

// connect may lengthen the lease, and never shortens it.
func (f front) connect(w http.ResponseWriter, r *http.Request) error {
	asked := struct {
		timeout
		size
		// Memory says how to resume, which a running sandbox does not.
		Memory bool
	}{timeout: timeout{defaultTimeout}}
	if err := decode(w, r, &asked); err != nil {
		return err
	}
	if asked.Seconds < 0 {
		return invalid("timeout: give the seconds from now, zero or more")
	}
	lease, err := f.running(r)
	if err != nil {
		return err
	}
	if err := asked.check(lease.GetContract().GetTemplate(), sizeOf(lease)); err != nil {
		return err
	}
	issued, err := f.svc.IssueToken(r.Context(), &api.IssueTokenRequest{Lease: lease.GetId()})
	if err == nil && time.Until(lease.GetExpiresAt().AsTime()) < time.Duration(asked.Seconds)*time.Second {
		_, err = f.svc.Renew(r.Context(), &api.RenewRequest{Lease: lease.GetId(), Ttl: asked.ttl()})
	}
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, sessionOf(lease, issued.GetToken()))
}

func (f front) setTimeout(w http.ResponseWriter, r *http.Request) error {
	asked := timeout{-1}
	switch err := decode(w, r, &asked); {
	case err != nil:
		return err
	case asked.Seconds < 0:
		return invalid("timeout: give the seconds from now, zero or more")
	case asked.Seconds == 0:
		return f.kill(w, r)
	}
	_, err := f.svc.Renew(r.Context(), &api.RenewRequest{Lease: r.PathValue("id"), Ttl: asked.ttl()})
	return done(w, err)
}

func (f front) kill(w http.ResponseWriter, r *http.Request) error {
	lease, err := f.running(r)
	if err == nil {
		_, err = f.svc.Release(r.Context(), &api.ReleaseRequest{Lease: lease.GetId()})
	}
	return done(w, err)
}

// cpuWindow is how long the processor's use is observed for one sample.
const cpuWindow = 250 * time.Millisecond

// metrics keeps no history: it takes one sample, if the range that was asked for holds the present.
func (f front) metrics(w http.ResponseWriter, r *http.Request) error {
	ctx, began := r.Context(), time.Now()
	lease, err := f.running(r)
	if err != nil {
		return err
	}
	start, startErr := integer(r, "start", 0)
	end, endErr := integer(r, "end", began.Unix())
	space, err := work.Open(ctx, f.svc, lease.GetId())
	if err := cmp.Or(accept(r, "start", "end"), startErr, endErr, err); err != nil {
		return err
	}
	// The SDKs round both ends to a second.
	if start > began.Unix()+1 || end < began.Unix()-1 {
		return reply(w, http.StatusOK, []any{})
	}
	first, err := space.Usage(ctx)
	if err != nil {
		return err
	}
	since := time.Now()
	time.Sleep(cpuWindow)
	last, err := space.Usage(ctx)
	if err != nil {
		return err
	}
	caps := lease.GetContract().GetCaps()
	share := (last.CPU - first.CPU).Seconds() / time.Since(since).Seconds() / float64(max(caps.GetCpus(), 1))
	return reply(w, http.StatusOK, []map[string]any{{
		"timestamp": began.UTC(), "timestampUnix": began.Unix(), "cpuCount": caps.GetCpus(), "cpuUsedPct": 100 * min(max(share, 0), 1),
		"memUsed": last.Memory, "memCache": 0, "memTotal": caps.GetMemoryBytes(), "diskUsed": last.Disk, "diskTotal": caps.GetDiskBytes(),
	}})
}
