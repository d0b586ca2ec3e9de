// Package faults is the fault campaign, as tests. Three `warmpool serve`
// processes and a Redis run under load, with real guests on the container
// driver, while they are killed, paused and partitioned. What the clients saw is
// then checked with Porcupine, and against the records and the host. It needs root.
//
// A seed fixes the faults and the clients' choices, but not how they interleave.
package faults
