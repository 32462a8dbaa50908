//! The core's results as read-only Python objects.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use avxkit_core as core;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

/// Declares a class that shares a value of the core, and converts a field only when it is read.
macro_rules! class {
    ($name:ident($value:ident) { $($field:ident $(= $read:expr)?,)* } $($methods:tt)*) => {
        #[pyclass(frozen, module = "avxkit.binary.native")]
        pub struct $name(pub Arc<core::$name>);

        impl From<core::$name> for $name {
            fn from(value: core::$name) -> Self {
                $name(Arc::new(value))
            }
        }

        #[pymethods]
        impl $name {
            $(#[getter]
            fn $field(&self, py: Python) -> PyResult<Py<PyAny>> {
                let $value = &*self.0;
                class!(@read $value.$field $(, $read)?).into_py_any(py)
            })*

            $($methods)*

            fn __repr__(&self) -> String {
                format!("{:?}", self.0)
            }
        }
    };
    (@read $field:expr) => { (&$field) };
    (@read $field:expr, $read:expr) => { $read };
}

fn each<T: Clone, U>(values: &[T], class: fn(T) -> U) -> Vec<U> {
    values.iter().cloned().map(class).collect()
}

class!(Function(function) {
    member, section, name, symbol, aliases, ifunc, address, size, has_unwind_data,
    fingerprint = function.tally.fingerprint.to_hex(),
    instructions = function.tally.instructions,
    ymm = function.tally.ymm,
    zmm = function.tally.zmm,
    heavy = function.tally.heavy,
    license = function.tally.license,
    width = function.tally.width.name(),
    features = Vec::from_iter(BTreeSet::from_iter(function.tally.features.names())),
    first_use = BTreeMap::from_iter(function.tally.first_use.iter().copied()),
    undecoded_bytes = function.tally.undecoded_bytes,
});

class!(Finding(finding) { rule, address, function = Function::from(finding.function.clone()), });

class!(Scan(scan) {
    function_count, instructions, undecoded_bytes,
    functions = each(&scan.functions, Function::from),
    undecoded = each(&scan.undecoded, Function::from),
    findings = each(&scan.findings, Finding::from),
    features = Vec::from_iter(BTreeSet::from_iter(scan.features.names())),
    foreign_members = each(&scan.foreign_members, |(name, why, what)| (name, format!("{why:?}"), what)),
    listed = scan.functions.len(),
}
    fn function(&self, index: usize) -> PyResult<Function> {
        let found = self.0.functions.get(index).cloned();
        found.map(Into::into).ok_or_else(|| PyIndexError::new_err(index))
    }
);

class!(Line(line) {
    address, encoding, text, target, heavy, features, loop_depth,
    width = line.width.name(),
});

class!(Listing(listing) {
    loops,
    function = Function::from(listing.function.clone()),
    lines = each(&listing.lines, Line::from),
});

class!(CallInstruction(call) { address, end, target, symbol, is_direct = call.operand.is_some(), }
    fn enters(&self, symbol: Option<&str>, address: Option<u64>) -> bool {
        self.0.enters(symbol, address)
    }
);

class!(Route(route) {
    proven,
    tail_calls = each(&route.tail_calls, |(file, jump)| (file, CallInstruction::from(jump))),
});

class!(SourceLine(source) { function, line, column, path = source.path.as_os_str(), });
