//! The class `CodeFile`.

use std::ffi::OsString;
use std::path::PathBuf;

use avxkit_core::{Binary, Goal, Selector};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::reach::{Lineup, Summaries};
use crate::run::{run, run_here};
use crate::values::{CallInstruction, Function, Listing, Route, Scan};

/// Declares the class, with an attribute for each of these `Facts`.
macro_rules! class_with_facts {
    ($($fact:ident: $type:ty,)*) => {
        #[pyclass(frozen, module = "avxkit.binary.native")]
        pub struct CodeFile {
            binary: Binary,
            #[pyo3(get)]
            kind: String,
            #[pyo3(get)]
            format: String,
            $(#[pyo3(get)] $fact: $type,)*
        }

        impl From<Binary> for CodeFile {
            fn from(binary: Binary) -> Self {
                let kind = format!("{:?}", binary.facts.kind).to_lowercase();
                let format = format!("{:?}", binary.facts.format).to_lowercase();
                CodeFile { kind, format, $($fact: binary.facts.$fact.to_owned(),)* binary }
            }
        }
    };
}

class_with_facts! {
    appended_at: Option<u64>,
    build_id: Option<String>,
    debuglink: Option<(OsString, u32)>,
    has_symtab: bool,
    interpreter: Option<OsString>,
    soname: Option<OsString>,
    needed: Vec<OsString>,
    filters: Vec<OsString>,
    auxiliaries: Vec<OsString>,
    auditors: Vec<OsString>,
    rpath: Option<OsString>,
    runpath: Option<OsString>,
    nodeflib: bool,
    needed_level: Option<u32>,
}

#[pymethods]
impl CodeFile {
    #[new]
    fn new(py: Python, source: &Bound<PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = source.cast::<PyBytes>() {
            let bytes = bytes.as_bytes().to_vec();
            return run_here(py, || Binary::from_bytes(bytes)).map(CodeFile::from);
        }
        let path: PathBuf = source.extract()?;
        run_here(py, || Binary::open(&path)).map(CodeFile::from)
    }

    #[staticmethod]
    fn thin_members(py: Python, archive: &[u8]) -> PyResult<Vec<OsString>> {
        run_here(py, || avxkit_core::thin_members(archive))
    }

    fn with_debug_file(&self, py: Python, path: PathBuf) -> PyResult<Self> {
        run_here(py, || self.binary.with_debug_file(&path)).map(CodeFile::from)
    }

    fn haswell_part(&self, py: Python) -> PyResult<Option<Self>> {
        Ok(run_here(py, || self.binary.haswell_part())?.map(CodeFile::from))
    }

    #[pyo3(signature = (*, watch = Vec::new(), lint = false))]
    fn scan(&self, py: Python, watch: Vec<String>, lint: bool) -> PyResult<Scan> {
        run(py, || self.binary.scan(&watch, lint)).map(Scan::from)
    }

    #[pyo3(signature = (*, name = None, address = None))]
    fn listings(
        &self,
        py: Python,
        name: Option<String>,
        address: Option<u64>,
    ) -> PyResult<Vec<Listing>> {
        let selector = match (name, address) {
            (Some(name), None) => Selector::Name(name),
            (None, Some(address)) => Selector::Address(address),
            _ => return Err(PyTypeError::new_err("give either a name or an address")),
        };
        let listings = run(py, || self.binary.listings(&selector))?;
        Ok(listings.into_iter().map(Listing::from).collect())
    }

    fn function_at(&self, py: Python, address: u64) -> PyResult<Option<Function>> {
        Ok(run(py, || self.binary.function_at(address))?.map(Into::into))
    }

    fn code_between(&self, py: Python, start: u64, end: u64) -> PyResult<Vec<u8>> {
        run(py, || self.binary.code_between(start, end))
    }

    fn call_ending_at(&self, py: Python, address: u64) -> PyResult<Option<CallInstruction>> {
        Ok(run(py, || self.binary.call_ending_at(address))?.map(Into::into))
    }

    fn keep_analysis(&self, py: Python) -> PyResult<()> {
        run(py, || self.binary.keep_analysis())
    }

    fn hints(&self, py: Python, addresses: Vec<u64>) -> PyResult<Vec<Option<String>>> {
        run(py, || self.binary.hints(&addresses))
    }

    fn summaries(&self, py: Python, lineup: &Lineup, imports: bool) -> PyResult<Summaries> {
        run(py, || self.binary.summaries(&lineup.0, imports)).map(Summaries)
    }

    fn member_levels(&self, py: Python) -> PyResult<Vec<(String, u32)>> {
        run_here(py, || self.binary.member_levels())
    }

    fn imports(&self, py: Python) -> PyResult<Vec<String>> {
        run(py, || self.binary.imports())
    }

    fn defines(&self, py: Python, name: &str) -> PyResult<bool> {
        run(py, || self.binary.defines(name))
    }
}

#[pyfunction]
pub fn route(
    py: Python,
    files: Vec<Py<CodeFile>>,
    file: usize,
    call: &CallInstruction,
    goal: (Option<usize>, Option<u64>, Option<String>),
) -> PyResult<Option<Route>> {
    let files: Vec<_> = files.iter().map(|file| &file.get().binary).collect();
    let goal = Goal {
        file: goal.0,
        address: goal.1,
        symbol: goal.2,
    };
    Ok(run(py, || avxkit_core::route(&files, file, &call.0, goal))?.map(Into::into))
}
