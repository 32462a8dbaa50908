//! Each thread of the workload has an alarm that rings after every few milliseconds of its CPU
//! time. Alarms ring by signal, because a signal needs no buffer for each thread.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::gettid;
use perf_event_open_sys::bindings as sys;
use rustc_hash::FxHashMap;

use super::MILLISECOND;
use super::events::{control, open, task_clock};
use crate::code::now;

const RINGS_PER_NEW_PERIOD: u32 = 3;
// The libc crate lacks these. The last is the index of si_fd among a siginfo's 32-bit words.
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;
const DESCRIPTOR_AT: usize = 6;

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
    pub fn new(thread: i32, period: u64) -> nix::Result<Self> {
        let mut user_only = task_clock();
        user_only.sample_period = time_to_first_ring(period);
        let mut anywhere = user_only;
        anywhere.set_exclude_kernel(0);
        // As with perf's timer, time in the kernel counts only for a user who may sample it.
        let event = open(anywhere, thread, None).or_else(|_| open(user_only, thread, None))?;
        let (fd, owner) = (event.as_raw_fd(), [F_OWNER_TID, gettid().as_raw()]);
        // SAFETY: the only pointer is to two integers, as in a struct f_owner_ex.
        unsafe {
            Errno::result(libc::fcntl(fd, F_SETOWN_EX, &owner))?;
            Errno::result(libc::fcntl(fd, F_SETSIG, signal()))?;
            Errno::result(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC))?;
        }
        control(&event, sys::ENABLE, 0)?;
        Ok(Alarm {
            event,
            period,
            has_rung: false,
        })
    }

    /// Returns the CPU time that so many rings stand for, and moves the period towards `wanted`.
    pub fn rang(&mut self, rings: u64, wanted: u64) -> u64 {
        let cpu_time = self.period * if self.has_rung { rings } else { 1 };
        let set = |period: u64| _ = control(&self.event, sys::PERIOD, &raw const period as usize);
        if wanted > 2 * self.period {
            (self.period, self.has_rung) = (wanted, false);
            set(time_to_first_ring(wanted));
        } else if !self.has_rung || fastrand::u32(..RINGS_PER_NEW_PERIOD) == 0 {
            // A fixed period could keep step with a loop in the workload, so vary it. Setting the
            // period interrupts the thread, so do that only at some of the rings.
            (self.period, self.has_rung) = (fastrand::u64(wanted * 3 / 4..wanted * 5 / 4), true);
            set(self.period);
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
    signals: libc::sigset_t,
    schedstat: Option<File>,
    allowed_cpus: CpuSet,
    /// When the last wait ended.
    woke: u64,
    /// For how long this thread had waited for a CPU in all, at the end of the last two waits.
    queued: [u64; 2],
}

impl Listener {
    pub fn new() -> Self {
        // SAFETY: zeros are empty sets and valid attributes, and each call is given the true size.
        unsafe {
            let mut signals = std::mem::zeroed();
            libc::sigaddset(&mut signals, signal());
            // The kernel sends SIGIO in place of a real-time signal when too many are queued.
            libc::sigaddset(&mut signals, libc::SIGIO);
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
            // From Linux 6.12, a thread with short time slices gets a CPU sooner when it wakes.
            let mut policy: libc::sched_attr = std::mem::zeroed();
            let size = size_of_val(&policy);
            if libc::syscall(libc::SYS_sched_getattr, 0, &mut policy, size, 0) == 0 {
                policy.sched_runtime = 300_000;
                libc::syscall(libc::SYS_sched_setattr, 0, &policy, 0);
            }
            Listener {
                signals,
                schedstat: File::open("/proc/thread-self/schedstat").ok(),
                allowed_cpus: sched_getaffinity(gettid()).unwrap_or_default(),
                woke: 0,
                queued: [0; 2],
            }
        }
    }

    /// How often each alarm has rung, by its descriptor. Waits at most so many nanoseconds.
    pub fn wait(&mut self, longest: u64) -> FxHashMap<RawFd, u64> {
        let (mut counts, mut info) = (FxHashMap::default(), [0; 32]);
        // SAFETY: zeros are a valid timespec, and `info` is as large as a siginfo.
        let mut timeout: libc::timespec = unsafe { std::mem::zeroed() };
        timeout.tv_nsec = longest as _;
        while unsafe { libc::sigtimedwait(&self.signals, (&raw mut info).cast(), &timeout) } > 0 {
            *counts.entry(info[DESCRIPTOR_AT]).or_default() += 1;
            timeout.tv_nsec = 0;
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
        let (is_here, mut others) = (sched_getcpu() == Ok(cpu), self.allowed_cpus);
        if is_here && others.unset(cpu).is_ok() {
            _ = sched_setaffinity(gettid(), &others);
        }
        is_here
    }

    fn time_queued(&self) -> Option<u64> {
        let mut bytes = [0; 80];
        let length = self.schedstat.as_ref()?.read_at(&mut bytes, 0).ok()?;
        let text = str::from_utf8(&bytes[..length]).ok()?;
        text.split(' ').nth(1)?.parse().ok()
    }
}
