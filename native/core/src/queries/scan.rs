//! The scan: every function that is worth listing, and the totals.

use rayon::prelude::*;

use crate::bounds::Extent;
use crate::classify::{FeatureSet, Width};
use crate::function::{Function, Tally};
use crate::lint;
use crate::program::Program;

pub struct ScanOptions {
    listed: FeatureSet,
    lint: bool,
}

impl ScanOptions {
    /// A function is listed if it is wide, needs AVX-512 or AMX, or uses a feature in `watch`.
    pub fn new(watch: &[String], lint: bool) -> Self {
        let listed = FeatureSet::matching(|name| {
            name.starts_with("avx512") || name.starts_with("amx") || watch.iter().any(|w| w == name)
        });
        ScanOptions { listed, lint }
    }
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub rule: &'static str,
    pub address: u64,
    pub function: Function,
}

#[derive(Debug, Default)]
pub struct Scan {
    pub functions: Vec<Function>,
    /// The functions that hold bytes which could not be decoded.
    pub undecoded: Vec<Function>,
    pub findings: Vec<Finding>,
    pub function_count: u64,
    pub instructions: u64,
    pub code_bytes: u64,
    pub undecoded_bytes: u64,
    /// The name of each archive member that holds no x86-64 machine code, and the cause.
    pub foreign_members: Vec<(String, String)>,
}

impl Scan {
    pub(crate) fn append(&mut self, mut other: Scan) {
        self.functions.append(&mut other.functions);
        self.undecoded.append(&mut other.undecoded);
        self.findings.append(&mut other.findings);
        self.function_count += other.function_count;
        self.instructions += other.instructions;
        self.code_bytes += other.code_bytes;
        self.undecoded_bytes += other.undecoded_bytes;
    }

    fn classify(&mut self, program: &Program, extent: &Extent, listed: FeatureSet) {
        let tally = Tally::new(program, extent);
        self.instructions += tally.instructions;
        self.undecoded_bytes += tally.undecoded_bytes;
        let is_listed = tally.width != Width::Scalar || tally.features.intersects(listed);
        if is_listed || tally.undecoded_bytes > 0 {
            let function = Function::from_tally(program, extent, tally);
            if function.undecoded_bytes > 0 {
                self.undecoded.push(function.clone());
            }
            self.functions.extend(is_listed.then_some(function));
        }
    }
}

pub(crate) fn scan(program: &Program, options: &ScanOptions) -> Scan {
    let functions = program.functions.par_iter().zip(&program.baseline);
    let parts = functions
        .with_max_len(256)
        .fold(Scan::default, |mut scan, (extent, baseline)| {
            match baseline {
                Some(instructions) => scan.instructions += u64::from(*instructions),
                None => scan.classify(program, extent, options.listed),
            }
            scan
        });
    let mut total = Scan {
        function_count: program.functions.len() as u64,
        code_bytes: program
            .image
            .code
            .iter()
            .map(|r| r.bytes.len() as u64)
            .sum(),
        ..Scan::default()
    };
    for part in parts.collect::<Vec<_>>() {
        total.append(part);
    }
    if options.lint {
        total.findings = lint::findings(program);
    }
    total
}
