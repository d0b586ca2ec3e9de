package oci

import (
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// coreGuard is the one core limit at which a crash does not run the host's core
// handler, as root and outside every cap. It is too small for a core file.
const coreGuard = 1

// allowCoreGuard raises the service's hard limit if a sandbox could not otherwise be given the guard.
func allowCoreGuard() error {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_CORE, &limit)
	if err == nil && limit.Max < coreGuard {
		err = unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{Cur: limit.Cur, Max: coreGuard})
	}
	if err != nil {
		return fmt.Errorf("driver container needs a hard core limit of at least 1, to keep crashes from the host's core handler: raise `ulimit -Hc` or LimitCORE=: %w", err)
	}
	return nil
}

// limitCalls are the system calls that set a limit, which limitRules stand in for.
var limitCalls = []string{"setrlimit", "prlimit64"}

// limitRules keep the guard in place, since anyone may lower a limit. Setting
// the core limit succeeds and changes nothing: programs that want no core file
// get none, and many stop if the call fails.
func limitRules() []specs.LinuxSyscall {
	var rules []specs.LinuxSyscall
	add := func(name string, action specs.LinuxSeccompAction, args ...specs.LinuxSeccompArg) {
		rule := specs.LinuxSyscall{Names: []string{name}, Action: action, Args: args}
		if action == specs.ActErrno {
			rule.ErrnoRet = new(uint)
		}
		rules = append(rules, rule)
	}
	is := func(index uint, value uint64) specs.LinuxSeccompArg {
		return specs.LinuxSeccompArg{Index: index, Value: value, Op: specs.OpEqualTo}
	}
	// A filter sees 64 bits where the kernel reads 32, so "any but the core limit" would let that through.
	const resources = 16
	for resource := range uint64(resources) {
		if resource != unix.RLIMIT_CORE {
			add("setrlimit", specs.ActAllow, is(0, resource))
			add("prlimit64", specs.ActAllow, is(1, resource))
		}
	}
	add("setrlimit", specs.ActErrno, is(0, unix.RLIMIT_CORE))
	// prlimit64 takes the new limit and a place for the old. With both it is refused, since the old would stay unwritten.
	add("prlimit64", specs.ActAllow, is(1, unix.RLIMIT_CORE), is(2, 0))
	add("prlimit64", specs.ActErrno, is(1, unix.RLIMIT_CORE), specs.LinuxSeccompArg{Index: 2, Op: specs.OpNotEqual}, is(3, 0))
	return rules
}
