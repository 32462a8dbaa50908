//! One ELF file: its checked headers, and what they say. `load` gives it as an `Image`.

mod load;
mod relocations;
mod symbols;

use std::ffi::OsString;

use object::LittleEndian as LE;
use object::elf::{self, Dyn64, DynamicTag, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{Dyn, FileHeader, Note, ProgramHeader, SectionHeader};

use super::identify::{Facts, Format, Kind};
use super::image::{Extent, Memory, array};
use crate::error::{Result, damaged, sound_if};
use crate::names::{Name, tail};
use symbols::SymbolTable;

type Header = FileHeader64<LE>;
type Segment = ProgramHeader64<LE>;
type Relocation = elf::Rela64<LE>;

struct Section<'a> {
    header: &'a SectionHeader64<LE>,
    kind: elf::SectionType,
    name: Name<'a>,
    /// In a relocatable file this is made up; see `relocations`.
    address: u64,
    bytes: &'a [u8],
    /// In a relocatable file, the relocations that apply to it.
    unapplied: &'a [Relocation],
}

impl Section<'_> {
    fn has(&self, any_of: elf::SectionFlags) -> bool {
        self.header.sh_flags(LE).intersects(any_of)
    }

    fn extent(&self) -> Extent {
        self.address..self.address.saturating_add(self.header.sh_size(LE))
    }
}

pub(super) struct Elf<'a> {
    data: &'a [u8],
    header: &'a Header,
    segments: &'a [Segment],
    sections: Vec<Section<'a>>,
    /// Whether its sections of code have been emptied.
    is_debug_file: bool,
    memory: Memory<'a>,
    /// Read through the program headers, as ld.so reads it.
    dynamic: &'a [Dyn64<LE>],
    symtab: SymbolTable<'a>,
    dynsym: SymbolTable<'a>,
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
        let sections = read_sections(header, data)?;
        let code = || sections.iter().filter(|s| s.has(elf::SHF_EXECINSTR));
        let mut file = Elf {
            data,
            header,
            is_debug_file: code().count() > 0 && code().all(|s| s.kind == elf::SHT_NOBITS),
            sections,
            segments: header.program_headers(LE, data)?,
            memory: Memory::default(),
            dynamic: &[],
            symtab: SymbolTable::default(),
            dynsym: SymbolTable::default(),
        };
        let stored = |load: &Segment| Ok((load.p_vaddr(LE), file.stored(load)?));
        file.memory = Memory::new(file.loads().map(stored).collect::<Result<_>>()?, data)?;
        let is_loaded = !file.is_relocatable() && file.loads().next().is_some();
        let is_described = is_loaded || file.has_sections();
        sound_if(is_described, "it has neither sections nor segments")?;
        if let Some(segment) = file.segment(elf::PT_DYNAMIC) {
            let entries: &[Dyn64<LE>] = array(file.stored(segment)?);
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

    pub fn facts(&self) -> Result<Facts> {
        let flags = self.tag(elf::DT_FLAGS_1).unwrap_or(0);
        let all = |tag| self.tagged_strings(tag);
        let interpreter = self.segment(elf::PT_INTERP).filter(|_| !self.is_debug_file);
        let interpreter = interpreter.map(|s| self.stored(s)).transpose()?;
        let soname = all(elf::DT_SONAME)?.pop();
        // Older linkers do not flag a PIE. libc has an interpreter too, but also a soname.
        let is_pie = flags & elf::DF_1_PIE.0 != 0 || (interpreter.is_some() && soname.is_none());
        let kind = match self.header.e_type(LE) {
            _ if self.is_debug_file => Kind::Debug,
            elf::ET_REL => Kind::Relocatable,
            elf::ET_DYN if !is_pie => Kind::Shared,
            _ => Kind::Executable,
        };
        Ok(Facts {
            build_id: self.build_id(),
            debuglink: self.debuglink(),
            has_symtab: self.section_of_kind(elf::SHT_SYMTAB).is_some(),
            interpreter: interpreter.map(|bytes| Name::new(bytes).path()),
            soname,
            needed: all(elf::DT_NEEDED)?,
            filters: all(elf::DT_FILTER)?,
            auxiliaries: all(elf::DT_AUXILIARY)?,
            auditors: [all(elf::DT_AUDIT)?, all(elf::DT_DEPAUDIT)?].concat(),
            rpath: all(elf::DT_RPATH)?.pop(),
            runpath: all(elf::DT_RUNPATH)?.pop(),
            nodeflib: flags & elf::DF_1_NODEFLIB.0 != 0,
            needed_level: self.needed_level(),
            ..Facts::new(Format::Elf, kind)
        })
    }

    fn tagged_strings(&self, tag: DynamicTag) -> Result<Vec<OsString>> {
        let table = self.tagged_memory(elf::DT_STRTAB);
        let string = |(count, offset): (usize, u64)| {
            let is_there = offset < table.len() as u64 && count < 4096;
            sound_if(is_there, "its dynamic section names strings that it lacks")?;
            Ok(Name::new(tail(table, offset)).path())
        };
        self.tags(tag).enumerate().map(string).collect()
    }

    fn notes(&self) -> impl Iterator<Item = Note<'_, Header>> {
        let in_sections = self.sections.iter().map(|s| s.header.notes(LE, self.data));
        let in_segments = self.segments.iter().map(|s| s.notes(LE, self.data));
        let tables = in_sections.chain(in_segments).flatten().flatten();
        tables.flat_map(|table| table.map_while(|note| note.ok()).take(64))
    }

    fn needed_level(&self) -> Option<u32> {
        let lists = self.notes().filter_map(|note| note.gnu_properties(LE));
        let properties = lists.flat_map(|list| list.map_while(|each| each.ok()).take(64));
        let needed = properties.filter(|p| p.pr_type() == elf::GNU_PROPERTY_X86_ISA_1_NEEDED);
        // Bit 0 is the baseline, and bit 3 is x86-64-v4.
        let levels = needed.filter_map(|p| (p.data_u32(LE).ok()? & 0xf).checked_ilog2());
        levels.max().map(|bit| bit + 1)
    }

    fn build_id(&self) -> Option<String> {
        let mut notes = self.notes();
        let note = notes.find(|n| n.n_type(LE) == elf::NT_GNU_BUILD_ID && n.name() == b"GNU")?;
        let hex = note.desc().iter().map(|byte| format!("{byte:02x}"));
        (1..=256).contains(&hex.len()).then(|| hex.collect())
    }

    fn debuglink(&self) -> Option<(OsString, u32)> {
        let bytes = self.section(".gnu_debuglink")?.bytes;
        let name = Name::new(bytes).path();
        let crc = bytes.get((name.len() + 1).next_multiple_of(4)..)?;
        Some((name, u32::from_le_bytes(*crc.first_chunk()?)))
    }

    fn is_relocatable(&self) -> bool {
        self.header.e_type(LE) == elf::ET_REL
    }

    fn is_position_dependent(&self) -> bool {
        self.header.e_type(LE) == elf::ET_EXEC
    }

    fn has_sections(&self) -> bool {
        !self.sections.is_empty()
    }

    fn loads(&self) -> impl Iterator<Item = &'a Segment> + use<'a> {
        (self.segments.iter()).filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
    }

    fn segment(&self, kind: elf::ProgramType) -> Option<&'a Segment> {
        self.segments.iter().find(|s| s.p_type(LE) == kind)
    }

    fn stored(&self, segment: &Segment) -> Result<&'a [u8]> {
        // A debug file keeps the program headers of the file that it was taken from.
        match segment.data(LE, self.data) {
            _ if self.is_debug_file => Ok(&[]),
            bytes => bytes.map_err(|()| damaged("a segment ends past the end of the file")),
        }
    }

    fn section(&self, name: &str) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.name.is(name))
    }

    fn section_of_kind(&self, kind: elf::SectionType) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.kind == kind)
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
}

fn read_sections<'a>(header: &Header, data: &'a [u8]) -> Result<Vec<Section<'a>>> {
    let headers = (header.section_headers(LE, data))
        .map_err(|_| damaged("its section headers are cut off or invalid"))?;
    let mut names: &[u8] = &[];
    if !headers.is_empty() && header.e_shstrndx(LE) != elf::SHN_UNDEF {
        let table = headers.get(header.shstrndx(LE, data)? as usize);
        let table = table.filter(|table| table.sh_type(LE) == elf::SHT_STRTAB);
        let table = table.ok_or_else(|| damaged("no section names"))?;
        names = table.data(LE, data).unwrap_or_default();
    }
    let section = |header: &'a SectionHeader64<LE>| {
        let (kind, bytes) = (header.sh_type(LE), header.data(LE, data));
        let fits = kind == elf::SHT_NULL || bytes.is_ok();
        sound_if(fits, "a section ends past the end of the file")?;
        Ok(Section {
            header,
            kind,
            name: Name::new(tail(names, header.sh_name(LE).into())),
            address: header.sh_addr(LE),
            bytes: bytes.unwrap_or_default(),
            unapplied: &[],
        })
    };
    headers.iter().map(section).collect()
}
