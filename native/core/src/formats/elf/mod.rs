//! One ELF file: its checked headers. `load` gives it as an `Image`.

mod code;
mod facts;
mod load;
mod relocations;
mod symbols;

use std::collections::HashMap;

use object::elf::{self, Dyn64, DynamicTag, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian, pod};

use super::image::Memory;
use crate::error::{Result, damaged, sound_if};
use crate::names::{Name, tail};
use symbols::SymbolTable;

const LE: LittleEndian = LittleEndian;

type Header = FileHeader64<LittleEndian>;
type Section = SectionHeader64<LittleEndian>;
type Segment = ProgramHeader64<LittleEndian>;
type Relocation = elf::Rela64<LittleEndian>;

pub(super) struct Elf<'a> {
    data: &'a [u8],
    header: &'a Header,
    segments: &'a [Segment],
    sections: &'a [Section],
    section_names: &'a [u8],
    /// Each section's address. Those of a relocatable file are made up; see `relocations`.
    addresses: Vec<u64>,
    memory: Memory<'a>,
    /// Read through the program headers, as ld.so reads it.
    dynamic: &'a [Dyn64<LittleEndian>],
    symtab: SymbolTable<'a>,
    dynsym: SymbolTable<'a>,
    /// The relocations of a relocatable file, by the index of the section that they apply to.
    unapplied: HashMap<usize, &'a [Relocation]>,
}

impl<'a> Elf<'a> {
    /// Read the headers, and check that all they point to is inside the file.
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        let has_header = data.len() >= size_of::<Header>();
        sound_if(has_header, "it is shorter than an ELF header")?;
        let header = Header::parse(data).ok().filter(|header| {
            let kind = header.e_type(LE);
            header.is_little_endian() && matches!(kind, elf::ET_REL | elf::ET_EXEC | elf::ET_DYN)
        });
        let header = header.ok_or_else(|| damaged("its ELF header is invalid"))?;
        let sections = (header.section_headers(LE, data))
            .map_err(|_| damaged("its section headers are cut off or invalid"))?;
        let segments = header.program_headers(LE, data)?;
        // Each look-up of an address goes through them all.
        sound_if(segments.len() <= 256, "it has more than 256 segments")?;
        let mut file = Elf {
            data,
            header,
            segments,
            sections,
            section_names: &[],
            addresses: sections.iter().map(|s| s.sh_addr(LE)).collect(),
            memory: read_memory(data, segments),
            dynamic: &[],
            symtab: SymbolTable::default(),
            dynsym: SymbolTable::default(),
            unapplied: HashMap::new(),
        };
        if !sections.is_empty() && header.e_shstrndx(LE) != elf::SHN_UNDEF {
            let names = sections.get(header.shstrndx(LE, data)? as usize);
            let names = names.filter(|names| names.sh_type(LE) == elf::SHT_STRTAB);
            file.section_names = file.contents(names.ok_or(damaged("no section names"))?);
        }
        file.check_extents()?;
        if let Some(bytes) = file.segment_contents(elf::PT_DYNAMIC)? {
            let entries: &[Dyn64<LittleEndian>] = array(bytes);
            let end = entries.iter().position(|e| e.d_tag(LE) == elf::DT_NULL);
            let is_blank = end == Some(0) && !file.has_sections();
            sound_if(!is_blank, "its dynamic section is blank")?;
            file.dynamic = &entries[..end.unwrap_or(entries.len())];
        }
        file.read_symbol_tables()?;
        if file.is_relocatable() {
            file.lay_out()?;
        }
        Ok(file)
    }

    fn check_extents(&self) -> Result<()> {
        let fits = |s: &Section| s.sh_type(LE) == elf::SHT_NULL || s.data(LE, self.data).is_ok();
        let all_fit = self.sections.iter().all(fits);
        sound_if(all_fit, "a section ends past the end of the file")?;
        // A debug file keeps the program headers of the file that it was taken from.
        let all_fit = self.is_debug_file() || self.loads().all(|s| s.data(LE, self.data).is_ok());
        sound_if(all_fit, "a segment ends past the end of the file")?;
        let is_loaded = !self.is_relocatable() && self.loads().next().is_some();
        let is_described = is_loaded || self.has_sections();
        sound_if(is_described, "it has neither sections nor segments")
    }

    fn is_relocatable(&self) -> bool {
        self.header.e_type(LE) == elf::ET_REL
    }

    fn is_position_dependent(&self) -> bool {
        self.header.e_type(LE) == elf::ET_EXEC
    }

    fn is_debug_file(&self) -> bool {
        let mut code = self.sections.iter().filter(|s| has_code_flag(s)).peekable();
        code.peek().is_some() && code.all(|section| section.sh_type(LE) == elf::SHT_NOBITS)
    }

    fn has_sections(&self) -> bool {
        !self.sections.is_empty()
    }

    fn entry(&self) -> u64 {
        self.header.e_entry(LE)
    }

    fn loads(&self) -> impl Iterator<Item = &'a Segment> + use<'a> {
        (self.segments.iter()).filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
    }

    fn segment(&self, kind: elf::ProgramType) -> Option<&'a Segment> {
        self.segments.iter().find(|s| s.p_type(LE) == kind)
    }

    fn segment_contents(&self, kind: elf::ProgramType) -> Result<Option<&'a [u8]>> {
        let segment = self.segment(kind).filter(|_| !self.is_debug_file());
        let bytes = segment.map(|s| s.data(LE, self.data)).transpose();
        bytes.map_err(|()| damaged("a segment ends past the end of the file"))
    }

    fn contents(&self, section: &Section) -> &'a [u8] {
        section.data(LE, self.data).unwrap_or_default()
    }

    fn name_of(&self, section: &Section) -> Name<'a> {
        Name::new(tail(self.section_names, section.sh_name(LE).into()))
    }

    fn section_index(&self, name: &str) -> Option<usize> {
        self.sections.iter().position(|s| self.name_of(s).is(name))
    }

    fn section(&self, name: &str) -> Option<&'a [u8]> {
        Some(self.contents(&self.sections[self.section_index(name)?]))
    }

    fn tags(&self, tag: DynamicTag) -> impl Iterator<Item = u64> {
        let tagged = self.dynamic.iter().filter(move |e| e.d_tag(LE) == tag);
        tagged.map(|entry| entry.d_val(LE))
    }

    fn tag(&self, tag: DynamicTag) -> Option<u64> {
        self.tags(tag).last()
    }

    /// The bytes from the address in a tag to the end of their segment.
    fn tagged_memory(&self, tag: DynamicTag) -> &'a [u8] {
        (self.tag(tag).and_then(|at| self.memory.bytes_from(at))).unwrap_or_default()
    }

    /// The table that one tag points to and another gives the size of.
    fn tagged_table(&self, address: DynamicTag, size: DynamicTag) -> &'a [u8] {
        let size = self.tag(size).unwrap_or(0) as usize;
        self.tagged_memory(address).get(..size).unwrap_or_default()
    }

    /// The address of `.eh_frame_hdr`, which leads to the unwind table without section headers.
    fn unwind_index(&self) -> Option<u64> {
        Some(self.segment(elf::PT_GNU_EH_FRAME)?.p_vaddr(LE))
    }
}

fn read_memory<'a>(data: &'a [u8], segments: &[Segment]) -> Memory<'a> {
    let loads = segments.iter().filter(|s| s.p_type(LE) == elf::PT_LOAD);
    let stored = loads.filter_map(|s| Some((s.p_vaddr(LE), s.data(LE, data).ok()?)));
    // Segments that repeat the same bytes must not multiply the work of a search.
    let mut left = data.len();
    let bounded = stored.take(64).map(|(address, bytes)| {
        let bytes = &bytes[..bytes.len().min(left)];
        left -= bytes.len();
        (address, bytes)
    });
    Memory(bounded.collect())
}

/// As many whole entries as the bytes hold.
fn array<T: pod::Pod>(bytes: &[u8]) -> &[T] {
    pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(entries, _)| entries)
}

fn has_code_flag(section: &Section) -> bool {
    section.sh_flags(LE).0 & elf::SHF_EXECINSTR.0 != 0
}

fn is_allocated(section: &Section) -> bool {
    section.sh_flags(LE).0 & elf::SHF_ALLOC.0 != 0
}
