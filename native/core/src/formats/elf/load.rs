//! Gives an ELF file as an `Image`: its executable bytes, its unwind ranges and the ways into it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, UnwindSection};
use object::elf::{self, SHF_ALLOC, SHF_EXECINSTR};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};

use super::relocations::FIRST_STUB;
use super::{Elf, LE, Section, Segment};
use crate::error::{Cause, Error, Result, foreign, sound_if};
use crate::formats::identify::packed_with_upx;
use crate::formats::image::TableReader;
use crate::formats::{DataSection, DebugFile, Extent, Image, Kind, Linkage, Region, Role, Symbol};

const ARRAY_TAGS: [(elf::DynamicTag, elf::DynamicTag); 3] = [
    (elf::DT_PREINIT_ARRAY, elf::DT_PREINIT_ARRAYSZ),
    (elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ),
    (elf::DT_FINI_ARRAY, elf::DT_FINI_ARRAYSZ),
];

fn span(segment: &Segment) -> Extent {
    segment.p_vaddr(LE)..segment.p_vaddr(LE).saturating_add(segment.p_memsz(LE))
}

impl<'a> Elf<'a> {
    pub fn load(self, debug: &'a DebugFile) -> Result<Image<'a>> {
        self.refuse_hidden_code()?;
        let start = self.loads().map(|load| span(load).start).min().unwrap_or(0);
        let end = self.loads().map(|load| span(load).end).max().unwrap_or(0);
        let mut image = Image {
            code: self.section_regions()?,
            memory: self.memory.clone(),
            entries: vec![self.header.e_entry(LE)],
            imports: self.dynsym.undefined().collect(),
            fixed_span: self.is_position_dependent().then_some(start..=end),
            first_undefined: self.is_relocatable().then_some(FIRST_STUB),
            may_be_go: !self.has_sections() || self.section(".go.buildinfo").is_some(),
            ..Image::default()
        };
        self.add_undescribed_code(&mut image.code);
        image.sort_code(self.data.len())?;
        sound_if(!self.has_lost_code(&image), "some of its code is missing")?;
        let names = || (self.all_symbols(debug), self.slots());
        let (ranges, (symbols, slots)) = rayon::join(|| self.unwind_ranges(), names);
        (image.unwind_ranges, image.symbols, image.slots) = (ranges, symbols?, slots);
        image.tables.reader = Some(Box::new(self));
        Ok(image)
    }

    /// These would otherwise read as files with no wide code.
    fn refuse_hidden_code(&self) -> Result<()> {
        const LTO: &str =
            "GCC bytecode for link-time optimization, not yet machine code; scan what is linked";
        if self.is_debug_file {
            Err(foreign("a debug file, whose code has been taken out"))
        } else if !self.has_sections() && self.data.windows(4).take(1024).any(|b| b == b"UPX!") {
            Err(packed_with_upx())
        } else if self.is_relocatable() && self.symtab.declares("__gnu_lto_slim") {
            Err(Error::Refused(Cause::Lto, LTO.into()))
        } else {
            Ok(())
        }
    }

    /// Damaged headers can make code vanish, but what pointed to it remains.
    fn has_lost_code(&self, image: &Image) -> bool {
        let has_entry = self.is_position_dependent() && self.header.e_entry(LE) != 0;
        let is_outside = |symbol: Symbol| symbol.is_function() && !image.is_code(symbol.address);
        match self.has_sections() {
            _ if image.code.is_empty() && has_entry => true,
            true => self.is_relocatable() && self.has_function_past_its_section(),
            false if image.code.is_empty() && self.segment(elf::PT_DYNAMIC).is_none() => true,
            false => self.defined(self.dynsym).any(is_outside),
        }
    }

    fn section_regions(&self) -> Result<Vec<Region<'a>>> {
        let (mut regions, mut total) = (Vec::new(), 0);
        let is_code = |s: &&Section| s.has(SHF_EXECINSTR) || s.name.is(".text");
        for section in (self.sections.iter().filter(is_code)).filter(|s| !s.bytes.is_empty()) {
            let Section { address, bytes, .. } = *section;
            total += bytes.len();
            sound_if(total <= self.data.len(), "its sections overlap")?;
            let loaded = self.memory.bytes_from(address).map(<[u8]>::as_ptr);
            if !self.is_relocatable() && loaded != Some(bytes.as_ptr()) {
                let damage = "its section and program headers disagree";
                sound_if(!section.has(SHF_ALLOC), damage)?;
                continue;
            }
            regions.push(Region {
                bytes: self.linked_contents(section),
                bias: if self.is_relocatable() { address } else { 0 },
                ..Region::new(self.data, address, bytes, Some(section.name.bytes()))
            });
        }
        Ok(regions)
    }

    /// The loader ignores section headers, so what they leave out of a segment can still run.
    fn add_undescribed_code(&self, code: &mut Vec<Region<'a>>) {
        let is_loaded = |s: &&Section| s.has(SHF_ALLOC) && s.kind != elf::SHT_NULL;
        let sections = self.sections.iter().filter(is_loaded);
        let mut described: Vec<_> = sections.filter_map(|s| s.header.file_range(LE)).collect();
        described.push((self.header.e_phoff(LE), size_of_val(self.segments) as u64));
        described.extend([(0, size_of_val(self.header) as u64), (u64::MAX, 0)]);
        described.sort_unstable();
        let unwind_index = self.segment(elf::PT_GNU_EH_FRAME).map(|s| s.p_vaddr(LE));
        for load in self.loads().filter(|s| s.p_flags(LE).contains(elf::PF_X)) {
            let (start, size) = load.file_range(LE);
            let (mut next, end) = (start, start.saturating_add(size));
            // Older linkers put read-only data here too, with the headers and the unwind table.
            let holds = |address: u64| address.wrapping_sub(load.p_vaddr(LE)) < size;
            for &(offset, size) in &described {
                let stored = self.data.get(next as usize..offset.min(end) as usize);
                if let Some(stored) = stored.filter(|bytes| bytes.iter().any(|&byte| byte != 0)) {
                    let address = load.p_vaddr(LE).wrapping_add(next - start);
                    code.push(Region {
                        may_hold_any_data: start == 0 || unwind_index.is_some_and(holds),
                        ..Region::new(self.data, address, stored, None)
                    });
                }
                next = next.max(offset.saturating_add(size));
            }
        }
    }

    /// From `.eh_frame`, which survives stripping because exceptions need it. Gap recovery covers
    /// the code of an entry that cannot be read.
    fn unwind_ranges(&self) -> Vec<Extent> {
        let (address, bytes) = self.eh_frame().unwrap_or_default();
        let mut table = EhFrame::new(&bytes, gimli::LittleEndian);
        table.set_address_size(8);
        let bases = BaseAddresses::default().set_eh_frame(address);
        let (mut cies, mut ranges) = (BTreeMap::new(), Vec::new());
        let mut entries = table.entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Cie(cie) = entry {
                cies.insert(cie.offset(), cie);
            } else if let CieOrFde::Fde(partial) = entry
                && let Some(cie) = cies.get(&partial.cie_offset().0)
                && let Ok(fde) = partial.parse(|_, _, _| Ok(cie.clone()))
            {
                // glibc starts its signal trampoline's entry one byte before the code.
                let early = fde.is_signal_trampoline() && fde.initial_address() % 2 == 1;
                ranges.push(fde.initial_address().saturating_add(early.into())..fde.end_address());
            }
        }
        ranges
    }

    /// Without section headers, `.eh_frame_hdr` leads to it.
    fn eh_frame(&self) -> Option<(u64, Cow<'a, [u8]>)> {
        if let Some(section) = self.section(".eh_frame") {
            return Some((section.address, self.linked_contents(section)));
        }
        let index = self.segment(elf::PT_GNU_EH_FRAME)?.p_vaddr(LE);
        let bases = BaseAddresses::default().set_eh_frame_hdr(index);
        let header = EhFrameHdr::new(self.memory.bytes_from(index)?, gimli::LittleEndian);
        let address = header.parse(&bases, 8).ok()?.eh_frame_ptr().direct().ok()?;
        Some((address, self.memory.bytes_from(address)?.into()))
    }

    /// A static program or a `.o` has only sections to tell, and a bare file only its tags.
    fn initializer_arrays(&self) -> Vec<Extent> {
        let tagged = ARRAY_TAGS.into_iter().filter_map(|(address, size)| {
            let start = self.tag(address)?;
            Some(start..start.saturating_add(self.tag(size)?))
        });
        let sections = self.sections.iter().filter(|section| match section.kind {
            elf::SHT_PREINIT_ARRAY | elf::SHT_INIT_ARRAY | elf::SHT_FINI_ARRAY => true,
            _ => section.name.is(".ctors") || section.name.is(".dtors"),
        });
        let mut arrays: Vec<_> = tagged.chain(sections.map(Section::extent)).collect();
        arrays.sort_unstable_by_key(|array| array.start);
        arrays
    }

    fn data_sections(&self) -> Vec<DataSection> {
        let sealed = self.segment(elf::PT_GNU_RELRO).map_or(0..0, span);
        let data = |extent: Extent, is_flagged: bool| DataSection {
            writable: is_flagged && !(sealed.start <= extent.start && extent.end <= sealed.end),
            extent,
        };
        if !self.has_sections() {
            let load = |load| data(span(load), load.p_flags(LE).contains(elf::PF_W));
            return self.loads().map(load).collect();
        }
        let found = self.sections.iter().filter(|s| {
            s.has(SHF_ALLOC) && !s.has(SHF_EXECINSTR | elf::SHF_TLS) && !s.extent().is_empty()
        });
        (found.map(|s| data(s.extent(), s.has(elf::SHF_WRITE)))).collect()
    }
}

impl TableReader for Elf<'_> {
    fn pointers(&self) -> Box<dyn Iterator<Item = (u64, u64)> + '_> {
        Box::new(self.relocated_pointers())
    }

    fn linkage(&self) -> Linkage<'_> {
        let is_program = self.facts().is_ok_and(|f| f.kind == Kind::Executable);
        let symbols = self.linker_symbols();
        let mut linkage = Linkage {
            program_entry: is_program.then(|| self.header.e_entry(LE)),
            exports: self.defined(symbols).filter(|s| s.global).collect(),
            data: self.data_sections(),
            ..Linkage::default()
        };
        for (place, kind, index, addend) in self.dynamic_relocations() {
            if kind == elf::R_X86_64_64 {
                let mut binding = self.binding(index);
                binding.address = binding.address.map(|at| at.wrapping_add(addend));
                linkage.bound_pointers.push((place, binding));
            } else if kind == elf::R_X86_64_COPY {
                let size = symbols.entries.get(index).map_or(0, |s| s.st_size(LE));
                let copy = Symbol::new(symbols.name(index), place, size, Role::Data, true);
                linkage.copied_variables.push(copy);
            }
        }
        let arrays = self.initializer_arrays();
        let listed = |(place, target): (u64, u64)| {
            let next = arrays.get(arrays.partition_point(|array| array.end <= place))?;
            (next.start <= place).then_some(target)
        };
        let bound = (linkage.bound_pointers.iter()).filter_map(|(at, to)| Some((*at, to.address?)));
        let plain = self.is_position_dependent().then(|| self.memory.words());
        let words = (self.relocated_pointers().chain(bound)).chain(plain.into_iter().flatten());
        let single = [elf::DT_INIT, elf::DT_FINI].into_iter();
        let single = single.filter_map(|tag| self.tag(tag));
        linkage.initializers = single.chain(words.filter_map(listed)).collect();
        linkage
    }
}
