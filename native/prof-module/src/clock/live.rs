//! Reads the frequency of each CPU every few milliseconds, in between the workload's turns.
//!
//! Now and then the reader also *holds* its CPU: it runs scalar code until the core must have
//! recovered from any wide code, and then reads the frequency. That reading is a baseline.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use avxkit_perf::now;
use pyo3::prelude::*;

use super::probe::Probe;

/// A reading takes some 30 us, most of it to wake up.
const PAUSE: Duration = Duration::from_micros(7001);
/// A hold takes about one part in so many of its CPU's time.
const TIME_PER_HOLD: u64 = 200;
/// A longer gap between two readings of a hold may be the workload's turn, which spoils the hold.
const LONGEST_INTERRUPT: u64 = 50_000;

/// Each has its time, its GHz, and whether it is a baseline.
type Readings = Vec<(u64, f64, bool)>;

#[pyclass(frozen, module = "avxprof.native")]
pub struct LiveClock {
    stop: Arc<AtomicBool>,
    threads: Mutex<Vec<JoinHandle<Readings>>>,
}

#[pymethods]
impl LiveClock {
    #[new]
    fn new(cpus: Vec<usize>, hold_ns: u64) -> PyResult<Self> {
        let (probe, stop) = (Arc::new(Probe::calibrated()), Arc::<AtomicBool>::default());
        let start = |cpu| {
            let (probe, stop) = (Arc::clone(&probe), Arc::clone(&stop));
            thread::Builder::new().spawn(move || follow(cpu, hold_ns, &probe, &stop))
        };
        let threads = Mutex::new(cpus.into_iter().map(start).collect::<Result<_, _>>()?);
        Ok(LiveClock { stop, threads })
    }

    fn stop(&self) -> Vec<Readings> {
        self.stop.store(true, Ordering::Relaxed);
        let mut threads = self.threads.lock().unwrap_or_else(PoisonError::into_inner);
        threads
            .drain(..)
            .map(|thread| thread.join().unwrap_or_default())
            .collect()
    }
}

fn follow(cpu: usize, hold_ns: u64, probe: &Probe, stop: &AtomicBool) -> Readings {
    // SAFETY: zeros are an empty set, and the size is the set's own.
    let is_pinned = cpu < libc::CPU_SETSIZE as usize
        && unsafe {
            let mut only = std::mem::zeroed();
            libc::CPU_SET(cpu, &mut only);
            libc::sched_setaffinity(0, size_of_val(&only), &only) == 0
        };
    let (mut readings, mut next_hold) = (Vec::new(), 0);
    while is_pinned && !stop.load(Ordering::Relaxed) {
        thread::sleep(PAUSE);
        let start = now();
        readings.push((start, probe.ghz(), false));
        if start >= next_hold {
            let (held, baseline) = hold(hold_ns, probe);
            readings.extend(baseline.map(|ghz| (now(), ghz, true)));
            next_hold = now() + held * TIME_PER_HOLD;
        }
    }
    readings
}

/// For how long it had the CPU, and the frequency at the end, unless it lost the CPU before that.
fn hold(length: u64, probe: &Probe) -> (u64, Option<f64>) {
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
