//! Which bytes of the file are executable.

use std::borrow::Cow;

use object::elf;
use object::read::elf::{ProgramHeader, SectionHeader};

use super::link::Linker;
use super::{Elf, LE, Section, Segment, has_code_flag, is_allocated};
use crate::error::{Cause, Error, Result, damaged, foreign};
use crate::formats::image::{FileOffset, Region, Symbol};

pub(super) fn regions<'a>(file: &Elf<'a>) -> Result<Vec<Region<'a>>> {
    refuse_hidden_code(file)?;
    let mut regions = section_regions(file)?;
    let executable = |load: &&Segment| load.p_flags(LE).0 & elf::PF_X.0 != 0;
    for (count, load) in file.loads().filter(executable).enumerate() {
        if count == 64 {
            return Err(damaged("it has more than 64 executable segments"));
        }
        regions.extend(undescribed_parts(file, load));
    }
    regions.sort_by_key(|region| region.address);
    // The margin lets addresses be rounded up and stepped past without overflow.
    let wraps = |r: &Region| r.address.checked_add(r.bytes.len() as u64 + 64).is_none();
    if regions.iter().any(wraps)
        || regions.iter().map(|r| r.bytes.len()).sum::<usize>() > file.data.len()
        || regions.windows(2).any(|two| two[0].end() > two[1].address)
    {
        return Err(damaged("its code overlaps itself"));
    }
    refuse_lost_code(file, &regions)?;
    Ok(regions)
}

/// Damaged headers can make code vanish, but what pointed to it remains.
fn refuse_lost_code(file: &Elf, code: &[Region]) -> Result<()> {
    if code.is_empty() && file.is_position_dependent() && file.entry() != 0 {
        return Err(damaged("it has an entry point but no code"));
    }
    let is_lost = match file.has_sections() {
        true => file.is_relocatable() && file.symtab()?.has_function_past_its_section(),
        false => {
            let is_outside = |symbol: Symbol| {
                let next = code.get(code.partition_point(|region| region.end() <= symbol.address));
                symbol.is_function() && next.is_none_or(|region| region.address > symbol.address)
            };
            file.dynsym()?.defined().any(is_outside)
                || (code.is_empty() && file.segment(elf::PT_DYNAMIC).is_none())
        }
    };
    match is_lost {
        true => Err(damaged("some of its code is missing")),
        false => Ok(()),
    }
}

/// These would otherwise read as files with no wide code.
fn refuse_hidden_code(file: &Elf) -> Result<()> {
    if file.is_debug_file() {
        return Err(foreign("a debug file, whose code has been taken out"));
    }
    let start = &file.data[..file.data.len().min(1024)];
    if !file.has_sections() && start.windows(4).any(|bytes| bytes == b"UPX!") {
        return Err(foreign("packed with UPX; unpack it with `upx -d`"));
    }
    if file.is_relocatable() && file.symtab()?.declares("__gnu_lto_slim") {
        let what =
            "GCC bytecode for link-time optimization, not yet machine code; scan what is linked";
        return Err(Error::Refused(Cause::Lto, what.into()));
    }
    Ok(())
}

fn section_regions<'a>(file: &Elf<'a>) -> Result<Vec<Region<'a>>> {
    let linker = Linker::new(file)?;
    let mut regions = Vec::new();
    let mut total = 0;
    for (index, section) in file.sections.iter().enumerate() {
        let (name, stored) = (file.name_of(section), file.contents(section));
        if stored.is_empty() || !(has_code_flag(section) || name.is(".text")) {
            continue;
        }
        total += stored.len();
        if total > file.data.len() {
            return Err(damaged("its code overlaps itself"));
        }
        if !file.is_relocatable() && !is_loaded_as_described(file, section) {
            if !is_allocated(section) {
                continue;
            }
            return Err(damaged("its section and program headers disagree"));
        }
        let address = file.addresses[index];
        regions.push(Region {
            address,
            offset: FileOffset(section.sh_offset(LE)),
            bytes: linker.contents(index),
            stored,
            section: Some(name),
            bias: if file.is_relocatable() { address } else { 0 },
            may_hold_any_data: false,
        });
    }
    Ok(regions)
}

fn is_loaded_as_described(file: &Elf, section: &Section) -> bool {
    let loaded = file.memory.bytes_from(section.sh_addr(LE));
    loaded.is_some_and(|bytes| bytes.as_ptr() == file.contents(section).as_ptr())
}

/// The loader ignores section headers, so what they leave out can still run.
fn undescribed_parts<'a>(file: &Elf<'a>, load: &Segment) -> Vec<Region<'a>> {
    let (start, size) = load.file_range(LE);
    let end = start.saturating_add(size);
    let headers = file.header.e_phoff.get(LE);
    let headers = (headers, size_of_val(file.segments) as u64);
    let sections = file
        .sections
        .iter()
        .filter(|s| is_allocated(s) && s.sh_type(LE) != elf::SHT_NULL);
    let mut described: Vec<_> = sections.filter_map(|s| s.file_range(LE)).collect();
    described.extend([(0, size_of_val(file.header) as u64), headers, (end, 0)]);
    described.sort_unstable();

    // Older linkers put read-only data with the headers and the unwind table, beside the code.
    let holds = |address: u64| address.wrapping_sub(load.p_vaddr(LE)) < size;
    let may_hold_any_data = start == 0 || file.unwind_index().is_some_and(holds);
    let mut parts = Vec::new();
    let mut next = start;
    for (offset, size) in described {
        let stored = file.data.get(next as usize..offset.min(end) as usize);
        if let Some(stored) = stored.filter(|bytes| bytes.iter().any(|&byte| byte != 0)) {
            parts.push(Region {
                address: load.p_vaddr(LE).wrapping_add(next - start),
                offset: FileOffset(next),
                bytes: Cow::Borrowed(stored),
                stored,
                section: None,
                bias: 0,
                may_hold_any_data,
            });
        }
        next = next.max(offset.saturating_add(size));
    }
    parts
}
