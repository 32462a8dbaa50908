//! File formats. Each has a module that loads a file as an [`Image`], which is all that later
//! stages see. A new format is added to `identify`, `facts` and `load`.

pub(crate) mod archive;
mod contents;
pub(crate) mod dwarf;
mod elf;
mod facts;
mod identify;
mod image;
mod jump_tables;
mod macho;
mod pe;
mod unlinked;

pub(crate) use contents::{Contents, DebugFile};
pub use dwarf::supplementary_file;
pub use facts::{Facts, Format, Kind};
pub use identify::identify;
pub use image::FileOffset;
pub(crate) use image::{DataSection, Extent, Image, Linkage, Region, Role, Symbol};
pub(crate) use macho::haswell_slice;

use crate::error::{Error, Result, damaged};
use elf::Elf;
use macho::MachO;
use pe::Pe;

const MH_OBJECT: u8 = 1;

enum File<'a> {
    Elf(Box<Elf<'a>>),
    Pe(Pe<'a>),
    Macho(MachO<'a>),
    Unlinked(Format, &'a [u8]),
    Archive,
}

/// What a file's headers say.
pub(crate) fn facts(data: &[u8]) -> Result<Facts> {
    match parse(data)? {
        File::Elf(file) => file.facts(),
        File::Pe(file) => file.facts(),
        File::Macho(file) => file.facts(),
        File::Unlinked(format, _) => Ok(Facts::new(format, Kind::Relocatable)),
        File::Archive => {
            let first = archive::first_member(macho::slice(data)?).unwrap_or_default();
            Ok(Facts::new(identify::format_of(first), Kind::Archive))
        }
    }
}

pub(crate) fn load<'a>(data: &'a [u8], debug: &'a DebugFile) -> Result<Image<'a>> {
    match parse(data)? {
        File::Elf(file) => file.load(debug),
        File::Pe(file) => file.load(),
        File::Macho(file) => file.load(),
        File::Unlinked(_, data) => unlinked::load(data),
        File::Archive => Err(damaged("it holds another archive")),
    }
}

fn parse(data: &[u8]) -> Result<File<'_>> {
    if let Some((cause, what)) = identify(data) {
        return Err(Error::Refused(cause, what));
    }
    let data = macho::slice(data)?;
    Ok(match identify::format_of(data) {
        _ if archive::is_archive(data) => File::Archive,
        Format::Elf => File::Elf(Box::new(Elf::parse(data)?)),
        Format::Pe if data.starts_with(b"MZ") => File::Pe(Pe::parse(data)?),
        Format::Macho if data.get(12) != Some(&MH_OBJECT) => File::Macho(MachO::parse(data)?),
        format => File::Unlinked(format, data),
    })
}
