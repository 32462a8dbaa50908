//! A thread under ptrace.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;

use libc::{c_uint, siginfo_t, user_regs_struct};

pub type Registers = user_regs_struct;

/// The signal that reports a stop at a system call's entry or exit.
pub const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// Results of `waitpid`, as a thread's id and status, that came while we waited for another thread.
#[derive(Default)]
pub struct Events(VecDeque<(i32, i32)>);

impl Events {
    pub fn next(&mut self) -> io::Result<(i32, i32)> {
        self.0.pop_front().map_or_else(wait, Ok)
    }

    pub fn has_one_for(&self, tid: i32) -> bool {
        self.0.iter().any(|event| event.0 == tid)
    }
}

fn wait() -> io::Result<(i32, i32)> {
    let mut status = 0;
    loop {
        // SAFETY: the kernel writes one integer.
        match checked(unsafe { libc::waitpid(-1, &mut status, libc::__WALL) }.into()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            tid => return Ok((tid? as i32, status)),
        }
    }
}

pub fn checked(result: i64) -> io::Result<i64> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

#[derive(Clone, Copy)]
pub struct Tracee(pub i32);

impl Tracee {
    /// For the requests that take no pointer.
    pub fn request(self, request: c_uint, data: i32) -> io::Result<()> {
        // SAFETY: no memory of this process is passed.
        checked(unsafe { libc::ptrace(request, self.0, 0_usize, data as usize) }).map(drop)
    }

    fn get<T>(self, request: c_uint, address: usize) -> io::Result<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: each caller names the type that its request fills.
        unsafe {
            checked(libc::ptrace(request, self.0, address, value.as_mut_ptr()))?;
            Ok(value.assume_init())
        }
    }

    fn set<T>(self, request: c_uint, address: usize, value: &T) -> io::Result<()> {
        // SAFETY: each caller names the type that its request reads.
        checked(unsafe { libc::ptrace(request, self.0, address, std::ptr::from_ref(value)) })
            .map(drop)
    }

    pub fn registers(self) -> io::Result<Registers> {
        self.get(libc::PTRACE_GETREGS, 0)
    }

    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        self.set(libc::PTRACE_SETREGS, 0, registers)
    }

    pub fn signal_info(self) -> io::Result<siginfo_t> {
        self.get(libc::PTRACE_GETSIGINFO, 0)
    }

    pub fn set_signal_info(self, info: &[u64; 16]) -> io::Result<()> {
        self.set(libc::PTRACE_SETSIGINFO, 0, info)
    }

    /// After `clone` or `fork`, the id of the new thread. After `exec`, the thread's former id.
    pub fn other_id(self) -> io::Result<i32> {
        Ok(self.get::<u64>(libc::PTRACE_GETEVENTMSG, 0)? as i32)
    }

    pub fn mask(self) -> io::Result<u64> {
        self.get(libc::PTRACE_GETSIGMASK, size_of::<u64>())
    }

    pub fn set_mask(self, mask: u64) -> io::Result<()> {
        self.set(libc::PTRACE_SETSIGMASK, size_of::<u64>(), &mask)
    }

    /// Puts up to four addresses in the debug registers, and turns on just those in DR7.
    pub fn set_breakpoints(self, addresses: &[u64]) -> io::Result<()> {
        const CONTROL: usize = 7;
        let poke = |register: usize, value: u64| {
            let offset = std::mem::offset_of!(libc::user, u_debugreg) + 8 * register;
            // SAFETY: no memory is passed.
            checked(unsafe { libc::ptrace(libc::PTRACE_POKEUSER, self.0, offset, value) })
        };
        for (register, &address) in addresses.iter().enumerate() {
            poke(register, address)?;
        }
        poke(CONTROL, (0..addresses.len()).map(|at| 1 << (2 * at)).sum()).map(drop)
    }

    /// Sends it a signal, or with 0 none. Fails with ESRCH unless it is a thread of process `pid`.
    pub fn send(self, pid: i32, signal: i32) -> io::Result<()> {
        // SAFETY: no memory is passed.
        checked(unsafe { libc::syscall(libc::SYS_tgkill, pid, self.0, signal) }).map(drop)
    }

    /// Has the thread make a system call, with the `syscall` instruction at `gadget`.
    ///
    /// Returns the result, and the thread that the call has made, if any. Registers and mask are
    /// put back, but if the thread had stopped for a signal, that can no longer be passed on.
    pub fn call(
        self,
        events: &mut Events,
        gadget: u64,
        number: i64,
        arguments: [u64; 4],
    ) -> io::Result<(u64, Option<Tracee>)> {
        let (before, mask) = (self.registers()?, self.mask()?);
        let mut registers = before;
        [registers.rdi, registers.rsi, registers.rdx, registers.r10] = arguments;
        (registers.rip, registers.rax, registers.orig_rax) = (gadget, number as u64, u64::MAX);
        self.set_mask(u64::MAX)?;
        self.set_registers(&registers)?;
        let (mut stops, mut signal, mut was_stopped, mut child) = (0, 0, false, None);
        // It stops once at the call's entry, and once at its exit.
        while stops < 2 {
            self.request(libc::PTRACE_SYSCALL, std::mem::take(&mut signal))?;
            let status = self.wait(events)?;
            match (status >> 16, libc::WSTOPSIG(status)) {
                (0, SYSCALL_STOP) => stops += 1,
                (0, other) => signal = other,
                (libc::PTRACE_EVENT_CLONE, _) => child = Some(Tracee(self.other_id()?)),
                (event, _) => was_stopped |= event == libc::PTRACE_EVENT_STOP,
            }
        }
        let result = self.registers()?.rax as i64;
        self.set_registers(&before)?;
        self.set_mask(mask)?;
        if was_stopped {
            // Job control stopped the process meanwhile. This has the thread report that again.
            self.request(libc::PTRACE_INTERRUPT, 0)?;
        }
        match result {
            ..0 => Err(io::Error::from_raw_os_error(-result as i32)),
            _ => Ok((result as u64, child)),
        }
    }

    /// The status of its next stop. If it ends or is replaced by `exec`, this fails with ESRCH.
    ///
    /// It waits for any thread, since a main thread's death is reported only after the others'.
    pub fn wait(self, events: &mut Events) -> io::Result<i32> {
        loop {
            let queued = events.0.iter().position(|event| event.0 == self.0);
            let (tid, status) = queued
                .and_then(|at| events.0.remove(at))
                .map_or_else(wait, Ok)?;
            let is_gone = !libc::WIFSTOPPED(status) || status >> 16 == libc::PTRACE_EVENT_EXEC;
            if tid == self.0 && !is_gone {
                return Ok(status);
            }
            events.0.push_back((tid, status));
            if tid == self.0 {
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            }
        }
    }
}
