package qemu

import (
	"fmt"
	"strconv"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// emulatedCPU is x86-64-v2, which current distributions and NumPy need. Wider
// vectors would be chosen by libraries, and are slower to emulate.
const emulatedCPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+aes,+pclmulqdq,+rdrand,-svm"

// machineArguments describe the hardware, which a restore must repeat exactly.
func (d *Driver) machineArguments(caps driver.Caps) []string {
	accelerator, cpu := "kvm", "host"
	if d.emulated {
		// tb-size bounds the host memory, in MiB, that translated code may take.
		accelerator, cpu = "tcg,tb-size=128", emulatedCPU
	}
	return []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", "microvm,rtc=on,memory-backend=ram,dump-guest-core=off,mem-merge=off",
		"-accel", accelerator, "-cpu", cpu, "-smp", strconv.Itoa(caps.CPUs), "-m", fmt.Sprint(caps.Memory, "B"),
		"-global", "virtio-mmio.force-legacy=off",
		"-drive", "id=root,if=none,format=raw,file.locking=off,readonly=on,file=" + jailedRoot,
		"-drive", "id=scratch,if=none,format=raw,file.locking=off,cache=unsafe,werror=report,file=" + jailedScratch,
		"-device", "virtio-blk-device,drive=root",
		"-device", "virtio-blk-device,drive=scratch",
		"-device", "virtio-serial-device,max_ports=2",
		"-device", "virtserialport,chardev=channel,name=" + wire.SerialName,
	}
}

func (d *Driver) kernelArguments() []string {
	arguments := []string{"console=ttyS0", "quiet", "reboot=t", "panic=-1", "pci=off", "swiotlb=noforce", "i8042.nokbd", "i8042.noaux"}
	if d.emulated {
		// A loaded emulator cannot calibrate the TSC, and the boot then hangs. It does not speculate either.
		arguments = append(arguments, "tsc_early_khz="+strconv.Itoa(d.tscKHz), "tsc=reliable", "no_timer_check", "mitigations=off")
	}
	return arguments
}
