//! Passes streams and errors between Python and the crates that read archives.

use std::error::Error;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::panic::{self, AssertUnwindSafe};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Raises what Python code raised within `work`, and a `ValueError` for any other failure.
pub fn as_damage<T>(work: impl FnOnce() -> Result<T, Box<dyn Error>>) -> PyResult<T> {
    // The crates assert some things that a damaged file breaks.
    panic::set_hook(Box::new(|_| ()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    let outcome = outcome.unwrap_or_else(|_| Err("its headers are invalid".into()));
    outcome.map_err(|error| damage(&*error))
}

fn damage(error: &(dyn Error + 'static)) -> PyErr {
    let mut causes = std::iter::successors(Some(error), |&error| {
        let wrapped = error.downcast_ref().and_then(io::Error::get_ref);
        wrapped.map(|inner| inner as _).or(error.source())
    });
    match causes.find_map(|cause| cause.downcast_ref::<PyErr>()) {
        Some(raised) => Python::attach(|py| raised.clone_ref(py)),
        None => PyValueError::new_err(error.to_string()),
    }
}

/// A Python object with a `read` method.
pub struct PythonStream(pub Py<PyAny>);

impl Read for PythonStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Python::attach(|py| {
            let chunk = self.0.call_method1(py, "read", (buffer.len(),))?;
            Ok(chunk.extract::<&[u8]>(py)?.read(buffer)?)
        })
        .map_err(io::Error::other::<PyErr>)
    }
}

/// A member's contents, which can be read only during its call of `add`.
#[pyclass(unsendable)]
struct Contents(Option<*mut dyn Read>);

#[pymethods]
impl Contents {
    fn read(&mut self, size: u64) -> PyResult<Vec<u8>> {
        let reader = self.0.ok_or(PyValueError::new_err("closed member"))?;
        let mut chunk = Vec::new();
        // SAFETY: `add_file` takes the pointer back before its borrow of the reader ends.
        as_damage(|| Ok(unsafe { &mut *reader }.take(size).read_to_end(&mut chunk)?))?;
        Ok(chunk)
    }
}

/// The callback that takes each member's name, its size, and its contents or a symlink's target.
pub type Add<'py> = Bound<'py, PyAny>;

pub fn add_file(add: &Add, name: &OsStr, size: u64, reader: &mut dyn Read) -> PyResult<()> {
    // SAFETY: this only erases the lifetime, which the last lines uphold.
    let reader = unsafe { std::mem::transmute::<&mut dyn Read, *mut dyn Read>(reader) };
    let contents = Bound::new(add.py(), Contents(Some(reader)))?;
    let outcome = add.call1((name, size, &contents));
    contents.borrow_mut().0 = None;
    outcome.map(drop)
}
