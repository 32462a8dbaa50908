//! One ELF file: its checked headers. `load` gives it as an `Image`.

mod code;
mod debug_symbols;
mod dynamic;
mod eh_frame;
mod facts;
mod link;
mod linkage;
mod load;
mod relocations;
mod symbols;

use object::LittleEndian;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use super::image::Memory;
use crate::error::{Result, damaged};
use crate::names::Name;

const LE: LittleEndian = LittleEndian;
const FIRST_SECTION: u64 = 0x1_0000;
/// Low enough for 32-bit displacements to reach.
const FIRST_STUB: u64 = 0x6000_0000;

type Header = FileHeader64<LittleEndian>;
type Section = SectionHeader64<LittleEndian>;
type Segment = ProgramHeader64<LittleEndian>;

pub(super) struct Elf<'a> {
    data: &'a [u8],
    header: &'a Header,
    segments: &'a [Segment],
    sections: &'a [Section],
    section_names: &'a [u8],
    /// Each section's address. Those of a relocatable file are made up; see `link`.
    addresses: Vec<u64>,
    memory: Memory<'a>,
}

impl<'a> Elf<'a> {
    /// Read the headers, and check that all they point to is inside the file.
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        if data.len() < size_of::<Header>() {
            return Err(damaged("it is shorter than an ELF header"));
        }
        let header = Header::parse(data).ok().filter(|header| {
            let kind = header.e_type(LE);
            header.is_little_endian() && matches!(kind, elf::ET_REL | elf::ET_EXEC | elf::ET_DYN)
        });
        let header = header.ok_or_else(|| damaged("its ELF header is invalid"))?;
        let sections = (header.section_headers(LE, data))
            .map_err(|_| damaged("its section headers are cut off or invalid"))?;
        let segments = header.program_headers(LE, data)?;
        // Each look-up of an address goes through them all.
        if segments.len() > 256 {
            return Err(damaged("it has more than 256 segments"));
        }
        let mut file = Elf {
            data,
            header,
            segments,
            sections,
            section_names: &[],
            addresses: sections.iter().map(|s| s.sh_addr(LE)).collect(),
            memory: Memory(Vec::new()),
        };
        file.memory = file.read_memory();
        if !sections.is_empty() && header.e_shstrndx(LE) != elf::SHN_UNDEF {
            let names = sections.get(header.shstrndx(LE, data)? as usize);
            let names = names.filter(|names| names.sh_type(LE) == elf::SHT_STRTAB);
            file.section_names = file.contents(names.ok_or(damaged("no section names"))?);
        }
        file.check_extents()?;
        if file.is_relocatable() {
            file.addresses = file.lay_out()?;
        }
        Ok(file)
    }

    /// Makes up an address for each section of a relocatable self.
    fn lay_out(&self) -> Result<Vec<u64>> {
        let mut next = FIRST_SECTION;
        let place = |section| {
            let address = next;
            if is_allocated(section) || has_code_flag(section) {
                next += self.contents(section).len() as u64;
            }
            next = (next + 1).next_multiple_of(64);
            address
        };
        let addresses = self.sections.iter().map(place).collect();
        match next < FIRST_STUB {
            true => Ok(addresses),
            false => Err(damaged("its sections add up to more than 1.5 GiB")),
        }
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
    fn section(&self, name: &str) -> Option<(u64, &'a [u8])> {
        let index = self.section_index(name)?;
        Some((self.addresses[index], self.contents(&self.sections[index])))
    }

    fn read_memory(&self) -> Memory<'a> {
        let mut left = self.data.len();
        let stored =
            (self.loads()).filter_map(|s| Some((s.p_vaddr(LE), s.data(LE, self.data).ok()?)));
        // Segments that repeat the same bytes must not multiply the work of a search.
        let bounded = stored.take(64).map(|(address, bytes)| {
            let bytes = &bytes[..bytes.len().min(left)];
            left -= bytes.len();
            (address, bytes)
        });
        Memory(bounded.collect())
    }

    /// The address of `.eh_frame_hdr`, which leads to the unwind table without section headers.
    fn unwind_index(&self) -> Option<u64> {
        Some(self.segment(elf::PT_GNU_EH_FRAME)?.p_vaddr(LE))
    }
}

fn has_code_flag(section: &Section) -> bool {
    section.sh_flags(LE).0 & elf::SHF_EXECINSTR.0 != 0
}

fn is_allocated(section: &Section) -> bool {
    section.sh_flags(LE).0 & elf::SHF_ALLOC.0 != 0
}
