// Package suite is `make bench`: every driver, level and interface beside the
// peers, in one run. Each benchmark runs once, whatever -benchtime says, on
// services that are the built binary. It needs root, and a quiet machine.
package suite
