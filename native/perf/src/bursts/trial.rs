//! One trial: breakpoints in one thread, and what became of them.

use std::fs::File;
use std::hint::black_box;
use std::io::Read;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use linux_perf_event_reader::SampleFormat as Has;
use memmap2::{MmapOptions, MmapRaw};
use nix::{errno::Errno, unistd::gettid};
use perf_event_open_sys::bindings as sys;
use pyo3::IntoPyObject;

use super::events::{control, open, task_clock};
use crate::code::{PAGE, now};
use crate::sample::{Words, word};

/// A CPU has this many breakpoints.
pub(super) const SLOTS: usize = 4;
/// A core has all but recovered from wide code after a sleep of this many nanoseconds.
pub(super) const LONG_SLEEP: u64 = 500_000;

/// The words of a hit are its address, thread, time, CPU, count and running time.
const TIME_AT: usize = 2;
const TIME_RUNNING_AT: usize = 5;
/// These flags of a context switch are in `misc`, which is the upper half of a record's first word.
const SWITCH_OUT: u64 = (sys::PERF_RECORD_MISC_SWITCH_OUT as u64) << 32;
const PREEMPTED: u64 = (sys::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT as u64) << 32;

/// It goes to Python as a dict. `Trial` in avxprof/profile/model.py documents the fields.
#[derive(Default, IntoPyObject)]
pub struct Trial {
    pub time: u64,
    pub weight: u64,
    pub is_sweep: bool,
    pub planned: u64,
    pub length: u64,
    pub began_asleep: bool,
    pub fell_asleep: bool,
    pub anchors: usize,
    pub drawn_from: usize,
    pub places: Vec<usize>,
    pub hits: Vec<Option<u64>>,
}

pub(super) struct RunningTrial {
    pub trial: Trial,
    /// When the schedule should next call `look`.
    pub next_look: u64,
    pub began_running: bool,
    /// The thread was off its CPU at the start, but had left it only after its alarm rang.
    pub has_just_stopped: bool,
    /// Where the thread last ran before the start.
    pub cpu: usize,
    /// When the thread fell asleep, if it was asleep at the start.
    pub asleep_at_start: Option<u64>,
    addresses: Vec<u64>,
    /// These are closed before the stopwatch, or the kernel would set each again on its own.
    _breakpoints: Vec<File>,
    /// Counts the thread's CPU time. Its buffer gets the hits and the thread's context switches.
    stopwatch: File,
    buffer: MmapRaw,
}

impl RunningTrial {
    pub fn start(
        mut trial: Trial,
        thread: i32,
        addresses: Vec<u64>,
        stack_bytes: u32,
    ) -> nix::Result<Self> {
        let mut clock = task_clock();
        clock.sample_type = Has::TIME.bits();
        clock.set_context_switch(1);
        clock.set_sample_id_all(1);
        let stopwatch = open(clock, thread, None)?;
        let map = |stack_bytes: u32| {
            // Each hit gets a page beyond its stack, for its other fields and for context switches.
            let size = (SLOTS as u64 * (u64::from(stack_bytes) + PAGE)).next_power_of_two();
            let buffer = (MmapOptions::new().len((PAGE + size) as usize)).map_raw(&stopwatch);
            Ok((buffer.map_err(|_| Errno::last())?, stack_bytes))
        };
        // If `ulimit -l` leaves no room for stacks, go on without the callers.
        let (buffer, stack_bytes) = map(stack_bytes).or_else(|_: Errno| map(0))?;
        let set = |&address| {
            let mut event = breakpoint_event();
            (event.bp_addr, event.sample_stack_user) = (address, stack_bytes);
            let event = open(event, thread, Some(&stopwatch))?;
            control(&event, sys::SET_OUTPUT, stopwatch.as_raw_fd() as usize)?;
            // This has the kernel turn it off after one hit.
            control(&event, sys::REFRESH, 1).map(|()| event)
        };
        let _breakpoints = addresses.iter().map(set).collect::<nix::Result<_>>()?;
        let (is_asleep, cpu) = state(thread).ok_or(Errno::ESRCH)?;
        trial.time = now();
        control(&stopwatch, sys::ENABLE, 0)?;
        Ok(RunningTrial {
            next_look: now() + trial.planned,
            began_running: false,
            has_just_stopped: false,
            cpu,
            asleep_at_start: is_asleep.then_some(trial.time),
            trial,
            addresses,
            _breakpoints,
            stopwatch,
            buffer,
        })
    }

    /// Brings the trial's outcome up to date. Returns when the thread fell asleep, if it is asleep.
    pub fn look(&mut self) -> Option<u64> {
        let mut count = [0; 8];
        // The thread may have ended, but its count stays readable.
        drop(self.stopwatch.read(&mut count));
        let length = u64::from_ne_bytes(count);
        // Go through the context switches, and note for how long it had run at each long sleep.
        let (mut ran, mut running_since, mut sleeps) = (0, self.trial.time, Vec::new());
        let (mut asleep_since, mut began_running) = (self.asleep_at_start, None);
        let is_long = |since: u64, until: u64| until.saturating_sub(since) >= LONG_SLEEP;
        for (header, body) in self.records(sys::PERF_RECORD_SWITCH) {
            let (time, is_out) = (word(body, 0), header & SWITCH_OUT != 0);
            began_running.get_or_insert(is_out);
            if is_out {
                ran += time.saturating_sub(running_since).max(1);
                asleep_since = (header & PREEMPTED == 0).then_some(time);
            } else {
                running_since = time;
                if asleep_since.take().is_some_and(|at| is_long(at, time)) {
                    sleeps.push(ran);
                }
            }
        }
        // If it woke just before the start, it has run although no record shows it waking.
        asleep_since = asleep_since.filter(|_| ran > 0 || length == 0);
        if asleep_since.is_some_and(|at| is_long(at, now())) {
            sleeps.push(length);
        }
        let mut hits = vec![None; self.addresses.len()];
        for (slot, _, hit) in self.hits() {
            hits[slot] = Words(hit).nth(TIME_RUNNING_AT);
        }
        let trial = &mut self.trial;
        (trial.began_asleep, trial.hits) = (sleeps.contains(&0), hits);
        // The core recovers in a long sleep, so that ends the trial. A sweep goes on.
        let end = sleeps.into_iter().find(|&ran| ran > 0 && !trial.is_sweep);
        (trial.length, trial.fell_asleep) = (end.unwrap_or(length).min(length), end.is_some());
        self.began_running = began_running.unwrap_or(length > 0);
        asleep_since
    }

    /// Each hit's slot among the breakpoints, its time and its sample.
    pub fn hits(&self) -> impl Iterator<Item = (usize, u64, &[u8])> {
        (self.records(sys::PERF_RECORD_SAMPLE)).filter_map(|(_, hit)| {
            let slot = self.addresses.iter().position(|&at| at == word(hit, 0))?;
            Some((slot, word(hit, TIME_AT), hit))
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

/// A breakpoint, but for its address and the size of its copy of the stack.
pub(crate) fn breakpoint_event() -> sys::perf_event_attr {
    let mut event = task_clock();
    (event.type_, event.config) = (sys::PERF_TYPE_BREAKPOINT, 0);
    // The disabled stopwatch holds it back. Enabling it later would interrupt the thread.
    event.set_disabled(0);
    event.bp_type = sys::HW_BREAKPOINT_X;
    event.bp_len = size_of::<usize>() as u64;
    event.sample_period = 1;
    let fields = Has::IP | Has::TID | Has::TIME | Has::CPU | Has::READ;
    event.sample_type = (fields | Has::REGS_USER | Has::STACK_USER).bits();
    event.read_format = sys::PERF_FORMAT_TOTAL_TIME_RUNNING.into();
    // The general registers and the instruction pointer.
    event.sample_regs_user = 0xff_01ff;
    event
}

/// The CPU time that a hit itself takes, measured in this thread. Some virtual machines need 20 us.
pub(super) fn time_of_a_hit() -> nix::Result<u64> {
    #[inline(never)]
    extern "C" fn target() -> u64 {
        black_box(PAGE)
    }
    let mut times = [0; 7];
    for time in &mut times {
        let addresses = vec![target as *const () as u64];
        let mut running = RunningTrial::start(Trial::default(), gettid().as_raw(), addresses, 0)?;
        black_box(target as extern "C" fn() -> u64)();
        running.look();
        // Some hypervisors accept breakpoints that never fire.
        *time = running.trial.hits[0].ok_or(Errno::EOPNOTSUPP)?;
    }
    Ok(*times.select_nth_unstable(3).1)
}

/// A debugger may set a watchpoint at any moment, and would fail if a trial held the breakpoints.
/// `avxprof run` traces threads too, but sets none.
pub(super) fn has_debugger(thread: i32) -> bool {
    let status = about(thread, "status");
    let tracer = (status.lines()).find_map(|line| line.strip_prefix("TracerPid:"));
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
