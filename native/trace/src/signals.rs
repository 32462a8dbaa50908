//! Keeps a program's own signals as they would be without a tracer.
//!
//! A trap raises SIGTRAP, and withheld code or a faulting `cpuid` raises SIGSEGV. If the thread has
//! blocked or ignored that signal, the kernel unblocks it and resets its handler before the tracer
//! hears of it. So the tracer follows what the program sets, and puts it back.

use std::io;
use std::time::{Duration, Instant};

use libc::{SIG_DFL, SIG_IGN, SIGSEGV, SIGTRAP};

use crate::procfs::Status;
use crate::stop::{Action, Pending, Stop};
use crate::tracee::Registers;

const FORCED: [i32; 2] = [SIGTRAP, SIGSEGV];
/// A function may keep data this far below the stack pointer.
const RED_ZONE: u64 = 128;
/// As a system call's result: run it again, unless a handler runs first.
const ERESTARTNOHAND: i64 = 514;
const INTERRUPTED: u64 = -libc::EINTR as u64;

pub(crate) fn action<'a>(stop: &'a mut Stop, signal: i32) -> &'a mut Action {
    &mut stop.process.actions[usize::from(signal == SIGSEGV)]
}

/// A new program inherits its mask, and which signals are ignored.
pub(crate) fn note_inherited(stop: &mut Stop, status: &Status) -> io::Result<()> {
    stop.thread.mask = stop.tracee.mask()?;
    for signal in FORCED {
        action(stop, signal)[0] = if status.lists("SigIgn", signal) {
            SIG_IGN
        } else {
            SIG_DFL
        } as u8;
    }
    Ok(())
}

/// At the entry of `rt_sigprocmask`.
pub(crate) fn note_mask(stop: &mut Stop, call: &Registers) -> io::Result<()> {
    let Some(set) = stop.process.memory.word(call.rsi) else {
        return Ok(());
    };
    let unblockable = bit(libc::SIGKILL) | bit(libc::SIGSTOP);
    stop.thread.mask = !unblockable
        & match call.rdi as i32 {
            libc::SIG_BLOCK => stop.tracee.mask()? | set,
            libc::SIG_UNBLOCK => stop.tracee.mask()? & !set,
            libc::SIG_SETMASK => set,
            _ => stop.thread.mask,
        };
    Ok(())
}

/// Undoes what the kernel did to raise a signal that the tracer caused.
pub(crate) fn restore(stop: &mut Stop, signal: i32) -> io::Result<()> {
    let wanted = *action(stop, signal);
    let handler = usize::from_le_bytes(*wanted.first_chunk().expect("it has four words"));
    // A handler blocks signals with no system call, and unblocks them as it returns. So the mask
    // that the program set counts only while its other signals are still blocked.
    let mask = stop.tracee.mask()?;
    let mut was_blocked = stop.thread.mask & !mask == bit(signal);
    let was_reset = match handler {
        SIG_DFL => false,
        SIG_IGN => true,
        _ => {
            let is_gone = !Status::of(stop.tracee.0)?.lists("SigCgt", signal);
            was_blocked |= is_gone;
            is_gone
        }
    };
    if was_blocked {
        stop.tracee.set_mask(mask | bit(signal))?;
    }
    if was_reset {
        let (memory, size) = (stop.process.memory.clone(), wanted.len());
        let at = stop.tracee.registers()?.rsp - RED_ZONE - size as u64;
        let before = memory.read(at, size);
        memory.write(at, &wanted)?;
        stop.call(libc::SYS_rt_sigaction, [signal as u64, at, 0, 8])?;
        memory.write(at, &before)?;
    }
    Ok(())
}

/// Before a signal of the program's own is passed on to it.
pub(crate) fn pass_on(stop: &mut Stop, signal: i32) -> io::Result<()> {
    if FORCED.contains(&signal) {
        let action = action(stop, signal);
        let flags = i32::from_le_bytes(*action[8..].first_chunk().expect("it has four words"));
        if flags & libc::SA_RESETHAND != 0 {
            action[..8].fill(0);
        }
    }
    let mut registers = stop.tracee.registers()?;
    // A second signal can come before a wait that was to start again has done so.
    if let Some((Pending::Wait, call)) = stop
        .thread
        .pending
        .take_if(|p| matches!(p.0, Pending::Wait))
    {
        (registers.rax, registers.r10) = (INTERRUPTED, call.r10);
        stop.tracee.set_registers(&registers)?;
    }
    let deadline = stop.thread.deadline.take();
    let is_wait = matches!(
        registers.orig_rax as i64,
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait
    );
    if is_wait && registers.rax == INTERRUPTED {
        let status = Status::of(stop.tracee.0)?;
        let by_default = matches!(signal, libc::SIGCHLD | libc::SIGURG | libc::SIGWINCH);
        if status.lists("SigIgn", signal) || (by_default && !status.lists("SigCgt", signal)) {
            return wait_again(stop, registers, deadline);
        }
    }
    Ok(())
}

/// An ignored signal wakes only a thread that is traced, and `epoll_wait` then fails with EINTR.
/// When the wait began is not known, so its timeout counts from the first such signal.
fn wait_again(stop: &mut Stop, call: Registers, deadline: Option<Instant>) -> io::Result<()> {
    let mut again = Registers {
        rax: -ERESTARTNOHAND as u64,
        ..call
    };
    if let Ok(timeout) = u64::try_from(call.r10 as i32) {
        let deadline = deadline.unwrap_or_else(|| Instant::now() + Duration::from_millis(timeout));
        again.r10 = deadline
            .saturating_duration_since(Instant::now())
            .as_millis() as u64;
        (stop.thread.deadline, stop.thread.pending) = (Some(deadline), Some((Pending::Wait, call)));
    }
    stop.tracee.set_registers(&again)
}

/// At the entry and at the exit of a wait that was started again.
pub(crate) fn end_wait(stop: &mut Stop, call: Registers, registers: Registers) -> io::Result<()> {
    if registers.rax as i64 == -i64::from(libc::ENOSYS) {
        stop.thread.pending = Some((Pending::Wait, call));
        return Ok(());
    }
    stop.thread
        .deadline
        .take_if(|_| registers.rax != INTERRUPTED);
    stop.tracee.set_registers(&Registers {
        r10: call.r10,
        ..registers
    })
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}
