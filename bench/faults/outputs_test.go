package faults

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"

	"github.com/warmpool/warmpool/lease/api"
)

const (
	outputPath = "/tmp/result"
	// outputScript writes about 90 pages, no two alike. It exits 7 if they were taken and then could not be synced.
	// A guest's root ignores fsync, but a direct read sends a file's pages to the disk first.
	outputScript = `seq 8000 | sed "s/^/$0 /" >` + outputPath + ` || exit 1
		dd if=` + outputPath + ` of=/dev/null bs=1M iflag=direct || [ $? != 1 ] || exit 7`
)

// outputOf is what outputScript writes.
func outputOf(id string) (text []byte) {
	for line := range 8000 {
		text = fmt.Appendf(text, "%s %d\n", id, line+1)
	}
	return text
}

// write gives its command an ID, so that a repeat cannot empty the file again.
func (u user) write(ctx context.Context, id string) {
	var result *api.RunResponse
	_, err := u.try(ctx, func(ctx context.Context, c client) (err error) {
		result, err = c.work.Run(ctx, &api.RunRequest{Lease: id, Command: &api.Command{Id: "write", Args: []string{"sh", "-c", outputScript, id}}})
		return err
	})
	if exit := result.GetExit(); err == nil && exit.GetReason() == api.ExitExited {
		u.saw(event{lease: id}, func(p *promises) {
			p.written, p.syncFailed = exit.GetCode() == 0 || exit.GetCode() == 7, exit.GetCode() == 7
		})
	}
}

// readFates gathers what became of the data of every lease that a client was told of.
func (c *campaign) readFates(records []*api.Lease) {
	for _, lease := range records {
		id := lease.GetId()
		p := c.promised[id]
		if p == nil {
			continue
		}
		f := fate{
			lease: id, node: c.byID[lease.GetNode()].name, instance: lease.GetInstance(), reason: lease.GetEndReason(),
			began: lease.GetAcquiredAt().AsTime().Sub(c.began), ended: max(lease.GetEndedAt().AsTime().Sub(c.began), c.losses[id]),
			sawDamage: p.sawDamage, written: p.written, syncFailed: p.syncFailed,
		}
		if c.losses[id] > 0 {
			f.reason = api.EndLost
		}
		if f.ended <= 0 {
			f.ended = c.now()
		}
		if len(lease.GetOutputs()) > 0 {
			c.readOutput(&f, p.tenant)
		}
		c.data.fates = append(c.data.fates, f)
	}
}

func (c *campaign) readOutput(f *fate, tenant string) {
	r := answer(c, c.admin().leases.GetReceipt, &api.GetReceiptRequest{Lease: f.lease}).GetReceipt().AsMap()
	var output map[string]any
	if outputs, _ := r["outputs"].([]any); len(outputs) > 0 {
		output, _ = outputs[0].(map[string]any)
	}
	state, _ := output["state"].(string)
	f.state, f.writesLost, f.detail = cmp.Or(state, "not in the receipt"), r["disk"] == "writes-lost", fmt.Sprint(output["error"])
	if f.state == api.OutputStored {
		f.want, f.got = outputOf(f.lease), answer(c, c.download(tenant), f.lease)
		f.signed = output["digest"] == fmt.Sprintf("sha256:%x", sha256.Sum256(f.got)) && output["size_bytes"] == float64(len(f.got))
	}
}

// download returns a refusal's text as if it were the output, so that the check reports it with its lease.
func (c *campaign) download(tenant string) func(context.Context, string) ([]byte, error) {
	return func(ctx context.Context, id string) ([]byte, error) {
		request := must(http.NewRequestWithContext(ctx, http.MethodGet, c.nodes[0].url+"/v1/leases/"+id+"/outputs/0", nil))
		response, err := bearer(c.keys[tenant]).Do(request)
		if err != nil {
			return nil, err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err != nil || response.StatusCode == http.StatusServiceUnavailable {
			return nil, api.Errorf(api.ReasonUnavailable, "%v: %.200s", err, body)
		}
		return body, nil
	}
}

// harming records a harm from now until the returned function is called.
func (c *campaign) harming(kind, victim string) (over func()) {
	from := c.now()
	return func() {
		c.recording.Lock()
		defer c.recording.Unlock()
		c.data.harms = append(c.data.harms, harm{kind, victim, from, c.now()})
	}
}
