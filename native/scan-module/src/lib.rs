//! The Python module `avxkit.binary.native`. `avxkit/binary/native.pyi` documents it.

mod code_file;
mod cpu;
mod reach;
mod run;
mod values;

#[pyo3::pymodule]
mod native {
    use std::collections::BTreeMap;
    use std::path::PathBuf;

    use avxkit_core::names;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::code_file::{CodeFile, route};
    #[pymodule_export]
    use crate::cpu::Cpu;
    #[pymodule_export]
    use crate::reach::{Lineup, Summaries};
    #[pymodule_export]
    use crate::run::CodeFileError;
    use crate::run::run_here;
    #[pymodule_export]
    use crate::values::{
        CallInstruction, Finding, Function, Line, Listing, Route, Scan, SourceLine,
    };

    #[pyclass(frozen)]
    struct SourceLines(avxkit_core::SourceLines);

    #[pymethods]
    impl SourceLines {
        #[new]
        fn new(py: Python, path: PathBuf, supplementary: Option<PathBuf>) -> PyResult<Self> {
            let open = || avxkit_core::SourceLines::open(&path, supplementary.as_deref());
            run_here(py, open).map(SourceLines)
        }

        fn unit_at(&self, address: u64) -> (Option<String>, Option<String>) {
            self.0.unit_at(address)
        }

        fn at(&self, py: Python, address: u64) -> PyResult<Vec<SourceLine>> {
            let chain = run_here(py, || self.0.at(address))?;
            Ok(chain.into_iter().map(Into::into).collect())
        }
    }

    #[pyfunction]
    fn supplementary_file(py: Python, path: PathBuf) -> PyResult<Option<PathBuf>> {
        run_here(py, || avxkit_core::supplementary_file(&path))
    }

    #[pyfunction]
    fn identify(head: &[u8]) -> Option<(String, String)> {
        avxkit_core::identify(head).map(|(cause, what)| (format!("{cause:?}"), what))
    }

    #[pyfunction]
    fn demangle(symbol: &str) -> String {
        names::demangle(symbol)
    }

    #[pyfunction]
    fn short_names(symbol: &str) -> [String; 2] {
        names::short_names(symbol)
    }

    #[pyfunction]
    fn outline(name: &str) -> String {
        names::outline(name)
    }

    #[pyfunction]
    fn source_name(name: &str) -> String {
        names::source_name(name)
    }

    #[pyfunction]
    fn without_brackets(name: &str) -> String {
        names::without_brackets(name)
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let levels = avxkit_core::FEATURES.iter().map(|f| (f.name, f.level));
        module.add("FEATURES", levels.collect::<BTreeMap<_, _>>())
    }
}
