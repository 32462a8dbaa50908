//! Lets the parser of `perf script` text feed the collector.

use avxkit_perf::{self as perf, File, PrintedFrame, PrintedSample, RuntimeAddress, Thread};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::perf_data::tables;

type FrameRow = (u32, u64, Option<PyBackedBytes>);

#[derive(Default)]
#[pyclass(unsendable, module = "avxprof.native")]
pub struct TextCollector(perf::TextCollector);

#[pymethods]
impl TextCollector {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn map(&mut self, pid: i32, span: [u64; 3], path: Vec<u8>, build_id: Vec<u8>, inode: u64) {
        let found_in = None;
        self.0.map(
            pid,
            span,
            File {
                path,
                build_id,
                inode,
                found_in,
            },
        );
    }

    fn fork(&mut self, pid: i32, parent: i32) {
        self.0.fork(pid, parent);
    }

    fn exec(&mut self, pid: i32) {
        self.0.exec(pid);
    }

    fn add(
        &mut self,
        thread: (i32, i32, Vec<u8>),
        numbers: (usize, i16, u64, u64),
        chain: Vec<FrameRow>,
        branches: Vec<[FrameRow; 2]>,
    ) {
        let ((pid, tid, name), (event, cpu, time, weight)) = (thread, numbers);
        self.0.add(PrintedSample {
            event,
            thread: Thread { pid, tid, name },
            cpu,
            time,
            weight,
            chain: chain.iter().map(frame).collect(),
            branches: branches
                .iter()
                .map(|ends| ends.each_ref().map(frame))
                .collect(),
        });
    }

    fn finish(&mut self, py: Python) -> PyResult<(Py<PyAny>, Vec<u32>)> {
        let (collected, labels) = std::mem::take(&mut self.0).finish()?;
        Ok((tables(py, &collected)?, labels))
    }
}

fn frame((label, address, path): &FrameRow) -> PrintedFrame<'_> {
    PrintedFrame {
        label: *label,
        address: RuntimeAddress(*address),
        path: path.as_deref(),
    }
}
