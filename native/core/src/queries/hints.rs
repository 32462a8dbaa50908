//! Hints for nameless functions.

use super::binary::Binary;
use crate::error::Result;
use crate::formats::Kind;
use crate::hint;

impl Binary {
    /// What the function at each address probably is, if it has no name. Ask for all at once,
    /// since a call may take a pass over the file's code. Unlinked code gets none.
    pub fn hints(&self, addresses: &[u64]) -> Result<Vec<Option<String>>> {
        if addresses.is_empty() || matches!(self.facts.kind, Kind::Archive | Kind::Relocatable) {
            return Ok(vec![None; addresses.len()]);
        }
        self.with_kept_program(|program| {
            self.contents()
                .read_in_passing(|| hint::hints(program, addresses))
        })
    }
}
