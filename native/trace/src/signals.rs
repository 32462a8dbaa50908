//! Keeps a program's own signals as they would be without a tracer.
//!
//! A trap raises SIGTRAP, and generated code or a faulting `cpuid` raises SIGSEGV. If the thread has
//! blocked or ignored that signal, the kernel unblocks it and resets its action to the default,
//! before the tracer hears of it. So the tracer notes what the program sets, and puts that back.
//!
//! Until it has, such a signal in another thread would be fatal. So a program with threads gets these
//! two by way of a *stand-in*: an unused signal, whose action no trap can reset.

use std::io;
use std::time::{Duration, Instant};

use libc::{SIGSEGV, SIGTRAP};

use crate::stop::{Action, Stop};
use crate::tracee::{Registers, SignalInfo};

const STAND_IN: i32 = libc::SIGSTKFLT;
const DEFAULT: u64 = libc::SIG_DFL as u64;
const IGNORE: u64 = libc::SIG_IGN as u64;
/// The offset in `ucontext_t` of the mask that the thread gets back when its handler returns.
const SAVED_MASK: u64 = 296;
/// As a system call's result, this has the kernel run the call again, unless a handler runs first.
const ERESTARTNOHAND: i64 = 514;
pub const INTERRUPTED: u64 = -libc::EINTR as u64;

pub fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// What the program has set for SIGTRAP or SIGSEGV.
fn action<'a>(stop: &'a mut Stop, signal: i32) -> &'a mut Action {
    &mut stop.process.actions[usize::from(signal == SIGSEGV)]
}

/// After `exec`, notes what the new program inherits: its mask, and which signals are ignored.
pub fn note_inherited(stop: &mut Stop) -> io::Result<()> {
    let is_ignored = |signal| stop.status().lists("SigIgn", signal);
    let inherited = |signal| [if is_ignored(signal) { IGNORE } else { DEFAULT }, 0, 0, 0];
    stop.process.actions = [SIGTRAP, SIGSEGV].map(inherited);
    stop.thread.mask = stop.tracee.mask()?;
    Ok(())
}

/// At the entry of `rt_sigprocmask`, notes the mask that the call will set.
pub fn note_mask(stop: &mut Stop, call: &Registers) -> io::Result<()> {
    let mask = match (call.rdi as i32, stop.process.memory.words(call.rsi)) {
        (libc::SIG_BLOCK, Ok([set])) => stop.tracee.mask()? | set,
        (libc::SIG_UNBLOCK, Ok([set])) => stop.tracee.mask()? & !set,
        (libc::SIG_SETMASK, Ok([set])) => set,
        _ => stop.thread.mask,
    };
    stop.thread.mask = mask & !(bit(libc::SIGKILL) | bit(libc::SIGSTOP));
    Ok(())
}

/// At the entry of `rt_sigaction` for SIGTRAP or SIGSEGV, notes the action that the call will set.
pub fn note_action(stop: &mut Stop, call: Registers) {
    let new = stop.process.memory.words(call.rsi);
    stop.at_exit(call, move |stop, _| {
        let noted = action(stop, call.rdi as i32);
        let [old_handler, ..] = std::mem::replace(noted, new.unwrap_or(*noted));
        // The kernel has reported the default, if another thread's trap has just reset the action.
        let _ = stop.process.memory.write_words(call.rdx, &[old_handler]);
        Ok(())
    });
}

/// Has the thread set a signal's action. Returns the one that it replaces.
fn swap_action(stop: &mut Stop, signal: i32, new: Action) -> io::Result<Action> {
    let at = stop.process.scratch;
    stop.process.memory.write_words(at, &new)?;
    stop.call(libc::SYS_rt_sigaction, [signal as u64, at, at, 8])?;
    stop.process.memory.words(at)
}

fn has_lost_handler(stop: &mut Stop, signal: i32) -> bool {
    action(stop, signal)[0] > IGNORE && !stop.status().lists("SigCgt", signal)
}

/// Whether the kernel has unblocked this signal in order to raise it. `mask` is what it has left.
fn was_blocked(stop: &mut Stop, signal: i32, mask: u64, has_lost_handler: bool) -> bool {
    // The kernel resets the action whenever it unblocks. With one thread, nothing else resets it.
    if !stop.process.is_threaded && action(stop, signal)[0] > IGNORE {
        return has_lost_handler;
    }
    // Entering and leaving a handler changes the mask unseen. So the mask that we noted counts only
    // if this signal is all that is missing. In a handler, the sign is that the action was reset.
    // Another thread may have caused that, but a handler that blocks the stand-in blocks this too.
    let noted = stop.thread.mask;
    noted & !mask == bit(signal) || has_lost_handler && mask & !noted & bit(STAND_IN) != 0
}

/// After a signal that the tracer caused: blocks it again and sets its action again, if the kernel
/// undid either in order to raise it.
pub fn restore(stop: &mut Stop, signal: i32) -> io::Result<()> {
    let (wanted, mask) = (*action(stop, signal), stop.tracee.mask()?);
    let is_lost = has_lost_handler(stop, signal);
    if was_blocked(stop, signal, mask, is_lost) {
        stop.tracee.set_mask(mask | bit(signal))?;
    }
    if is_lost || wanted[0] == IGNORE {
        swap_action(stop, signal, wanted)?;
    }
    Ok(())
}

/// For a signal of the program's own. Returns the one to resume the thread with, or 0 for none.
pub fn pass_on(stop: &mut Stop, signal: i32, info: &SignalInfo) -> io::Result<i32> {
    restart_wait_if_ignored(stop, signal)?;
    if signal != SIGTRAP && signal != SIGSEGV {
        return Ok(signal);
    }
    let (wanted, mask) = (*action(stop, signal), stop.tracee.mask()?);
    // An instruction's own signal, unlike one that was sent, is fatal if it is ignored or blocked.
    let is_sent = info[1] as i32 <= 0;
    if wanted[0] <= IGNORE {
        let is_dropped = is_sent && wanted[0] == IGNORE;
        return Ok(if is_dropped { 0 } else { signal });
    }
    let needs_stand_in = stop.process.is_threaded && stop.process.can_make_calls() && {
        let is_lost = has_lost_handler(stop, signal);
        is_sent || !was_blocked(stop, signal, mask, is_lost)
    };
    if needs_stand_in {
        enter_handler(stop, signal, info, mask)?;
    }
    if wanted[1] as i32 & libc::SA_RESETHAND != 0 {
        action(stop, signal)[0] = DEFAULT;
        if needs_stand_in {
            swap_action(stop, signal, [DEFAULT, wanted[1], wanted[2], wanted[3]])?;
        }
    }
    Ok(if needs_stand_in { 0 } else { signal })
}

/// Lends the signal's action to the stand-in, and delivers that. At the handler's first instruction,
/// makes its arguments and the mask those of the real signal.
fn enter_handler(stop: &mut Stop, signal: i32, info: &SignalInfo, mask: u64) -> io::Result<()> {
    let (wanted @ [_, flags, _, blocks], tracee) = (*action(stop, signal), stop.tracee);
    let before = swap_action(stop, STAND_IN, wanted)?;
    tracee.set_mask(!bit(STAND_IN))?;
    tracee.send(stop.thread.pid, STAND_IN)?;
    tracee.run_until(libc::PTRACE_SINGLESTEP, SIGTRAP, 1)?;
    let (mut entry, memory) = (tracee.registers()?, &stop.process.memory);
    entry.rdi = signal as u64;
    tracee.set_registers(&entry)?;
    memory.write_words(entry.rsi, info)?;
    memory.write_words(entry.rdx + SAVED_MASK, &[mask])?;
    let may_nest = flags as i32 & libc::SA_NODEFER != 0;
    let itself = u64::from(!may_nest) * (bit(signal) | bit(STAND_IN));
    tracee.set_mask(mask | blocks | itself)?;
    swap_action(stop, STAND_IN, before).map(drop)
}

/// Under ptrace, even an ignored signal cuts `epoll_wait` short. This runs the call again. We did not
/// see it begin, so its timeout, in r10, counts from the first such signal.
fn restart_wait_if_ignored(stop: &mut Stop, signal: i32) -> io::Result<()> {
    let (mut call, deadline) = (stop.tracee.registers()?, stop.thread.deadline.take());
    // This signal has come before the restart for an earlier one. Take that restart back.
    if let Some((original, _)) = stop.thread.pending.take() {
        (call.rax, call.r10) = (INTERRUPTED, original.r10);
        stop.tracee.set_registers(&call)?;
    }
    let is_wait = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait].contains(&(call.orig_rax as i64));
    if !is_wait || call.rax != INTERRUPTED {
        return Ok(());
    }
    let (status, now) = (stop.status(), Instant::now());
    let by_default = matches!(signal, libc::SIGCHLD | libc::SIGURG | libc::SIGWINCH);
    if status.lists("SigIgn", signal) || (by_default && !status.lists("SigCgt", signal)) {
        if let Ok(timeout) = u64::try_from(call.r10 as i32) {
            let deadline = deadline.unwrap_or(now + Duration::from_millis(timeout));
            stop.thread.deadline = Some(deadline);
            // Stop at the exit, only to have r10 put back.
            stop.at_exit(call, |_, _| Ok(()));
            call.r10 = deadline.saturating_duration_since(now).as_millis() as u64;
        }
        call.rax = -ERESTARTNOHAND as u64;
        stop.tracee.set_registers(&call)?;
    }
    Ok(())
}
