//! Windows programs and libraries: exe, dll and pyd.

use std::ffi::{OsStr, OsString};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;

use object::read::pe::{ExportTarget, ImageNtHeaders, ImageOptionalHeader, PeFile64};
use object::{LittleEndian as LE, Object, ObjectSymbol, Pod, ReadRef, SymbolKind, pe};

use super::facts::{Facts, Format, Kind};
use super::image::{Binding, Extent, Image, Memory, Region, Role};
use super::jump_tables;
use super::listed::{Listed, checked_address, region, symbol};
use crate::error::{Cause, Error, Result, damaged, foreign};
use crate::names::Name;

/// Windows itself loads no more.
const MOST_SECTIONS: usize = 96;
const MOST_LIBRARIES: usize = 4096;

pub(super) struct Pe<'a> {
    file: PeFile64<'a>,
    data: &'a [u8],
    base: u64,
}

impl<'a> Pe<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        let file = PeFile64::parse(data)?;
        let base = checked_address(file.relative_address_base(), 0)?;
        let pe = Pe { file, data, base };
        if pe.file.section_table().len() > MOST_SECTIONS {
            return Err(damaged("it has more than 96 sections"));
        }
        if pe.end_of_sections() > data.len() as u64 {
            return Err(damaged("a section ends past the end of the file"));
        }
        if pe.is_arm64ec() {
            let what = "a Windows PE file for ARM64EC".into();
            return Err(Error::Refused(Cause::OtherPlatform, what));
        }
        Ok(pe)
    }

    /// ARM code that poses as x86-64 in its header, so that emulated programs can load it.
    fn is_arm64ec(&self) -> bool {
        const FIELD: usize = offset_of!(pe::ImageLoadConfigDirectory64, chpe_metadata_pointer);
        let directory = (self.file).data_directory(pe::IMAGE_DIRECTORY_ENTRY_LOAD_CONFIG);
        let config = directory.map_or(&[][..], |d| self.bytes_at(d.address_range().0));
        // The load configuration starts with its size, and older ones end before the field.
        let size = config.first_chunk().map_or(0, |&s| u32::from_le_bytes(s));
        let pointer = config.get(FIELD..FIELD + 8);
        size as usize >= FIELD + 8 && pointer.is_some_and(|bytes| bytes != [0; 8])
    }

    pub fn facts(&self) -> Result<Facts> {
        let mut facts = Facts {
            format: Format::Pe,
            kind: if self.is_library() {
                Kind::Shared
            } else {
                Kind::Executable
            },
            has_symtab: self.file.symbols().next().is_some(),
            appended_at: Some(self.end_of_sections()),
            ..Facts::default()
        };
        if let Some(table) = self.file.import_table()? {
            for library in table.descriptors()?.take(MOST_LIBRARIES) {
                facts.needed.push(self.library_name(library?.name.get(LE))?);
            }
        }
        if let Some(table) = self.file.delay_load_import_table()? {
            for library in table.descriptors()?.take(MOST_LIBRARIES) {
                facts
                    .auxiliaries
                    .push(self.library_name(library?.dll_name_rva.get(LE))?);
            }
        }
        Ok(facts)
    }

    pub fn load(self) -> Result<Image<'a>> {
        let mut listed = Listed {
            unwind_ranges: self.functions()?,
            ..Listed::default()
        };
        self.read_sections(&mut listed)?;
        let memory = Memory(listed.memory.clone());
        jump_tables::set_apart(&mut listed, self.base, Vec::new());
        self.read_symbols(&mut listed)?;
        self.read_imports(&mut listed)?;
        let directories = self.file.data_directories();
        let blocks = directories.relocation_blocks(self.data, &self.file.section_table())?;
        for block in blocks.into_iter().flatten() {
            for relocation in block?.filter(|r| r.typ == pe::IMAGE_REL_BASED_DIR64) {
                let at = self.address(relocation.virtual_address);
                let pointer = memory
                    .word_at(at)
                    .filter(|_| !listed.slots.contains_key(&at));
                listed.pointers.extend(pointer.map(|pointer| (at, pointer)));
            }
        }
        self.read_entries(&mut listed, &memory)?;
        let size = self.file.nt_headers().optional_header().size_of_image();
        let is_fixed = blocks.is_none() && !self.is_library();
        let fixed_span = is_fixed.then_some(self.base..=self.address(size));
        Ok(Image {
            fixed_span,
            ..listed.into_image()
        })
    }

    fn is_library(&self) -> bool {
        self.file.kind() == object::ObjectKind::Dynamic
    }

    fn end_of_sections(&self) -> u64 {
        self.file.section_table().max_section_file_offset()
    }

    fn address(&self, relative: u32) -> u64 {
        self.base + u64::from(relative)
    }

    fn bytes_at(&self, relative: u32) -> &'a [u8] {
        let sections = self.file.section_table();
        sections.pe_data_at(self.data, relative).unwrap_or_default()
    }

    /// Tools that rename a wheel's libraries put the new names in a section of their own.
    fn library_name(&self, relative: u32) -> Result<OsString> {
        match Name::at(self.bytes_at(relative), 0).bytes() {
            [] => Err(damaged("it imports from a library with no name")),
            name => Ok(OsStr::from_bytes(name).into()),
        }
    }

    fn directory<T: Pod>(&self, index: usize) -> Result<&'a [T]> {
        let Some(directory) = self.file.data_directory(index) else {
            return Ok(&[]);
        };
        let (start, size) = directory.address_range();
        let entries = self
            .bytes_at(start)
            .read_slice_at(0, size as usize / size_of::<T>());
        entries.map_err(|()| damaged("one of its tables is cut off"))
    }

    /// From `.pdata`. A function that saves registers late has chained entries, which are joined.
    fn functions(&self) -> Result<Vec<Extent>> {
        const IS_CHAINED: u8 = 4 << 3;
        let entries: &[pe::ImageRuntimeFunctionEntry] =
            self.directory(pe::IMAGE_DIRECTORY_ENTRY_EXCEPTION)?;
        let mut functions: Vec<Extent> = Vec::new();
        for entry in entries {
            let [start, end] =
                [entry.begin_address, entry.end_address].map(|a| self.address(a.get(LE)));
            let unwind = self.bytes_at(entry.unwind_info_address_or_data.get(LE));
            let is_chained = unwind.first().is_some_and(|flags| flags & IS_CHAINED != 0);
            match functions.last_mut() {
                _ if start >= end => {}
                Some(last) if is_chained && last.end == start => last.end = end,
                _ => functions.push(start..end),
            }
        }
        Ok(functions)
    }

    fn read_sections(&self, listed: &mut Listed<'a>) -> Result<()> {
        // .NET keeps bytecode and metadata in its code section.
        const IL_ONLY_OR_PRECOMPILED: u8 = 1 | 4;
        let managed: &[u8] = self.directory(pe::IMAGE_DIRECTORY_ENTRY_COM_DESCRIPTOR)?;
        let has_only_listed_code = managed
            .get(16)
            .is_some_and(|f| f & IL_ONLY_OR_PRECOMPILED != 0);
        for section in self.file.section_table().iter() {
            if section.name.starts_with(b"UPX") {
                return Err(foreign("packed with UPX; unpack it with `upx -d`"));
            }
            let (start, size) = section.pe_address_range();
            let (address, bytes) = (self.address(start), section.pe_data(self.data)?);
            let has = |flag: pe::SectionFlags| section.characteristics.get(LE).0 & flag.0 != 0;
            let is_code = has(pe::IMAGE_SCN_MEM_EXECUTE);
            if is_code && bytes.is_empty() && size > 0 && !section.name.starts_with(b".textbss") {
                return Err(foreign("packed: its code is written only when it runs"));
            }
            listed.memory.push((address, bytes));
            if !is_code {
                let extent = address..address + u64::from(size);
                listed.data.push((extent, has(pe::IMAGE_SCN_MEM_WRITE)));
            } else if has_only_listed_code {
                let inside = listed.unwind_ranges.iter().filter_map(|function| {
                    let offset = function.start.checked_sub(address)? as usize;
                    let code = bytes.get(offset..(function.end - address) as usize)?;
                    Some(region(self.data, function.start, code, &section.name))
                });
                listed.code.extend(inside);
            } else {
                let code = region(self.data, address, bytes, &section.name);
                listed.code.push(Region {
                    may_hold_any_data: !managed.is_empty(),
                    ..code
                });
            }
        }
        listed.sort_code(self.data.len())?;
        match listed.unwind_ranges.iter().all(|f| listed.is_code(f.start)) {
            true => Ok(()),
            false => Err(damaged("some of its code is missing")),
        }
    }

    fn read_symbols(&self, listed: &mut Listed<'a>) -> Result<()> {
        // MinGW leaves a symbol table, in which `.text` marks where each object's code starts.
        for found in self.file.symbols().filter(|s| s.is_definition()) {
            let role = if found.kind() == SymbolKind::Text {
                Role::Function
            } else {
                Role::Label
            };
            let name = found.name_bytes()?;
            if role == Role::Function || !(name.starts_with(b".") || name.starts_with(b"__")) {
                listed
                    .symbols
                    .push(symbol(name, found.address(), role, found.is_global()));
            }
        }
        let exports = self.file.export_table()?.map(|table| table.exports());
        for export in exports.transpose()?.unwrap_or_default() {
            if let ExportTarget::Address(relative @ 1..) = export.target {
                let address = self.address(relative);
                let role = if listed.is_code(address) {
                    Role::Function
                } else {
                    Role::Data
                };
                listed
                    .exports
                    .push(symbol(export.name.unwrap_or_default(), address, role, true));
            }
        }
        listed.symbols.extend(&listed.exports);
        Ok(())
    }

    fn read_imports(&self, listed: &mut Listed<'a>) -> Result<()> {
        let Some(table) = self.file.import_table()? else {
            return Ok(());
        };
        for library in table.descriptors()?.take(MOST_LIBRARIES) {
            let library = library?;
            let (slots, names) = (
                library.first_thunk.get(LE),
                library.original_first_thunk.get(LE),
            );
            // Tools that rewrite imports leave their parts in different sections.
            let thunks = self
                .bytes_at(if names == 0 { slots } else { names })
                .as_chunks()
                .0;
            let thunks = thunks.iter().map(|&thunk| u64::from_le_bytes(thunk));
            let mut slot = self.address(slots);
            for thunk in thunks.take_while(|&thunk| thunk != 0) {
                // A name follows a two-byte hint. An import by number goes by its library's name.
                let name = match u32::try_from(thunk) {
                    Ok(hint) => Name::at(self.bytes_at(hint), 2),
                    Err(_) => Name::at(self.bytes_at(library.name.get(LE)), 0),
                };
                listed.imports.push(name);
                listed.slots.insert(
                    slot,
                    Binding {
                        name,
                        address: None,
                    },
                );
                slot += 8;
                if listed.imports.len() > self.data.len() / 8 {
                    return Err(damaged("its imports overlap"));
                }
            }
        }
        Ok(())
    }

    fn read_entries(&self, listed: &mut Listed<'a>, memory: &Memory) -> Result<()> {
        let entry = Some(self.file.entry()).filter(|&entry| listed.is_code(entry));
        let is_managed = self
            .file
            .data_directory(pe::IMAGE_DIRECTORY_ENTRY_COM_DESCRIPTOR)
            .is_some();
        if entry.is_none() && self.file.entry() > self.base && !is_managed {
            return Err(damaged("its entry point is outside its code"));
        }
        let mut initializers = constructors(listed, memory);
        let tls: &[pe::ImageTlsDirectory64] = self.directory(pe::IMAGE_DIRECTORY_ENTRY_TLS)?;
        if let Some(tls) = tls.first() {
            let callbacks = words(memory, tls.address_of_call_backs.get(LE));
            initializers.extend(callbacks.take_while(|&callback| listed.is_code(callback)));
        }
        match self.is_library() {
            true => initializers.extend(entry),
            false => listed.program_entry = entry,
        }
        listed.initializers = initializers;
        Ok(())
    }
}

fn words<'a>(memory: &Memory<'a>, start: u64) -> impl Iterator<Item = u64> + use<'a> {
    let words = memory.bytes_from(start).unwrap_or_default().as_chunks().0;
    words.iter().map(|&word| u64::from_le_bytes(word))
}

/// No header lists the static constructors, so their tables are told by what surrounds them.
fn constructors(listed: &mut Listed, memory: &Memory) -> Vec<u64> {
    let mut tables = Vec::new();
    // Microsoft's runtime gives `_initterm` a range that starts and ends with a null pointer:
    // `lea rdx, [end]; lea rcx, [start]; call`.
    for region in &listed.code {
        for (at, code) in region.bytes.windows(15).enumerate() {
            if let &[
                0x48,
                0x8d,
                0x15,
                a,
                b,
                c,
                d,
                0x48,
                0x8d,
                0x0d,
                e,
                f,
                g,
                h,
                0xe8 | 0xff,
            ] = code
            {
                let target = |end: usize, field| {
                    (region.address + (at + end) as u64)
                        .wrapping_add_signed(i32::from_le_bytes(field).into())
                };
                tables.push(target(14, [e, f, g, h])..target(7, [a, b, c, d]));
            }
        }
    }
    tables.retain(|table| [table.start, table.end].map(|at| memory.word_at(at)) == [Some(0); 2]);
    // MinGW's list lies between -1 and a null pointer, and the destructors' -1 follows.
    let mingw = listed.pointers.iter().find_map(|&(at, _)| {
        memory
            .word_at(at.wrapping_sub(8))
            .filter(|&word| word == u64::MAX)?;
        let count = words(memory, at)
            .take_while(|&word| listed.is_code(word))
            .count();
        let end = at + 8 * count as u64;
        words(memory, end)
            .take(2)
            .eq([0, u64::MAX])
            .then_some(at..end)
    });
    if let Some(list) = mingw {
        // GNU ld puts both lists at the end of the code.
        let is_at_end = |r: &&mut Region| {
            r.address + 8 < list.start && (list.end..list.end + 64).contains(&r.end())
        };
        if let Some(code) = listed.code.iter_mut().find(is_at_end) {
            code.stored = code.stored_between(code.address, list.start - 8);
            code.bytes = code.stored.into();
        }
        tables.push(list);
    }
    tables.sort_by_key(|table| table.start);
    tables.dedup_by(|next, kept| next.start < kept.end);
    let entries = |table: &Extent| {
        let all =
            words(memory, table.start).take((table.end.saturating_sub(table.start) / 8) as usize);
        let pointers = all.filter(|&word| word != 0);
        pointers
            .map(|word| listed.is_code(word).then_some(word))
            .collect::<Option<Vec<_>>>()
    };
    tables.iter().filter_map(entries).flatten().collect()
}
