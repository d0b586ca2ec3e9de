package oci_test

import (
	"testing"

	"github.com/warmpool/warmpool/pool/driver/drivertest"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func TestConformance(t *testing.T) {
	for _, runtime := range []oci.Runtime{oci.Container, oci.GVisor} {
		t.Run(string(runtime), func(t *testing.T) {
			config := templatetest.Config(t)
			var err error
			if config.Driver, err = oci.New(t.Context(), runtime); err != nil {
				t.Fatal(err)
			}
			drivertest.Run(t, config)
		})
	}
}
