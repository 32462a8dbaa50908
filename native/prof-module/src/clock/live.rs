//! Reads the frequency of each CPU every few milliseconds, in between the workload's turns.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pyo3::prelude::*;

use super::probe::Probe;

/// A reading takes some 30 us, most of it to wake up.
const PAUSE: Duration = Duration::from_micros(3001);

type Readings = Vec<(u64, f64)>;

#[pyclass(frozen, module = "avxprof.native")]
pub struct LiveClock {
    stop: Arc<AtomicBool>,
    threads: Mutex<Vec<JoinHandle<Readings>>>,
}

#[pymethods]
impl LiveClock {
    #[new]
    fn new(cpus: Vec<usize>) -> PyResult<Self> {
        let (probe, stop) = (Arc::new(Probe::calibrated()), Arc::<AtomicBool>::default());
        let start = |cpu| {
            let (probe, stop) = (Arc::clone(&probe), Arc::clone(&stop));
            thread::Builder::new().spawn(move || follow(cpu, &probe, &stop))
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

fn follow(cpu: usize, probe: &Probe, stop: &AtomicBool) -> Readings {
    // SAFETY: zeros are an empty set, and the size is the set's own.
    let is_pinned = cpu < libc::CPU_SETSIZE as usize
        && unsafe {
            let mut only = std::mem::zeroed();
            libc::CPU_SET(cpu, &mut only);
            libc::sched_setaffinity(0, size_of_val(&only), &only) == 0
        };
    let mut readings = Vec::new();
    while is_pinned && !stop.load(Ordering::Relaxed) {
        thread::sleep(PAUSE);
        readings.push((avxkit_perf::now(), probe.ghz()));
    }
    readings
}
