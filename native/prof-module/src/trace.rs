//! The tracer, for Python.

use std::path::PathBuf;

use avxkit_core::cpu::{Cpu, Vendor};
use avxkit_trace as trace;
use pyo3::prelude::*;

type Frame = (usize, u64, Option<String>);
type Lacking = (Option<(usize, u64)>, u64, &'static str, Vec<Frame>);

#[derive(IntoPyObject)]
struct Reached(
    usize,
    u64,
    String,
    Option<String>,
    Vec<String>,
    Option<String>,
    String,
    Vec<&'static str>,
);

#[derive(IntoPyObject)]
struct Findings {
    objects: Vec<(PathBuf, Option<String>, usize)>,
    reached: Vec<Reached>,
    lacking: Vec<Lacking>,
    unchecked: Vec<((String, String), i32)>,
    processes: usize,
    setup_seconds: f64,
}

#[pyclass(unsendable, module = "avxprof.native")]
pub struct Tracer(trace::Tracer);

#[pymethods]
impl Tracer {
    #[new]
    fn new(
        pid: i32,
        cpu: (String, String, u32, Vec<String>),
        cpuinfo: Vec<u8>,
        hashes_files: bool,
    ) -> PyResult<Self> {
        let (name, vendor, signature, flags) = cpu;
        let cpu = Cpu::new(&name, Vendor::with_id(&vendor), signature, flags);
        let tracer = trace::Tracer::attach(pid, cpu, cpuinfo, hashes_files);
        tracer.map(Tracer).map_err(with_number)
    }

    #[staticmethod]
    fn install_filter() -> PyResult<()> {
        trace::install_filter().map_err(with_number)
    }

    fn follow(&mut self) -> PyResult<Findings> {
        let found = self.0.follow()?;
        let reached = found.reached.into_iter().map(|((object, at), reached)| {
            let (f, features) = (reached.function, reached.features.names().collect());
            let fingerprint = f.tally.fingerprint.to_hex();
            Reached(
                object,
                at,
                f.name,
                f.symbol,
                f.aliases,
                f.ifunc,
                fingerprint,
                features,
            )
        });
        let (objects, lacking) = (found.objects.into_iter(), found.lacking.into_iter());
        Ok(Findings {
            objects: objects
                .map(|o| (o.path, o.sha256, o.newer_functions))
                .collect(),
            reached: reached.collect(),
            lacking: lacking
                .map(|l| (l.function, l.address, l.feature, l.stack))
                .collect(),
            unchecked: found.unchecked.into_iter().collect(),
            processes: found.processes,
            setup_seconds: found.setup.as_secs_f64(),
        })
    }

    fn linger(&mut self) {
        self.0.linger();
    }
}

/// So that Python's `errno` is set.
fn with_number(error: std::io::Error) -> PyErr {
    pyo3::exceptions::PyOSError::new_err((error.raw_os_error(), error.to_string()))
}
