//! The ways into an ELF file: its entry point, initializers and exports.

use object::elf;
use object::read::elf::{ProgramHeader, SectionHeader};

use super::relocations::Relocations;
use super::{Elf, LE, Section, has_code_flag, is_allocated};
use crate::error::Result;
use crate::formats::facts::Kind;
use crate::formats::image::{DataSection, Extent, Linkage};

const ARRAY_TAGS: [(elf::DynamicTag, elf::DynamicTag); 3] = [
    (elf::DT_PREINIT_ARRAY, elf::DT_PREINIT_ARRAYSZ),
    (elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ),
    (elf::DT_FINI_ARRAY, elf::DT_FINI_ARRAYSZ),
];

impl<'a> Elf<'a> {
    pub(super) fn read_linkage(&self) -> Result<Linkage<'a>> {
        let relocations = Relocations::new(self)?;
        let exported = match self.is_relocatable() {
            true => self.symtab()?,
            false => self.dynsym()?,
        };
        let is_program = self.facts()?.kind == Kind::Executable;
        let mut linkage = Linkage {
            program_entry: is_program.then(|| self.entry()),
            exports: exported.defined().filter(|symbol| symbol.global).collect(),
            bound_pointers: relocations.bound_pointers()?,
            copied_variables: relocations.copied_variables()?,
            data: self.data_sections(),
            initializers: Vec::new(),
        };
        let arrays = self.initializer_arrays()?;
        let is_listed = |place: u64| {
            let next = arrays.get(arrays.partition_point(|array| array.end <= place));
            next.is_some_and(|array| array.start <= place)
        };
        let bound = linkage.bound_pointers.iter();
        let bound = bound.filter_map(|(place, binding)| Some((*place, binding.address?)));
        let plain = self.is_position_dependent().then(|| self.memory.words());
        let words = (relocations.pointers().chain(bound)).chain(plain.into_iter().flatten());
        let listed = words.filter_map(|(place, target)| is_listed(place).then_some(target));
        let dynamic = self.dynamic()?;
        let single = [elf::DT_INIT, elf::DT_FINI].map(|tag| dynamic.value(tag));
        linkage.initializers = single.into_iter().flatten().chain(listed).collect();
        Ok(linkage)
    }

    /// A static program or a `.o` has only sections to tell, and a bare file only its tags.
    fn initializer_arrays(&self) -> Result<Vec<Extent>> {
        let dynamic = self.dynamic()?;
        let tagged = ARRAY_TAGS.into_iter().filter_map(|(address, size)| {
            let start = dynamic.value(address)?;
            Some(start..start.saturating_add(dynamic.value(size)?))
        });
        let is_array = |section: &Section| {
            let name = self.name_of(section);
            matches!(
                section.sh_type(LE),
                elf::SHT_PREINIT_ARRAY | elf::SHT_INIT_ARRAY | elf::SHT_FINI_ARRAY
            ) || name.is(".ctors")
                || name.is(".dtors")
        };
        let mut arrays: Vec<_> = tagged.chain(self.extents(is_array).map(|e| e.1)).collect();
        arrays.sort_unstable_by_key(|array| array.start);
        Ok(arrays)
    }

    fn extents(
        &self,
        wanted: impl Fn(&Section) -> bool,
    ) -> impl Iterator<Item = (&'a Section, Extent)> {
        let sections = self.sections.iter().zip(&self.addresses);
        sections
            .filter(move |(section, _)| wanted(section))
            .map(|(section, &start)| (section, start..start.saturating_add(section.sh_size(LE))))
    }

    fn data_sections(&self) -> Vec<DataSection> {
        let span = |segment: &super::Segment| {
            segment.p_vaddr(LE)..segment.p_vaddr(LE).saturating_add(segment.p_memsz(LE))
        };
        let has_flag = |section: &Section, flag: u64| section.sh_flags(LE).0 & flag != 0;
        let is_data = |s: &Section| {
            is_allocated(s)
                && !has_code_flag(s)
                && !has_flag(s, elf::SHF_TLS.0)
                && s.sh_size(LE) > 0
        };
        let mut found: Vec<_> = (self.extents(is_data))
            .map(|(section, extent)| (extent, has_flag(section, elf::SHF_WRITE.0)))
            .collect();
        if !self.has_sections() {
            let is_writable = |flags: u32| flags & elf::PF_W.0 != 0;
            found.extend((self.loads()).map(|load| (span(load), is_writable(load.p_flags(LE).0))));
        }
        let sealed = self.segment(elf::PT_GNU_RELRO).map_or(0..0, span);
        let mut sections: Vec<DataSection> = Vec::new();
        found.sort_unstable_by_key(|(extent, _)| extent.start);
        for (extent, writable) in found {
            if sections.last().is_none_or(|s| s.extent.end <= extent.start) {
                let is_sealed = sealed.start <= extent.start && extent.end <= sealed.end;
                let writable = writable && !is_sealed;
                sections.push(DataSection { extent, writable });
            }
        }
        sections
    }
}
