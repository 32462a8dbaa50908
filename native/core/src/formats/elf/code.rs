//! Which bytes of the file are executable.

use std::borrow::Cow;

use object::elf;
use object::read::elf::{ProgramHeader, SectionHeader};

use super::link::Linker;
use super::{FileOffset, Image, LE, Section, Segment, Symbol, has_code_flag, is_allocated};
use crate::error::{Result, damaged, foreign};
use crate::names::Name;

/// An executable section, or a part of an executable segment that no section describes.
pub(crate) struct Region<'a> {
    pub address: u64,
    pub offset: FileOffset,
    /// With relocations applied, in a relocatable file.
    pub bytes: Cow<'a, [u8]>,
    /// As they are in the file.
    pub stored: &'a [u8],
    pub section: Option<Name<'a>>,
    /// Subtract this from an address before showing it: a `.o` counts from each section's start.
    pub bias: u64,
}

impl Region<'_> {
    pub fn end(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }
}

pub(super) fn regions<'a>(image: &Image<'a>) -> Result<Vec<Region<'a>>> {
    refuse_hidden_code(image)?;
    let mut regions = section_regions(image)?;
    let executable = |load: &&Segment| load.p_flags(LE).0 & elf::PF_X.0 != 0;
    for (count, load) in image.loads().filter(executable).enumerate() {
        if count == 64 {
            return Err(damaged("it has more than 64 executable segments"));
        }
        regions.extend(undescribed_parts(image, load));
    }
    regions.sort_by_key(|region| region.address);
    // The margin lets addresses be rounded up and stepped past without overflow.
    let wraps = |r: &Region| r.address.checked_add(r.bytes.len() as u64 + 64).is_none();
    if regions.iter().any(wraps)
        || regions.iter().map(|r| r.bytes.len()).sum::<usize>() > image.data.len()
        || regions.windows(2).any(|two| two[0].end() > two[1].address)
    {
        return Err(damaged("its code overlaps itself"));
    }
    Ok(regions)
}

/// Damaged headers can make code vanish, but what pointed to it remains.
pub(super) fn refuse_lost_code(image: &Image) -> Result<()> {
    if image.code.is_empty() && image.is_position_dependent() && image.entry() != 0 {
        return Err(damaged("it has an entry point but no code"));
    }
    let is_lost = match image.has_sections() {
        true => image.is_relocatable() && image.symtab()?.has_function_past_its_section(),
        false => {
            let is_outside = |s: Symbol| s.is_function() && image.region_at(s.address).is_none();
            image.dynsym()?.defined().any(is_outside)
                || (image.code.is_empty() && image.segment(elf::PT_DYNAMIC).is_none())
        }
    };
    match is_lost {
        true => Err(damaged("some of its code is missing")),
        false => Ok(()),
    }
}

/// These would otherwise read as files with no wide code.
fn refuse_hidden_code(image: &Image) -> Result<()> {
    if image.is_debug_file() {
        return Err(foreign("a debug file, whose code has been taken out"));
    }
    let start = &image.data[..image.data.len().min(1024)];
    if !image.has_sections() && start.windows(4).any(|bytes| bytes == b"UPX!") {
        return Err(foreign("packed with UPX; unpack it with `upx -d`"));
    }
    if image.is_relocatable() && image.symtab()?.declares("__gnu_lto_slim") {
        return Err(foreign(
            "GCC bytecode for link-time optimization, not yet machine code; scan what is linked",
        ));
    }
    Ok(())
}

fn section_regions<'a>(image: &Image<'a>) -> Result<Vec<Region<'a>>> {
    let linker = Linker::new(image)?;
    let mut regions = Vec::new();
    let mut total = 0;
    for (index, section) in image.sections.iter().enumerate() {
        let (name, stored) = (image.name_of(section), image.contents(section));
        if stored.is_empty() || !(has_code_flag(section) || name.is(".text")) {
            continue;
        }
        total += stored.len();
        if total > image.data.len() {
            return Err(damaged("its code overlaps itself"));
        }
        if !image.is_relocatable() && !is_loaded_as_described(image, section) {
            if !is_allocated(section) {
                continue;
            }
            return Err(damaged("its section and program headers disagree"));
        }
        let address = image.addresses[index];
        regions.push(Region {
            address,
            offset: FileOffset(section.sh_offset(LE)),
            bytes: linker.contents(index),
            stored,
            section: Some(name),
            bias: if image.is_relocatable() { address } else { 0 },
        });
    }
    Ok(regions)
}

fn is_loaded_as_described(image: &Image, section: &Section) -> bool {
    let loaded = image.memory_from(section.sh_addr(LE));
    loaded.is_some_and(|bytes| bytes.as_ptr() == image.contents(section).as_ptr())
}

/// The loader ignores section headers, so what they leave out can still run.
fn undescribed_parts<'a>(image: &Image<'a>, load: &Segment) -> Vec<Region<'a>> {
    let (start, size) = load.file_range(LE);
    let end = start.saturating_add(size);
    let headers = image.header.e_phoff.get(LE);
    let headers = (headers, size_of_val(image.segments) as u64);
    let sections = image
        .sections
        .iter()
        .filter(|s| is_allocated(s) && s.sh_type(LE) != elf::SHT_NULL);
    let mut described: Vec<_> = sections.filter_map(|s| s.file_range(LE)).collect();
    described.extend([(0, size_of_val(image.header) as u64), headers, (end, 0)]);
    described.sort_unstable();

    let mut parts = Vec::new();
    let mut next = start;
    for (offset, size) in described {
        let stored = image.data.get(next as usize..offset.min(end) as usize);
        if let Some(stored) = stored.filter(|bytes| bytes.iter().any(|&byte| byte != 0)) {
            parts.push(Region {
                address: load.p_vaddr(LE).wrapping_add(next - start),
                offset: FileOffset(next),
                bytes: Cow::Borrowed(stored),
                stored,
                section: None,
                bias: 0,
            });
        }
        next = next.max(offset.saturating_add(size));
    }
    parts
}
