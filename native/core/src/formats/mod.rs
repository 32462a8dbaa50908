//! File formats. Each has a module that loads a file as an [`Image`], which is all that later
//! stages see. A new format is added to `identify`, `facts` and `load`.

pub(crate) mod archive;
mod contents;
mod dwarf;
mod elf;
mod identify;
mod image;
mod jump_tables;
mod macho;
mod pe;
mod unlinked;

pub(crate) use contents::{Contents, DebugFile};
pub use dwarf::{SourceLine, SourceLines, supplementary_file};
pub use identify::{Facts, Format, Kind, identify};
pub use image::FileOffset;
pub(crate) use image::{DataSection, Extent, Image, Linkage, Region, Role, Symbol};
pub(crate) use macho::parts;

use crate::error::{Error, Result, damaged};
use archive::{first_member, is_archive};
use identify::format_of;

/// What a file's headers say.
pub(crate) fn facts(data: &[u8]) -> Result<Facts> {
    let data = readable_part(data)?;
    match format_of(data) {
        _ if is_archive(data) => {
            let first = first_member(data).unwrap_or_default();
            Ok(Facts::new(format_of(first), Kind::Archive))
        }
        Format::Elf => elf::Elf::parse(data)?.facts(),
        format if unlinked::is_object(data) => Ok(Facts::new(format, Kind::Relocatable)),
        Format::Pe => pe::Pe::parse(data)?.facts(),
        Format::Macho => macho::facts(data),
    }
}

pub(crate) fn load<'a>(data: &'a [u8], debug: &'a DebugFile) -> Result<Image<'a>> {
    let data = readable_part(data)?;
    match format_of(data) {
        _ if is_archive(data) => Err(damaged("it holds another archive")),
        Format::Elf => elf::Elf::parse(data)?.load(debug),
        _ if unlinked::is_object(data) => unlinked::load(data),
        Format::Pe => pe::Pe::parse(data)?.load(),
        Format::Macho => macho::load(data),
    }
}

fn readable_part(data: &[u8]) -> Result<&[u8]> {
    match identify(data) {
        Some((cause, what)) => Err(Error::Refused(cause, what)),
        None => Ok(parts(data)?[0]),
    }
}
