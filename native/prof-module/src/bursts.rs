//! The burst watcher, for Python.

use avxkit_perf::Watcher;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

type Targets = Vec<(u64, (u64, u64), (u64, u64))>;
type Windows = Vec<(u64, u64, Vec<usize>)>;

#[pyclass(frozen, module = "avxprof.native")]
pub struct BurstWatcher(pub Watcher);

#[pymethods]
impl BurstWatcher {
    #[new]
    fn new(
        threads: Vec<i32>,
        cpus: Vec<i32>,
        stack_bytes: u32,
        slows_cache_lines: bool,
    ) -> PyResult<Self> {
        let started = Watcher::start(&threads, &cpus, stack_bytes, slows_cache_lines);
        (started.map(BurstWatcher))
            .map_err(|e| PyOSError::new_err((e.raw_os_error(), e.to_string())))
    }

    #[getter]
    fn hit_ns(&self) -> u64 {
        self.0.hit_cost
    }

    fn watch(&self, addresses: Vec<u64>) {
        self.0.watch(addresses);
    }

    fn stop(&self, py: Python) -> (Targets, Windows, bool) {
        let watched = py.detach(|| self.0.stop());
        let targets = watched
            .targets
            .iter()
            .map(|t| (t.address, t.swept, t.quiet));
        (targets.collect(), watched.windows, watched.was_slowed)
    }
}
