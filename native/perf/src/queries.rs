//! What Python asks of a file that ran. avxprof/native.pyi documents each question.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use avxkit_core::{self as core, Binary, BlockRow, FileOffset, Function, Location, Result};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use crate::module::{Module, in_parallel};

type FunctionRow = (u64, String, Option<String>, &'static str, u8, bool);
type SiblingRow = (FunctionRow, u32, Vec<&'static str>, String);
type InFile = (usize, FunctionRow);
type LoopRow = (Vec<(u64, u64)>, bool, bool);
type LocationRow = (u64, Option<FunctionRow>, BlockRow, Option<&'static str>);

/// A module, which the unwinder shares, and its wide functions once they have been found.
#[pyclass(frozen, name = "Module", module = "avxprof.native")]
pub struct SharedModule(pub Arc<Module>, OnceLock<Vec<FunctionRow>>);

#[pymethods]
impl SharedModule {
    #[new]
    fn new(path: PathBuf, debug_file: Option<PathBuf>) -> PyResult<Self> {
        let module = detached(|| Module::open(&path, debug_file.as_deref()))?;
        Ok(SharedModule(Arc::new(module), OnceLock::new()))
    }

    #[getter]
    fn has_lines(&self) -> bool {
        self.0.has_lines
    }

    fn wide_functions(&self) -> PyResult<&Vec<FunctionRow>> {
        if let Some(known) = self.1.get() {
            return Ok(known);
        }
        let found = self.search(Binary::wide_functions)?;
        Ok((self.1).get_or_init(|| found.iter().map(function_row).collect()))
    }

    fn burst_sites(&self) -> PyResult<Vec<(u64, u64)>> {
        let functions = self.wide_functions()?.iter();
        self.ask(|binary| {
            let mut all = Vec::new();
            for &(start, ..) in functions.filter(|&&(.., license, _)| license > 0) {
                all.extend(binary.burst_sites(start)?.iter().map(|at| (at.0, start)));
            }
            Ok(all)
        })
    }

    fn locate(&self, offsets: Vec<u64>) -> PyResult<Vec<Option<LocationRow>>> {
        let offsets = Vec::from_iter(offsets.into_iter().map(FileOffset));
        let row = |at: Location| {
            let function = at.function.as_deref().map(function_row);
            (at.address, function, at.block, at.spin)
        };
        let found = self.search(|binary| binary.locate(&offsets))?;
        Ok(found.into_iter().map(|at| at.map(row)).collect())
    }

    fn features_at(&self, address: u64) -> PyResult<Vec<&'static str>> {
        let function = self.ask(|code| code.function_at(address))?;
        Ok(function.map_or(Vec::new(), |f| f.tally.features.names().collect()))
    }

    fn siblings(&self, addresses: Vec<u64>) -> PyResult<Vec<Vec<SiblingRow>>> {
        let row = |s: core::Sibling| {
            let evidence = format!("{:?}", s.evidence).to_lowercase();
            (function_row(&s.function), s.bits, s.features, evidence)
        };
        let rows = |some: Vec<_>| some.into_iter().map(row).collect();
        let found = self.search(|binary| binary.siblings(&addresses))?;
        Ok(found.into_iter().map(rows).collect())
    }

    fn narrow_loops(&self, address: u64) -> PyResult<Vec<LoopRow>> {
        let loops = self.ask(|code| code.narrow_loops(address))?.into_iter();
        Ok(loops.map(|l| (l.blocks, l.is_packed, l.is_float)).collect())
    }

    fn upper_halves(&self, address: u64) -> PyResult<(bool, bool, bool)> {
        let at = self.ask(|code| code.upper_halves(address))?;
        Ok((at.has_legacy_sse, at.has_vzeroupper, at.returns_dirty))
    }

    fn dirty_before(&self, address: u64, others: Vec<Py<Self>>) -> PyResult<Option<InFile>> {
        let modules = [self].into_iter().chain(others.iter().map(Py::get));
        let files: Result<Vec<_>> = modules.map(|module| module.0.binary()).collect();
        let found = detached(|| core::dirty_before(&files?, 0, address))?;
        Ok(found.map(|(file, function)| (file, function_row(&function))))
    }

    fn hints(&self, addresses: Vec<u64>) -> PyResult<Vec<Option<String>>> {
        self.search(|binary| binary.hints(&addresses))
    }

    fn entry_offsets(&self, name: String) -> PyResult<Vec<u64>> {
        let name = core::Selector::Name(name);
        let offsets = self.search(|binary| binary.entry_offsets(&name))?;
        Ok(offsets.into_iter().map(|offset| offset.0).collect())
    }

    fn probe_offsets(&self, entry: u64) -> PyResult<Vec<u64>> {
        let offsets = self.ask(|code| code.probe_offsets(FileOffset(entry)))?;
        Ok(offsets.into_iter().map(|offset| offset.0).collect())
    }

    fn call_ending_at(&self, address: u64) -> PyResult<Option<(Option<u64>, Option<String>)>> {
        let call = self.ask(|code| code.call_ending_at(address))?;
        Ok(call.map(|call| (call.operand, call.symbol)))
    }
}

impl SharedModule {
    fn ask<T: Send>(&self, question: impl Send + FnOnce(&Binary) -> Result<T>) -> PyResult<T> {
        detached(|| question(self.0.binary()?))
    }

    /// For a question that the core answers on several threads.
    fn search<T: Send>(&self, question: impl Send + FnOnce(&Binary) -> Result<T>) -> PyResult<T> {
        self.ask(|binary| in_parallel(|| question(binary))?)
    }
}

fn function_row(f: &Function) -> FunctionRow {
    let (name, symbol) = (f.name.clone(), f.symbol.clone());
    let (width, license) = (f.tally.width.name(), f.tally.license);
    (f.address, name, symbol, width, license, f.has_unwind_data)
}

/// Lets Python's other threads run meanwhile.
fn detached<T: Send>(work: impl Send + FnOnce() -> Result<T>) -> PyResult<T> {
    Python::attach(|py| py.detach(work)).map_err(|error| PyOSError::new_err(error.to_string()))
}
