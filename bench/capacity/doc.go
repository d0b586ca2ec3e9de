// Package capacity measures the pool's sizing. Its tests and its benchmark
// replay loads against the real pool in virtual time, with a model of a host's
// cores in place of guests. It has no code of its own.
package capacity
