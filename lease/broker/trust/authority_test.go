package trust_test

import (
	"fmt"
	"path/filepath"
	"runtime"
	"testing"
	"weak"

	"github.com/warmpool/warmpool/lease/broker/trust"
)

func TestAMintKeepsNoLargeAuthority(t *testing.T) {
	mint := trust.NewMint(filepath.Join(t.TempDir(), "key"))
	var hosts []string
	for i := range 1000 {
		hosts = append(hosts, fmt.Sprintf("host-%d.test", i))
	}
	authority, err := mint.Authority(hosts)
	if err == nil {
		_, err = authority.Leaf(hosts[0])
	}
	if err != nil {
		t.Fatal(err)
	}
	kept := weak.Make(authority)
	runtime.GC()
	if kept.Value() != nil {
		t.Error("it outlasts its lease")
	}
	runtime.KeepAlive(mint)
}
