//! The thread that runs the trials. avxprof/native.pyi documents what Python may ask of it.

use std::io;
use std::sync::mpsc::{Sender, channel};

use nix::errno::Errno;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use super::schedule::{Hits, Schedule, Task, Watched};
use crate::code::now;

#[pyclass(frozen, module = "avxprof.native")]
pub struct BurstWatcher(Sender<Task>, Hits);

#[pymethods]
impl BurstWatcher {
    #[new]
    fn new(stack_bytes: u32) -> PyResult<Self> {
        let ((sender, tasks), hits) = (channel(), Hits::default());
        let os_error = |e: Errno| PyOSError::new_err((e as i32, io::Error::from(e).to_string()));
        let schedule = Schedule::new(hits.clone(), stack_bytes).map_err(os_error)?;
        std::thread::Builder::new().spawn(move || schedule.run(&tasks))?;
        Ok(BurstWatcher(sender, hits))
    }

    pub fn add_thread(&self, pid: i32, thread: i32, parent: i32) {
        self.tell(move |schedule| schedule.note_thread(pid, thread, parent));
    }

    fn add_places(&self, pid: i32, addresses: Vec<u64>) {
        self.tell(move |schedule| schedule.choice.add_searched(pid, addresses, now()));
    }

    fn stop(&self, py: Python) -> PyResult<Watched> {
        let (sender, result) = channel();
        self.tell(move |schedule| drop(sender.send(schedule.stop())));
        (py.detach(move || result.recv())).map_err(|_| PyOSError::new_err("the watcher failed"))
    }
}

impl BurstWatcher {
    /// Has the watcher's thread do this between trials, so that no trial ever waits for a lock.
    pub(crate) fn tell(&self, task: impl FnOnce(&mut Schedule) + Send + 'static) {
        drop(self.0.send(Box::new(task)));
    }

    /// The number and sample of the earliest hit, unless that came after `time`.
    pub(crate) fn next_hit_until(&self, time: u64) -> Option<(u64, Vec<u8>)> {
        let mut hits = self.1.lock().ok()?;
        let first = hits.first_entry().filter(|hit| hit.key().0 <= time)?;
        Some((first.key().1, first.remove()))
    }
}
