//! Static libraries.

use std::ffi::OsString;

use object::read::archive::ArchiveFile;

use crate::error::{Result, foreign, sound_if};
use crate::names::Name;

pub(crate) fn is_archive(data: &[u8]) -> bool {
    data.starts_with(b"!<arch>\n") || data.starts_with(b"!<thin>\n")
}

/// The paths that a thin archive lists. Relative ones start from the archive's folder.
pub fn thin_members(data: &[u8]) -> Result<Vec<OsString>> {
    let members = ArchiveFile::parse(data)?.members();
    (members.map(|member| Ok(Name::new(member?.name()).path()))).collect()
}

pub(super) fn first_member(data: &[u8]) -> Option<&[u8]> {
    let first = ArchiveFile::parse(data).ok()?.members().next()?;
    first.ok()?.data(data).ok()
}

/// The name and contents of each member.
pub(crate) fn members(data: &[u8]) -> Result<Vec<(String, &[u8])>> {
    let data = super::macho::parts(data)?[0];
    let archive = ArchiveFile::parse(data)?;
    if archive.is_thin() {
        let what = "a thin archive, which only lists files; scan those";
        return Err(foreign(what));
    }
    // Only the index shows that an archive was cut between two members.
    for symbol in archive.symbols()?.into_iter().flatten() {
        let is_there = symbol?.offset().0 < data.len() as u64;
        sound_if(is_there, "its index lists members that it lacks")?;
    }
    let members = archive.members().map(|member| {
        let member = member?;
        let name = &member.name()[..member.name().len().min(1024)];
        Ok((String::from_utf8_lossy(name).into(), member.data(data)?))
    });
    members.collect()
}
