//! What a run has seen. Python gets each of these structures as a dictionary.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use pyo3::IntoPyObject;

/// The number of a file, and the address of a function in it. All generated code is (0, 0).
pub type FunctionId = (usize, u64);

/// A file that was mapped as code.
#[derive(Clone, IntoPyObject)]
pub struct Object {
    pub path: OsString,
    pub sha256: Option<String>,
    /// How many of its functions use a feature past baseline x86-64.
    pub newer_functions: usize,
}

/// A function that came to an instruction past baseline x86-64.
#[derive(IntoPyObject)]
pub struct Function {
    pub name: String,
    pub symbol: Option<String>,
    pub aliases: Vec<String>,
    pub ifunc: Option<String>,
    pub fingerprint: String,
    /// Of the instructions that it came to, and not of all that it holds.
    pub features: BTreeSet<&'static str>,
}

/// A function's first instruction with a feature that the CPU lacks.
#[derive(IntoPyObject)]
pub struct Lacking {
    pub function: FunctionId,
    pub address: u64,
    pub feature: &'static str,
    /// The instruction did not run: the program got SIGILL, and its handler recovered.
    pub is_probe: bool,
    /// Leaf first: a file's number, an address in it, and the name of the function there.
    pub stack: Vec<(usize, u64, Option<String>)>,
}

#[derive(Default, IntoPyObject)]
pub struct Findings {
    /// By the file's number.
    pub objects: BTreeMap<usize, Object>,
    pub reached: BTreeMap<FunctionId, Function>,
    pub lacking: Vec<Lacking>,
    /// From what could not be checked and why, to the first process where that happened.
    pub unchecked: BTreeMap<(String, String), i32>,
    pub processes: usize,
    /// The command's wall time, less the time that it waited for scans and for traps to be set.
    pub seconds: f64,
}
