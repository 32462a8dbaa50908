//! Gives an ELF file as an `Image`, with its unwind ranges and the ways into it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use object::elf;
use object::read::elf::{ProgramHeader, SectionHeader, Sym};

use super::relocations::FIRST_STUB;
use super::{Elf, LE, Section, Segment, code, has_code_flag, is_allocated};
use crate::error::Result;
use crate::formats::contents::DebugFile;
use crate::formats::facts::Kind;
use crate::formats::image::{DataSection, Extent, Image, Linkage, Role, Symbol, TableReader};

const ARRAY_TAGS: [(elf::DynamicTag, elf::DynamicTag); 3] = [
    (elf::DT_PREINIT_ARRAY, elf::DT_PREINIT_ARRAYSZ),
    (elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ),
    (elf::DT_FINI_ARRAY, elf::DT_FINI_ARRAYSZ),
];

fn span(segment: &Segment) -> Extent {
    segment.p_vaddr(LE)..segment.p_vaddr(LE).saturating_add(segment.p_memsz(LE))
}

impl<'a> Elf<'a> {
    pub fn load(self: Box<Self>, debug: &'a DebugFile) -> Result<Image<'a>> {
        let start = self.loads().map(|load| span(load).start).min().unwrap_or(0);
        let end = self.loads().map(|load| span(load).end).max().unwrap_or(0);
        let mut image = Image {
            memory: self.memory.clone(),
            entries: vec![self.entry()],
            imports: self.dynsym.undefined().collect(),
            fixed_span: self.is_position_dependent().then_some(start..=end),
            first_undefined: self.is_relocatable().then_some(FIRST_STUB),
            may_be_go: !self.has_sections() || self.section(".go.buildinfo").is_some(),
            ..Image::default()
        };
        code::read(&self, &mut image)?;
        let names = || (self.all_symbols(debug), self.slots());
        let (ranges, (symbols, slots)) = rayon::join(|| self.unwind_ranges(), names);
        (image.unwind_ranges, image.symbols, image.slots) = (ranges, symbols?, slots);
        image.tables.reader = Some(self);
        Ok(image)
    }

    /// From `.eh_frame`, which survives stripping because exceptions need it. Gap recovery covers
    /// the code of an entry that cannot be read.
    fn unwind_ranges(&self) -> Vec<Extent> {
        let (address, bytes) = self.eh_frame().unwrap_or_default();
        let mut table = EhFrame::new(&bytes, LittleEndian);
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

    fn eh_frame(&self) -> Option<(u64, Cow<'a, [u8]>)> {
        if let Some(index) = self.section_index(".eh_frame") {
            return Some((self.addresses[index], self.linked_contents(index)));
        }
        let index = self.unwind_index()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index);
        let header = EhFrameHdr::new(self.memory.bytes_from(index)?, LittleEndian);
        let address = header.parse(&bases, 8).ok()?.eh_frame_ptr().direct().ok()?;
        Some((address, self.memory.bytes_from(address)?.into()))
    }

    fn extents(&self) -> impl Iterator<Item = (&'a Section, Extent)> {
        let sections = self.sections.iter().zip(&self.addresses);
        sections.map(|(s, &start)| (s, start..start.saturating_add(s.sh_size(LE))))
    }

    /// A static program or a `.o` has only sections to tell, and a bare file only its tags.
    fn initializer_arrays(&self) -> Vec<Extent> {
        use elf::{SHT_FINI_ARRAY, SHT_INIT_ARRAY, SHT_PREINIT_ARRAY};
        let tagged = ARRAY_TAGS.into_iter().filter_map(|(address, size)| {
            let start = self.tag(address)?;
            Some(start..start.saturating_add(self.tag(size)?))
        });
        let sections = self.extents().filter(|(s, _)| match s.sh_type(LE) {
            SHT_PREINIT_ARRAY | SHT_INIT_ARRAY | SHT_FINI_ARRAY => true,
            _ => self.name_of(s).is(".ctors") || self.name_of(s).is(".dtors"),
        });
        let mut arrays: Vec<_> = tagged.chain(sections.map(|(_, extent)| extent)).collect();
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
            let load = |load| data(span(load), load.p_flags(LE).0 & elf::PF_W.0 != 0);
            return self.loads().map(load).collect();
        }
        let has = |section: &Section, flag: u64| section.sh_flags(LE).0 & flag != 0;
        let found = self.extents().filter(|(s, extent)| {
            is_allocated(s) && !has_code_flag(s) && !has(s, elf::SHF_TLS.0) && !extent.is_empty()
        });
        (found.map(|(s, extent)| data(extent, has(s, elf::SHF_WRITE.0)))).collect()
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
            program_entry: is_program.then(|| self.entry()),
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
