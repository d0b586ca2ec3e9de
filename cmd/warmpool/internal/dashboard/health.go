package dashboard

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

// allowedMisses is the share of acquires that a p95 budget lets be late.
const allowedMisses = 0.05

// severity is in the order of urgency. Its name is a class of the style sheet.
type severity int

const (
	healthy severity = iota
	starting
	warning
	critical
)

func (s severity) String() string { return [...]string{"good", "busy", "warn", "bad"}[s] }

// finding is something that is not well, and what to do about it.
type finding struct {
	Severity severity
	// Cause is an error's own words.
	What, Cause, Action string
}

// verdict is what an operator reads first.
type verdict struct {
	Severity severity
	// Summary is set when there are no findings, which come with the most urgent first.
	Summary  string
	Findings []finding
}

func (v verdict) Headline() string {
	return [...]string{"Healthy", "Starting", "Needs attention", "Unhealthy"}[v.Severity]
}

func verdictOf(findings []finding, allWell string) verdict {
	if findings == nil {
		return verdict{Summary: allWell}
	}
	slices.SortStableFunc(findings, func(a, b finding) int { return cmp.Compare(b.Severity, a.Severity) })
	return verdict{Severity: findings[0].Severity, Findings: findings}
}

// judge is the operator's verdict. It rests on exact counts, never on an estimated percentile.
func judge(v poolView, recent period) verdict {
	var findings []finding
	for _, proof := range v.Proofs {
		if proof.Failed > 0 && len(proof.Failures) > 0 {
			latest := proof.Failures[0]
			findings = append(findings, finding{
				critical, fmt.Sprintf("The %s proof failed %s in 15 minutes, last on template %s.", proof.Name, count(proof.Failed, "time"), latest.Template),
				latest.Summary, fmt.Sprintf("Tell its owner, %s. The instance was reset from its snapshot or destroyed; the evidence is under Recent failures.", proof.Owner),
			})
		}
	}
	acquires, misses, ready := 0, 0, 0
	for _, t := range v.Templates {
		findings = append(findings, t.findings()...)
		acquires, misses, ready = acquires+t.Acquires, misses+t.Misses, ready+int(t.Ready)
	}
	findings = slices.Concat(findings, serviceFindings(recent), nodeFindings(v.Nodes))
	if acquires == 0 {
		return verdictOf(findings, count(ready, "instance")+" proved and ready. No acquires in the last 5 minutes.")
	}
	return verdictOf(findings, fmt.Sprintf("%s of %s within budget in the last 5 minutes. No proof has failed in the last 15.",
		percent(acquires-misses, acquires), count(acquires, "acquire")))
}

func serviceFindings(recent period) (findings []finding) {
	if n := recent.increase("record_failures_total", "", ""); n > 0 {
		findings = append(findings, finding{
			critical, count(n, "record") + " could not be written, and no lease is given without one.", "",
			"Check that the state folder's disk has room. The service's log has the error.",
		})
	}
	if n := recent.byKind("outputs_total")[api.OutputFailed]; n > 0 {
		findings = append(findings, finding{
			warning, count(n, "declared output") + " could not be stored.", "", "Check the folder or bucket in outputs. Each lease's page has its error.",
		})
	}
	if n := recent.byKind("escalations_total")["rung-failed"]; n > 0 {
		findings = append(findings, finding{
			warning, count(n, "reset") + " in place failed, and fell back on the slower snapshot rung.", "", `The log says why, under "reset in place failed".`,
		})
	}
	if ended := recent.byKind("leases_ended_total"); ended[api.EndInstanceDied]+ended[api.EndGuestFault] > 0 {
		findings = append(findings, finding{
			warning, count(ended[api.EndInstanceDied]+ended[api.EndGuestFault], "lease") + " ended because the instance died or misbehaved.", "",
			"Each lease's page says how. If several tenants have it, check the host's memory.",
		})
	}
	return findings
}

func (t templateView) findings() (findings []finding) {
	switch {
	case t.State == api.TemplateFailing:
		what := "Template " + t.Name + " cannot start instances."
		if strings.HasPrefix(t.Cause, "build: ") && t.ImageDigest == "" {
			what = "Template " + t.Name + " cannot be built."
		}
		return []finding{{critical, what, t.Cause, "Fix the cause. If that changes the configuration, send the service SIGHUP. " + t.nextTry()}}
	case t.State == api.TemplateBuilding:
		return []finding{t.building()}
	case t.Cause != "":
		findings = append(findings, finding{
			warning, "Template " + t.Name + "'s new version fails, so the old one still serves.", t.Cause,
			"Fix the configuration and send the service SIGHUP. " + t.nextTry(),
		})
	case t.Warming:
		findings = append(findings, finding{starting, fmt.Sprintf("Template %s has %d of its first %d instances ready.", t.Name, t.Ready, t.Min), "", "Nothing to do."})
	}
	switch {
	case t.Exhausted > 0:
		urgency := warning
		if t.overBudget() {
			urgency = critical
		}
		what := fmt.Sprintf("Template %s had no instance for %s of %s in the last 5 minutes.", t.Name, number(t.Exhausted), count(t.Acquires, "acquire"))
		findings = append(findings, finding{urgency, what, "", t.remedy()})
	case t.overBudget():
		what := fmt.Sprintf("Template %s is over its %s budget: %s of %s took longer in the last 5 minutes.",
			t.Name, duration(t.Limit), number(t.Misses), count(t.Acquires, "acquire"))
		findings = append(findings, finding{warning, what, "", t.remedy()})
	case t.Waiting > 0 && t.Leased >= t.Max:
		findings = append(findings, finding{warning, fmt.Sprintf("Template %s is full, with %s waiting.", t.Name, count(int(t.Waiting), "acquire")), "", t.remedy()})
	}
	return findings
}

// overBudget is whether more acquires missed the budget than a p95 allows.
func (t templateView) overBudget() bool { return float64(t.Misses) > allowedMisses*float64(t.Acquires) }

func (t templateView) building() finding {
	return finding{starting, "Template " + t.Name + " is being built.", "", "Nothing to do. A first build fetches the image and boots it once; later starts use the cache."}
}

func (t templateView) nextTry() string {
	if wait := time.Until(t.RetryAt.AsTime()); wait >= time.Second {
		return "The next try is in " + duration(wait.Round(time.Second)) + "."
	}
	return "It is being tried again."
}

// remedy names what holds the pool back.
func (t templateView) remedy() string {
	switch {
	case t.Waiting == 0 && t.Misses > 2*(t.Acquires-t.Warm):
		return "Most of them found an instance ready, so the pool is not the cause. Check the host's load, and the state folder's disk."
	case t.PeakSize >= int(t.Max):
		return fmt.Sprintf("It reached warm.max, which is %d. Raise that, or have callers release sooner.", t.Max)
	case t.Size() < int(t.Target) && t.Starting == 0:
		return fmt.Sprintf("It has %d of the %d instances that it wants. Raise host.memory, or lower the templates' memory.", t.Size(), t.Target)
	default:
		return fmt.Sprintf("Acquires came faster than instances could start. Raise warm.min, which is %d, or give the host more cores.", t.Min)
	}
}

// judgeForTenant knows only what is the tenant's own: the pool's load would tell of its neighbours.
func judgeForTenant(v poolView, tenant *api.Tenant) verdict {
	var findings []finding
	for _, t := range v.Templates {
		switch t.State {
		case api.TemplateFailing:
			findings = append(findings, finding{critical, "Template " + t.Name + " cannot start instances.", "", "Tell the operator, who can see why."})
		case api.TemplateBuilding:
			findings = append(findings, t.building())
		}
	}
	if len(v.Templates) == 0 {
		findings = append(findings, finding{warning, "There is no template that you may use.", "", "Ask the operator to allow one."})
	}
	if limit := tenant.GetMaxLeases(); limit > 0 && tenant.GetLeases() >= limit {
		findings = append(findings, finding{
			warning, "You hold your whole quota of " + count(int(limit), "lease") + ", so the next acquire will be refused.", "",
			"Release a lease, or ask the operator for more.",
		})
	}
	return verdictOf(findings, "Your templates are serving, and you hold "+count(int(tenant.GetLeases()), "lease")+".")
}
