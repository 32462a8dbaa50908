//! A file that ran, for Python.

use std::path::PathBuf;
use std::sync::Arc;

use avxkit_core::{self as core, FileOffset};
use avxkit_perf::{self as perf, Block};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

type FunctionRow = (u64, String, Option<String>, &'static str, u8, bool);
pub type BlockRow = (&'static str, u8, u32, u32, bool);
type SiblingRow = (FunctionRow, u32, Vec<&'static str>, String);
type LoopRow = (Vec<(u64, u64)>, bool, bool);
type LocationRow = (u64, Option<FunctionRow>, BlockRow, Option<&'static str>);

#[pyclass(frozen, module = "avxprof.native")]
pub struct Module(pub Arc<perf::Module>);

#[pyclass(frozen, module = "avxprof.native")]
pub struct Call(core::CallInstruction);

#[pymethods]
impl Module {
    #[new]
    fn new(py: Python, path: PathBuf, debug_file: Option<PathBuf>) -> PyResult<Self> {
        let module = detached(py, || perf::Module::open(&path, debug_file.as_deref()))?;
        Ok(Module(Arc::new(module)))
    }

    #[getter]
    fn has_lines(&self) -> bool {
        self.0.has_lines
    }

    fn wide_functions(&self, py: Python) -> PyResult<Vec<FunctionRow>> {
        let functions = detached(py, || self.0.wide_functions())?;
        Ok(functions.iter().map(function_row).collect())
    }

    fn burst_sites(&self, py: Python) -> PyResult<Vec<(u64, u64)>> {
        let sites = detached(py, || self.0.burst_sites())?.into_iter();
        Ok(sites.map(|(at, function)| (at.0, function)).collect())
    }

    fn locate(&self, py: Python, offsets: Vec<u64>) -> PyResult<Vec<Option<LocationRow>>> {
        let offsets: Vec<_> = offsets.into_iter().map(FileOffset).collect();
        let row = |(at, block): (core::Location, Block)| {
            let function = at.function.as_deref().map(function_row);
            (at.address, function, block_row(block), at.spin)
        };
        let found = detached(py, || self.0.locate(&offsets))?;
        Ok(found.into_iter().map(|found| found.map(row)).collect())
    }

    fn features_at(&self, py: Python, address: u64) -> PyResult<Vec<&'static str>> {
        let function = detached(py, || self.0.binary()?.function_at(address))?;
        Ok(function.map_or(Vec::new(), |f| f.tally.features.names().collect()))
    }

    fn siblings(&self, py: Python, addresses: Vec<u64>) -> PyResult<Vec<Vec<SiblingRow>>> {
        let row = |s: core::Sibling| {
            let evidence = format!("{:?}", s.evidence).to_lowercase();
            (function_row(&s.function), s.bits, s.features, evidence)
        };
        let rows = |some: Vec<_>| some.into_iter().map(row).collect();
        let found = detached(py, || self.0.ask(|binary| binary.siblings(&addresses)))?;
        Ok(found.into_iter().map(rows).collect())
    }

    fn narrow_loops(&self, py: Python, address: u64) -> PyResult<Vec<LoopRow>> {
        let loops = detached(py, || self.0.binary()?.narrow_loops(address))?.into_iter();
        Ok(loops.map(|l| (l.blocks, l.is_packed, l.is_float)).collect())
    }

    fn upper_halves(&self, py: Python, address: u64) -> PyResult<(bool, bool, bool)> {
        let at = detached(py, || self.0.binary()?.upper_halves(address))?;
        Ok((at.has_legacy_sse, at.has_vzeroupper, at.returns_dirty))
    }

    fn dirty_before(
        &self,
        py: Python,
        address: u64,
        others: Vec<Py<Module>>,
    ) -> PyResult<Option<(usize, FunctionRow)>> {
        let modules = [self].into_iter().chain(others.iter().map(Py::get));
        let files: core::Result<Vec<_>> = modules.map(|module| module.0.binary()).collect();
        let found = detached(py, || core::dirty_before(&files?, 0, address))?;
        Ok(found.map(|(file, function)| (file, function_row(&function))))
    }

    fn hints(&self, py: Python, addresses: Vec<u64>) -> PyResult<Vec<Option<String>>> {
        detached(py, || self.0.ask(|binary| binary.hints(&addresses)))
    }

    fn entry_offsets(&self, py: Python, name: String) -> PyResult<Vec<u64>> {
        let name = core::Selector::Name(name);
        let offsets = detached(py, || self.0.ask(|binary| binary.entry_offsets(&name)))?;
        Ok(offsets.into_iter().map(|offset| offset.0).collect())
    }

    fn probe_offsets(&self, py: Python, entry: u64) -> PyResult<Vec<u64>> {
        let offsets = detached(py, || self.0.binary()?.probe_offsets(FileOffset(entry)))?;
        Ok(offsets.into_iter().map(|offset| offset.0).collect())
    }

    fn call_ending_at(&self, py: Python, address: u64) -> PyResult<Option<Call>> {
        Ok(detached(py, || self.0.binary()?.call_ending_at(address))?.map(Call))
    }
}

#[pymethods]
impl Call {
    #[getter]
    fn is_direct(&self) -> bool {
        self.0.operand.is_some()
    }

    fn enters(&self, symbol: Option<&str>, address: Option<u64>) -> bool {
        self.0.enters(symbol, address)
    }
}

fn function_row(f: &core::Function) -> FunctionRow {
    let (name, symbol) = (f.name.clone(), f.symbol.clone());
    let (width, license) = (f.tally.width.name(), f.tally.license);
    (f.address, name, symbol, width, license, f.has_unwind_data)
}

pub fn block_row(b: Block) -> BlockRow {
    let width = b.width.name();
    (width, b.license, b.wide, b.instructions, b.is_packed)
}

fn detached<T: Send>(py: Python, work: impl Send + FnOnce() -> core::Result<T>) -> PyResult<T> {
    py.detach(work)
        .map_err(|error| PyOSError::new_err(error.to_string()))
}
