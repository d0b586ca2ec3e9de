package e2b

import (
	"testing"

	"github.com/warmpool/warmpool/lease/api"
)

func TestAllowingEverythingNeverCancelsADenial(t *testing.T) {
	for _, asked := range []network{
		{AllowOut: []string{"::/0"}, Internet: new(false)},
		{AllowOut: []string{"::/0"}, DenyOut: []string{"0.0.0.0/0"}},
	} {
		if policy, err := asked.policy(); api.ReasonOf(err) != api.ReasonInvalid {
			t.Errorf("%+v gave %v, %v", asked, policy, err)
		}
	}
}
