//go:build linux

package main

import (
	"os"
	"testing"
)

// smallDisk starts each script, which has a mount namespace of its own. In
// a lease sync writes nothing, so a direct read sends a file to the disk.
const smallDisk = `
mkdir state; mount -t tmpfs -o size=260m,mode=700 disk state
serve() {
	warmpool serve --driver qemu-emulated --listen 127.0.0.1:0 --config pool.yaml --log-level error & service=$!
	until warmpool status >/dev/null 2>&1; do kill -0 $service; sleep 0.1; done
}
trap 'kill -INT $service; wait' EXIT
serve
`

// onSmallDisk runs a script beside a service whose state folder is a small tmpfs. It must print each of want.
func onSmallDisk(t *testing.T, config, script string, want ...string) {
	t.Helper()
	u := newUser(t)
	u.write(t, "pool.yaml", config)
	unshare := []string{"--mount"}
	if os.Geteuid() != 0 {
		// As the same user, who keeps the right to mount.
		unshare = append(unshare, "--map-current-user", "--keep-caps")
	}
	r := u.startProgram(t, "unshare", append(unshare, "sh", "-ec", smallDisk+script)...).wait()
	if wantAll(t, r.stdout, want...); t.Failed() {
		t.Log(r.stderr)
	}
}

func TestAFullDiskRefusesNewLeasesAndLosesNoRecord(t *testing.T) {
	t.Parallel()
	onSmallDisk(t, "templates: {default: {disk: 16MiB, warm: {min: 0, max: 3}}}", `
first=$(warmpool acquire --wait 3m); second=$(warmpool acquire --wait 3m)
cat /dev/zero >state/filler 2>/dev/null || true
warmpool acquire 2>&1 || true
for n in $(seq 20); do warmpool renew $first --ttl 1h >/dev/null; done
warmpool release $second --wait >/dev/null || true
kill -KILL $service; wait $service || true
cat /dev/zero >>state/filler 2>/dev/null || true
serve
warmpool exec $first -- echo the first runs
warmpool receipt $second --signed >signed; warmpool verify signed >/dev/null && echo the second has its receipt
warmpool leases $second --json
rm state/filler
warmpool acquire --wait 3m >/dev/null && echo admitted again
`, "disk is full", "the first runs", "has its receipt", `"released"`, "admitted again")
}

func TestALeaseIsAdmittedOnlyAgainstSpaceThatIsThere(t *testing.T) {
	t.Parallel()
	// About 130 MiB can be promised, and the lease with an output needs its disk twice.
	const config = "templates: {default: {disk: 40MiB, warm: {min: 0, max: 4}}, large: {warm: {min: 0}}}"
	onSmallDisk(t, config, `
warmpool acquire --template large --wait 3m 2>&1 || true
warmpool status
a=$(warmpool acquire --wait 3m); b=$(warmpool acquire --wait 3m --output /tmp/r)
warmpool acquire --wait 0 2>&1 || true
warmpool exec $a -- sh -c 'yes > /tmp/fill; dd if=/tmp/fill of=/dev/null bs=1M iflag=direct' 2>/dev/null || true
warmpool exec $b -- sh -c 'seq 200000 > /tmp/r; dd if=/tmp/r of=/dev/null bs=1M iflag=direct'
warmpool release $b --wait --json
seq 200000 > want; warmpool outputs $b /tmp/r | cmp - want && echo the output is whole
warmpool acquire --wait 3m >/dev/null && echo its room is free again
`, "host.disk has no space for the `disk: 1GiB` of template large", "within the wait, host.disk had no space",
		"large: failed: no lease is admitted", `"disk": "intact"`, "the output is whole", "its room is free again")
}

func TestALostWriteFailsTheOutputsAndStandsInTheReceipt(t *testing.T) {
	t.Parallel()
	onSmallDisk(t, "host: {disk: 10GiB}\ntemplates: {default: {warm: {min: 0, max: 2}}}", `
b=$(warmpool acquire --wait 3m --output /tmp/r --output /etc/passwd)
cat /dev/zero >state/filler 2>/dev/null || true
warmpool exec $b -- sh -c 'seq 200000 > /tmp/r; dd if=/tmp/r of=/dev/null bs=1M iflag=direct' || true
rm state/filler
warmpool release $b --wait --json || echo the release says so
warmpool outputs $b /tmp/r 2>&1 >/dev/null || true
echo "$(find state -path 'state/outputs/*' -type f | wc -l) objects"
`, `"disk": "writes-lost"`, "the release says so", "/tmp/r was not collected: the host lost writes", "\n0 objects")
}

func TestRunAndReleaseTellOfALostWrite(t *testing.T) {
	t.Parallel()
	onSmallDisk(t, "host: {disk: 10GiB}\ntemplates: {default: {warm: {min: 0, max: 2}}}", `
write='seq 200000 > /tmp/r; dd if=/tmp/r of=/dev/null bs=1M iflag=direct; true'
b=$(warmpool acquire --wait 3m)
mkfifo go running
warmpool run --wait 3m -- sh -c "echo; read go; $write" <go >running 2>said & run=$!
exec 3>go; read started <running
cat /dev/zero >state/filler 2>/dev/null || true
echo >&3; wait $run || echo "run exits with $?: $(tail -n 1 said)"
warmpool exec $b -- sh -c "$write"
echo "release says: $(warmpool release $b 2>&1)"
rm state/filler
`, "run exits with 125: warmpool: the host lost writes", "release says: warmpool: the host lost writes")
}
