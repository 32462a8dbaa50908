//! Loads the DWARF sections of a file, compressed or not.

use std::borrow::Cow;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gimli::{Dwarf, EndianReader, LittleEndian, SectionId};
use object::{Object, ObjectSection};

use super::contents::Contents;
use crate::error::Result;
use crate::names::Name;

pub(crate) type Section = EndianReader<LittleEndian, Shared>;

#[derive(Clone, Debug)]
pub(crate) struct Shared(Arc<Contents>);

impl Deref for Shared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: the bytes are behind an `Arc` and never change, so they stay put when it moves or clones.
unsafe impl gimli::StableDeref for Shared {}
unsafe impl gimli::CloneStableDeref for Shared {}

pub(crate) fn load(path: &Path) -> Result<Dwarf<Section>> {
    let contents = Arc::new(Contents::map(path)?);
    let file = object::File::parse(&contents[..])?;
    let reader = |contents| Section::new(Shared(contents), LittleEndian);
    Dwarf::load(|id| {
        // These say where variables are. They are among the largest, and lines do not need them.
        let is_needed = !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists);
        let section = file.section_by_name(id.name()).filter(|_| is_needed);
        let bytes = section.map(|s| s.uncompressed_data()).transpose()?;
        Ok(match bytes.unwrap_or_default() {
            Cow::Borrowed(bytes) if !bytes.is_empty() => {
                let start = bytes.as_ptr().addr() - contents.as_ptr().addr();
                reader(Arc::clone(&contents)).range(start..start + bytes.len())
            }
            bytes => reader(Arc::new(Contents::Copied(bytes.into_owned()))),
        })
    })
}

/// The name of the file to which dwz has moved the DWARF that this file shares with others.
pub fn supplementary_file(path: &Path) -> Result<Option<PathBuf>> {
    let contents = Contents::map(path)?;
    let file = object::File::parse(&contents[..])?;
    // In DWARF 5's section, a version and a flag come before the name.
    let mut links = [(".gnu_debugaltlink", 0), (".debug_sup", 3)].into_iter();
    let name = links.find_map(|(section, offset)| {
        let name = Name::new(file.section_by_name(section)?.data().ok()?.get(offset..)?);
        (!name.is_empty()).then(|| name.path().into())
    });
    Ok(name)
}
