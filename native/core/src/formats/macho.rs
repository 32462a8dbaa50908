//! macOS programs, libraries and bundles, alone or in a universal file.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use object::macho::{self, DataInCodeEntry, MachHeader64, SegmentCommand64};
use object::read::macho::{
    FatArch, Fixup, LoadCommandData, LoadCommandVariant as Command, MachHeader, MachOFatFile,
    MachOFile64, Segment,
};
use object::{LittleEndian as LE, Object, ObjectSymbol, ReadRef};

use super::facts::{Facts, Format, Kind};
use super::image::{Binding, Extent, Image, Memory, Role};
use super::jump_tables;
use super::listed::{Listed, checked_address, region, symbol};
use crate::error::{Result, damaged, foreign};
use crate::names::Name;

const MOST_SEGMENTS: usize = 256;

/// The x86-64 parts of a universal file: one for any CPU, then one for Haswell and later
/// (x86_64h). Either may be absent. Any other file is its own only part.
fn parts(data: &[u8]) -> Result<Vec<&[u8]>> {
    fn pick<Entry: FatArch>(data: &[u8]) -> Result<Vec<&[u8]>> {
        let entries = MachOFatFile::<Entry>::parse(data)?.arches().iter();
        let (haswell, plain): (Vec<&Entry>, Vec<&Entry>) = entries
            .filter(|entry| entry.cputype() == macho::CPU_TYPE_X86_64)
            .partition(|entry| entry.cpusubtype().id() == macho::CPU_SUBTYPE_X86_64_H);
        if plain.len().max(haswell.len()) != 1 {
            return Err(damaged("it lists one CPU twice"));
        }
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
                checked_address(segment.vmaddr(LE), segment.vmsize(LE))?;
                let stored = segment.data(LE, data);
                stored.map_err(|_| damaged("a segment ends past the end of the file"))?;
                segments.push(segment);
            }
            commands.push((command, variant));
        }
        if segments.is_empty() || segments.len() > MOST_SEGMENTS {
            return Err(damaged("it has no segments, or more than 256"));
        }
        let first = segments
            .iter()
            .find(|s| s.fileoff(LE) == 0 && s.filesize(LE) > 0);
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
        let mut facts = Facts {
            format: Format::Macho,
            kind,
            ..Facts::default()
        };
        let mut folders = Vec::new();
        for (command, variant) in &self.commands {
            let text = |field| {
                command
                    .string(LE, field)
                    .map(|s| OsStr::from_bytes(s).to_owned())
            };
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
        let mut listed = Listed::default();
        let (slot_sections, initializer_sections) = self.read_sections(&mut listed)?;
        self.read_functions(&mut listed)?;
        for found in MachOFile64::<LE>::parse(self.data)?.symbols() {
            let name = source_name(found.name_bytes()?);
            if found.is_undefined() {
                listed.imports.push(Name::at(name, 0));
            } else if found.is_definition() && name != b"_mh_execute_header" {
                let label = symbol(name, found.address(), Role::Label, found.is_global());
                listed.symbols.push(label);
                if found.scope() == object::SymbolScope::Dynamic {
                    let role = if listed.is_code(label.address) {
                        Role::Function
                    } else {
                        Role::Data
                    };
                    listed.exports.push(symbol(name, label.address, role, true));
                }
            }
        }
        let bindings = self.read_fixups(&mut listed)?;
        let own: HashMap<_, _> = listed
            .exports
            .iter()
            .map(|s| (s.name.bytes(), s.address))
            .collect();
        for (at, name) in bindings {
            let name = source_name(name);
            let binding = Binding {
                name: Name::at(name, 0),
                address: own.get(name).copied(),
            };
            match slot_sections.iter().any(|section| section.contains(&at)) {
                true => drop(listed.slots.insert(at, binding)),
                false => listed.bound_pointers.push((at, binding)),
            }
        }
        // Until it is bound, a lazy slot points to the code that binds it.
        listed
            .pointers
            .retain(|(at, _)| !listed.slots.contains_key(at));
        let initializers = (listed.pointers.iter()).filter(|(at, _)| {
            initializer_sections
                .iter()
                .any(|section| section.contains(at))
        });
        listed
            .initializers
            .extend(initializers.map(|&(_, function)| function));
        let is_fixed = self.header.filetype(LE) == macho::MH_EXECUTE
            && self.header.flags(LE).0 & macho::MH_PIE.0 == 0;
        let end = self
            .segments
            .iter()
            .map(|s| s.vmaddr(LE) + s.vmsize(LE))
            .max();
        let fixed_span = end.filter(|_| is_fixed).map(|end| self.base..=end);
        Ok(Image {
            fixed_span,
            ..listed.into_image()
        })
    }

    /// Returns the sections that hold slots, and those that point to initializers.
    fn read_sections(&self, listed: &mut Listed<'a>) -> Result<(Vec<Extent>, Vec<Extent>)> {
        let (mut slots, mut initializers) = (Vec::new(), Vec::new());
        for (_, command) in &self.commands {
            let &Command::Segment64(segment, headers) = command else {
                continue;
            };
            let stored = segment.data(LE, self.data).unwrap_or_default();
            listed.memory.push((segment.vmaddr(LE), stored));
            let allows = |what: macho::VmProt| segment.initprot(LE).0 & what.0 != 0;
            let is_constant = segment.flags.get(LE).0 & macho::SG_READ_ONLY.0 != 0;
            for section in segment.sections(LE, headers)?.iter().take(MOST_SEGMENTS) {
                let (size, flags) = (section.size.get(LE), section.flags.get(LE));
                let address = checked_address(section.addr.get(LE), size)?;
                let bytes = stored.read_bytes_at(address.wrapping_sub(segment.vmaddr(LE)), size);
                let bytes = bytes.map_err(|()| damaged("a section lies outside its segment"));
                let code = macho::S_ATTR_PURE_INSTRUCTIONS.0 | macho::S_ATTR_SOME_INSTRUCTIONS.0;
                if flags.0 & code != 0 || section.sectname.starts_with(b"__text\0") {
                    listed
                        .code
                        .push(region(self.data, address, bytes?, &section.sectname));
                    continue;
                }
                let extent = address..address + size;
                listed
                    .data
                    .push((extent.clone(), allows(macho::VM_PROT_WRITE) && !is_constant));
                match flags.typ() {
                    macho::S_LAZY_SYMBOL_POINTERS | macho::S_NON_LAZY_SYMBOL_POINTERS => {
                        slots.push(extent)
                    }
                    macho::S_MOD_INIT_FUNC_POINTERS | macho::S_MOD_TERM_FUNC_POINTERS => {
                        initializers.push(extent)
                    }
                    macho::S_INIT_FUNC_OFFSETS => {
                        let offsets = bytes?.as_chunks().0.iter().map(|&o| u32::from_le_bytes(o));
                        listed
                            .initializers
                            .extend(offsets.map(|offset| self.base + u64::from(offset)));
                    }
                    _ => {}
                }
            }
        }
        let start = &self.data[..self.data.len().min(4096)];
        if start.windows(4).any(|bytes| bytes == b"UPX!") {
            return Err(foreign("packed with UPX; unpack it with `upx -d`"));
        }
        listed.sort_code(self.data.len())?;
        Ok((slots, initializers))
    }

    fn read_functions(&self, listed: &mut Listed<'a>) -> Result<()> {
        let (mut starts, mut tables) = (Vec::new(), Vec::new());
        for (command, variant) in &self.commands {
            match variant {
                Command::LinkeditData(table) if command.cmd() == macho::LC_FUNCTION_STARTS => {
                    let mut found = table.function_starts(LE, self.data, self.base)?;
                    starts.clear();
                    while let Some(start) = found.next()? {
                        starts.push(start);
                    }
                }
                Command::LinkeditData(table) if command.cmd() == macho::LC_DATA_IN_CODE => {
                    let bytes = table.data(LE, self.data)?;
                    let count = bytes.len() / size_of::<DataInCodeEntry<LE>>();
                    let entries: &[DataInCodeEntry<LE>] =
                        bytes.read_slice_at(0, count).unwrap_or_default();
                    let extents = entries.iter().map(|entry| {
                        let start = self.base + u64::from(entry.offset.get(LE));
                        start..start + u64::from(entry.length.get(LE))
                    });
                    tables = extents.collect();
                }
                Command::EntryPoint(main) => {
                    listed.program_entry = self.base.checked_add(main.entryoff.get(LE));
                }
                // A flavor and a count, 16 general registers, and then rip.
                Command::Thread(_, state) => {
                    let rip = state.get(8 + 16 * 8..).and_then(<[u8]>::first_chunk);
                    listed.program_entry = rip.map(|&rip| u64::from_le_bytes(rip));
                }
                Command::EncryptionInfo64(encryption) if encryption.cryptid.get(LE) != 0 => {
                    return Err(foreign("encrypted"));
                }
                _ => {}
            }
        }
        if listed.code.is_empty() && (!starts.is_empty() || listed.program_entry.is_some()) {
            return Err(damaged("its code is missing"));
        }
        starts.retain(|&start| listed.is_code(start));
        let ends = starts
            .iter()
            .skip(1)
            .copied()
            .chain(listed.code.last().map(|last| last.end()));
        listed.likely_functions = starts
            .iter()
            .zip(ends)
            .map(|(&start, end)| start..end)
            .collect();
        jump_tables::set_apart(listed, self.base, tables);
        listed.symbols.extend(
            starts
                .iter()
                .map(|&start| symbol(b"", start, Role::Label, true)),
        );
        Ok(())
    }

    /// Fills in the pointers to the file itself. Returns those that are bound, with their symbols.
    fn read_fixups(&self, listed: &mut Listed<'a>) -> Result<Vec<(u64, &'a [u8])>> {
        let memory = Memory(listed.memory.clone());
        let mut bindings = Vec::new();
        // A few bytes can ask for any number of fixups.
        let mut left = self.data.len() / 4;
        let mut address = |segment: usize, offset: u64| {
            left = left
                .checked_sub(1)
                .ok_or_else(|| damaged("its fixups overlap"))?;
            let segment = self.segments.get(segment).filter(|s| offset < s.vmsize(LE));
            let address = segment.map(|segment| segment.vmaddr(LE) + offset);
            address.ok_or_else(|| damaged("a fixup lies outside its segment"))
        };
        for (command, variant) in &self.commands {
            if let Command::DyldInfo(info) = variant {
                for rebase in info.rebases(LE, self.data, 8)? {
                    let rebase = rebase?;
                    let at = address(rebase.segment_index.into(), rebase.segment_offset)?;
                    listed
                        .pointers
                        .extend(memory.word_at(at).map(|pointer| (at, pointer)));
                }
                let eager = info
                    .binds(LE, self.data, 8)?
                    .chain(info.weak_binds(LE, self.data, 8)?);
                for bind in eager.chain(info.lazy_binds(LE, self.data, 8)?) {
                    let bind = bind?;
                    bindings.push((
                        address(bind.segment_index.into(), bind.segment_offset)?,
                        bind.symbol,
                    ));
                }
            } else if let Some(table) = command.dyld_chained_fixups()? {
                let chains = table.chained_fixups(LE, self.data)?;
                let imports = chains.imports(LE)?.collect::<object::Result<Vec<_>>>()?;
                for chain in chains.segments(LE)? {
                    let chain = chain?;
                    let index = chain.index() as usize;
                    let stored = listed
                        .memory
                        .get(index)
                        .map_or(&[][..], |&(_, bytes)| bytes);
                    for fixup in chain.fixups(LE, self.base, stored) {
                        let (offset, fixup) = fixup?;
                        let at = address(index, offset)?;
                        match fixup {
                            Fixup::Rebase(to) => listed
                                .pointers
                                .push((at, self.base.wrapping_add(to.target_offset))),
                            Fixup::Bind(to) => bindings
                                .extend(imports.get(to.ordinal as usize).map(|i| (at, i.name))),
                            _ => {}
                        }
                    }
                }
            }
        }
        Ok(bindings)
    }
}
