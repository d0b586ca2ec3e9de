package pool

import "context"

// Ladder makes the instances of one version of a template.
type Ladder[I Instance] interface {
	Info() LadderInfo
	// Start restores an instance and proves it. After an error nothing is left running.
	Start(ctx context.Context, job Job) (I, error)
	// Close is called once the version is retired and its last instance is gone.
	Close() error
}

// LadderInfo describes a version. It does not change.
type LadderInfo struct {
	// Version names it for people.
	Version string
	// CPUs and Memory, in bytes, are the caps of one instance.
	CPUs   int
	Memory int64
	// InPlace is whether a reset may keep the running machine.
	InPlace bool
}

// Instance is a place in the pool, which keeps its ID from one incarnation to the next.
type Instance interface {
	// Alive asks the host, without blocking, whether the incarnation could serve a lease.
	Alive() bool
	// Park stops an idle instance from using CPU.
	Park(ctx context.Context) error
	// Restore takes an idle instance through the snapshot rung and proves it.
	Restore(ctx context.Context, job Job) error
	// Destroy may be repeated.
	Destroy(ctx context.Context) error
}

// Incarnation is one VMM process.
type Incarnation struct {
	ID  string
	PID int
	// Exited and Disconnected are closed when the process, or the channel to its agent, has ended.
	Exited, Disconnected <-chan struct{}
}

// Job is the pool's side of one start or reset.
type Job interface {
	InstanceID() string
	// Climb says why a reset may not be done in place. It is empty when it may.
	Climb() Reason
	// Admit waits for a turn to restore a snapshot, which lasts until the job
	// ends. It returns ErrClosed when the pool is closed first.
	Admit() error
	// CallerWaiting reports whether someone waits for this instance, so that
	// what only makes it faster is better left out. Ask at the last moment.
	CallerWaiting() bool
	// Proving reports that the proofs of this incarnation begin.
	Proving(Incarnation)
}

// Clean resets an instance after a lease and proves it. It reports whether the
// machine that the lease ran in was kept. An error has the instance destroyed,
// and counts against the template unless it wraps ErrGivenUp.
type Clean func(ctx context.Context, job Job) (inPlace bool, err error)

// Reason is why a reset goes to the snapshot rung. It is fit for a metric's label.
type Reason string

// The pool's reasons. With ReasonShutdown or ReasonRetired the instance is to be destroyed once it is proved.
const (
	ReasonLevel     Reason = "level"
	ReasonNoSubject Reason = "no-subject"
	ReasonMaxLeases Reason = "max-leases"
	ReasonMaxAge    Reason = "max-age"
	ReasonNeeded    Reason = "change-of-hands"
	ReasonRetired   Reason = "retired-version"
	ReasonShutdown  Reason = "shutdown"
	ReasonAdopted   Reason = "adopted"
)
