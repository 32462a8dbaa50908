//! One trial: breakpoints in one thread, and what became of them.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Read};
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings as sys;

use super::events;
use crate::live_code::{PAGE, now};
use crate::sample::Words;

/// A CPU has this many breakpoints.
pub(super) const SLOTS: usize = 4;
/// A core has all but recovered from wide code after a sleep of this many nanoseconds.
pub(super) const LONG_SLEEP: u64 = 500_000;

/// These flags of a context switch are in `misc`, which is the upper half of a record's first word.
const SWITCH_OUT: u64 = (sys::PERF_RECORD_MISC_SWITCH_OUT as u64) << 32;
const PREEMPTED: u64 = (sys::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT as u64) << 32;
/// The words of a hit are its address, thread, time, CPU, count and running time.
const TIME_AT: usize = 2;
const TIME_RUNNING_AT: usize = 5;

#[derive(Default)]
pub struct Outcome {
    /// The CPU time for which the thread was watched, in nanoseconds.
    pub length: u64,
    pub began_running: bool,
    /// The thread was in a long sleep at the start, so the times count from when it woke.
    pub began_asleep: bool,
    /// The trial ended early, because the thread fell into a long sleep.
    pub fell_asleep: bool,
    /// For each breakpoint, the thread's CPU time until its hit.
    pub hits: Vec<Option<u64>>,
}

impl Outcome {
    /// Each hit takes `hit_time`, which the kernel counts into its time and those of later hits.
    pub(super) fn leave_out_hits(&mut self, hit_time: u64) {
        let noted = Vec::from_iter(self.hits.iter().flatten().copied());
        for time in self.hits.iter_mut().flatten() {
            let so_far = noted.iter().filter(|&other| other <= time).count();
            *time = time.saturating_sub(so_far as u64 * hit_time);
        }
    }
}

pub(super) struct RunningTrial {
    addresses: Vec<u64>,
    /// These are closed before the stopwatch, or the kernel would set each again on its own.
    _breakpoints: Vec<File>,
    stopwatch: File,
    buffer: MmapRaw,
    started: u64,
    /// Where the thread last ran before the start.
    pub cpu: usize,
    /// When the thread fell asleep, if it was asleep at the start.
    pub asleep_at_start: Option<u64>,
}

impl RunningTrial {
    /// `asleep_since` is given if the caller knows the thread to be asleep.
    pub fn start(
        thread: i32,
        addresses: Vec<u64>,
        stack_bytes: u32,
        asleep_since: Option<u64>,
    ) -> io::Result<Self> {
        let stopwatch = events::stopwatch(thread)?;
        let map = |stack_bytes: u32| {
            // Each hit gets a page beyond its stack, for its other fields and for context switches.
            let size = (SLOTS as u64 * (u64::from(stack_bytes) + PAGE)).next_power_of_two();
            let buffer = (MmapOptions::new().len((PAGE + size) as usize)).map_raw(&stopwatch);
            buffer.map(|buffer| (buffer, stack_bytes))
        };
        // If `ulimit -l` leaves no room for stacks, go on without the callers.
        let (buffer, stack_bytes) = map(stack_bytes).or_else(|_| map(0))?;
        let set = |&address| events::one_shot_breakpoint(thread, address, stack_bytes, &stopwatch);
        let breakpoints = addresses.iter().map(set).collect::<io::Result<_>>()?;
        let (is_asleep, cpu) = state(thread).ok_or(io::Error::from_raw_os_error(libc::ESRCH))?;
        let started = now();
        events::enable(&stopwatch)?;
        Ok(RunningTrial {
            addresses,
            stopwatch,
            buffer,
            _breakpoints: breakpoints,
            started,
            cpu,
            asleep_at_start: is_asleep.then(|| asleep_since.unwrap_or(started)),
        })
    }

    /// The outcome so far, and when the thread fell asleep if it is asleep now.
    ///
    /// With `ends_at_sleep`, all that came after the thread's first long sleep is left out.
    pub fn look(&self, ends_at_sleep: bool) -> (Outcome, Option<u64>) {
        let mut count = [0; 8];
        // The thread may have ended, but its count stays readable.
        drop((&self.stopwatch).read(&mut count));
        let mut outcome = Outcome {
            length: u64::from_ne_bytes(count),
            hits: vec![None; self.addresses.len()],
            ..Outcome::default()
        };
        // Go through the context switches, to find how long it ran before its first long sleep.
        let (mut ran, mut running_since) = (0, self.started);
        let (mut asleep_since, mut ran_before_sleep) = (self.asleep_at_start, None);
        let is_long = |since: u64, until: u64| until.saturating_sub(since) >= LONG_SLEEP;
        let mut switches = self.records(sys::PERF_RECORD_SWITCH).peekable();
        let first_is_out = switches.peek().map(|(header, _)| header & SWITCH_OUT != 0);
        outcome.began_running = first_is_out.unwrap_or(outcome.length > 0);
        for (header, time) in switches.filter_map(|(h, body)| Some((h, Words(body).next()?))) {
            if header & SWITCH_OUT != 0 {
                ran += time.saturating_sub(running_since).max(1);
                asleep_since = (header & PREEMPTED == 0).then_some(time);
                continue;
            }
            running_since = time;
            match asleep_since.take().filter(|&since| is_long(since, time)) {
                Some(_) if ran == 0 => outcome.began_asleep = true,
                Some(_) => ran_before_sleep = ran_before_sleep.or(Some(ran)),
                None => {}
            }
        }
        // If it woke just before the start, it has run although no record shows it waking.
        asleep_since = asleep_since.filter(|_| ran > 0 || outcome.length == 0);
        match asleep_since.filter(|&since| is_long(since, now())) {
            Some(_) if ran == 0 => outcome.began_asleep = true,
            Some(_) => ran_before_sleep = ran_before_sleep.or(Some(outcome.length)),
            None => {}
        }
        if let Some(ran) = ran_before_sleep.filter(|_| ends_at_sleep) {
            (outcome.length, outcome.fell_asleep) = (ran.min(outcome.length), true);
        }
        for (slot, _, hit) in self.hits() {
            outcome.hits[slot] = Words(hit).nth(TIME_RUNNING_AT);
        }
        (outcome, asleep_since)
    }

    /// Each hit's slot among the breakpoints, its time and its sample.
    pub fn hits(&self) -> impl Iterator<Item = (usize, u64, &[u8])> {
        self.records(sys::PERF_RECORD_SAMPLE)
            .filter_map(|(_, sample)| {
                let ip = Words(sample).next()?;
                let slot = self.addresses.iter().position(|&at| at == ip)?;
                Some((slot, Words(sample).nth(TIME_AT)?, sample))
            })
    }

    /// The header and body of each record of one kind.
    fn records(&self, kind: u32) -> impl Iterator<Item = (u64, &[u8])> {
        const HEAD_AT: usize = offset_of!(sys::perf_event_mmap_page, data_head);
        let start = self.buffer.as_ptr();
        // SAFETY: the kernel writes only past the head. Since we never move the tail, it stops
        // when the buffer is full, and never wraps around.
        let mut rest = unsafe {
            let head = (*start.add(HEAD_AT).cast::<AtomicU64>()).load(Ordering::Acquire);
            std::slice::from_raw_parts(start.add(PAGE as usize), head as usize)
        };
        let all = std::iter::from_fn(move || {
            let header = Words(rest).next()?;
            Some((header, rest.split_off(..(header >> 48) as usize)?.get(8..)?))
        });
        all.filter(move |(header, _)| *header as u32 == kind)
    }
}

/// The CPU time that a hit itself takes, measured in this thread. Some virtual machines need 20 us.
pub(super) fn time_of_a_hit() -> io::Result<u64> {
    #[inline(never)]
    extern "C" fn target() -> u64 {
        black_box(PAGE)
    }
    let thread = events::own_thread();
    let mut times = Vec::new();
    for _ in 0..7 {
        let trial = RunningTrial::start(thread, vec![target as *const () as u64], 0, None)?;
        black_box(target as extern "C" fn() -> u64)();
        let time = trial.look(false).0.hits[0];
        // Some hypervisors accept breakpoints that never fire.
        times.push(time.ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))?);
    }
    times.sort_unstable();
    Ok(times[times.len() / 2])
}

/// A debugger may set a watchpoint at any moment, and would fail if a trial held the breakpoints.
/// `avxprof run` traces threads too, but sets none.
pub(super) fn has_debugger(thread: i32) -> bool {
    let status = about(thread, "status");
    let tracer = status
        .lines()
        .find_map(|line| line.strip_prefix("TracerPid:"));
    let tracer = tracer.and_then(|pid| pid.trim().parse().ok()).unwrap_or(0);
    tracer != 0 && !about(tracer, "comm").starts_with("avxprof")
}

/// Whether the thread is asleep, and the CPU on which it last ran. None if it has ended.
fn state(thread: i32) -> Option<(bool, usize)> {
    let stat = about(thread, "stat");
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()? != "R", fields.nth(35)?.parse().ok()?))
}

fn about(thread: i32, file: &str) -> String {
    let bytes = std::fs::read(format!("/proc/{thread}/task/{thread}/{file}"));
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
}
