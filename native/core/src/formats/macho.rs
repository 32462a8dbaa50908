//! macOS programs, libraries and bundles, alone or in a universal file.

use std::collections::HashMap;
use std::ffi::OsStr;

use object::read::macho::{FatArch, Fixup, LoadCommandVariant as Command, MachHeader, Segment};
use object::read::macho::{MachOFatFile, MachOFile64};
use object::{LittleEndian as LE, Object, ObjectSegment, ObjectSymbol, ReadRef, macho};

use super::identify::{Facts, Format, Kind, packed_with_upx};
use super::image::{Binding, Extent, Image, Memory, Region, Role, Symbol, array, checked_extent};
use super::jump_tables;
use crate::error::{Result, damaged, foreign, sound_if};
use crate::names::Name;

pub(super) const CODE_FLAGS: u32 =
    macho::S_ATTR_PURE_INSTRUCTIONS.0 | macho::S_ATTR_SOME_INSTRUCTIONS.0;

/// The x86-64 parts of a universal file: one for any CPU, then one that macOS loads from Haswell on
/// (x86_64h). Either may be absent, but not both. Any other file is its own only part.
pub(crate) fn parts(data: &[u8]) -> Result<Vec<&[u8]>> {
    fn pick<Entry: FatArch>(data: &[u8]) -> Result<Vec<&[u8]>> {
        let entries = MachOFatFile::<Entry>::parse(data)?.arches().iter();
        let (haswell, plain): (Vec<&Entry>, Vec<&Entry>) = entries
            .filter(|entry| entry.cputype() == macho::CPU_TYPE_X86_64)
            .partition(|entry| entry.cpusubtype().id() == macho::CPU_SUBTYPE_X86_64_H);
        let is_listed_once = plain.len().max(haswell.len()) == 1;
        sound_if(is_listed_once, "it lists one CPU twice")?;
        let ours = plain.iter().chain(&haswell);
        ours.map(|entry| Ok(entry.data(data)?)).collect()
    }
    match data {
        [0xca, 0xfe, 0xba, 0xbe, ..] => pick::<macho::FatArch32>(data),
        [0xca, 0xfe, 0xba, 0xbf, ..] => pick::<macho::FatArch64>(data),
        _ => Ok(vec![data]),
    }
}

/// C's names are stored with an underscore before them.
pub(super) fn source_name(stored: &[u8]) -> &[u8] {
    stored.strip_prefix(b"_").unwrap_or(stored)
}

type File<'a> = MachOFile64<'a, LE>;

fn parse(data: &[u8]) -> Result<File<'_>> {
    let file = File::parse(data)?;
    for segment in file.segments() {
        checked_extent(segment.address(), segment.size())?;
        let fits = segment.data().is_ok();
        sound_if(fits, "a segment ends past the end of the file")?;
    }
    sound_if(file.segments().next().is_some(), "it has no segments").map(|()| file)
}

pub(super) fn facts(data: &[u8]) -> Result<Facts> {
    let file = parse(data)?;
    let kind = match file.macho_header().filetype(LE) {
        macho::MH_EXECUTE => Kind::Executable,
        macho::MH_DSYM => Kind::Debug,
        _ => Kind::Shared,
    };
    let (mut facts, mut folders) = (Facts::new(Format::Macho, kind), Vec::new());
    for command in file.macho_load_commands()? {
        let command = command?;
        let text = |field| command.string(LE, field).map(|s| Name::new(s).path());
        match command.variant()? {
            Command::Dylib(library) if command.cmd() == macho::LC_LOAD_WEAK_DYLIB => {
                facts.auxiliaries.push(text(library.dylib.name)?);
            }
            Command::Dylib(library) => facts.needed.push(text(library.dylib.name)?),
            Command::IdDylib(own) => facts.soname = Some(text(own.dylib.name)?),
            Command::Rpath(folder) => folders.push(text(folder.path)?),
            _ => {}
        }
    }
    facts.rpath = Some(folders.join(OsStr::new(":")));
    Ok(facts)
}

pub(super) fn load(data: &[u8]) -> Result<Image<'_>> {
    if data.windows(4).take(4096).any(|bytes| bytes == b"UPX!") {
        return Err(packed_with_upx());
    }
    let (file, mut image) = (parse(data)?, Image::default());
    let stored = (file.segments()).map(|s| (s.address(), s.data().unwrap_or_default()));
    image.memory = Memory::new(stored.collect(), data)?;
    // Offsets in the file's tables count from its header.
    let first = file.segments().find(|s| matches!(s.file_range(), (0, 1..)));
    let base = first.map_or(0, |segment| segment.address());
    let [slots, initializers] = read_sections(&file, base, &mut image)?;
    read_functions(&file, base, &mut image)?;
    let mut exported = HashMap::new();
    for found in file.symbols() {
        let (name, address) = (source_name(found.name_bytes()?), found.address());
        if found.is_undefined() {
            image.imports.push(Name::new(name));
        } else if found.is_definition() && name != b"_mh_execute_header" {
            let label = Symbol::new(name, address, 0, Role::Label, found.is_global());
            image.symbols.push(label);
            if found.scope() == object::SymbolScope::Dynamic {
                image.add_export(name, address);
                exported.insert(name, address);
            }
        }
    }
    let is_in = |sections: &[Extent], at| sections.iter().any(|s| s.contains(&at));
    for (at, name) in read_fixups(&file, base, &mut image)? {
        let name = source_name(name);
        let binding = Binding::new(name, exported.get(name).copied());
        match is_in(&slots, at) {
            true => drop(image.slots.insert(at, binding)),
            false => image.tables.linkage.bound_pointers.push((at, binding)),
        }
    }
    // Until it is bound, a lazy slot points to the code that binds it.
    let tables = &mut image.tables;
    (tables.pointers).retain(|(at, _)| !image.slots.contains_key(at));
    let listed = tables.pointers.iter().filter(|p| is_in(&initializers, p.0));
    (tables.linkage.initializers).extend(listed.map(|&(_, function)| function));
    let header = file.macho_header();
    if header.filetype(LE) == macho::MH_EXECUTE && !header.flags(LE).contains(macho::MH_PIE) {
        let ends = file.segments().map(|s| s.address() + s.size());
        image.fixed_span = ends.max().map(|end| base..=end);
    }
    Ok(image.completed())
}

/// Returns the sections that hold slots, and those that point to initializers.
fn read_sections<'a>(
    file: &File<'a>,
    base: u64,
    image: &mut Image<'a>,
) -> Result<[Vec<Extent>; 2]> {
    use macho::{S_LAZY_SYMBOL_POINTERS, S_NON_LAZY_SYMBOL_POINTERS};
    use macho::{S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS};
    let (mut slots, mut lists) = (Vec::new(), Vec::new());
    for command in file.macho_load_commands()? {
        let Some((segment, headers)) = command?.segment_64()? else {
            continue;
        };
        let stored = segment.data(LE, file.data()).unwrap_or_default();
        let is_writable = segment.initprot(LE).contains(macho::VM_PROT_WRITE)
            && !segment.flags(LE).contains(macho::SG_READ_ONLY);
        for section in segment.sections(LE, headers)?.iter().take(256) {
            let (address, size) = (section.addr.get(LE), section.size.get(LE));
            let (extent, flags) = (checked_extent(address, size)?, section.flags.get(LE));
            let bytes = stored.read_bytes_at(address.wrapping_sub(segment.vmaddr(LE)), size);
            let bytes = bytes.map_err(|()| damaged("a section lies outside its segment"));
            if flags.0 & CODE_FLAGS != 0 || section.sectname.starts_with(b"__text\0") {
                let code = Region::new(file.data(), address, bytes?, Some(&section.sectname));
                image.code.push(code);
                continue;
            }
            image.add_data(extent.clone(), is_writable);
            match flags.typ() {
                S_LAZY_SYMBOL_POINTERS | S_NON_LAZY_SYMBOL_POINTERS => slots.push(extent),
                S_MOD_INIT_FUNC_POINTERS | S_MOD_TERM_FUNC_POINTERS => lists.push(extent),
                macho::S_INIT_FUNC_OFFSETS => {
                    let offsets = bytes?.as_chunks().0.iter().map(|&o| u32::from_le_bytes(o));
                    let functions = offsets.map(|offset| base + u64::from(offset));
                    image.tables.linkage.initializers.extend(functions);
                }
                _ => {}
            }
        }
    }
    image.sort_code(file.data().len()).map(|()| [slots, lists])
}

fn read_functions(file: &File, base: u64, image: &mut Image) -> Result<()> {
    let (mut starts, mut tables, mut entry) = (Vec::new(), Vec::new(), None);
    for command in file.macho_load_commands()? {
        let command = command?;
        match command.variant()? {
            Command::LinkeditData(table) if command.cmd() == macho::LC_FUNCTION_STARTS => {
                let found = table.function_starts(LE, file.data(), base)?;
                starts = found.collect::<object::Result<_>>()?;
            }
            Command::LinkeditData(table) if command.cmd() == macho::LC_DATA_IN_CODE => {
                for data in array::<macho::DataInCodeEntry<LE>>(table.data(LE, file.data())?) {
                    let start = base + u64::from(data.offset.get(LE));
                    tables.push(start..start + u64::from(data.length.get(LE)));
                }
            }
            Command::EntryPoint(main) => entry = base.checked_add(main.entryoff.get(LE)),
            Command::Thread(..) => entry = Some(file.entry()),
            Command::EncryptionInfo64(encryption) if encryption.cryptid.get(LE) != 0 => {
                return Err(foreign("encrypted"));
            }
            _ => {}
        }
    }
    let needs_code = !starts.is_empty() || entry.is_some();
    sound_if(!needs_code || !image.code.is_empty(), "its code is missing")?;
    image.tables.linkage.program_entry = entry;
    starts.retain(|&start| image.is_code(start));
    let ends = (starts.iter().skip(1).copied()).chain(image.code.last().map(Region::end));
    image.likely_functions = (starts.iter().zip(ends).map(|(&at, end)| at..end)).collect();
    jump_tables::set_apart(image, base, tables);
    let label = |start| Symbol::new(b"", start, 0, Role::Label, true);
    image.symbols.extend(starts.into_iter().map(label));
    Ok(())
}

/// Fills in the pointers to the file itself. Returns those that are bound, with their symbols.
fn read_fixups<'a>(file: &File<'a>, base: u64, image: &mut Image) -> Result<Vec<(u64, &'a [u8])>> {
    let (memory, pointers) = (&image.memory, &mut image.tables.pointers);
    let (data, mut bindings, mut count) = (file.data(), Vec::new(), 0);
    let mut address = |segment: usize, offset: u64| {
        // A few bytes can ask for any number of fixups.
        count += 1;
        sound_if(count <= data.len() / 4, "its fixups overlap")?;
        let segment = file.segments().nth(segment).filter(|s| offset < s.size());
        let address = segment.map(|segment| segment.address() + offset);
        address.ok_or_else(|| damaged("a fixup lies outside its segment"))
    };
    for command in file.macho_load_commands()? {
        let command = command?;
        if let Some(info) = command.dyld_info()? {
            for rebase in info.rebases(LE, data, 8)? {
                let rebase = rebase?;
                let at = address(rebase.segment_index.into(), rebase.segment_offset)?;
                pointers.extend(memory.word_at(at).map(|pointer| (at, pointer)));
            }
            let eager = (info.binds(LE, data, 8)?).chain(info.weak_binds(LE, data, 8)?);
            for bind in eager.chain(info.lazy_binds(LE, data, 8)?) {
                let bind = bind?;
                let at = address(bind.segment_index.into(), bind.segment_offset)?;
                bindings.push((at, bind.symbol));
            }
        } else if let Some(table) = command.dyld_chained_fixups()? {
            let chains = table.chained_fixups(LE, data)?;
            let imports = chains.imports(LE)?.collect::<object::Result<Vec<_>>>()?;
            for chain in chains.segments(LE)? {
                let chain = chain?;
                let index = chain.index() as usize;
                let stored = memory.0.get(index).map_or(&[][..], |&(_, bytes)| bytes);
                for fixup in chain.fixups(LE, base, stored) {
                    let (offset, fixup) = fixup?;
                    let at = address(index, offset)?;
                    if let Fixup::Rebase(to) = fixup {
                        pointers.push((at, base.wrapping_add(to.target_offset)));
                    } else if let Fixup::Bind(to) = fixup {
                        bindings.extend(imports.get(to.ordinal as usize).map(|i| (at, i.name)));
                    }
                }
            }
        }
    }
    Ok(bindings)
}
