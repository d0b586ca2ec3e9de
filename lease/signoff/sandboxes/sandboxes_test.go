// The sign-off on the drivers that need root, which is why it is a package of its own.
package sandboxes_test

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/signoff"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func TestSandboxesPassTheSignOff(t *testing.T) {
	for runtime, plantable := range map[oci.Runtime]int{oci.Container: 23, oci.GVisor: 20} {
		t.Run(string(runtime), func(t *testing.T) {
			config := signoff.Config{Template: templatetest.Config(t), Resets: 3, Pool: pool.Template{Budget: time.Hour}}
			config.StateDir = config.Template.RunDir
			config.Template.RunDir, config.Template.Level = filepath.Join(config.StateDir, "instances"), driver.LevelEnv
			var err error
			if config.Template.Driver, err = oci.New(t.Context(), runtime); err != nil {
				t.Fatal(err)
			}
			report, err := signoff.Run(t.Context(), config)
			if err != nil {
				t.Fatal(err)
			}
			caught := 0
			for _, residue := range report.Residues {
				if residue.Disabled.Outcome == signoff.Caught && residue.Disabled.Hunted {
					caught++
				}
			}
			if !report.Passed || caught < plantable || report.Soak.InPlace != config.Resets {
				t.Errorf("%d caught, soak %+v, claims %+v", caught, report.Soak, report.Claims)
			}
		})
	}
}
