//! The summaries of files, and the verdicts that come of joining them.

use avxkit_core::{Reach, Summary, Unit};
use pyo3::prelude::*;

use crate::run::run;

#[pyclass(frozen, module = "avxkit.binary.native")]
pub struct Summaries(pub Vec<Summary>);

/// Member, section, function, feature; address, reach, path, why.
type Verdict = (
    (Option<String>, Option<String>, u64, &'static str),
    (u64, &'static str, Vec<String>, String),
);

/// The level that a file needs, and the one that it was compiled for.
type Judgment = (u8, Option<u8>, Vec<Verdict>);

/// `native.pyi` describes the tuples.
#[pyfunction]
pub fn judge(
    py: Python,
    files: Vec<(Py<Summaries>, Vec<usize>, bool, u8)>,
    asked: Vec<String>,
    level: u8,
) -> PyResult<Vec<Judgment>> {
    let mut starts = vec![0];
    for (summaries, ..) in &files {
        starts.push(starts[starts.len() - 1] + summaries.get().0.len());
    }
    let units_of = |&file: &usize| starts[file]..starts[file + 1];
    let mut units = Vec::new();
    for (summaries, libraries, is_target, lowest_level) in &files {
        units.extend(summaries.get().0.iter().map(|summary| Unit {
            summary,
            libraries: libraries.iter().flat_map(units_of).collect(),
            is_target: *is_target,
            lowest_level: *lowest_level,
        }));
    }
    let mut judgments = run(py, || Ok(avxkit_core::judge(&units, &asked, level)))?.into_iter();
    let of_file = |file| {
        let (mut needs, mut throughout, mut verdicts) = (1, None, Vec::new());
        for judgment in judgments.by_ref().take(units_of(&file).len()) {
            (needs, throughout) = (needs.max(judgment.needs), judgment.throughout);
            verdicts.extend(judgment.verdicts.into_iter().map(|v| {
                let reach = match v.reach {
                    Reach::Guarded => "guarded",
                    Reach::Unknown => "unknown",
                    Reach::Unguarded => "unguarded",
                };
                let subject = (v.member, v.section, v.function, v.feature);
                (subject, (v.address, reach, v.path, v.why))
            }));
        }
        (needs, throughout, verdicts)
    };
    Ok((0..files.len()).map(of_file).collect())
}
