//! Waits for the threads' alarms. They ring by signal, which needs no buffer for each thread.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;

use super::events::checked;
use crate::live_code::now;

/// Belongs to the thread that made it.
pub(super) struct Rings {
    signals: File,
    statistics: Option<File>,
    allowed: libc::cpu_set_t,
    /// When the last wait ended.
    woke: u64,
    /// The time that this thread had spent waiting for a CPU, as the last two waits ended.
    queued: [u64; 2],
}

impl Rings {
    pub fn signal() -> i32 {
        libc::SIGRTMIN() + 4
    }

    pub fn new() -> io::Result<Self> {
        ask_for_short_slices();
        // SAFETY: zeros are an empty set, and the descriptor is new.
        let signals = unsafe {
            let mut set = std::mem::zeroed();
            libc::sigaddset(&mut set, Self::signal());
            // The kernel sends this one in its place when too many signals are queued.
            libc::sigaddset(&mut set, libc::SIGIO);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            let flags = libc::SFD_NONBLOCK | libc::SFD_CLOEXEC;
            File::from_raw_fd(checked(libc::signalfd(-1, &set, flags))?)
        };
        // SAFETY: zeros are an empty set, whose own size is given.
        let allowed = unsafe {
            let mut set = std::mem::zeroed();
            libc::sched_getaffinity(0, size_of_val(&set), &mut set);
            set
        };
        let statistics = File::open("/proc/thread-self/schedstat").ok();
        Ok(Rings {
            signals,
            statistics,
            allowed,
            woke: 0,
            queued: [0; 2],
        })
    }

    /// How often each alarm has rung, by its descriptor. Waits at most so many nanoseconds.
    pub fn wait(&mut self, longest: u64) -> FxHashMap<RawFd, u64> {
        const DESCRIPTOR_AT: usize = std::mem::offset_of!(libc::signalfd_siginfo, ssi_fd);
        let mut wanted = libc::pollfd {
            fd: self.signals.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        let timeout = libc::timespec {
            tv_sec: 0,
            tv_nsec: longest as _,
        };
        // SAFETY: both pointers are to single structures.
        unsafe { libc::ppoll(&mut wanted, 1, &timeout, std::ptr::null()) };
        let (mut counts, mut signal) = (FxHashMap::default(), [0; 128]);
        while self.signals.read_exact(&mut signal).is_ok() {
            let fd = RawFd::from_ne_bytes(std::array::from_fn(|at| signal[DESCRIPTOR_AT + at]));
            *counts.entry(fd).or_default() += 1;
        }
        (self.woke, self.queued) = (now(), [self.queued[1], self.time_queued().unwrap_or(0)]);
        counts
    }

    /// Whether the rings of the last wait came only just now.
    pub fn are_fresh(&self) -> bool {
        self.queued[1].saturating_sub(self.queued[0]) < 100_000 && now() - self.woke < 1_000_000
    }

    /// Whether the calling thread is on this CPU. If so, it moves to another if it may.
    pub fn leave(&self, cpu: usize) -> bool {
        let mut others = self.allowed;
        // SAFETY: the CPU's number fits in the set, whose own size is given.
        unsafe {
            let is_here = libc::sched_getcpu() as usize == cpu;
            if is_here && cpu < libc::CPU_SETSIZE as usize {
                libc::CPU_CLR(cpu, &mut others);
                libc::sched_setaffinity(0, size_of_val(&others), &others);
            }
            is_here
        }
    }

    fn time_queued(&self) -> Option<u64> {
        let mut text = [0; 80];
        let length = self.statistics.as_ref()?.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..length])
            .ok()?
            .split(' ')
            .nth(1)?
            .parse()
            .ok()
    }
}

/// From Linux 6.12, a thread with short slices gets a CPU sooner when it wakes, but no more often.
fn ask_for_short_slices() {
    // SAFETY: zeros are valid attributes, and both calls are given their size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &mut attributes, size, 0) == 0 {
            attributes.sched_runtime = 300_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0);
        }
    }
}
