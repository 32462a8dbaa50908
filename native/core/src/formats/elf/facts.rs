//! What an ELF file's headers say.

use std::ffi::OsString;

use object::read::elf::{Note, ProgramHeader, SectionHeader};
use object::{LittleEndian, elf};

use super::{Elf, LE};
use crate::error::{Result, sound_if};
use crate::formats::facts::{Facts, Format, Kind};
use crate::names::{Name, tail};

impl Elf<'_> {
    pub fn facts(&self) -> Result<Facts> {
        let flags = self.tag(elf::DT_FLAGS_1).unwrap_or(0);
        let all = |tag| self.tagged_strings(tag);
        let interpreter = self.segment_contents(elf::PT_INTERP)?;
        let interpreter = interpreter.map(|bytes| Name::new(bytes).path());
        let soname = all(elf::DT_SONAME)?.pop();
        // Older linkers do not flag a PIE. libc has an interpreter too, but also a soname.
        let is_pie = flags & elf::DF_1_PIE.0 != 0 || (interpreter.is_some() && soname.is_none());
        Ok(Facts {
            format: Format::Elf,
            appended_at: None,
            kind: match () {
                () if self.is_debug_file() => Kind::Debug,
                () if self.is_relocatable() => Kind::Relocatable,
                () if self.is_position_dependent() || is_pie => Kind::Executable,
                () => Kind::Shared,
            },
            build_id: self.build_id(),
            debuglink: self.debuglink(),
            has_symtab: (self.sections.iter()).any(|s| s.sh_type(LE) == elf::SHT_SYMTAB),
            interpreter,
            soname,
            needed: all(elf::DT_NEEDED)?,
            filters: all(elf::DT_FILTER)?,
            auxiliaries: all(elf::DT_AUXILIARY)?,
            auditors: [all(elf::DT_AUDIT)?, all(elf::DT_DEPAUDIT)?].concat(),
            rpath: all(elf::DT_RPATH)?.pop(),
            runpath: all(elf::DT_RUNPATH)?.pop(),
            nodeflib: flags & elf::DF_1_NODEFLIB.0 != 0,
            needed_level: self.needed_level(),
        })
    }

    fn tagged_strings(&self, tag: elf::DynamicTag) -> Result<Vec<OsString>> {
        let table = self.tagged_memory(elf::DT_STRTAB);
        let string = |(count, offset): (usize, u64)| {
            let is_there = offset < table.len() as u64 && count < 4096;
            sound_if(is_there, "its dynamic section names strings that it lacks")?;
            Ok(Name::new(tail(table, offset)).path())
        };
        self.tags(tag).enumerate().map(string).collect()
    }

    fn notes(&self) -> impl Iterator<Item = Note<'_, elf::FileHeader64<LittleEndian>>> {
        let in_sections = self.sections.iter().map(|s| s.notes(LE, self.data));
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
        let bytes = self.section(".gnu_debuglink")?;
        let name = Name::new(bytes).path();
        let crc = bytes.get((name.len() + 1).next_multiple_of(4)..)?;
        Some((name, u32::from_le_bytes(*crc.first_chunk()?)))
    }
}
