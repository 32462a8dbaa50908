//! The seccomp filter that stops a thread at the few system calls which concern the tracer.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter};

use crate::tracee::checked;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const SHM_EXEC: i32 = 0o100000;
const PR_SET_MDWE: i32 = 65;
const ARCH_REQ_XCOMP_PERM: i32 = 0x1023;
/// With any of these flags, a file is not opened just to be read.
pub(crate) const NOT_FOR_READING: i32 =
    libc::O_ACCMODE | libc::O_CREAT | libc::O_DIRECTORY | libc::O_PATH;

/// A test of the low half of an argument, which is given by its index.
#[derive(Clone, Copy)]
enum When {
    Always,
    Is(u32, i32),
    HasAny(u32, i32),
    HasNone(u32, i32),
}

const RULES: &[(i64, When)] = &[
    (libc::SYS_mmap, When::HasAny(2, libc::PROT_EXEC)),
    (libc::SYS_mprotect, When::HasAny(2, libc::PROT_EXEC)),
    (libc::SYS_pkey_mprotect, When::HasAny(2, libc::PROT_EXEC)),
    (libc::SYS_mremap, When::Always),
    (libc::SYS_shmat, When::HasAny(2, SHM_EXEC)),
    (
        libc::SYS_seccomp,
        When::Is(0, libc::SECCOMP_SET_MODE_FILTER as i32),
    ),
    (libc::SYS_prctl, When::Is(0, libc::PR_SET_SECCOMP)),
    (libc::SYS_prctl, When::Is(0, PR_SET_MDWE)),
    (libc::SYS_open, When::HasNone(1, NOT_FOR_READING)),
    (libc::SYS_openat, When::HasNone(2, NOT_FOR_READING)),
    (libc::SYS_openat2, When::Always),
    (libc::SYS_rt_sigaction, When::Is(0, libc::SIGTRAP)),
    (libc::SYS_rt_sigaction, When::Is(0, libc::SIGSEGV)),
    (libc::SYS_rt_sigprocmask, When::HasAny(1, -1)),
    (libc::SYS_ptrace, When::Always),
    (libc::SYS_pkey_alloc, When::Always),
    (libc::SYS_arch_prctl, When::Is(0, ARCH_REQ_XCOMP_PERM)),
];

/// For this process and all that it starts. With no tracer, the calls in `RULES` then fail.
pub fn install_filter() -> io::Result<()> {
    let step = |code: u32, k, jt, jf| sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    // The offsets are those of struct seccomp_data.
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let allow = step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0);
    let mut program = vec![
        load(4),
        step(BPF_JMP | BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0),
        allow,
    ];
    for &(number, when) in RULES {
        let (argument, test) = match when {
            When::Always => (0, step(BPF_JMP | BPF_JEQ, 0, 0, 0)),
            When::Is(at, value) => (at, step(BPF_JMP | BPF_JEQ, value as u32, 0, 1)),
            When::HasAny(at, bits) => (at, step(BPF_JMP | BPF_JSET, bits as u32, 0, 1)),
            When::HasNone(at, bits) => (at, step(BPF_JMP | BPF_JSET, bits as u32, 1, 0)),
        };
        program.extend([
            load(0),
            step(BPF_JMP | BPF_JEQ, number as u32, 0, 3),
            load(16 + 8 * argument),
            test,
            step(BPF_RET, libc::SECCOMP_RET_TRACE, 0, 0),
        ]);
    }
    program.push(allow);
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    // Without this flag, some kernels turn off store bypass, which slows all code.
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
    );
    // SAFETY: the kernel copies the program.
    let install = || checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) });
    // Only root may set a filter and still gain privileges through setuid programs.
    install().map(drop).or_else(|_| {
        // SAFETY: no memory is passed.
        checked(
            unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64) }.into(),
        )?;
        install().map(drop)
    })
}
