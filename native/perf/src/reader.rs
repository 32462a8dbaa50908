//! `read_perf_data`, which avxprof/native.pyi documents.

use std::io::{self, BufReader, Cursor, Read};
use std::iter::zip;
use std::panic::{self, AssertUnwindSafe};

use bytemuck::cast_slice;
use memmap2::MmapOptions;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::collector::{Collector, Event, Options};
use crate::places::File;
use crate::queries::SharedModule;
use crate::stream::{self, Input};

/// Small enough to stay in the cache until it is parsed.
const CHUNK: usize = 256 << 10;

/// A Python file, which may be a pipe or may unpack gzip.
struct PythonFile(Py<PyAny>);

impl Read for PythonFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        in_python(|py| {
            let chunk = self.0.call_method1(py, "read", (buffer.len(),))?;
            Ok(chunk.extract::<&[u8]>(py)?.read(buffer)?)
        })
    }
}

#[pyfunction]
pub fn read_perf_data<'py>(
    py: Python<'py>,
    files: Vec<(i32, usize, usize)>,
    stream: Option<(Vec<u8>, Py<PyAny>)>,
    events: Vec<(String, Vec<u8>, Vec<u8>)>,
    options: Options,
    open: Py<PyAny>,
) -> PyResult<Bound<'py, PyTuple>> {
    let open = move |py: Python, file: &File| {
        let found: (Option<Py<SharedModule>>, bool) = open.call1(py, (file,))?.extract(py)?;
        Ok((found.0.map(|module| module.get().0.clone()), found.1))
    };
    let read = AssertUnwindSafe(|| {
        let mut collector = Collector::new(options, events)?;
        collector.places.open = Some(Box::new(move |file| in_python(|py| open(py, file))));
        // SAFETY: perf never rewrites a recording in place: it renames the old one.
        let map = |file: &(i32, _, _)| unsafe { MmapOptions::new().map_copy_read_only(file.0) };
        let maps: Vec<_> = files.iter().map(map).collect::<io::Result<_>>()?;
        let mapped = zip(&maps, files).map(|(map, (_, start, end))| Input::Mapped(map, start..end));
        let streamed = stream.map(|(start, rest)| {
            let whole = Cursor::new(start).chain(PythonFile(rest));
            Input::Streamed(Box::new(BufReader::with_capacity(CHUNK, whole)))
        });
        let is_cut = stream::read(mapped.chain(streamed).collect(), &mut collector)?;
        Ok((collector, is_cut))
    });
    // linux-perf-event-reader asserts some things of its input.
    let result = py.detach(|| panic::catch_unwind(read));
    let result = result.unwrap_or(Err(io::Error::other("a record that makes no sense")));
    let damage = |error: io::Error| PyValueError::new_err(error.to_string());
    let (collector, is_cut) = result.map_err(|error| error.downcast().unwrap_or_else(damage))?;
    (tables(py, &collector)?, is_cut).into_pyobject(py)
}

fn tables<'py>(py: Python<'py>, all: &Collector) -> PyResult<Bound<'py, PyTuple>> {
    let files = Vec::from_iter((all.places.files.iter()).map(|(file, it)| (file, it.is_loaded)));
    let places = Vec::from_iter(all.places.all.iter().map(|(at, state)| {
        let address = at.address.map(|address| address.0);
        (at.file, at.offset, address, at.pid, state.time, state.block)
    }));
    // One object for each number, however many stacks hold it.
    let numbers = Vec::from_iter(PyTuple::new(py, 0..places.len())?);
    let stacks = all.stacks.keys().map(|stack| {
        let chain = PyTuple::new(py, stack.chain.iter().map(|&at| &numbers[at as usize]))?;
        Ok((stack.event, chain, &stack.branches, stack.ending))
    });
    let events = Vec::from_iter(all.events.iter().map(|Event { columns, .. }| {
        let bytes: [&[u8]; 5] = [
            cast_slice(&columns.stacks),
            cast_slice(&columns.threads),
            cast_slice(&columns.cpus),
            cast_slice(&columns.times),
            cast_slice(&columns.weights),
        ];
        (bytes, columns.made_up, columns.running)
    }));
    // Since perf 6.1 a full buffer is reported both ways, so the two counts overlap.
    let lost = all.lost_records.max(all.lost_samples);
    let stacks: Vec<_> = stacks.collect::<PyResult<_>>()?;
    let threads = Vec::from_iter(all.threads.keys());
    let rest = (stacks, threads, lost, all.short_threads, all.too_deep);
    (files, places, &all.kernel_anchor, events, rest).into_pyobject(py)
}

/// Python's exception travels inside the `io::Error`.
fn in_python<T>(call: impl FnOnce(Python) -> PyResult<T>) -> io::Result<T> {
    Python::attach(|py| py.check_signals().and_then(|()| call(py))).map_err(io::Error::other)
}
