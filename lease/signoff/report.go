package signoff

import (
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// Report is all that one sign-off found. It holds no secret.
type Report struct {
	// Passed is whether every claim held.
	Passed bool    `json:"passed"`
	Claims []Claim `json:"claims"`

	Template    Subject   `json:"template"`
	Version     string    `json:"version"`
	Host        string    `json:"host"`
	Began       time.Time `json:"began"`
	Seconds     float64   `json:"seconds"`
	ThreatModel []string  `json:"threat_model"`

	Ladder   []Rung    `json:"ladder"`
	Residues []Residue `json:"residues"`
	// Proofs followed the hostile lease, at the template's level.
	Proofs []Proof `json:"proofs"`
	Suites []Suite `json:"suites"`
	Baked  []Baked `json:"baked_credentials"`
	Soak   Soak    `json:"soak"`
}

// Claim is one promise, and whatever broke it.
type Claim struct {
	Name     string   `json:"name"`
	Text     string   `json:"text"`
	Held     bool     `json:"held"`
	Measured string   `json:"measured"`
	Failures []string `json:"failures,omitempty"`
}

// Subject is the template that was signed off.
type Subject struct {
	Name           string          `json:"name"`
	Image          string          `json:"image"`
	ImageDigest    string          `json:"image_digest"`
	SnapshotDigest string          `json:"snapshot_digest"`
	Driver         string          `json:"driver"`
	DriverVersion  string          `json:"driver_version"`
	Boundary       driver.Boundary `json:"boundary"`
	Caps           driver.Caps     `json:"caps"`
	Reset          driver.Level    `json:"reset"`
}

// Rung is one level of the ladder.
type Rung struct {
	Level      driver.Level `json:"level"`
	Discards   string       `json:"discards"`
	Configured bool         `json:"configured"`
	// Supported is whether the driver can reset at this level.
	Supported bool  `json:"supported"`
	Cost      *Cost `json:"cost,omitempty"`
	// Alarm is why the proofs failed after a whole reset at this level.
	Alarm string `json:"alarm,omitempty"`
}

// Cost is medians: of the rung alone, of the seven proofs, and from release to ready.
type Cost struct {
	Samples  int     `json:"samples"`
	RungMS   float64 `json:"rung_ms"`
	ProofsMS float64 `json:"proofs_ms"`
	ResetMS  float64 `json:"reset_ms"`
}

// Residue is one row of the matrix.
type Residue struct {
	Name string `json:"name"`
	What string `json:"what"`
	// Step is what should discard it, and Hunter who looked for it: the next lease or the host.
	Step   Step   `json:"step"`
	Hunter string `json:"hunter"`
	// Levels are in the order of Report.Ladder.
	Levels   []Cell `json:"levels"`
	Disabled Catch  `json:"disabled"`
}

// Cell is what became of one residue at one level.
type Cell struct {
	Level  driver.Level `json:"level"`
	Fate   Fate         `json:"fate"`
	Detail string       `json:"detail,omitempty"`
}

// Fate is what the hunt found.
type Fate string

// The fates. The last three break a claim.
const (
	Gone     Fate = "gone"
	Kept     Fate = "kept"   // it is above the level, and the receipt says so
	NotTried Fate = "n/a"    // the driver lacks the level, or it could not be planted
	Leaked   Fate = "leaked" // the level should have discarded it
	Untold   Fate = "untold" // it is above the level, but its proof did not say that it was kept
	Unseen   Fate = "unseen" // the hunt missed it even before the reset
)

var faults = map[Fate]string{
	Leaked: "outlasts a reset at", Untold: "is kept without the receipt saying so at", Unseen: "was not found even before the reset at",
}

// Fault reports whether the fate breaks a claim.
func (f Fate) Fault() bool { return faults[f] != "" }

// Catch is what a proof made of a residue when the step that discards it was left out.
type Catch struct {
	Without Step         `json:"without"`
	Proof   receipt.Name `json:"proof"`
	Outcome Outcome      `json:"outcome"`
	// Hunted is whether the hunt found it too.
	Hunted bool `json:"hunted"`
	// Detail is what the proof saw, or why it was not tried.
	Detail string `json:"detail"`
}

// Outcome is whether a proof noticed.
type Outcome string

// The outcomes.
const (
	Caught    Outcome = "caught"
	Missed    Outcome = "missed"
	Unplanted Outcome = "cannot be planted"
	Unproved  Outcome = "no proof looks"
)

// Tried reports whether there was both a residue and a proof to catch it.
func (o Outcome) Tried() bool { return o != Unplanted && o != Unproved }

// Proof is a proof's outcome beside its claim.
type Proof struct {
	receipt.Proof
	Claim string `json:"claim"`
}

// Suite is a set of attacks, all of which have to fail.
type Suite struct {
	Name   string  `json:"name"`
	Title  string  `json:"title"`
	Claim  string  `json:"claim"`
	Checks []Check `json:"checks"`
}

// Check is one attack. Held means that it failed.
type Check struct {
	Name  string `json:"name"`
	Tried string `json:"tried"`
	Held  bool   `json:"held"`
	Saw   string `json:"saw"`
}

// Baked is a variable or file of the template that looks like a credential.
// It is a guess from names and forms, so it breaks no claim.
type Baked struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
	Why  string `json:"why"`
}

// Soak is a run of leases from a real pool.
type Soak struct {
	Resets int `json:"resets"`
	// InPlace counts those that kept their machine. The reuse limits send the others to the snapshot rung.
	InPlace     int `json:"in_place"`
	FalseAlarms int `json:"false_alarms"`
	// Alarms has the first few.
	Alarms       []string `json:"alarms,omitempty"`
	AcquireP50MS float64  `json:"acquire_p50_ms"`
	AcquireP95MS float64  `json:"acquire_p95_ms"`
	BudgetMS     float64  `json:"budget_ms"`
}

var threatModel = []string{
	"Tenants run hostile code, and may take over their guest's kernel and our agent.",
	"We protect other tenants' data and credentials, the host, and the network behind it.",
	"We trust the host kernel, the VMM, the store and the operator; CPU side channels (clones share clean " +
		"snapshot pages and a kernel layout) and what a lease already sent to an allowed host are out of scope.",
}

var discards = map[driver.Level]string{
	driver.LevelFilesystem: "every writable layer and mount, and the disk blocks under them",
	driver.LevelSockets:    "lingering sockets, System V and POSIX IPC",
	driver.LevelEnv:        "lease variables, hostname, keyrings",
	driver.LevelPageCache:  "the guest's page cache and freed memory",
	driver.LevelSnapshot:   "the machine's process, its memory and its disk",
}

func (s *session) newReport(began time.Time) *Report {
	t := s.configured
	report := &Report{
		Template: Subject{
			Name: t.Config.Name, Image: t.Config.Image, ImageDigest: t.ImageDigest, SnapshotDigest: t.SnapshotDigest,
			Driver: t.Driver.Name, DriverVersion: t.Driver.Version, Boundary: t.Driver.Boundary, Caps: t.Config.Caps, Reset: t.Config.Level,
		},
		Version: s.Version, Host: describeHost(), Began: began.UTC().Truncate(time.Second), ThreatModel: threatModel,
		Suites: make([]Suite, len(suites)), Soak: Soak{BudgetMS: receipt.Milliseconds(s.Pool.Budget)},
	}
	var untried []Cell
	for _, level := range driver.Levels() {
		report.Ladder = append(report.Ladder, Rung{Level: level, Discards: discards[level], Configured: level == t.Config.Level, Supported: s.honours(level)})
		untried = append(untried, Cell{level, NotTried, "this driver cannot reset at this level"})
	}
	for _, r := range residues {
		row := Residue{Name: r.name, What: r.what, Step: r.step, Hunter: "next lease", Levels: slices.Clone(untried)}
		if r.outside != nil {
			row.Hunter = "host"
		}
		report.Residues = append(report.Residues, row)
	}
	return report
}

func describeHost() string {
	host := fmt.Sprintf("%d CPUs", runtime.NumCPU())
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if cpus, _ := proc.CPUInfo(); len(cpus) > 0 {
			host += ", " + cpus[0].ModelName
		}
	}
	return host
}

func (r *Report) addProofs(all receipt.Proofs) {
	for _, definition := range proofs.Definitions() {
		r.Proofs = append(r.Proofs, Proof{all.Get(definition.Name), definition.Claim})
	}
}
