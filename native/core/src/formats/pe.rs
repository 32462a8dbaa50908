//! Windows programs and libraries: exe, dll and pyd.

use std::ffi::OsString;
use std::mem::offset_of;

use object::pe::{self, ImageRuntimeFunctionEntry as FunctionEntry};
use object::read::pe::{ExportTarget, ImageNtHeaders, ImageOptionalHeader, PeFile64};
use object::{LittleEndian as LE, Object, ObjectSection, ObjectSymbol, Pod, ReadRef, SymbolKind};

use super::identify::{Facts, Format, Kind, packed_with_upx};
use super::image::{Binding, Extent, Image, Memory, Region, Role, Symbol, checked_extent};
use super::jump_tables;
use crate::error::{Cause, Error, Result, damaged, foreign, sound_if};
use crate::names::{Name, tail};

const MOST_LIBRARIES: usize = 4096;

pub(super) struct Pe<'a> {
    file: PeFile64<'a>,
    memory: Memory<'a>,
    base: u64,
}

impl<'a> Pe<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        let file = PeFile64::parse(data)?;
        let base = checked_extent(file.relative_address_base(), 0)?.start;
        let all_fit = file.section_table().max_section_file_offset() <= data.len() as u64;
        sound_if(all_fit, "a section ends past the end of the file")?;
        let stored = (file.sections()).map(|s| (s.address(), s.data().unwrap_or_default()));
        let memory = Memory::new(stored.collect(), data)?;
        let pe = Pe { file, memory, base };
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
        let mut facts = match self.is_library() {
            true => Facts::new(Format::Pe, Kind::Shared),
            false => Facts::new(Format::Pe, Kind::Executable),
        };
        facts.has_symtab = self.file.symbols().next().is_some();
        facts.appended_at = Some(self.file.section_table().max_section_file_offset());
        if let Some(table) = self.file.import_table()? {
            for library in table.descriptors()?.take(MOST_LIBRARIES) {
                facts.needed.push(self.library_name(library?.name.get(LE))?);
            }
        }
        if let Some(table) = self.file.delay_load_import_table()? {
            for library in table.descriptors()?.take(MOST_LIBRARIES) {
                let name = self.library_name(library?.dll_name_rva.get(LE))?;
                facts.auxiliaries.push(name);
            }
        }
        Ok(facts)
    }

    pub fn load(self) -> Result<Image<'a>> {
        let mut image = Image {
            memory: self.memory.clone(),
            unwind_ranges: self.functions()?,
            ..Image::default()
        };
        self.read_sections(&mut image)?;
        jump_tables::set_apart(&mut image, self.base, Vec::new());
        self.read_symbols(&mut image)?;
        self.read_imports(&mut image)?;
        let directories = self.file.data_directories();
        let blocks = directories.relocation_blocks(self.file.data(), &self.file.section_table())?;
        for block in blocks.into_iter().flatten() {
            let words = block?.filter(|r| r.typ == pe::IMAGE_REL_BASED_DIR64);
            let places = words.map(|relocation| self.address(relocation.virtual_address));
            let own = places.filter(|at| !image.slots.contains_key(at));
            let pointers = own.filter_map(|at| Some((at, image.memory.word_at(at)?)));
            image.tables.pointers.extend(pointers);
        }
        self.read_entries(&mut image)?;
        let size = self.file.nt_headers().optional_header().size_of_image();
        let is_fixed = blocks.is_none() && !self.is_library();
        image.fixed_span = is_fixed.then_some(self.base..=self.address(size));
        Ok(image.completed())
    }

    fn is_library(&self) -> bool {
        self.file.kind() == object::ObjectKind::Dynamic
    }

    fn address(&self, relative: u32) -> u64 {
        self.base + u64::from(relative)
    }

    fn bytes_at(&self, relative: u32) -> &'a [u8] {
        (self.memory.bytes_from(self.address(relative))).unwrap_or_default()
    }

    /// Tools that rename a wheel's libraries put the new names in a section of their own.
    fn library_name(&self, relative: u32) -> Result<OsString> {
        let name = Name::new(self.bytes_at(relative));
        sound_if(!name.is_empty(), "it imports from a library with no name").map(|()| name.path())
    }

    fn directory<T: Pod>(&self, index: usize) -> Result<&'a [T]> {
        let Some(directory) = self.file.data_directory(index) else {
            return Ok(&[]);
        };
        let (start, size) = directory.address_range();
        let entries = (self.bytes_at(start)).read_slice_at(0, size as usize / size_of::<T>());
        entries.map_err(|()| damaged("one of its tables is cut off"))
    }

    /// From `.pdata`. A function that saves registers late has chained entries, which are joined.
    fn functions(&self) -> Result<Vec<Extent>> {
        const IS_CHAINED: u8 = 4 << 3;
        let mut functions: Vec<Extent> = Vec::new();
        for entry in self.directory::<FunctionEntry>(pe::IMAGE_DIRECTORY_ENTRY_EXCEPTION)? {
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

    fn read_sections(&self, image: &mut Image<'a>) -> Result<()> {
        // .NET keeps bytecode and metadata in its code section.
        const IL_ONLY_OR_PRECOMPILED: u8 = 1 | 4;
        let managed: &[u8] = self.directory(pe::IMAGE_DIRECTORY_ENTRY_COM_DESCRIPTOR)?;
        let has_only_listed_code = managed.get(16).unwrap_or(&0) & IL_ONLY_OR_PRECOMPILED != 0;
        for section in self.file.section_table().iter() {
            if section.name.starts_with(b"UPX") {
                return Err(packed_with_upx());
            }
            let (start, size) = section.pe_address_range();
            let (address, bytes) = (self.address(start), section.pe_data(self.file.data())?);
            let has = |flag| section.characteristics.get(LE).contains(flag);
            let is_code = has(pe::IMAGE_SCN_MEM_EXECUTE);
            if is_code && bytes.is_empty() && size > 0 && !section.name.starts_with(b".textbss") {
                return Err(foreign("packed: its code is written only when it runs"));
            }
            let region = |address, code| Region {
                may_hold_any_data: !managed.is_empty() && !has_only_listed_code,
                ..Region::new(self.file.data(), address, code, Some(&section.name))
            };
            if !is_code {
                let extent = address..address + u64::from(size);
                image.add_data(extent, has(pe::IMAGE_SCN_MEM_WRITE));
            } else if has_only_listed_code {
                let inside = image.unwind_ranges.iter().filter_map(|function| {
                    let offset = function.start.checked_sub(address)? as usize;
                    let code = bytes.get(offset..(function.end - address) as usize)?;
                    Some(region(function.start, code))
                });
                image.code.extend(inside);
            } else {
                image.code.push(region(address, bytes));
            }
            // Each time, so that sections at one address cannot multiply the listed functions.
            image.sort_code(self.file.data().len())?;
        }
        let has_all = image.unwind_ranges.iter().all(|f| image.is_code(f.start));
        sound_if(has_all, "some of its code is missing")
    }

    fn read_symbols(&self, image: &mut Image<'a>) -> Result<()> {
        // MinGW leaves a symbol table, in which `.text` marks where each object's code starts.
        for found in self.file.symbols().filter(|s| s.is_definition()) {
            let (name, address) = (found.name_bytes()?, found.address());
            let role = match found.kind() {
                SymbolKind::Text => Role::Function,
                _ if name.starts_with(b".") || name.starts_with(b"__") => continue,
                _ => Role::Label,
            };
            (image.symbols).push(Symbol::new(name, address, 0, role, found.is_global()));
        }
        let exports = self.file.export_table()?.map(|table| table.exports());
        for export in exports.transpose()?.unwrap_or_default() {
            if let ExportTarget::Address(relative @ 1..) = export.target {
                image.add_export(export.name.unwrap_or_default(), self.address(relative));
            }
        }
        image.symbols.extend(&image.tables.linkage.exports);
        Ok(())
    }

    fn read_imports(&self, image: &mut Image<'a>) -> Result<()> {
        let Some(table) = self.file.import_table()? else {
            return Ok(());
        };
        for library in table.descriptors()?.take(MOST_LIBRARIES) {
            let library = library?;
            let slots = library.first_thunk.get(LE);
            let names = library.original_first_thunk.get(LE);
            // Tools that rewrite imports leave their parts in different sections.
            let names = self.address(if names == 0 { slots } else { names });
            let thunks = image.memory.words_from(names).take_while(|&t| t != 0);
            for (thunk, slot) in thunks.zip((self.address(slots)..).step_by(8)) {
                // A name follows a two-byte hint. An import by number goes by its library's name.
                let name = match u32::try_from(thunk) {
                    Ok(hint) => tail(self.bytes_at(hint), 2),
                    Err(_) => self.bytes_at(library.name.get(LE)),
                };
                image.imports.push(Name::new(name));
                image.slots.insert(slot, Binding::new(name, None));
                let all_fit = image.imports.len() <= self.file.data().len() / 8;
                sound_if(all_fit, "its imports overlap")?;
            }
        }
        Ok(())
    }

    fn read_entries(&self, image: &mut Image<'a>) -> Result<()> {
        let entry = Some(self.file.entry()).filter(|&entry| image.is_code(entry));
        let managed = (self.file).data_directory(pe::IMAGE_DIRECTORY_ENTRY_COM_DESCRIPTOR);
        let is_found = entry.is_some() || self.file.entry() <= self.base || managed.is_some();
        sound_if(is_found, "its entry point is outside its code")?;
        let mut initializers = constructors(image);
        let tls: &[pe::ImageTlsDirectory64] = self.directory(pe::IMAGE_DIRECTORY_ENTRY_TLS)?;
        if let Some(tls) = tls.first() {
            let callbacks = image.memory.words_from(tls.address_of_call_backs.get(LE));
            initializers.extend(callbacks.take_while(|&callback| image.is_code(callback)));
        }
        match self.is_library() {
            true => initializers.extend(entry),
            false => image.tables.linkage.program_entry = entry,
        }
        image.tables.linkage.initializers = initializers;
        Ok(())
    }
}

/// No header lists the static constructors, so their tables are told by what surrounds them.
fn constructors(image: &mut Image) -> Vec<u64> {
    let (memory, mut tables) = (&image.memory, Vec::new());
    // Microsoft's runtime gives `_initterm` a range that starts and ends with a null pointer:
    // `lea rdx, [end]; lea rcx, [start]; call`.
    for region in &image.code {
        for at in memchr::memmem::find_iter(&region.bytes, b"\x48\x8d\x15") {
            if let [a, b, c, d, 0x48, 0x8d, 0x0d, e, f, g, h, 0xe8 | 0xff, ..] =
                region.bytes[at + 3..]
            {
                let target = |end: usize, field| {
                    let distance = i32::from_le_bytes(field).into();
                    (region.address + (at + end) as u64).wrapping_add_signed(distance)
                };
                tables.push(target(14, [e, f, g, h])..target(7, [a, b, c, d]));
            }
        }
    }
    tables.retain(|table| [table.start, table.end].map(|at| memory.word_at(at)) == [Some(0); 2]);
    // MinGW's list lies between -1 and a null pointer, and the destructors' -1 follows.
    let places = image.tables.pointers.iter().map(|&(at, _)| at);
    let mut starts = places.filter(|at| memory.word_at(at.wrapping_sub(8)) == Some(u64::MAX));
    let mingw = starts.find_map(|at| {
        let functions = memory.words_from(at).take_while(|&to| image.is_code(to));
        let end = at + 8 * functions.count() as u64;
        (memory.words_from(end).take(2).eq([0, u64::MAX])).then_some(at..end)
    });
    if let Some(list) = mingw {
        // GNU ld puts both lists at the end of the code.
        let is_at_end = |r: &&mut Region| {
            r.address + 8 < list.start && (list.end..list.end + 64).contains(&r.end())
        };
        if let Some(code) = image.code.iter_mut().find(is_at_end) {
            code.stored = code.stored_between(code.address, list.start - 8);
            code.bytes = code.stored.into();
        }
        tables.push(list);
    }
    tables.sort_by_key(|table| table.start);
    tables.dedup_by(|next, kept| next.start < kept.end);
    let entries = |table: &Extent| -> Option<Vec<_>> {
        let count = table.end.saturating_sub(table.start) as usize / 8;
        let pointers = (memory.words_from(table.start).take(count)).filter(|&word| word != 0);
        pointers.map(|to| image.is_code(to).then_some(to)).collect()
    };
    tables.iter().filter_map(entries).flatten().collect()
}
