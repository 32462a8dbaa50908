//! Wraps the core's values in classes, runs it without the GIL, and raises its errors.

use std::process;
use std::sync::{Mutex, PoisonError};

use avxkit_core::{Error, Result};
use pyo3::exceptions::{PyException, PyOSError};
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

pyo3::create_exception!(avxkit.binary.native, CodeFileError, PyException);

/// Declares a frozen class around a value of the core, which is converted only as it is read.
///
/// `fields` are read as they are, and `getters` are computed. `methods` go through `run` or
/// `run_here`. Ordinary methods may follow the braces.
macro_rules! class {
    ($name:ident($value:ident: $type:ty) {
        $(fields($owner:expr) { $($field:ident),* $(,)? })*
        $(getters { $($getter:ident = $computed:expr;)* })?
        $(methods($run:ident) {
            $($(#$attribute:tt)? $method:ident($($arguments:tt)*) = $answer:expr;)*
        })*
    } $($ordinary:tt)*) => {
        #[pyclass(frozen, module = "avxkit.binary.native")]
        pub struct $name(pub $type);

        #[pymethods]
        impl $name {
            $($(#[getter]
            fn $field(&self, py: Python) -> PyResult<Py<PyAny>> {
                let $value = &self.0;
                pyo3::IntoPyObjectExt::into_py_any(&$owner.$field, py)
            })*)*

            $($(#[getter]
            fn $getter(&self, py: Python) -> PyResult<Py<PyAny>> {
                let $value = &self.0;
                pyo3::IntoPyObjectExt::into_py_any($computed, py)
            })*)?

            $($($(#$attribute)?
            fn $method(&self, py: Python, $($arguments)*) -> PyResult<Py<PyAny>> {
                let $value = &self.0;
                pyo3::IntoPyObjectExt::into_py_any($run(py, || Ok($answer))?, py)
            })*)*

            $($ordinary)*
        }
    };
}
pub(crate) use class;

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
