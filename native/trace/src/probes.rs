//! Gives SIGILL to a program that tries an instruction in order to learn whether the CPU has it.
//!
//! Many programs have a SIGILL handler only to print a backtrace. The signal would end them, and
//! hide every crash but the first. So the handler is tried first, in a copy of the process.

use std::io;

use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};

use crate::procfs::Memory;
use crate::stop::Stop;
use crate::tracee::{Registers, SYSCALL_STOP, Tracee};
use crate::{procfs, signals};

/// A handler that runs for more instructions is taken not to recover.
const MOST_STEPS: usize = 100_000;
const ILL_ILLOPN: u64 = 2;
/// Offsets in `ucontext_t`: of the alternate stack, and of the saved rip.
const ALTERNATE_STACK: u64 = 16;
const SAVED_RIP: u64 = 168;

/// Sends the thread SIGILL for the instruction at its rip, if its handler would recover from that.
pub fn signal_if_expected(stop: &mut Stop) -> io::Result<bool> {
    // Once a handler has failed, stop trying it: on the real CPU the process would be dead by now.
    if !std::mem::take(&mut stop.process.may_probe) || stop.process.is_sandboxed {
        return Ok(false);
    }
    let is_blocked = stop.tracee.mask()? & signals::bit(SIGILL) != 0;
    if is_blocked || !stop.status().lists("SigCgt", SIGILL) {
        return Ok(false);
    }
    // The copy has no exit signal, so the program gets no SIGCHLD, and its `wait` does not see it.
    let flags = libc::CLONE_FILES as u64;
    let Ok((pid, Some(copy))) = stop.call(libc::SYS_clone, [flags, 0, 0, 0]) else {
        return Ok(false);
    };
    let is_expected = recovers(stop, copy).unwrap_or(false);
    let _ = copy.send(copy.0, libc::SIGKILL);
    while copy.wait().is_ok() {}
    let _ = stop.call(libc::SYS_wait4, [pid, 0, libc::__WALL as u64, 0]);
    if is_expected {
        (stop.process.may_probe, stop.thread.awaits_sigill) = (true, true);
        stop.tracee.send(stop.thread.pid, SIGILL)?;
    }
    Ok(is_expected)
}

/// Makes the SIGILL that a thread has stopped for look like the CPU's, and not like one we sent.
pub fn disguise(tracee: Tracee) -> io::Result<()> {
    let mut info = [0; 16];
    info[..3].copy_from_slice(&[SIGILL as u64, ILL_ILLOPN, tracee.registers()?.rip]);
    tracee.set_signal_info(&info)
}

/// Steps a new copy of the process through its SIGILL handler, and lets it make no system call.
///
/// The handler recovers if it jumps back to the stack that was interrupted, as `siglongjmp` does,
/// or returns to another instruction. It fails if it first tries to print, to exit or the like.
fn recovers(stop: &mut Stop, copy: Tracee) -> io::Result<bool> {
    copy.wait()?;
    let (fault, memory) = (stop.tracee.registers()?, Memory::of(copy.0));
    let mut areas = procfs::areas(copy.0).into_iter().map(|area| area.range);
    let stack = areas.find(|area| area.contains(&fault.rsp));
    let callers = fault.rsp..stack.unwrap_or_default().end;
    copy.set_registers(&fault)?;
    copy.set_mask(stop.tracee.mask()?)?;
    copy.send(copy.0, SIGILL)?;
    let (mut signal, mut alternate_stack) = (0, None);
    for _ in 0..MOST_STEPS {
        copy.request(libc::PTRACE_SYSEMU_SINGLESTEP, std::mem::take(&mut signal))?;
        let (stopped_by, now) = (copy.wait()?.1, copy.registers()?);
        match (stopped_by, &alternate_stack) {
            (SIGILL, None) => signal = disguise(copy).map(|()| SIGILL)?,
            // This is the handler's first instruction. Its third argument is the context.
            (SIGTRAP, None) => {
                let [start, _flags, size] = memory.words(now.rdx + ALTERNATE_STACK)?;
                alternate_stack = Some(start..start + size);
            }
            // It has hit one of our traps. Put the instruction back, and run that.
            (SIGTRAP, _) if copy.signal_info()?[1] as i32 == libc::SI_KERNEL => {
                let rip = now.rip - 1;
                memory.write(rip, stop.process.byte_in_file(rip).as_slice())?;
                copy.set_registers(&Registers { rip, ..now })?;
            }
            (SIGTRAP, Some(own)) if callers.contains(&now.rsp) && !own.contains(&now.rsp) => {
                return Ok(true);
            }
            (SYSCALL_STOP, _) => match now.orig_rax as i64 {
                libc::SYS_rt_sigreturn => {
                    return Ok(memory.words(now.rsp + SAVED_RIP)? != [fault.rip]);
                }
                libc::SYS_rt_sigprocmask | libc::SYS_rt_sigaction | libc::SYS_sigaltstack => {}
                _ => break,
            },
            (SIGILL | SIGSEGV | SIGBUS | SIGFPE, _) => break,
            _ => {}
        }
    }
    Ok(false)
}
