// Package faults is the fault campaign and the upgrade test. Both need root.
//
// In the campaign, three `warmpool serve` processes and a Redis run under load,
// with real guests on the container driver, while they are killed, paused and
// partitioned, their disks and Redis are filled, their caches are damaged, and a
// greedy tenant does its worst. What the clients saw is then checked with Porcupine, and against
// the records and the host. A seed fixes the faults and the clients' choices,
// but not how they interleave.
//
// The upgrade test has a released build leave records and running leases, and
// finds them whole under this one.
package faults
