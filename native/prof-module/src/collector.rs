//! The collector, for Python. It reads perf.data itself, and is fed `perf script` text.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader, Read};
use std::panic::{self, AssertUnwindSafe};

use avxkit_perf::{self as perf, Code, Collector, File, Header, Input, Position, Stack, Thread};
use bytemuck::cast_slice;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::bursts::BurstWatcher;
use crate::module::{Module, block_row};

/// Small enough to stay in the cache until it is parsed.
const CHUNK: usize = 256 << 10;

/// A Python file, which may be a pipe or may unpack gzip.
struct PythonFile(Py<PyAny>);

impl Read for PythonFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        in_python(|py| {
            let chunk = self.0.call_method1(py, "read", (buffer.len(),))?;
            let chunk: &[u8] = chunk.extract(py)?;
            buffer[..chunk.len()].copy_from_slice(chunk);
            Ok(chunk.len())
        })
    }
}

#[derive(FromPyObject)]
pub enum Source {
    Descriptor(i32),
    Object(Py<PyAny>),
}

#[pyfunction]
pub fn read_perf_data<'py>(
    sources: Vec<Source>,
    guide: Bound<'py, PyAny>,
    ignored_name: OsString,
    live: bool,
    hides_kernel: bool,
    watcher: Option<Py<BurstWatcher>>,
    only_pids: Option<Vec<i32>>,
) -> PyResult<Bound<'py, PyTuple>> {
    let (py, opener, guide) = (guide.py(), guide.clone().unbind(), guide.unbind());
    let mut collector = Collector::default();
    (collector.ignored_name, collector.hides_kernel) = (ignored_name, hides_kernel);
    collector.family = only_pids.map(perf::Family::of);
    collector.watcher = watcher.map(|watcher| watcher.get().0.link.clone());
    let open = move |file: &File| in_python(|py| open(opener.bind(py), file));
    collector.places.open = Some(Box::new(open));
    collector.places.live = live;
    let begin = |header: &mut Header| in_python(|py| begin(guide.bind(py), header));
    let read = AssertUnwindSafe(|| {
        let maps: Vec<_> = sources.iter().map(|_| OnceCell::new()).collect();
        let input = |(source, map): (_, _)| match source {
            Source::Descriptor(file) => {
                // SAFETY: perf never rewrites a recording in place: it renames the old one.
                let mapped = unsafe { perf::MmapOptions::new().map_copy_read_only(file)? };
                let whole = 0..mapped.len();
                Ok(Input::Mapped(OnceCell::get_or_init(map, || mapped), whole))
            }
            Source::Object(file) => {
                let file = BufReader::with_capacity(CHUNK, PythonFile(file));
                Ok(Input::Streamed(Box::new(file)))
            }
        };
        let inputs = sources.into_iter().zip(&maps).map(input);
        perf::read(inputs.collect::<io::Result<_>>()?, &mut collector, begin)
    });
    // linux-perf-event-reader asserts some things of its input.
    let result = py.detach(|| panic::catch_unwind(read));
    let result = result.unwrap_or(Err(io::Error::other("a record that makes no sense")));
    let damage = |error: io::Error| PyValueError::new_err(error.to_string());
    result.map_err(|error| error.downcast().unwrap_or_else(damage))?;
    tables(py, &collector)
}

#[derive(Default)]
#[pyclass(unsendable, module = "avxprof.native")]
pub struct TextCollector(Collector);

#[pymethods]
impl TextCollector {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn map(&mut self, pid: i32, span: [u64; 3], path: Vec<u8>, build_id: Vec<u8>, inode: u64) {
        let mut file = File::default();
        (file.build_id, file.inode) = (build_id, inode);
        self.0.map(pid, span, path, file);
    }

    fn fork(&mut self, pid: i32, parent: i32) {
        self.0.places.fork(pid, parent);
    }

    fn exec(&mut self, pid: i32) {
        self.0.places.forget(pid);
    }

    fn place(&mut self, pid: i32, address: u64, path: Option<OsString>, label: u64) -> u32 {
        self.0.places.enter(pid, 0);
        self.0.places.at_printed(address, path, label)
    }

    fn add(&mut self, stack: (usize, Vec<u32>, Vec<[u32; 2]>), of: Thread, row: (i16, u64, u64)) {
        let mut new = Stack::default();
        (new.event, new.chain, new.branches) = stack;
        self.0.add_printed(new, of, row.0, row.1, row.2);
    }

    fn tables<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        tables(py, &self.0)
    }
}

fn tables<'py>(py: Python<'py>, all: &Collector) -> PyResult<Bound<'py, PyTuple>> {
    let files = (all.places.files.iter()).map(|(file, (loaded, _))| (file_row(file), loaded));
    let places = all.places.all.iter().map(|((.., pid, label), place)| {
        let (offset, address) = match place.position {
            Position::InFile(offset) => (Some(offset.0), None),
            Position::InMemory(address) => (None, Some(address.0)),
        };
        let block = place.block.map(block_row);
        (place.file, offset, address, pid, place.time, block, label)
    });
    // One object for each number, however many stacks hold it.
    let numbers = Vec::from_iter(PyTuple::new(py, 0..places.len())?);
    let stacks = all.stacks.keys().map(|stack| {
        let chain = PyTuple::new(py, stack.chain.iter().map(|&at| &numbers[at as usize]))?;
        let ending = stack.ending.map(|end| (end.uncertain, end.cut_short));
        Ok((stack.event, chain, &stack.branches, ending))
    });
    let events = all.events.iter().map(|(event, columns)| {
        let bytes: [&[u8]; 5] = [
            cast_slice(&columns.stacks),
            cast_slice(&columns.threads),
            cast_slice(&columns.cpus),
            cast_slice(&columns.times),
            cast_slice(&columns.weights),
        ];
        (event, bytes, columns.made_up, columns.running)
    });
    let rest = (
        stacks.collect::<PyResult<Vec<_>>>()?,
        Vec::from_iter(all.threads.keys()),
        Vec::from_iter(events),
        all.lost(),
        all.short_threads,
        all.too_deep,
    );
    let (files, places) = (Vec::from_iter(files), Vec::from_iter(places));
    (files, places, rest, &all.kernel_anchor, all.is_cut).into_pyobject(py)
}

/// Python's exception travels inside the `io::Error`.
fn in_python<T>(call: impl FnOnce(Python) -> PyResult<T>) -> io::Result<T> {
    Python::attach(|py| py.check_signals().and_then(|()| call(py))).map_err(io::Error::other)
}

fn begin(guide: &Bound<PyAny>, header: &mut Header) -> PyResult<()> {
    let build_ids = (header.build_ids.iter()).map(|(path, id)| (path, hex::encode(id)));
    guide.call_method1("begin", (&header.fields, Vec::from_iter(build_ids)))?;
    for event in &mut header.events {
        let names = (&event.name, &event.generic_name);
        let row = (
            names,
            event.is_software,
            event.config,
            event.excludes_kernel,
        );
        event.keeps_branches = guide.call_method1("declare", row)?.extract()?;
    }
    Ok(())
}

fn open(guide: &Bound<PyAny>, file: &File) -> PyResult<Code> {
    let found = guide.call_method1("open", (file_row(file),))?;
    Ok(match found.cast::<Module>() {
        Ok(module) => Code::Module(module.get().0.clone()),
        Err(_) if found.eq("in memory")? => Code::InMemory,
        Err(_) => Code::Missing,
    })
}

fn file_row(file: &File) -> (&OsStr, Option<String>, Option<u64>, Option<i32>) {
    let build_id = (!file.build_id.is_empty()).then(|| hex::encode(&file.build_id));
    let inode = (file.inode != 0).then_some(file.inode);
    (&file.path, build_id, inode, file.found_in)
}
