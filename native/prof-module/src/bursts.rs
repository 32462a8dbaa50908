//! The burst watcher, for Python.

use std::io;

use avxkit_perf::{News, Watcher};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

#[pyclass(frozen, module = "avxprof.native")]
pub struct BurstWatcher(pub Watcher);

#[pymethods]
impl BurstWatcher {
    #[new]
    fn new(stack_bytes: u32) -> PyResult<Self> {
        Ok(BurstWatcher(Watcher::start(stack_bytes).map_err(os_error)?))
    }

    fn add_thread(&self, pid: i32, thread: i32) {
        let parent = pid;
        self.0.link.tell(News::Thread {
            pid,
            thread,
            parent,
        });
    }

    fn add_places(&self, pid: i32, addresses: Vec<u64>) {
        self.0.link.tell(News::Places { pid, addresses });
    }

    fn stop<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let watched = py.detach(|| self.0.stop()).map_err(os_error)?;
        let rows = watched.trials.into_iter().map(|trial| {
            let (draw, outcome) = (trial.draw, trial.outcome);
            (
                trial.time,
                trial.weight,
                trial.is_sweep,
                trial.planned,
                outcome.length,
                outcome.began_asleep,
                outcome.fell_asleep,
                draw.anchors,
                draw.drawn_from,
                draw.places,
                outcome.hits,
            )
        });
        (Vec::from_iter(rows), watched.places, watched.missed).into_pyobject(py)
    }
}

fn os_error(error: io::Error) -> PyErr {
    PyOSError::new_err((error.raw_os_error(), error.to_string()))
}
