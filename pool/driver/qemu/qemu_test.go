package qemu_test

import (
	"testing"

	"github.com/warmpool/warmpool/pool/driver/drivertest"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func TestConformanceEmulated(t *testing.T) { drivertest.Run(t, templatetest.Config(t)) }
