//! What the gate asks of a file besides its scan.

use super::binary::Binary;
use crate::error::Result;
use crate::formats::{self, Kind, archive};
use crate::reach::Summary;

impl Binary {
    /// One for the file, or for each member of an archive. A later scan reuses the analysis.
    pub fn summaries(&self, imports: bool) -> Result<Vec<Summary>> {
        if self.facts.kind != Kind::Archive {
            return self.with_kept_program(|program| vec![Summary::new(program, imports)]);
        }
        Ok(self.each_program(|program| Summary::new(program, true))?.0)
    }

    /// The members of an archive that have an ISA-needed note, with its level.
    pub fn member_levels(&self) -> Result<Vec<(String, u32)>> {
        if self.facts.kind != Kind::Archive {
            return Ok(Vec::new());
        }
        let members = archive::members(self.contents())?.into_iter();
        let level = |bytes| formats::facts(bytes).ok()?.needed_level;
        Ok((members.filter_map(|(name, bytes)| Some((name, level(bytes)?)))).collect())
    }
}
