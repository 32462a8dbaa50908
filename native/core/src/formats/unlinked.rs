//! Object files for Windows and macOS, which their wheels and packages ship in static libraries.

use std::collections::HashMap;

use object::{BinaryFormat, File, Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};
use object::{Relocation, RelocationKind, RelocationTarget};

use super::image::{Binding, Image, Region, Role, Symbol};
use super::{jump_tables, macho};
use crate::error::{Result, damaged, sound_if};

/// Code is laid out from here, well clear of the small numbers that instructions hold.
const FIRST_CODE: u64 = 1 << 28;
/// What all that is not code stands at, and from where each undefined symbol gets an address.
const ANY_DATA: u64 = 1 << 20;
const FIRST_UNDEFINED: u64 = 3 << 29;

/// For PE and Mach-O. A COFF object has no DOS header, and Mach-O gives objects the file type 1.
pub(super) fn is_object(data: &[u8]) -> bool {
    !data.starts_with(b"MZ") && (data[0] != 0xcf || data.get(12) == Some(&1))
}

pub(super) fn load(data: &[u8]) -> Result<Image<'_>> {
    let mut image = Image::default();
    // A member of an import library names one function of a DLL, and has no code.
    if data.starts_with(b"\0\0\xff\xff\0\0") {
        return Ok(image);
    }
    let file = File::parse(data)?;
    let is_mach_o = file.format() == BinaryFormat::MachO;
    let is_code = |section: &object::Section| match section.flags() {
        object::SectionFlags::MachO { flags, .. } => flags.0 & macho::CODE_FLAGS != 0,
        _ => section.kind() == SectionKind::Text,
    };
    // What to add to an address in each section of code.
    let (mut shifts, mut next) = (HashMap::new(), FIRST_CODE);
    for section in file.sections() {
        let bytes = section.data()?;
        if is_code(&section) {
            shifts.insert(section.index(), next.wrapping_sub(section.address()));
            let code = Region::new(data, next, bytes, Some(section.name_bytes()?));
            image.code.push(Region { bias: next, ..code });
            next += bytes.len().next_multiple_of(64) as u64 + 64;
        }
        let all_fit = next < FIRST_UNDEFINED && next - FIRST_CODE <= 8 * data.len() as u64;
        sound_if(all_fit, "its sections overlap")?;
    }
    let place = |found: &object::Symbol| {
        let shift = shifts.get(&found.section_index()?)?;
        Some(found.address().wrapping_add(*shift))
    };
    let undefined = |index: usize| FIRST_UNDEFINED + 16 * index as u64;
    for found in file.symbols().filter(|s| s.kind() != SymbolKind::Section) {
        let name = found.name_bytes().unwrap_or_default();
        let (name, role, global) = match found.kind() {
            _ if is_mach_o => (macho::source_name(name), Role::Label, true),
            SymbolKind::Text => (name, Role::Function, found.is_global()),
            _ => (name, Role::Label, found.is_global()),
        };
        if found.is_undefined() {
            (image.slots).insert(undefined(found.index().0), Binding::new(name, None));
        } else if let Some(address) = place(&found).filter(|_| !name.starts_with(b"$")) {
            (image.symbols).push(Symbol::new(name, address, 0, role, global));
        }
    }
    let target = |relocation: &Relocation| match relocation.target() {
        RelocationTarget::Symbol(index) => match file.symbol_by_index(index).ok()? {
            found if found.is_undefined() => Some(undefined(index.0)),
            found => place(&found),
        },
        _ => None,
    };
    for (section, code) in file.sections().filter(is_code).zip(&mut image.code) {
        for (offset, relocation) in section.relocations().filter(|(_, r)| r.size() == 32) {
            let bytes = code.bytes.to_mut().get_mut(offset as usize..);
            let field = bytes.and_then(<[u8]>::first_chunk_mut::<4>);
            let field = field.ok_or_else(|| damaged("a relocation lies outside its section"))?;
            let addend = i32::from_le_bytes(*field).into();
            let address = target(&relocation).map_or(ANY_DATA, |at| at.wrapping_add_signed(addend));
            let value = match relocation.kind() {
                RelocationKind::ImageOffset => address,
                RelocationKind::GotRelative => ANY_DATA.wrapping_sub(code.address + offset + 4),
                _ => address.wrapping_sub(code.address + offset + 4),
            };
            *field = (value as u32).to_le_bytes();
        }
    }
    image.sort_code(data.len())?;
    jump_tables::set_apart(&mut image, 0, Vec::new());
    image.first_undefined = Some(FIRST_UNDEFINED);
    Ok(image)
}
