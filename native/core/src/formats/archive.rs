//! Static libraries.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use object::read::archive::ArchiveFile;

use crate::error::{Result, damaged, foreign};

pub(crate) fn is_archive(data: &[u8]) -> bool {
    data.starts_with(b"!<arch>\n") || data.starts_with(b"!<thin>\n")
}

/// The paths that a thin archive lists. Relative ones start from the archive's folder.
pub fn thin_members(data: &[u8]) -> Result<Vec<OsString>> {
    let members = ArchiveFile::parse(data)?.members();
    let paths = members.map(|member| Ok(OsStr::from_bytes(member?.name()).to_owned()));
    paths.collect()
}

pub(super) fn first_member(data: &[u8]) -> Option<&[u8]> {
    ArchiveFile::parse(data)
        .ok()?
        .members()
        .next()?
        .ok()?
        .data(data)
        .ok()
}

/// The name and contents of each member.
pub(crate) fn members(data: &[u8]) -> Result<Vec<(String, &[u8])>> {
    let data = super::macho::slice(data)?;
    let archive = ArchiveFile::parse(data)?;
    if archive.is_thin() {
        return Err(foreign(
            "a thin archive, which only lists files; scan those",
        ));
    }
    // Only the index shows that an archive was cut between two members.
    for symbol in archive.symbols()?.into_iter().flatten() {
        if symbol?.offset().0 >= data.len() as u64 {
            return Err(damaged("its index lists members that it lacks"));
        }
    }
    let members = archive.members().map(|member| {
        let member = member?;
        let name = &member.name()[..member.name().len().min(1024)];
        Ok((String::from_utf8_lossy(name).into(), member.data(data)?))
    });
    members.collect()
}
