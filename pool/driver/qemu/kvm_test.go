//go:build kvm

package qemu_test

import (
	"testing"

	"github.com/warmpool/warmpool/pool/driver/drivertest"
	"github.com/warmpool/warmpool/pool/driver/qemu"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func TestConformanceKVM(t *testing.T) {
	config := templatetest.Config(t)
	var err error
	if config.Driver, err = qemu.New(t.Context(), qemu.Config{}); err != nil {
		t.Fatal(err)
	}
	drivertest.Run(t, config)
}
