package oci_test

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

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

func TestASandboxIsNotGivenTheHostsDevNull(t *testing.T) {
	config := templatetest.Config(t)
	var err error
	if config.Driver, err = oci.New(t.Context(), oci.GVisor); err != nil {
		t.Fatal(err)
	}
	var before, after unix.Stat_t
	err = unix.Stat("/dev/null", &before)
	templatetest.Start(t, templatetest.Build(t, config))
	// The time of change shows a chown even to the owner that it has.
	if err := errors.Join(err, unix.Stat("/dev/null", &after)); err != nil || after.Ctim != before.Ctim {
		t.Errorf("/dev/null was changed, and belongs to user %d: %v", after.Uid, err)
	}
}
