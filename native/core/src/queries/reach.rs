//! What the gate asks of a file besides its scan.

use super::binary::Binary;
use crate::error::Result;
use crate::formats::{self, Kind, archive};
use crate::reach::{self, Exchange, Judgment, Lineup, Links, Summary};
use crate::recover::Program;

/// What leads to what in a file, and past which CPU checks.
pub struct Summaries {
    /// One for the file, or for each member of an archive.
    parts: Vec<Summary>,
    /// To go through it again, if another file turns out to tell it about the CPU.
    file: Option<Binary>,
    imports: bool,
}

/// For each file, whether the CPUs that `lineup` was asked about get to the `asked` features.
pub fn judge(lineup: &Lineup, files: &[(&Summaries, Links)], asked: &[String]) -> Vec<Judgment> {
    let parts = Vec::from_iter(files.iter().map(|(file, links)| (&file.parts[..], links)));
    reach::judge(lineup, &parts, asked, |number, given| {
        let Summaries { file, imports, .. } = files[number].0;
        let summarize = |program: &Program| Summary::new(program, lineup, given, *imports);
        Some(file.as_ref()?.each_program(summarize).ok()?.0)
    })
}

impl Binary {
    /// Without `imports`, calls into other files are left out. A later scan reuses the analysis.
    pub fn summaries(&self, lineup: &Lineup, imports: bool) -> Result<Summaries> {
        self.keep_analysis()?;
        let given = Exchange::default();
        let (parts, _) = self.each_program(|p| Summary::new(p, lineup, &given, imports))?;
        let is_open = parts.iter().any(Summary::is_open);
        Ok(Summaries {
            file: is_open.then(|| self.unanalyzed()).transpose()?,
            parts,
            imports,
        })
    }

    /// The members of an archive that have an ISA-needed note, with its level.
    pub fn member_levels(&self) -> Result<Vec<(String, u32)>> {
        if self.facts.kind != Kind::Archive {
            return Ok(Vec::new());
        }
        let members = archive::members(&self.contents)?.into_iter();
        let level = |bytes| formats::facts(bytes).ok()?.needed_level;
        Ok((members.filter_map(|(name, bytes)| Some((name, level(bytes)?)))).collect())
    }
}
