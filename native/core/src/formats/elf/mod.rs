//! One ELF file: its checked headers, and where its code is.

mod code;
mod dynamic;
mod facts;
mod identify;
mod link;
mod relocations;
mod symbols;

use std::borrow::Cow;
use std::ops::RangeInclusive;

use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian, ReadRef};

pub(crate) use code::Region;
pub use facts::{Facts, Kind};
pub(crate) use relocations::{Import, Relocations};
pub(crate) use symbols::{Role, Symbol, SymbolTable};

use crate::error::{Result, damaged};
use crate::names::Name;

const LE: LittleEndian = LittleEndian;
type Header = FileHeader64<LittleEndian>;
type Section = SectionHeader64<LittleEndian>;
type Segment = ProgramHeader64<LittleEndian>;

/// A position in the file. Plain `u64`s in this crate are addresses.
#[derive(Clone, Copy, Debug)]
pub struct FileOffset(pub u64);

pub(crate) struct Image<'a> {
    data: &'a [u8],
    header: &'a Header,
    segments: &'a [Segment],
    sections: &'a [Section],
    section_names: &'a [u8],
    /// Each section's address. Those of a relocatable file are made up; see `link`.
    addresses: Vec<u64>,
    /// From the lowest loaded address to the highest.
    pub span: RangeInclusive<u64>,
    /// The address of `.eh_frame_hdr`, which leads to the unwind table without section headers.
    pub unwind_index: Option<u64>,
    /// Sorted and disjoint. Empty until `with_code`.
    pub code: Vec<Region<'a>>,
}

impl<'a> Image<'a> {
    /// Read the headers, and check that all they point to is inside the file.
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        identify::require_x86_64_elf(data)?;
        let header = Header::parse(data)?;
        let sections = (header.section_headers(LE, data))
            .map_err(|_| damaged("its section headers are cut off or invalid"))?;
        let segments = header.program_headers(LE, data)?;
        // Each look-up of an address goes through them all.
        if segments.len() > 256 {
            return Err(damaged("it has more than 256 segments"));
        }
        let mut image = Image {
            data,
            header,
            segments,
            sections,
            section_names: &[],
            addresses: sections.iter().map(|s| s.sh_addr(LE)).collect(),
            span: 0..=0,
            unwind_index: None,
            code: Vec::new(),
        };
        image.unwind_index = (image.segment(elf::PT_GNU_EH_FRAME)).map(|index| index.p_vaddr(LE));
        let starts = image.loads().map(|load| load.p_vaddr(LE));
        let ends = image
            .loads()
            .map(|s| s.p_vaddr(LE).saturating_add(s.p_memsz(LE)));
        image.span = starts.min().unwrap_or(0)..=ends.max().unwrap_or(0);
        if !sections.is_empty() && header.e_shstrndx(LE) != elf::SHN_UNDEF {
            let names = sections.get(header.shstrndx(LE, data)? as usize);
            let names = names.filter(|names| names.sh_type(LE) == elf::SHT_STRTAB);
            image.section_names = image.contents(names.ok_or(damaged("no section names"))?);
        }
        image.check_extents()?;
        if image.is_relocatable() {
            image.addresses = link::lay_out(&image)?;
        }
        Ok(image)
    }

    pub fn with_code(mut self) -> Result<Self> {
        self.code = code::regions(&self)?;
        code::refuse_lost_code(&self)?;
        Ok(self)
    }

    fn check_extents(&self) -> Result<()> {
        let stored = |section: &&Section| section.sh_type(LE) != elf::SHT_NULL;
        if (self.sections.iter().filter(stored)).any(|section| section.data(LE, self.data).is_err())
        {
            return Err(damaged("a section ends past the end of the file"));
        }
        // A debug file keeps the program headers of the file that it was taken from.
        if !self.is_debug_file() && self.loads().any(|load| load.data(LE, self.data).is_err()) {
            return Err(damaged("a segment ends past the end of the file"));
        }
        if self.sections.is_empty() && (self.is_relocatable() || self.loads().next().is_none()) {
            return Err(damaged("it has neither sections nor segments"));
        }
        Ok(())
    }

    pub fn is_relocatable(&self) -> bool {
        self.header.e_type(LE) == elf::ET_REL
    }

    /// Whether addresses appear in code and data as plain numbers, with no relocation.
    pub fn is_position_dependent(&self) -> bool {
        self.header.e_type(LE) == elf::ET_EXEC
    }

    fn is_debug_file(&self) -> bool {
        let mut code = self.sections.iter().filter(|s| has_code_flag(s)).peekable();
        code.peek().is_some() && code.all(|section| section.sh_type(LE) == elf::SHT_NOBITS)
    }

    /// Whether an address stands for a symbol that a relocatable file leaves undefined.
    pub fn is_made_up(&self, address: u64) -> bool {
        self.is_relocatable() && address >= link::stub_of(0)
    }

    pub fn has_sections(&self) -> bool {
        !self.sections.is_empty()
    }

    pub fn entry(&self) -> u64 {
        self.header.e_entry(LE)
    }

    fn loads(&self) -> impl Iterator<Item = &'a Segment> + use<'a> {
        (self.segments.iter()).filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
    }

    fn segment(&self, kind: elf::ProgramType) -> Option<&'a Segment> {
        self.segments.iter().find(|s| s.p_type(LE) == kind)
    }

    fn contents(&self, section: &Section) -> &'a [u8] {
        section.data(LE, self.data).unwrap_or_default()
    }

    fn name_of(&self, section: &Section) -> Name<'a> {
        Name::at(self.section_names, section.sh_name(LE).into())
    }

    fn section_index(&self, name: &str) -> Option<usize> {
        self.sections.iter().position(|s| self.name_of(s).is(name))
    }

    /// The address and contents of a section.
    pub fn section(&self, name: &str) -> Option<(u64, &'a [u8])> {
        let index = self.section_index(name)?;
        Some((self.addresses[index], self.contents(&self.sections[index])))
    }

    /// The address and contents of each loaded segment.
    pub fn memory(&self) -> impl Iterator<Item = (u64, &'a [u8])> + use<'a> {
        let data = self.data;
        let mut left = data.len();
        let loads = self.loads();
        let stored = loads.filter_map(move |s| Some((s.p_vaddr(LE), s.data(LE, data).ok()?)));
        // Segments that repeat the same bytes must not multiply the work of a search.
        stored.take(64).map(move |(address, bytes)| {
            let bytes = &bytes[..bytes.len().min(left)];
            left -= bytes.len();
            (address, bytes)
        })
    }

    /// Each aligned 64-bit word in memory, with its address.
    pub fn words(&self) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        self.memory().flat_map(|(address, bytes)| {
            let skip = (address.wrapping_neg() % 8) as usize;
            let words = bytes.get(skip..).unwrap_or_default().as_chunks().0;
            words.iter().enumerate().map(move |(index, &word)| {
                let place = address.wrapping_add((skip + 8 * index) as u64);
                (place, u64::from_le_bytes(word))
            })
        })
    }

    /// The bytes from an address to the end of its segment.
    pub fn memory_from(&self, address: u64) -> Option<&'a [u8]> {
        self.memory().find_map(|(start, bytes)| {
            let rest = bytes.get(address.checked_sub(start)? as usize..)?;
            (!rest.is_empty()).then_some(rest)
        })
    }

    pub fn word_at(&self, address: u64) -> Option<u64> {
        let word: &object::U64<LittleEndian> = self.memory_from(address)?.read_at(0).ok()?;
        Some(word.get(LE))
    }

    /// The address and contents of `.eh_frame`.
    pub fn unwind_table(&self) -> Option<(u64, Cow<'a, [u8]>)> {
        let index = self.section_index(".eh_frame")?;
        let bytes = link::Linker::new(self).ok()?.contents(index);
        Some((self.addresses[index], bytes))
    }

    pub fn region_at(&self, address: u64) -> Option<&Region<'a>> {
        let index = self.code.partition_point(|region| region.end() <= address);
        self.code.get(index).filter(|r| r.address <= address)
    }

    /// Whether an address shares its segment with the headers or the unwind table, with no section
    /// to call it code. Older linkers put all read-only data there.
    pub fn may_hold_any_data(&self, address: u64) -> bool {
        let is_bare = self.region_at(address).is_some_and(|r| r.section.is_none());
        let holds = |load: &Segment, at: u64| at.wrapping_sub(load.p_vaddr(LE)) < load.p_filesz(LE);
        let is_mixed = |load: &Segment| {
            load.p_offset(LE) == 0 || self.unwind_index.is_some_and(|index| holds(load, index))
        };
        is_bare && (self.loads().take(64)).any(|load| holds(load, address) && is_mixed(load))
    }

    /// The code from `start` to `end`, or to the end of its region if that comes first.
    pub fn code_between(&self, start: u64, end: u64) -> &[u8] {
        self.region_at(start).map_or(&[], |region| {
            let end = end.clamp(start, region.end());
            &region.bytes[(start - region.address) as usize..(end - region.address) as usize]
        })
    }

    pub fn code_address(&self, FileOffset(offset): FileOffset) -> Option<u64> {
        self.code.iter().find_map(|region| {
            let inside = offset.checked_sub(region.offset.0)?;
            (inside < region.bytes.len() as u64).then(|| region.address + inside)
        })
    }
}

fn has_code_flag(section: &Section) -> bool {
    section.sh_flags(LE).0 & elf::SHF_EXECINSTR.0 != 0
}

fn is_allocated(section: &Section) -> bool {
    section.sh_flags(LE).0 & elf::SHF_ALLOC.0 != 0
}
