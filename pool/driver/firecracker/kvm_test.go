//go:build kvm

package firecracker_test

import (
	"testing"

	"github.com/warmpool/warmpool/pool/driver/drivertest"
	"github.com/warmpool/warmpool/pool/driver/firecracker"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func TestConformanceKVM(t *testing.T) {
	config := templatetest.Config(t)
	var err error
	if config.Driver, err = firecracker.New(t.Context(), firecracker.Config{}); err != nil {
		t.Fatal(err)
	}
	drivertest.Run(t, config)
}
