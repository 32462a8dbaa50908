//! Which bytes of the file are executable.

use object::elf;
use object::read::elf::{ProgramHeader, SectionHeader};

use super::{Elf, LE, Segment, has_code_flag, is_allocated};
use crate::error::{Cause, Error, Result, foreign, sound_if};
use crate::formats::identify::packed_with_upx;
use crate::formats::image::{Image, Region, Symbol};

pub(super) fn read<'a>(file: &Elf<'a>, image: &mut Image<'a>) -> Result<()> {
    refuse_hidden_code(file)?;
    image.code = section_regions(file)?;
    let executable = |load: &&Segment| load.p_flags(LE).0 & elf::PF_X.0 != 0;
    for (count, load) in file.loads().filter(executable).enumerate() {
        sound_if(count < 64, "it has more than 64 executable segments")?;
        image.code.extend(undescribed_parts(file, load));
    }
    image.sort_code(file.data.len())?;

    // Damaged headers can make code vanish, but what pointed to it remains.
    let has_entry = file.is_position_dependent() && file.entry() != 0;
    let is_outside = |symbol: Symbol| symbol.is_function() && !image.is_code(symbol.address);
    let is_lost = match file.has_sections() {
        _ if image.code.is_empty() && has_entry => true,
        true => file.is_relocatable() && file.has_function_past_its_section(),
        false if image.code.is_empty() && file.segment(elf::PT_DYNAMIC).is_none() => true,
        false => file.defined(file.dynsym).any(is_outside),
    };
    sound_if(!is_lost, "some of its code is missing")
}

/// These would otherwise read as files with no wide code.
fn refuse_hidden_code(file: &Elf) -> Result<()> {
    if file.is_debug_file() {
        return Err(foreign("a debug file, whose code has been taken out"));
    }
    let start = &file.data[..file.data.len().min(1024)];
    if !file.has_sections() && start.windows(4).any(|bytes| bytes == b"UPX!") {
        return Err(packed_with_upx());
    }
    if file.is_relocatable() && file.symtab.declares("__gnu_lto_slim") {
        let what =
            "GCC bytecode for link-time optimization, not yet machine code; scan what is linked";
        return Err(Error::Refused(Cause::Lto, what.into()));
    }
    Ok(())
}

fn section_regions<'a>(file: &Elf<'a>) -> Result<Vec<Region<'a>>> {
    let (mut regions, mut total) = (Vec::new(), 0);
    for (index, section) in file.sections.iter().enumerate() {
        let (name, stored) = (file.name_of(section), file.contents(section));
        if stored.is_empty() || !(has_code_flag(section) || name.is(".text")) {
            continue;
        }
        total += stored.len();
        sound_if(total <= file.data.len(), "its sections overlap")?;
        let address = file.addresses[index];
        let loaded = file.memory.bytes_from(address).map(<[u8]>::as_ptr);
        if !file.is_relocatable() && loaded != Some(stored.as_ptr()) {
            let damage = "its section and program headers disagree";
            sound_if(!is_allocated(section), damage)?;
            continue;
        }
        regions.push(Region {
            bytes: file.linked_contents(index),
            bias: if file.is_relocatable() { address } else { 0 },
            ..Region::new(file.data, address, stored, Some(name.bytes()))
        });
    }
    Ok(regions)
}

/// The loader ignores section headers, so what they leave out can still run.
fn undescribed_parts<'a>(file: &Elf<'a>, load: &Segment) -> Vec<Region<'a>> {
    let (start, size) = load.file_range(LE);
    let end = start.saturating_add(size);
    let headers = file.header.e_phoff.get(LE);
    let headers = (headers, size_of_val(file.segments) as u64);
    let sections = file.sections.iter().filter(|s| is_allocated(s));
    let sections = sections.filter(|s| s.sh_type(LE) != elf::SHT_NULL);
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
            let address = load.p_vaddr(LE).wrapping_add(next - start);
            let part = Region::new(file.data, address, stored, None);
            parts.push(Region {
                may_hold_any_data,
                ..part
            });
        }
        next = next.max(offset.saturating_add(size));
    }
    parts
}
