// Package controlplane has the benchmarks of everything around the guests:
// HTTP, admission, the pool, signed receipts and the store. Machines are
// stand-ins that cost nothing, so the benchmarks need the build tag standin.
package controlplane
