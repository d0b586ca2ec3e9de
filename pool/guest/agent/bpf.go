package agent

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

type instruction struct {
	// registers has the source in its high half, and the destination in its low.
	op, registers uint8
	offset        int16
	value         int32
}

// Operations. A store takes its value from the instruction, and a save from a register.
const (
	load, loadWide     = 0x61, 0x18
	store, storeWide   = 0x62, 0x7a
	save, saveWide     = 0x63, 0x7b
	dup, set, add, and = 0xbf, 0xb7, 0x07, 0x57
	ifEqual, ifUnequal = 0x15, 0x55
	call, exit         = 0x85, 0x95
)

// toEnd is the offset of a jump that endingInPass fills in.
const toEnd = 1<<15 - 1

func endingInPass(code []instruction) []instruction {
	for i := range code {
		if code[i].offset == toEnd {
			code[i].offset = int16(len(code) - i - 1)
		}
	}
	const pass = 1
	return append(code, instruction{set, 0x00, 0, pass}, instruction{exit, 0, 0, 0})
}

func makeMap(kind, keySize, valueSize, entries uint32) (int, error) {
	return bpf(unix.BPF_MAP_CREATE, &[...]uint32{kind, keySize, valueSize, entries})
}

func loadProgram(kind, hook uint32, code []instruction) (int, error) {
	return bpf(unix.BPF_PROG_LOAD, &struct {
		kind, length uint32
		code         *instruction
		license      *byte
		_            [44]byte
		hook         uint32
	}{kind: kind, length: uint32(len(code)), code: &code[0], license: new(byte), hook: hook})
}

func bpf[T any](command uintptr, attributes *T) (int, error) {
	var pinner runtime.Pinner // Moves attributes, and all it points to, off the stack.
	pinner.Pin(attributes)
	defer pinner.Unpin()
	fd, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attributes)), unsafe.Sizeof(*attributes))
	if errno != 0 {
		return -1, errno
	}
	return int(fd), nil
}
