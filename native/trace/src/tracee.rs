//! A thread under ptrace.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::{io, mem};

use libc::c_uint;
use nix::errno::Errno;

pub type Registers = libc::user_regs_struct;
/// A `siginfo_t`: the signal, then its code, then for a fault the address.
pub type SignalInfo = [u64; 16];

/// The signal that reports a stop at a system call's entry or exit.
pub const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

thread_local! {
    /// Results of `waitpid`, as a thread's id and status, that came while we waited for another.
    static QUEUED: RefCell<VecDeque<(i32, i32)>> = RefCell::default();
}

/// The id and status of the next thread that stops or ends. Of the queued ones, only a `wanted` one.
pub fn next_event(wanted: impl Fn(i32) -> bool) -> io::Result<(i32, i32)> {
    let take = |all: &mut VecDeque<(_, _)>| all.remove(all.iter().position(|e| wanted(e.0))?);
    if let Some(event) = QUEUED.with_borrow_mut(take) {
        return Ok(event);
    }
    let mut status = 0;
    loop {
        // SAFETY: the kernel writes one integer.
        match Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::__WALL) }) {
            Err(Errno::EINTR) => {}
            tid => return Ok((tid?, status)),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Tracee(pub i32);

impl Tracee {
    fn ptrace(self, request: c_uint, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: where `data` is a pointer, each caller names the type that its request takes.
        Ok(Errno::result(unsafe { libc::ptrace(request, self.0, address, data) }).map(drop)?)
    }

    /// For the requests that take no pointer.
    pub fn request(self, request: c_uint, data: i32) -> io::Result<()> {
        self.ptrace(request, 0, data as usize)
    }

    /// Only the requests for the signal mask use the size. The others ignore it.
    fn get<T>(self, request: c_uint) -> io::Result<T> {
        // SAFETY: these types are plain numbers.
        let mut value = unsafe { mem::zeroed() };
        self.ptrace(request, size_of::<T>(), &raw mut value as usize)?;
        Ok(value)
    }

    fn set<T>(self, request: c_uint, value: &T) -> io::Result<()> {
        self.ptrace(request, size_of::<T>(), &raw const *value as usize)
    }

    pub fn registers(self) -> io::Result<Registers> {
        self.get(libc::PTRACE_GETREGS)
    }

    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        self.set(libc::PTRACE_SETREGS, registers)
    }

    pub fn signal_info(self) -> io::Result<SignalInfo> {
        self.get(libc::PTRACE_GETSIGINFO)
    }

    pub fn set_signal_info(self, info: &SignalInfo) -> io::Result<()> {
        self.set(libc::PTRACE_SETSIGINFO, info)
    }

    /// After `clone` or `fork`, the id of the new thread. After `exec`, the thread's former id.
    pub fn other_id(self) -> io::Result<i32> {
        Ok(self.get::<u64>(libc::PTRACE_GETEVENTMSG)? as i32)
    }

    pub fn mask(self) -> io::Result<u64> {
        self.get(libc::PTRACE_GETSIGMASK)
    }

    pub fn set_mask(self, mask: u64) -> io::Result<()> {
        self.set(libc::PTRACE_SETSIGMASK, &mask)
    }

    /// Puts up to four addresses in the debug registers, and turns on just those in DR7.
    pub fn set_breakpoints(self, addresses: &[u64]) -> io::Result<()> {
        let control = (7, (0..addresses.len()).map(|at| 1 << (2 * at)).sum());
        for (register, value) in addresses.iter().copied().enumerate().chain([control]) {
            let offset = mem::offset_of!(libc::user, u_debugreg) + 8 * register;
            self.ptrace(libc::PTRACE_POKEUSER, offset, value as usize)?;
        }
        Ok(())
    }

    /// Sends a signal to this thread of the process `pid`.
    pub fn send(self, pid: i32, signal: i32) -> io::Result<()> {
        // SAFETY: no memory is passed.
        Errno::result(unsafe { libc::syscall(libc::SYS_tgkill, pid, self.0, signal) })?;
        Ok(())
    }

    /// Resumes it with `request` until it has stopped with `goal` that many times, and passes on
    /// other signals. Returns the thread that it has made meanwhile, if any.
    pub fn run_until(self, request: c_uint, goal: i32, times: u32) -> io::Result<Option<Tracee>> {
        let (mut stops, mut signal, mut was_stopped, mut child) = (0, 0, false, None);
        while stops < times {
            self.request(request, mem::take(&mut signal))?;
            match self.wait()? {
                (0, stopped_by) if stopped_by == goal => stops += 1,
                (0, other) => signal = other,
                (libc::PTRACE_EVENT_CLONE, _) => child = Some(Tracee(self.other_id()?)),
                (event, _) => was_stopped |= event == libc::PTRACE_EVENT_STOP,
            }
        }
        if was_stopped {
            // Job control stopped the process meanwhile. This has the thread report that again.
            self.request(libc::PTRACE_INTERRUPT, 0)?;
        }
        Ok(child)
    }

    /// The event and signal of its next stop. Fails with ESRCH if it ends, or `exec` replaces it.
    ///
    /// It waits for any thread, since a main thread's death is reported only after the others'.
    pub fn wait(self) -> io::Result<(i32, i32)> {
        loop {
            let (tid, status) = next_event(|tid| tid == self.0)?;
            let is_gone = !libc::WIFSTOPPED(status) || status >> 16 == libc::PTRACE_EVENT_EXEC;
            if tid == self.0 && !is_gone {
                return Ok((status >> 16, libc::WSTOPSIG(status)));
            }
            QUEUED.with_borrow_mut(|all| all.push_back((tid, status)));
            if tid == self.0 {
                return Err(Errno::ESRCH.into());
            }
        }
    }

    pub fn has_queued_event(self) -> bool {
        QUEUED.with_borrow(|all| all.iter().any(|event| event.0 == self.0))
    }
}
