//! Reads perf.data from Python's file objects, and hands the tables back.

use std::cell::{OnceCell, RefCell};
use std::io::{self, Read, Seek, SeekFrom};
use std::panic::{self, AssertUnwindSafe};

use avxkit_perf::{
    Code, Collected, Collector, Columns, Family, File, Header, Input, Mmap, MmapOptions, Position,
    Stream,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyTuple};

use crate::bursts::BurstWatcher;
use crate::module::{Module, block_row};

/// Small enough to stay in the cache until it is parsed.
const CHUNK: usize = 120 << 10;

/// A Python file, which may be a pipe or may unpack gzip.
struct PythonFile<'a> {
    file: Py<PyAny>,
    chunk: Option<PyBackedBytes>,
    taken: usize,
    failure: &'a Failure,
}

/// Keeps Python's exception while an `io::Error` stands in for it.
#[derive(Default)]
struct Failure(RefCell<Option<PyErr>>);

impl Failure {
    fn around<T>(&self, call: impl FnOnce(Python) -> PyResult<T>) -> io::Result<T> {
        Python::attach(|py| py.check_signals().and_then(|()| call(py))).map_err(|error| {
            self.0.replace(Some(error));
            io::ErrorKind::Other.into()
        })
    }
}

impl Read for PythonFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self
            .chunk
            .as_ref()
            .is_none_or(|chunk| chunk.len() == self.taken)
        {
            self.failure.around(|py| {
                (self.chunk, self.taken) = (None, 0);
                self.chunk = Some(self.file.call_method1(py, "read", (CHUNK,))?.extract(py)?);
                Ok(())
            })?;
        }
        let count = (&self.chunk.as_deref().unwrap_or_default()[self.taken..]).read(buffer)?;
        self.taken += count;
        Ok(count)
    }
}

impl Seek for PythonFile<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let unread = self
            .chunk
            .take()
            .map_or(0, |chunk| chunk.len() - self.taken);
        let (offset, whence) = match to {
            SeekFrom::Start(offset) => (offset.try_into().map_err(io::Error::other)?, 0),
            SeekFrom::Current(offset) => (offset - unread as i64, 1),
            SeekFrom::End(offset) => (offset, 2),
        };
        (self.failure).around(|py| {
            self.file
                .call_method1(py, "seek", (offset, whence))?
                .extract(py)
        })
    }
}

#[derive(FromPyObject)]
pub enum Source {
    Descriptor(i32),
    Object(Py<PyAny>),
}

#[pyfunction]
pub fn read_perf_data(
    py: Python,
    files: Vec<Source>,
    guide: Py<PyAny>,
    ignored_name: Vec<u8>,
    live: bool,
    watcher: Option<Py<BurstWatcher>>,
    only_pids: Option<Vec<i32>>,
) -> PyResult<Py<PyAny>> {
    let collected = py.detach(|| {
        let failure = &Failure::default();
        let read = || {
            let maps: Vec<OnceCell<Mmap>> = files.iter().map(|_| OnceCell::new()).collect();
            let inputs = files.into_iter().zip(&maps).map(|(file, map)| match file {
                Source::Descriptor(descriptor) => {
                    // SAFETY: perf never rewrites a recording in place: it renames the old one.
                    let mapped = unsafe { MmapOptions::new().map_copy_read_only(descriptor)? };
                    Ok(Input::Mapped(map.get_or_init(|| mapped), 0))
                }
                Source::Object(file) => Ok(Input::Streamed(Box::new(PythonFile {
                    file,
                    chunk: None,
                    taken: 0,
                    failure,
                }))),
            });
            let (header, stream) = Stream::open(inputs.collect::<io::Result<_>>()?)?;
            let keeps_branches = failure.around(|py| begin(guide.bind(py), &header))?;
            let mut open = |file: &File| failure.around(|py| open(guide.bind(py), file));
            let mut collector =
                Collector::new(&header, keeps_branches, &ignored_name, &mut open, live);
            if let Some(watcher) = &watcher {
                collector.link_to(watcher.get().0.link.clone());
            }
            let mut family = only_pids.map(Family::of);
            let is_cut = stream.each(&header, |event, record| {
                match family.as_mut().is_none_or(|family| family.owns(record)) {
                    true => collector.add(event, record),
                    false => Ok(()),
                }
            })?;
            collector.finish().map(|collected| Collected {
                is_cut,
                ..collected
            })
        };
        // The library asserts some things of its input.
        let result = panic::catch_unwind(AssertUnwindSafe(read))
            .unwrap_or_else(|_| Err(io::Error::other("a record that makes no sense")));
        result
            .map_err(|e| (failure.0.take()).unwrap_or_else(|| PyValueError::new_err(e.to_string())))
    })?;
    tables(py, &collected)
}

fn begin(guide: &Bound<PyAny>, header: &Header) -> PyResult<Vec<bool>> {
    let events = header.events.iter().map(|event| {
        let names = (&event.name, &event.generic_name);
        (
            names,
            event.is_software,
            event.config,
            event.excludes_kernel,
        )
    });
    let arguments = (
        &header.fields,
        events.collect::<Vec<_>>(),
        &header.build_ids,
    );
    guide.call_method1("begin", arguments)?.extract()
}

fn open(guide: &Bound<PyAny>, file: &File) -> PyResult<Code> {
    let found = guide.call_method1("open", (file_row(file),))?;
    Ok(match found.cast::<Module>() {
        Ok(module) => Code::Module(module.get().0.clone()),
        Err(_) if found.eq("in memory")? => Code::InMemory,
        Err(_) => Code::Missing,
    })
}

fn file_row(file: &File) -> (&[u8], &[u8], u64, Option<i32>) {
    (&file.path, &file.build_id, file.inode, file.found_in)
}

pub fn tables(py: Python, collected: &Collected) -> PyResult<Py<PyAny>> {
    let files = collected
        .files
        .iter()
        .map(|(file, loaded)| (file_row(file), loaded));
    let places = collected.places.iter().map(|place| {
        let (offset, address) = match place.position {
            Position::InFile(offset) => (Some(offset.0), None),
            Position::InMemory(address) => (None, Some(address.0)),
        };
        (
            place.file,
            offset,
            address,
            place.pid,
            place.time,
            place.block.map(block_row),
        )
    });
    // One object for each number, however many stacks hold it.
    let numbers = PyTuple::new(py, 0..collected.places.len())?;
    let numbers: Vec<_> = numbers.iter().collect();
    let stacks = collected.stacks.iter().map(|stack| {
        let chain = PyTuple::new(
            py,
            stack.chain.iter().map(|&place| &numbers[place as usize]),
        )?;
        let branches = PyTuple::new(py, stack.branches.iter().map(|&[from, to]| (from, to)))?;
        let ending = stack
            .ending
            .map(|ending| (ending.uncertain, ending.cut_short));
        Ok((stack.event, chain, branches, ending))
    });
    let threads = collected
        .threads
        .iter()
        .map(|thread| (thread.pid, thread.tid, &thread.name));
    let events = collected.events.iter().map(|columns: &Columns| {
        let bytes = [
            packed(py, &columns.stacks, u32::to_le_bytes),
            packed(py, &columns.threads, u32::to_le_bytes),
            packed(py, &columns.cpus, i16::to_le_bytes),
            packed(py, &columns.times, u64::to_le_bytes),
            packed(py, &columns.weights, u64::to_le_bytes),
        ];
        (bytes, columns.made_up, columns.running)
    });
    let tables = (
        files.collect::<Vec<_>>(),
        places.collect::<Vec<_>>(),
        stacks.collect::<PyResult<Vec<_>>>()?,
        threads.collect::<Vec<_>>(),
        events.collect::<Vec<_>>(),
        (
            collected.lost,
            collected.short_threads,
            collected.too_deep,
            &collected.kernel_anchor,
            collected.is_cut,
        ),
    );
    Ok(tables.into_pyobject(py)?.into_any().unbind())
}

fn packed<'py, T: Copy, const N: usize>(
    py: Python<'py>,
    values: &[T],
    bytes: fn(T) -> [u8; N],
) -> Bound<'py, PyBytes> {
    PyBytes::new(
        py,
        &values.iter().copied().flat_map(bytes).collect::<Vec<_>>(),
    )
}
