/* Calls a function of unknown signature between avxsched_begin_call and avxsched_end_call.
 *
 * Stack arguments must lie just above the callee's return address, so nothing may stay on the
 * stack during the call. The caller's return address waits in r15 instead, where an unwinder that
 * sees only registers and stack, as perf's does, still finds it. r14 points to the `struct call`
 * that holds the caller's r14 and r15. Calls and returns stay paired, as a shadow stack requires.
 */
#include <cet.h>

#include "runtime.h"

.macro save_registers
    .irp register, rax, rdi, rsi, rdx, rcx, r8, r9, r10, r11
    push %\register
    .cfi_adjust_cfa_offset 8
    .endr
.endm

.macro restore_registers
    .irp register, r11, r10, r9, r8, rcx, rdx, rsi, rdi, rax
    pop %\register
    .cfi_adjust_cfa_offset -8
    .endr
.endm

/* DW_CFA_expression REGISTER, {DW_OP_breg14 OFFSET} */
.macro cfi_registers_in_record
    .cfi_escape 0x10, 14, 2, 0x7e, 0
    .cfi_escape 0x10, 15, 2, 0x7e, 8
.endm

/* DW_CFA_val_expression rip, {DW_OP_breg15 0}. With .cfi_register, libunwind 1.6 would read the
 * innermost frame's r15. */
.macro cfi_during_call
    .cfi_def_cfa_offset 0
    .cfi_escape 0x16, 16, 2, 0x7f, 0
    cfi_registers_in_record
.endm

/* Gives the caller back its return address and registers. Leaves the record in r11. */
.macro rebuild_caller
    push %r15
    .cfi_def_cfa_offset 8
    .cfi_offset %rip, -8
    mov %r14, %r11
    mov 8(%r11), %r15
    .cfi_restore %r15
    mov (%r11), %r14
    .cfi_restore %r14
.endm

.macro function name
    .globl \name
    .hidden \name
    .type \name, @function
\name:
    .cfi_startproc
.endm

.macro end name
    .cfi_endproc
    .size \name, . - \name
.endm

    .text
    .balign STUB_CODE_SIZE
function avxsched_stub_code
    .set .Lindex, 0
    .rept STUB_COUNT
    endbr64
    lea avxsched_stubs + .Lindex * STUB_DATA_SIZE(%rip), %r11
    jmp avxsched_before_call
    .balign STUB_CODE_SIZE
    .set .Lindex, .Lindex + 1
    .endr
end avxsched_stub_code

/* r11 is the `struct stub`. This falls through into the next two functions. */
function avxsched_before_call
    save_registers
    mov %rdi, %rsi
    mov %r11, %rdi
    lea 9 * 8(%rsp), %rdx
    call avxsched_begin_call
    test %rax, %rax
    jnz 1f
    .cfi_remember_state
    restore_registers
    jmp *(%r11)
1:  .cfi_restore_state
    mov %r14, (%rax)
    mov %r15, 8(%rax)
    mov %rax, %r14
    cfi_registers_in_record
    restore_registers
    pop %r15
end avxsched_before_call

function avxsched_wrapped_call
    .cfi_personality 0x1b, avxsched_personality /* DW_EH_PE_pcrel | DW_EH_PE_sdata4 */
    cfi_during_call
    call *(%r11)
end avxsched_wrapped_call

function avxsched_after_call
    cfi_during_call
    rebuild_caller
    save_registers
    mov %r11, %rdi
    call avxsched_end_call
    restore_registers
    ret
end avxsched_after_call

/* An exception lands here, and goes on as if the caller's own call had thrown it. */
function avxsched_landing_pad
    cfi_during_call
    endbr64
    rebuild_caller
    mov %r11, %rdi
    jmp avxsched_end_call_and_rethrow
end avxsched_landing_pad

/* The kernel takes each argument one place earlier, and the fourth in r10. */
function avxsched_syscall
    mov %rdi, %rax
    mov %rsi, %rdi
    mov %rdx, %rsi
    mov %rcx, %rdx
    mov %r8, %r10
    mov %r9, %r8
    mov 8(%rsp), %r9
    syscall
    ret
end avxsched_syscall

    .section .note.GNU-stack, "", @progbits
