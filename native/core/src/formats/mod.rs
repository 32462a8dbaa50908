//! File formats. Each has a module that loads a file as an [`Image`], which is all that later
//! stages see. A new format is added to `identify`, `facts` and `load`.

pub(crate) mod archive;
mod contents;
pub(crate) mod dwarf;
mod elf;
mod identify;
mod image;
#[allow(dead_code, reason = "the reach stage is about to read it")]
pub(crate) mod linkage;

pub(crate) use contents::{Contents, DebugFile};
pub use dwarf::supplementary_file;
pub use elf::{Facts, Kind};
pub use identify::identify;
pub use image::FileOffset;
pub(crate) use image::{Extent, Image, Region, Role, Symbol};

use crate::error::{Error, Result};
use elf::Elf;

/// What a file's headers say.
pub(crate) fn facts(data: &[u8]) -> Result<Facts> {
    match archive::is_archive(data) {
        true => Ok(Facts::default()),
        false => parse(data)?.facts(),
    }
}

/// The facts of a separate debug file, whose symbols must be readable.
pub(crate) fn debug_file_facts(data: &[u8]) -> Result<Facts> {
    let elf = parse(data)?;
    elf.symtab()?;
    elf.facts()
}

pub(crate) fn load<'a>(data: &'a [u8], debug: &'a DebugFile) -> Result<Image<'a>> {
    parse(data)?.load(debug)
}

fn parse(data: &[u8]) -> Result<Elf<'_>> {
    match identify(data) {
        Some((cause, what)) => Err(Error::Refused(cause, what)),
        None => Elf::parse(data),
    }
}
