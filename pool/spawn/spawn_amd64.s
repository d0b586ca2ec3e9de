//go:build linux

#include "go_asm.h"
#include "textflag.h"

#define SYS_rt_sigprocmask 14
#define SYS_clone 56
#define SYS_exit 60
#define SIG_SETMASK 2

// func clone(flags uintptr, steps *Step, count uintptr, masks *[2]uint64) uintptr
TEXT ·clone(SB), NOSPLIT|NOFRAME, $0-40
	MOVQ  steps+8(FP), R12
	MOVQ  count+16(FP), R13
	MOVQ  masks+24(FP), BX

	// Block masks[0], keeping the old mask in masks[1].
	MOVQ  $SIG_SETMASK, DI
	MOVQ  BX, SI
	LEAQ  8(BX), DX
	MOVQ  $8, R10
	MOVQ  $SYS_rt_sigprocmask, AX
	SYSCALL

	MOVQ  flags+0(FP), DI
	XORQ  SI, SI
	XORQ  DX, DX
	XORQ  R10, R10
	XORQ  R8, R8
	MOVQ  $SYS_clone, AX
	SYSCALL
	TESTQ AX, AX
	JEQ   step

	MOVQ  AX, ret+32(FP)
	MOVQ  $SIG_SETMASK, DI
	LEAQ  8(BX), SI
	XORQ  DX, DX
	MOVQ  $8, R10
	MOVQ  $SYS_rt_sigprocmask, AX
	SYSCALL
	RET

	// The child shares the parent's stack, and so never touches it.
next:
	ADDQ  $Step__size, R12
	DECQ  R13

step:
	TESTQ R13, R13
	JLE   exit
	MOVQ  Step_trap(R12), AX
	MOVQ  (Step_args+0)(R12), DI
	MOVQ  (Step_args+8)(R12), SI
	MOVQ  (Step_args+16)(R12), DX
	MOVQ  (Step_args+24)(R12), R10
	MOVQ  (Step_args+32)(R12), R8
	MOVQ  (Step_args+40)(R12), R9
	MOVQ  Step_onError(R12), BX
	CMPQ  BX, $const_jump
	JEQ   taken
	SYSCALL
	CMPQ  BX, $const_jumpOnZero
	JLT   store
	TESTQ AX, AX
	JGT   store
	JEQ   taken
	CMPQ  BX, $const_jumpOnNothing
	JNE   store

taken:
	MOVQ  R8, R13
	MOVQ  R9, R12
	JMP   step

store:
	MOVQ  AX, Step_result(R12)
	CMPQ  AX, $-const_maxErrno
	JCS   next
	CMPQ  BX, $const_exitOnError
	JEQ   exit
	CMPQ  BX, $const_skipNextOnError
	JNE   next
	ADDQ  $Step__size, R12
	DECQ  R13
	JMP   next

exit:
	MOVQ  $127, DI
	MOVQ  $SYS_exit, AX
	SYSCALL
	JMP   exit
