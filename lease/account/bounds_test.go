package account

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/warmpool/warmpool/lease/units"
)

func TestTheManualHasEveryBoundWithItsValue(t *testing.T) {
	size := func(bytes units.Size) string {
		return regexp.MustCompile(`\D+`).ReplaceAllString(bytes.String(), " $0")
	}
	count := humanize.Comma
	seconds := func(d time.Duration) string { return fmt.Sprint(d.Seconds(), " s") }
	values := map[string]string{
		"KeylessMemory": size(KeylessMemory), "KeylessTime": seconds(KeylessTime), "WrongLinkHashes": count(WrongLinkHashes),
		"HeaderBytes": size(HeaderBytes), "MessageBytes": size(MessageBytes), "MessageTime": seconds(MessageTime),
		"EgressRequestBytes": size(EgressRequestBytes), "PageBytes": size(PageBytes), "PageWork": size(PageWork), "UsageBytes": size(UsageBytes),
		"Connections": count(Connections), "Calls": count(Calls), "PerLease": count(PerLease), "HTTP2Window": size(HTTP2Window),
		"RequestMemory": size(RequestMemory), "ReplyMemory": size(ReplyMemory), "WorkMemory": size(WorkMemory), "OutputMemory": size(OutputMemory),
		"EndedCommands": count(EndedCommands), "SignInLinks": count(SignInLinks), "CPUShare": count(CPUShare), "NeighbourTime": seconds(NeighbourTime),
		"EgressMemory": size(EgressMemory), "EgressBulkMemory": size(EgressBulkMemory), "EgressSocketShare": count(EgressSocketShare),
		"EgressPerSecond": count(EgressPerSecond), "EgressBurst": count(EgressBurst), "EgressSavesPerSecond": count(EgressSavesPerSecond),
		"UnreadFrames": size(UnreadFrames), "GrownWindows": size(GrownWindows),
		"HistoryAge": fmt.Sprint(int(HistoryAge/units.Day), " days"), "LeaseEvents": count(LeaseEvents), "TenantEvents": count(TenantEvents), "UsageRows": count(UsageRows),
		"LeaseWorkMemory": size(LeaseWorkMemory), "LeaseOutputMemory": size(LeaseOutputMemory), "LeaseEndedCommands": count(LeaseEndedCommands),
		"LeaseEgressMemory": size(LeaseEgressMemory), "LeaseEgressSockets": count(LeaseEgressSockets),
		"Streams": count(Streams), "Commands": count(Commands), "CommandOutput": size(CommandOutput), "Readers": count(Readers), "Watches": count(Watches),
		"EgressConnections": count(EgressConnections), "GuestFrames": size(GuestFrames), "GuestHandlers": count(GuestHandlers),
		"Tightenings": count(Tightenings), "EgressHistoryBytes": size(EgressHistoryBytes), "SecretChanges": count(SecretChanges),
		"SecretBytes": size(SecretBytes), "DenialBytes": size(DenialBytes), "NameBytes": size(NameBytes), "DiskMargin": size(DiskMargin),
	}
	read := func(path string) string {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	rows := strings.Split(read("../../docs/limits.md"), "\n")
	declared := regexp.MustCompile(`(?m)^(?:\t|const )([A-Z]\w*) +=`).FindAllStringSubmatch(read("bounds.go"), -1)
	if len(declared) != len(values) {
		t.Errorf("bounds.go has %d bounds, and this test %d", len(declared), len(values))
	}
	for _, match := range declared {
		name := match[1]
		at := slices.IndexFunc(rows, func(row string) bool { return strings.Contains(row, "`"+name+"`") })
		if at < 0 || values[name] == "" || !strings.Contains(strings.Split(rows[at], "|")[3], " "+values[name]) {
			t.Errorf("the manual has no row that gives %s as %q", name, values[name])
		}
	}
}
