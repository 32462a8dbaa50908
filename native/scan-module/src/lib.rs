//! The Python module `avxkit.binary.native`. `avxkit/binary/native.pyi` documents it.

mod binding;
mod classes;

#[pyo3::pymodule]
mod native {
    use std::collections::BTreeMap;
    use std::path::PathBuf;

    use avxkit_core::{Goal, names};
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::binding::CodeFileError;
    use crate::binding::{run, run_here};
    #[pymodule_export]
    use crate::classes::{
        CallInstruction, CodeFile, Cpu, Finding, Function, Line, Lineup, Listing, Route, Scan,
        SourceLine, SourceLines, Summaries,
    };

    #[pyfunction]
    fn route(
        py: Python,
        files: Vec<Py<CodeFile>>,
        file: usize,
        call: &CallInstruction,
        goal: (Option<usize>, Option<u64>, Option<String>),
    ) -> PyResult<Option<Route>> {
        let files: Vec<_> = files.iter().map(|file| &file.get().0).collect();
        let goal = Goal {
            file: goal.0,
            address: goal.1,
            symbol: goal.2,
        };
        Ok(run(py, || avxkit_core::route(&files, file, &call.0, goal))?.map(Route))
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
