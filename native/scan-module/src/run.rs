//! Runs the core without the GIL, and turns its errors into exceptions.

use std::process;
use std::sync::{Mutex, PoisonError};

use avxkit_core::{Error, Result};
use pyo3::exceptions::{PyException, PyOSError};
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

pyo3::create_exception!(avxkit.binary.native, CodeFileError, PyException);

/// On every CPU.
pub fn run<T: Send>(py: Python, work: impl Send + FnOnce() -> Result<T>) -> PyResult<T> {
    let pool = pool(py)?;
    run_here(py, || pool.install(work))
}

/// On this thread.
pub fn run_here<T: Send>(py: Python, work: impl Send + FnOnce() -> Result<T>) -> PyResult<T> {
    py.detach(work).or_else(|error| match &error {
        Error::Io(error) => {
            // With a number and a text, Python picks the subclass and fills in `strerror`.
            let text = error.to_string();
            let text = text.split(" (os error").next().map(str::to_owned);
            Err(PyOSError::new_err((error.raw_os_error(), text)))
        }
        Error::Refused(cause, _) => {
            let exception = CodeFileError::new_err(error.to_string());
            exception.value(py).setattr("cause", format!("{cause:?}"))?;
            Err(exception)
        }
    })
}

/// Threads do not survive a fork, which `multiprocessing` does, so each process starts its own.
/// Holding the GIL keeps a fork from copying the lock while it is taken.
fn pool(_gil: Python) -> PyResult<&'static ThreadPool> {
    static POOL: Mutex<Option<(u32, &ThreadPool)>> = Mutex::new(None);
    let mut kept = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, pool)) = kept.filter(|&(owner, _)| owner == process::id()) {
        return Ok(pool);
    }
    let pool = ThreadPoolBuilder::new().build();
    let pool = pool.map_err(|error| PyOSError::new_err(format!("no thread starts: {error}")))?;
    Ok(kept.insert((process::id(), Box::leak(Box::new(pool)))).1)
}
