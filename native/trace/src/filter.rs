//! The seccomp filter that stops a thread at the few system calls which concern the tracer.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::{errno::Errno, sys::prctl};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const SET_FILTER: i32 = libc::SECCOMP_SET_MODE_FILTER as i32;
const SHM_EXEC: i32 = 0o100000;
const PR_SET_MDWE: i32 = 65;
const ARCH_REQ_XCOMP_PERM: i32 = 0x1023;
/// With any of these flags, a file is not opened just to be read.
pub const NOT_FOR_READING: i32 = libc::O_ACCMODE | libc::O_CREAT | libc::O_DIRECTORY | libc::O_PATH;

/// A test of an argument's low 32 bits: a BPF jump, and how far it goes if true and if false.
/// A jump of 0 stops the thread.
type Test = (u32, u8, u8);
const ALWAYS: Test = (BPF_JEQ, 0, 0);
const IS: Test = (BPF_JEQ, 0, 1);
const HAS_ANY: Test = (BPF_JSET, 0, 1);
const HAS_NONE: Test = (BPF_JSET, 1, 0);

/// A system call, the index of an argument, its test, and the value to test it with.
const RULES: &[(i64, u32, Test, i32)] = &[
    (libc::SYS_mmap, 2, HAS_ANY, libc::PROT_EXEC),
    (libc::SYS_mprotect, 2, HAS_ANY, libc::PROT_EXEC),
    (libc::SYS_pkey_mprotect, 2, HAS_ANY, libc::PROT_EXEC),
    (libc::SYS_mremap, 0, ALWAYS, 0),
    (libc::SYS_shmat, 2, HAS_ANY, SHM_EXEC),
    (libc::SYS_seccomp, 0, IS, SET_FILTER),
    (libc::SYS_prctl, 0, IS, libc::PR_SET_SECCOMP),
    (libc::SYS_prctl, 0, IS, PR_SET_MDWE),
    (libc::SYS_open, 1, HAS_NONE, NOT_FOR_READING),
    (libc::SYS_openat, 2, HAS_NONE, NOT_FOR_READING),
    (libc::SYS_openat2, 0, ALWAYS, 0),
    (libc::SYS_rt_sigaction, 0, IS, libc::SIGTRAP),
    (libc::SYS_rt_sigaction, 0, IS, libc::SIGSEGV),
    (libc::SYS_rt_sigaction, 0, IS, libc::SIGILL),
    (libc::SYS_rt_sigprocmask, 1, HAS_ANY, -1),
    (libc::SYS_ptrace, 0, ALWAYS, 0),
    (libc::SYS_pkey_alloc, 0, ALWAYS, 0),
    (libc::SYS_arch_prctl, 0, IS, ARCH_REQ_XCOMP_PERM),
];

/// Has the calls in `RULES` stop this process and all that it starts. With no tracer, they fail.
pub fn install_filter() -> io::Result<()> {
    let step = |code: u32, k, jt, jf| sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    // In struct seccomp_data, the call's number is at 0, the ABI at 4, and the arguments from 16.
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let allow = step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0);
    let skip_if_64_bit = step(BPF_JMP | BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0);
    let mut program = vec![load(4), skip_if_64_bit, allow];
    for &(number, argument, (jump, if_true, if_false), value) in RULES {
        program.extend([
            load(0),
            step(BPF_JMP | BPF_JEQ, number as u32, 0, 3),
            load(16 + 8 * argument),
            step(BPF_JMP | jump, value as u32, if_true, if_false),
            step(BPF_RET, libc::SECCOMP_RET_TRACE, 0, 0),
        ]);
    }
    program.push(allow);
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    // Without this flag, some kernels turn off speculative store bypass, which slows all code.
    let (mode, flags) = (SET_FILTER as u64, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
    // SAFETY: the kernel copies the program.
    let install = || unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
    // Unless we are root, the kernel first wants us to give up gaining privileges through setuid.
    if install() != 0 {
        prctl::set_no_new_privs()?;
        Errno::result(install())?;
    }
    Ok(())
}
