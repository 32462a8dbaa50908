//! macOS programs, libraries and bundles, alone or in a universal file.

use std::collections::HashMap;
use std::ffi::OsStr;

use object::macho::{self, DataInCodeEntry, MachHeader64, SegmentCommand64};
use object::read::macho::{
    FatArch, Fixup, LoadCommandData, LoadCommandVariant as Command, MachHeader, MachOFatFile,
    MachOFile64, Segment,
};
use object::{LittleEndian as LE, Object, ObjectSymbol, ReadRef};

use super::facts::{Facts, Format, Kind};
use super::identify::packed_with_upx;
use super::image::{Binding, Extent, Image, Region, Role, Symbol, checked_extent};
use super::jump_tables;
use crate::error::{Result, damaged, foreign, sound_if};
use crate::names::Name;

const MOST_SEGMENTS: usize = 256;
pub(super) const CODE_FLAGS: u32 =
    macho::S_ATTR_PURE_INSTRUCTIONS.0 | macho::S_ATTR_SOME_INSTRUCTIONS.0;

/// The x86-64 parts of a universal file: one for any CPU, then one for Haswell and later
/// (x86_64h). Either may be absent. Any other file is its own only part.
fn parts(data: &[u8]) -> Result<Vec<&[u8]>> {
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

/// The part that the oldest CPUs load.
pub(super) fn slice(data: &[u8]) -> Result<&[u8]> {
    Ok(parts(data)?[0])
}

/// The part that macOS loads in place of `slice` from Haswell on.
pub(crate) fn haswell_slice(data: &[u8]) -> Result<Option<&[u8]>> {
    Ok(parts(data)?.get(1).copied())
}

/// C's names are stored with an underscore before them.
pub(super) fn source_name(stored: &[u8]) -> &[u8] {
    stored.strip_prefix(b"_").unwrap_or(stored)
}

pub(super) struct MachO<'a> {
    data: &'a [u8],
    header: &'a MachHeader64<LE>,
    commands: Vec<(LoadCommandData<'a, LE>, Command<'a, LE>)>,
    segments: Vec<&'a SegmentCommand64<LE>>,
    /// The address of the header.
    base: u64,
}

impl<'a> MachO<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        let header = MachHeader64::<LE>::parse(data, 0)?;
        let (mut commands, mut segments) = (Vec::new(), Vec::new());
        for command in header.load_commands(LE, data, 0)? {
            let command = command?;
            let variant = command.variant()?;
            if let Command::Segment64(segment, _) = variant {
                checked_extent(segment.vmaddr(LE), segment.vmsize(LE))?;
                let stored = segment.data(LE, data);
                stored.map_err(|_| damaged("a segment ends past the end of the file"))?;
                segments.push(segment);
            }
            commands.push((command, variant));
        }
        let is_usual = (1..=MOST_SEGMENTS).contains(&segments.len());
        sound_if(is_usual, "it has no segments, or more than 256")?;
        let first = (segments.iter()).find(|s| s.fileoff(LE) == 0 && s.filesize(LE) > 0);
        let base = first.map_or(0, |segment| segment.vmaddr(LE));
        Ok(MachO {
            data,
            header,
            commands,
            segments,
            base,
        })
    }

    pub fn facts(&self) -> Result<Facts> {
        let kind = match self.header.filetype(LE) {
            macho::MH_EXECUTE => Kind::Executable,
            macho::MH_DSYM => Kind::Debug,
            _ => Kind::Shared,
        };
        let (mut facts, mut folders) = (Facts::new(Format::Macho, kind), Vec::new());
        for (command, variant) in &self.commands {
            let text = |field| command.string(LE, field).map(|s| Name::new(s).path());
            match variant {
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

    pub fn load(self) -> Result<Image<'a>> {
        let mut image = Image::default();
        let [slots, initializers] = self.read_sections(&mut image)?;
        self.read_functions(&mut image)?;
        let mut exported = HashMap::new();
        for found in MachOFile64::<LE>::parse(self.data)?.symbols() {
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
        for (at, name) in self.read_fixups(&mut image)? {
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
        let is_fixed = self.header.filetype(LE) == macho::MH_EXECUTE
            && self.header.flags(LE).0 & macho::MH_PIE.0 == 0;
        let ends = self.segments.iter().map(|s| s.vmaddr(LE) + s.vmsize(LE));
        image.fixed_span = ends.max().filter(|_| is_fixed).map(|end| self.base..=end);
        Ok(image.completed())
    }

    /// Returns the sections that hold slots, and those that point to initializers.
    fn read_sections(&self, image: &mut Image<'a>) -> Result<[Vec<Extent>; 2]> {
        use macho::{S_LAZY_SYMBOL_POINTERS, S_NON_LAZY_SYMBOL_POINTERS};
        use macho::{S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS};
        let (mut slots, mut lists) = (Vec::new(), Vec::new());
        for (_, command) in &self.commands {
            let &Command::Segment64(segment, headers) = command else {
                continue;
            };
            let stored = segment.data(LE, self.data).unwrap_or_default();
            image.memory.0.push((segment.vmaddr(LE), stored));
            let is_writable = segment.initprot(LE).0 & macho::VM_PROT_WRITE.0 != 0
                && segment.flags.get(LE).0 & macho::SG_READ_ONLY.0 == 0;
            for section in segment.sections(LE, headers)?.iter().take(MOST_SEGMENTS) {
                let (address, size) = (section.addr.get(LE), section.size.get(LE));
                let (extent, flags) = (checked_extent(address, size)?, section.flags.get(LE));
                let bytes = stored.read_bytes_at(address.wrapping_sub(segment.vmaddr(LE)), size);
                let bytes = bytes.map_err(|()| damaged("a section lies outside its segment"));
                if flags.0 & CODE_FLAGS != 0 || section.sectname.starts_with(b"__text\0") {
                    let code = Region::new(self.data, address, bytes?, Some(&section.sectname));
                    image.code.push(code);
                    continue;
                }
                image.add_data(extent.clone(), is_writable);
                match flags.typ() {
                    S_LAZY_SYMBOL_POINTERS | S_NON_LAZY_SYMBOL_POINTERS => slots.push(extent),
                    S_MOD_INIT_FUNC_POINTERS | S_MOD_TERM_FUNC_POINTERS => lists.push(extent),
                    macho::S_INIT_FUNC_OFFSETS => {
                        let offsets = bytes?.as_chunks().0.iter().map(|&o| u32::from_le_bytes(o));
                        let functions = offsets.map(|offset| self.base + u64::from(offset));
                        image.tables.linkage.initializers.extend(functions);
                    }
                    _ => {}
                }
            }
        }
        let start = &self.data[..self.data.len().min(4096)];
        if start.windows(4).any(|bytes| bytes == b"UPX!") {
            return Err(packed_with_upx());
        }
        image.sort_code(self.data.len())?;
        Ok([slots, lists])
    }

    fn read_functions(&self, image: &mut Image<'a>) -> Result<()> {
        let (mut starts, mut tables, mut entry) = (Vec::new(), Vec::new(), None);
        for (command, variant) in &self.commands {
            match variant {
                Command::LinkeditData(table) if command.cmd() == macho::LC_FUNCTION_STARTS => {
                    let found = table.function_starts(LE, self.data, self.base)?;
                    starts = found.collect::<object::Result<_>>()?;
                }
                Command::LinkeditData(table) if command.cmd() == macho::LC_DATA_IN_CODE => {
                    let bytes = table.data(LE, self.data)?;
                    let count = bytes.len() / size_of::<DataInCodeEntry<LE>>();
                    let entries = bytes.read_slice_at(0, count).unwrap_or_default();
                    let extent = |entry: &DataInCodeEntry<LE>| {
                        let start = self.base + u64::from(entry.offset.get(LE));
                        start..start + u64::from(entry.length.get(LE))
                    };
                    tables = entries.iter().map(extent).collect();
                }
                Command::EntryPoint(main) => entry = self.base.checked_add(main.entryoff.get(LE)),
                // A flavor and a count, 16 general registers, and then rip.
                Command::Thread(_, state) => {
                    let rip = state.get(8 + 16 * 8..).and_then(<[u8]>::first_chunk);
                    entry = rip.map(|&rip| u64::from_le_bytes(rip));
                }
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
        jump_tables::set_apart(image, self.base, tables);
        let label = |start| Symbol::new(b"", start, 0, Role::Label, true);
        image.symbols.extend(starts.into_iter().map(label));
        Ok(())
    }

    /// Fills in the pointers to the file itself. Returns those that are bound, with their symbols.
    fn read_fixups(&self, image: &mut Image<'a>) -> Result<Vec<(u64, &'a [u8])>> {
        let (memory, pointers) = (&image.memory, &mut image.tables.pointers);
        let (mut bindings, mut count) = (Vec::new(), 0);
        let mut address = |segment: usize, offset: u64| {
            // A few bytes can ask for any number of fixups.
            count += 1;
            sound_if(count <= self.data.len() / 4, "its fixups overlap")?;
            let segment = self.segments.get(segment).filter(|s| offset < s.vmsize(LE));
            let address = segment.map(|segment| segment.vmaddr(LE) + offset);
            address.ok_or_else(|| damaged("a fixup lies outside its segment"))
        };
        for (command, variant) in &self.commands {
            if let Command::DyldInfo(info) = variant {
                for rebase in info.rebases(LE, self.data, 8)? {
                    let rebase = rebase?;
                    let at = address(rebase.segment_index.into(), rebase.segment_offset)?;
                    pointers.extend(memory.word_at(at).map(|pointer| (at, pointer)));
                }
                let eager = info.binds(LE, self.data, 8)?;
                let eager = eager.chain(info.weak_binds(LE, self.data, 8)?);
                for bind in eager.chain(info.lazy_binds(LE, self.data, 8)?) {
                    let bind = bind?;
                    let at = address(bind.segment_index.into(), bind.segment_offset)?;
                    bindings.push((at, bind.symbol));
                }
            } else if let Some(table) = command.dyld_chained_fixups()? {
                let chains = table.chained_fixups(LE, self.data)?;
                let imports = chains.imports(LE)?.collect::<object::Result<Vec<_>>>()?;
                for chain in chains.segments(LE)? {
                    let chain = chain?;
                    let index = chain.index() as usize;
                    let stored = memory.0.get(index).map_or(&[][..], |&(_, bytes)| bytes);
                    for fixup in chain.fixups(LE, self.base, stored) {
                        let (offset, fixup) = fixup?;
                        let at = address(index, offset)?;
                        if let Fixup::Rebase(to) = fixup {
                            pointers.push((at, self.base.wrapping_add(to.target_offset)));
                        } else if let Fixup::Bind(to) = fixup {
                            bindings.extend(imports.get(to.ordinal as usize).map(|i| (at, i.name)));
                        }
                    }
                }
            }
        }
        Ok(bindings)
    }
}
