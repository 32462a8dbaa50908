//! The summaries of files, and the verdicts that come of joining them.

use avxkit_core::{Judgment, Links};
use pyo3::prelude::*;

use crate::binding::run;
use crate::classes::Cpu;

#[pyclass(frozen, module = "avxkit.binary.native")]
pub struct Summaries(pub avxkit_core::Summaries);

#[pyclass(frozen, module = "avxkit.binary.native")]
pub struct Lineup(pub avxkit_core::Lineup);

/// Libraries, whether one is unseen, whether the file is a target, and its lowest level.
type Place = (Vec<usize>, bool, bool, u8);

/// Member, section, function, feature; address, reach, path, why.
type Verdict = (
    (Option<String>, Option<String>, u64, &'static str),
    (u64, String, Vec<String>, String),
);

#[pymethods]
impl Lineup {
    #[new]
    fn new(asked: Vec<Py<Cpu>>) -> Self {
        let asked: Vec<_> = asked.iter().map(|cpu| cpu.get().0.clone()).collect();
        Lineup(avxkit_core::Lineup::new(&asked))
    }

    /// `native.pyi` describes the tuples.
    fn judge(
        &self,
        py: Python,
        files: Vec<(Py<Summaries>, Place)>,
        asked: Vec<String>,
    ) -> PyResult<Vec<(u8, bool, Vec<Verdict>)>> {
        let links = |(libraries, has_unseen_library, is_target, lowest_level)| Links {
            libraries,
            has_unseen_library,
            is_target,
            lowest_level,
        };
        let files: Vec<_> = (files.iter())
            .map(|(summaries, place)| (&summaries.get().0, links(place.clone())))
            .collect();
        let judgments = run(py, || Ok(avxkit_core::judge(&self.0, &files, &asked)))?;
        let row = |j: Judgment| (j.needs, j.is_throughout, verdict_rows(j));
        Ok(judgments.into_iter().map(row).collect())
    }
}

fn verdict_rows(judgment: Judgment) -> Vec<Verdict> {
    let row = |v: avxkit_core::Verdict| {
        let place = (v.member, v.section, v.function, v.feature);
        let reach = format!("{:?}", v.reach).to_lowercase();
        (place, (v.address, reach, v.path, v.why))
    };
    judgment.verdicts.into_iter().map(row).collect()
}
