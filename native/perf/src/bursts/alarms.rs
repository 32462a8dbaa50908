//! Each thread of the workload has an alarm that rings after every few milliseconds of its CPU
//! time. Alarms ring by signal, because a signal needs no buffer for each thread.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;

use super::MILLISECOND;
use super::events::{self, checked};
use crate::live_code::now;

const RINGS_PER_PERIOD: u32 = 3;

fn signal() -> i32 {
    libc::SIGRTMIN() + 4
}

pub(super) struct Alarm {
    pub event: File,
    period: u64,
    /// False while the event is set for its first ring, and not yet to the period.
    has_rung: bool,
}

impl Alarm {
    /// It rings in the calling thread, which must have made a `Listener`.
    pub fn new(thread: i32, period: u64) -> io::Result<Self> {
        Ok(Alarm {
            event: events::alarm(thread, time_to_first_ring(period), signal())?,
            period,
            has_rung: false,
        })
    }

    /// Returns the CPU time that so many rings stand for, and moves the period towards `wanted`.
    pub fn rang(&mut self, rings: u64, wanted: u64) -> u64 {
        let cpu_time = self.period * if self.has_rung { rings } else { 1 };
        if wanted > 2 * self.period {
            (self.period, self.has_rung) = (wanted, false);
            drop(events::set_period(&self.event, time_to_first_ring(wanted)));
        } else if !self.has_rung || fastrand::u32(..RINGS_PER_PERIOD) == 0 {
            // A fixed period could keep step with a loop in the workload, so vary it. Setting the
            // period interrupts the thread, so do that only at some of the rings.
            (self.period, self.has_rung) = (fastrand::u64(wanted * 3 / 4..wanted * 5 / 4), true);
            drop(events::set_period(&self.event, self.period));
        }
        cpu_time
    }
}

/// Random, so that a thread that runs for half a period gets a trial half of the time.
fn time_to_first_ring(period: u64) -> u64 {
    fastrand::u64(period / 100..period)
}

/// Waits for the alarms. Only the thread that made it may use it.
pub(super) struct Listener {
    signals: File,
    schedstat: Option<File>,
    allowed_cpus: libc::cpu_set_t,
    /// When the last wait ended.
    woke: u64,
    /// This thread's total time on a run queue, at the end of each of the last two waits.
    queued: [u64; 2],
}

impl Listener {
    pub fn new() -> io::Result<Self> {
        ask_for_short_slices();
        // SAFETY: zeros are an empty set, sizes are the sets' own, and the descriptor is new.
        unsafe {
            let (mut signals, mut allowed_cpus) = std::mem::zeroed();
            libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut allowed_cpus);
            libc::sigaddset(&mut signals, signal());
            // The kernel sends SIGIO in place of a real-time signal when too many are queued.
            libc::sigaddset(&mut signals, libc::SIGIO);
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
            let flags = libc::SFD_NONBLOCK | libc::SFD_CLOEXEC;
            Ok(Listener {
                signals: File::from_raw_fd(checked(libc::signalfd(-1, &signals, flags))?),
                schedstat: File::open("/proc/thread-self/schedstat").ok(),
                allowed_cpus,
                woke: 0,
                queued: [0; 2],
            })
        }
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

    /// Whether the last wait's rings are recent: this thread got a CPU at once, and has kept it.
    pub fn is_on_time(&self) -> bool {
        let waited_for_cpu = self.queued[1].saturating_sub(self.queued[0]);
        waited_for_cpu < MILLISECOND / 10 && now() - self.woke < MILLISECOND
    }

    /// Whether the calling thread is on this CPU. If so, it moves to another if it may.
    pub fn leave(&self, cpu: usize) -> bool {
        let mut others = self.allowed_cpus;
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
        let mut bytes = [0; 80];
        let length = self.schedstat.as_ref()?.read_at(&mut bytes, 0).ok()?;
        let text = str::from_utf8(&bytes[..length]).ok()?;
        text.split(' ').nth(1)?.parse().ok()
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
