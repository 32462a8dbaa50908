//! The core's results as read-only Python objects.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::sync::Arc;

use avxkit_core as core;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

/// Declares a class that shares a value of the core, and converts a field only when it is read.
macro_rules! class {
    ($name:ident($value:ident) { $($field:ident: $type:ty $(= $read:expr)?,)* } $($methods:tt)*) => {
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
            fn $field(&self) -> $type {
                let $value = &*self.0;
                class!(@read $value.$field $(, $read)?)
            })*

            $($methods)*

            fn __repr__(&self) -> String {
                format!("{:?}", self.0)
            }
        }
    };
    (@read $field:expr) => { $field.to_owned() };
    (@read $field:expr, $read:expr) => { $read };
}

fn each<T: Clone + Into<U>, U>(values: &[T]) -> Vec<U> {
    values.iter().cloned().map(Into::into).collect()
}

class!(Function(function) {
    member: Option<String>,
    section: Option<String>,
    name: String,
    symbol: Option<String>,
    aliases: Vec<String>,
    ifunc: Option<String>,
    address: u64,
    size: u64,
    has_unwind_data: bool,
    fingerprint: String = function.tally.fingerprint.to_hex(),
    instructions: u64 = function.tally.instructions,
    ymm: u64 = function.tally.ymm,
    zmm: u64 = function.tally.zmm,
    heavy: u64 = function.tally.heavy,
    license: u8 = function.tally.license,
    width: &'static str = function.tally.width.name(),
    features: Vec<&'static str> = Vec::from_iter(BTreeSet::from_iter(function.tally.features.names())),
    first_use: BTreeMap<&'static str, u64> = function.tally.first_use.iter().copied().collect(),
    undecoded_bytes: u64 = function.tally.undecoded_bytes,
});

class!(Finding(finding) {
    rule: &'static str = finding.rule,
    address: u64,
    function: Function = finding.function.clone().into(),
});

class!(Scan(scan) {
    functions: Vec<Function> = each(&scan.functions),
    undecoded: Vec<Function> = each(&scan.undecoded),
    findings: Vec<Finding> = each(&scan.findings),
    features: Vec<&'static str> = Vec::from_iter(BTreeSet::from_iter(scan.features.names())),
    function_count: u64,
    instructions: u64,
    undecoded_bytes: u64,
    foreign_members: Vec<(String, String, String)> = (scan.foreign_members.iter())
        .map(|(name, cause, what)| (name.clone(), format!("{cause:?}"), what.clone()))
        .collect(),
    listed: usize = scan.functions.len(),
}
    fn function(&self, index: usize) -> PyResult<Function> {
        let found = self.0.functions.get(index).cloned();
        found.map(Into::into).ok_or_else(|| PyIndexError::new_err(index))
    }
);

class!(Line(line) {
    address: u64,
    encoding: Vec<u8>,
    text: String,
    target: Option<String>,
    width: &'static str = line.width.name(),
    heavy: bool,
    features: Vec<&'static str>,
    loop_depth: u32,
});

class!(Listing(listing) {
    function: Function = listing.function.clone().into(),
    lines: Vec<Line> = each(&listing.lines),
    loops: Vec<(u64, u64)>,
});

class!(CallInstruction(call) {
    address: u64,
    end: u64,
    target: Option<u64>,
    symbol: Option<String>,
    is_direct: bool = call.operand.is_some(),
}
    fn enters(&self, symbol: Option<&str>, address: Option<u64>) -> bool {
        self.0.enters(symbol, address)
    }
);

class!(Route(route) {
    tail_calls: Vec<(usize, CallInstruction)> =
        (route.tail_calls.iter().map(|(file, jump)| (*file, jump.clone().into()))).collect(),
    proven: bool,
});

class!(SourceLine(source) {
    function: Option<String>,
    path: OsString = source.path.clone().into(),
    line: u32,
    column: u32,
});
