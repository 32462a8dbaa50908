//! Reads the frequency of each CPU every few milliseconds, in between the workload's turns.
//!
//! Now and then the reader also *holds* its CPU: it runs scalar code until the core must have
//! recovered from any wide code, and then reads the frequency. That reading is a *baseline*.
//! A hold delays whatever else wants the CPU, so only a CPU that is all but never idle gets one.
//! Requests already queue there.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use avxkit_perf::now;
use pyo3::prelude::*;

use super::probe::ClockProbe;

/// A reading takes some 30 us of its CPU, most of it to wake up.
const PAUSE: Duration = Duration::from_micros(19_997);
/// The time between holds, in lengths of a hold. It grows by the first number with each hold, up to
/// the second, so that a short recording has enough baselines and a long one pays little for them.
const SPACING_STEP: u64 = 25;
const WIDEST_SPACING: u64 = 500;
/// The kernel gives a CPU's idle time in ticks of 10 ms. None in this long means it is 90% busy.
const BUSY_FOR: u64 = 100_000_000;
/// If a hold is interrupted for longer, the workload may have run, and the hold is given up.
const LONGEST_INTERRUPT: u64 = 50_000;

#[pyclass(frozen, module = "avxprof.native")]
pub struct LiveClock(ClockProbe, AtomicBool);

#[pymethods]
impl LiveClock {
    #[new]
    fn new() -> Self {
        LiveClock(ClockProbe::calibrated(), AtomicBool::new(false))
    }

    fn follow(&self, py: Python, cpu: usize, hold_ns: u64) -> Vec<(u64, f64, bool)> {
        py.detach(|| follow(cpu, hold_ns, &self.0, &self.1))
    }

    fn stop(&self) {
        self.1.store(true, Ordering::Relaxed);
    }
}

fn follow(
    cpu: usize,
    hold_ns: u64,
    probe: &ClockProbe,
    stop: &AtomicBool,
) -> Vec<(u64, f64, bool)> {
    let (mut readings, mut spacing) = (Vec::new(), 0);
    let (mut next_check, mut idle_before) = (0, None);
    while !stop.load(Ordering::Relaxed) {
        thread::sleep(PAUSE);
        readings.push((now(), probe.ghz(), false));
        if now() < next_check {
            continue;
        }
        let idle = idle_ticks(cpu);
        next_check = now() + BUSY_FOR;
        if idle_before.replace(idle) == Some(idle) {
            let (held, baseline) = hold(hold_ns, probe);
            readings.extend(baseline.map(|ghz| (now(), ghz, true)));
            spacing = WIDEST_SPACING.min(spacing + SPACING_STEP);
            if held * spacing > 2 * BUSY_FOR {
                // Start to watch for idle time again just before the next hold is due.
                (next_check, idle_before) = (now() + held * spacing - BUSY_FOR, None);
            }
        }
    }
    readings
}

/// The CPU's time so far with nothing to run, whether or not a task was waiting for I/O.
fn idle_ticks(cpu: usize) -> Option<u64> {
    let (stat, name) = (fs::read_to_string("/proc/stat").ok()?, format!("cpu{cpu} "));
    let line = stat.lines().find_map(|line| line.strip_prefix(&name))?;
    let idle_and_iowait = line.split(' ').skip(3).take(2);
    idle_and_iowait.map(|ticks| ticks.parse::<u64>().ok()).sum()
}

/// Returns how long it kept the CPU, and the frequency at the end unless it lost the CPU early.
fn hold(length: u64, probe: &ClockProbe) -> (u64, Option<f64>) {
    let (start, mut held) = (now(), 0);
    loop {
        let ghz = probe.ghz();
        let elapsed = now() - start;
        if elapsed - held > LONGEST_INTERRUPT {
            return (held, None);
        }
        held = elapsed;
        if held >= length {
            return (held, Some(ghz));
        }
    }
}
