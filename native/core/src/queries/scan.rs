//! The scan: every function that is worth listing, and the totals.

use rayon::prelude::*;

use super::binary::Binary;
use crate::decode::{FeatureSet, Width, functions_per_task};
use crate::error::{Cause, Result};
use crate::formats::Extent;
use crate::function::{Function, Tally};
use crate::lint::{self, Finding};
use crate::recover::Program;

impl Binary {
    pub fn wide_functions(&self) -> Result<Vec<Function>> {
        Ok(scan(self.program()?, FeatureSet::default(), false).functions)
    }

    /// A function is listed if it is wide, needs AVX-512 or AMX, or uses a feature in `watch`.
    pub fn scan(&self, watch: &[String], lint: bool) -> Result<Scan> {
        let listed = FeatureSet::matching(|name| {
            let is_of = |family| name.starts_with(family);
            ["avx512", "avx10", "amx"].into_iter().any(is_of) || watch.iter().any(|w| w == name)
        });
        let (scans, foreign_members) = self.each_program(|program| scan(program, listed, lint))?;
        Ok(Scan {
            foreign_members,
            ..scans.into_iter().fold(Scan::default(), Scan::join)
        })
    }
}

#[derive(Debug, Default)]
pub struct Scan {
    pub functions: Vec<Function>,
    /// The functions that hold bytes which could not be decoded.
    pub undecoded: Vec<Function>,
    pub findings: Vec<Finding>,
    /// All that any function needs, listed or not.
    pub features: FeatureSet,
    pub function_count: u64,
    pub instructions: u64,
    pub undecoded_bytes: u64,
    /// Each archive member that holds no x86-64 machine code: its name, why not, and what it is.
    pub foreign_members: Vec<(String, Cause, String)>,
}

impl Scan {
    fn join(mut self, mut other: Scan) -> Scan {
        self.functions.append(&mut other.functions);
        self.undecoded.append(&mut other.undecoded);
        self.findings.append(&mut other.findings);
        self.features.add(other.features);
        self.function_count += other.function_count;
        self.instructions += other.instructions;
        self.undecoded_bytes += other.undecoded_bytes;
        self
    }

    fn classify(&mut self, program: &Program, extent: &Extent, listed: FeatureSet) {
        let tally = Tally::new(program, extent);
        self.features.add(tally.features);
        self.instructions += tally.instructions;
        self.undecoded_bytes += tally.undecoded_bytes;
        let is_listed = tally.width != Width::Scalar || tally.features.intersects(listed);
        if is_listed || tally.undecoded_bytes > 0 {
            let function = Function::from_tally(program, extent, tally);
            if function.tally.undecoded_bytes > 0 {
                self.undecoded.push(function.clone());
            }
            self.functions.extend(is_listed.then_some(function));
        }
    }
}

fn scan(program: &Program, listed: FeatureSet, lint: bool) -> Scan {
    let share = functions_per_task(&program.functions);
    let functions = program.functions.par_chunks(share);
    let parts = (functions.zip(program.baseline.par_chunks(share))).map(|(extents, baseline)| {
        let mut scan = Scan::default();
        for (extent, baseline) in extents.iter().zip(baseline) {
            match baseline {
                Some(instructions) => scan.instructions += u64::from(*instructions),
                None => scan.classify(program, extent, listed),
            }
        }
        scan
    });
    let mut total = parts.reduce(Scan::default, Scan::join);
    total.function_count = program.functions.len() as u64;
    if lint {
        total.findings = lint::check(program);
    }
    total
}
