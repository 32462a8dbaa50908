//! What a run has seen.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use avxkit_core::{Effect, FeatureSet, Function};
use sha2::{Digest, Sha256};

use crate::files::CodeFile;

/// A file that was mapped as code.
pub struct Object {
    pub path: PathBuf,
    pub sha256: Option<String>,
    /// How many of its functions use a feature past baseline x86-64.
    pub newer_functions: usize,
}

/// A function that ran an instruction past baseline x86-64.
pub struct Reached {
    pub function: Function,
    /// Only those of the instructions that ran.
    pub features: FeatureSet,
}

/// A function's first instruction to run with a feature that the CPU lacks.
pub struct Lacking {
    /// The number of its object and its function's address. None for generated code.
    pub function: Option<(usize, u64)>,
    pub address: u64,
    pub feature: &'static str,
    /// Leaf first: an object's number, an address in it, and the name of the function there.
    pub stack: Vec<(usize, u64, Option<String>)>,
}

#[derive(Default)]
pub struct Findings {
    pub objects: Vec<Object>,
    /// By the number of the object and the function's address.
    pub reached: BTreeMap<(usize, u64), Reached>,
    pub lacking: Vec<Lacking>,
    /// By what could not be checked and why: the first process in which that happened.
    pub unchecked: BTreeMap<(String, String), i32>,
    pub processes: usize,
    /// For how long the command waited while files were scanned and traps were set.
    pub setup: Duration,
}

impl Findings {
    /// Files are numbered as they are first seen, so a new one is the next.
    pub(crate) fn add_object(&mut self, file: &CodeFile, with_hash: bool) {
        if file.number < self.objects.len() {
            return;
        }
        let points = file.points.all.iter();
        let newer =
            points.filter(|point| point.is_sure && matches!(point.effect, Effect::Needs(_)));
        let mut functions: Vec<_> = newer.map(|point| point.function).collect();
        functions.dedup();
        self.objects.push(Object {
            path: file.path.clone(),
            sha256: with_hash.then(|| format!("{:x}", Sha256::digest(file.bytes()))),
            newer_functions: functions.len(),
        });
    }
}
