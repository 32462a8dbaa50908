//! Keeps a program's own signals as they would be without a tracer.
//!
//! A trap raises SIGTRAP, and generated code or a faulting `cpuid` raises SIGSEGV. If the thread has
//! blocked or ignored that signal, the kernel unblocks it and resets its handler to the default,
//! before the tracer hears of it. So the tracer notes what the program sets, and puts that back.
//! Another thread that gets the signal in between finds the default. Closing that gap would take
//! stopping all threads, which makes their waits fail, or faking every signal mask.

use std::io;
use std::time::{Duration, Instant};

use libc::{SIG_DFL, SIG_IGN, SIGSEGV, SIGTRAP};

use crate::procfs::Status;
use crate::stop::{Action, Pending, Stop};
use crate::tracee::Registers;

/// The signals that the tracer causes.
const FORCED: [i32; 2] = [SIGTRAP, SIGSEGV];
/// A function may keep data this far below the stack pointer.
const RED_ZONE: u64 = 128;
/// As a system call's result: run it again, unless a handler runs first.
const ERESTARTNOHAND: i64 = 514;
const INTERRUPTED: u64 = -libc::EINTR as u64;

pub fn action<'a>(stop: &'a mut Stop, signal: i32) -> &'a mut Action {
    &mut stop.process.actions[usize::from(signal == SIGSEGV)]
}

/// After `exec`, notes what the new program inherits: its mask, and which signals are ignored.
pub fn note_inherited(stop: &mut Stop, status: &Status) -> io::Result<()> {
    stop.thread.mask = stop.tracee.mask()?;
    for signal in FORCED
        .into_iter()
        .filter(|&signal| status.lists("SigIgn", signal))
    {
        action(stop, signal)[0] = SIG_IGN as u64;
    }
    Ok(())
}

/// At the entry of `rt_sigprocmask`, notes the mask that the call will set.
pub fn note_mask(stop: &mut Stop, call: &Registers) -> io::Result<()> {
    let Some(set) = stop.process.memory.word(call.rsi) else {
        return Ok(());
    };
    let mask = match call.rdi as i32 {
        libc::SIG_BLOCK => stop.tracee.mask()? | set,
        libc::SIG_UNBLOCK => stop.tracee.mask()? & !set,
        libc::SIG_SETMASK => set,
        _ => stop.thread.mask,
    };
    stop.thread.mask = mask & !(bit(libc::SIGKILL) | bit(libc::SIGSTOP));
    Ok(())
}

/// After a signal that the tracer caused: blocks it again and sets its action again, if the kernel
/// undid either in order to raise it.
pub fn restore(stop: &mut Stop, signal: i32) -> io::Result<()> {
    let (wanted, mask) = (*action(stop, signal), stop.tracee.mask()?);
    let is_handler = !matches!(wanted[0] as usize, SIG_DFL | SIG_IGN);
    let lost_handler = is_handler && !stop.status()?.lists("SigCgt", signal);
    // Entering and leaving a handler changes the mask unseen. So trust the mask that we noted only
    // if this signal is all that it has lost. A lost handler shows that the signal was blocked too.
    if lost_handler || stop.thread.mask & !mask == bit(signal) {
        stop.tracee.set_mask(mask | bit(signal))?;
    }
    if lost_handler || wanted[0] as usize == SIG_IGN {
        let (memory, size) = (stop.process.memory.clone(), size_of::<Action>());
        let at = stop.tracee.registers()?.rsp - RED_ZONE - size as u64;
        let before = memory.read(at, size);
        memory.write(at, wanted.map(u64::to_le_bytes).as_flattened())?;
        stop.call(libc::SYS_rt_sigaction, [signal as u64, at, 0, 8])?;
        memory.write(at, &before)?;
    }
    Ok(())
}

/// Before a signal of the program's own is passed on to it.
pub fn pass_on(stop: &mut Stop, signal: i32) -> io::Result<()> {
    if FORCED.contains(&signal) && action(stop, signal)[1] as i32 & libc::SA_RESETHAND != 0 {
        action(stop, signal)[0] = SIG_DFL as u64;
    }
    let mut call = stop.tracee.registers()?;
    // If an `epoll_wait` that we meant to restart has not begun yet, take the restart back.
    let is_restart = |pending: &mut (Pending, _)| matches!(pending.0, Pending::Wait);
    if let Some((_, original)) = stop.thread.pending.take_if(is_restart) {
        (call.rax, call.r10) = (INTERRUPTED, original.r10);
        stop.tracee.set_registers(&call)?;
    }
    let deadline = stop.thread.deadline.take();
    let is_wait = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait].contains(&(call.orig_rax as i64));
    if is_wait && call.rax == INTERRUPTED {
        let status = stop.status()?;
        let by_default = matches!(signal, libc::SIGCHLD | libc::SIGURG | libc::SIGWINCH);
        if status.lists("SigIgn", signal) || (by_default && !status.lists("SigCgt", signal)) {
            return wait_again(stop, call, deadline);
        }
    }
    Ok(())
}

/// Restarts an `epoll_wait` that an ignored signal has cut short, which happens only under ptrace.
/// We did not see the wait begin, so its timeout, in r10, counts from the first such signal.
fn wait_again(stop: &mut Stop, call: Registers, deadline: Option<Instant>) -> io::Result<()> {
    let (rax, mut r10, now) = (-ERESTARTNOHAND as u64, call.r10, Instant::now());
    if let Ok(timeout) = u64::try_from(r10 as i32) {
        let deadline = deadline.unwrap_or(now + Duration::from_millis(timeout));
        r10 = deadline.saturating_duration_since(now).as_millis() as u64;
        stop.thread.deadline = Some(deadline);
        stop.thread.pending = Some((Pending::Wait, call));
    }
    stop.tracee.set_registers(&Registers { rax, r10, ..call })
}

/// At the exit of an `epoll_wait` that we restarted, puts back the timeout that the program passed.
/// This is called at the entry too, which shows by ENOSYS in rax.
pub fn end_wait(stop: &mut Stop, call: Registers, mut now: Registers) -> io::Result<()> {
    if now.rax as i64 == -i64::from(libc::ENOSYS) {
        stop.thread.pending = Some((Pending::Wait, call));
        return Ok(());
    }
    stop.thread.deadline.take_if(|_| now.rax != INTERRUPTED);
    now.r10 = call.r10;
    stop.tracee.set_registers(&now)
}

pub fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}
