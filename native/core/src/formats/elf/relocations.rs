//! What relocations reveal: pointers to code, and the names behind GOT slots.
//!
//! A relocatable file is linked in memory, so that the rest of the core sees one address space.
//! Its sections are placed one after another. Each symbol also gets a made-up PLT stub and GOT slot
//! above them, which is where references to undefined symbols lead.

use std::borrow::Cow;

use object::elf;
use object::read::elf::{Rela, RelrIterator, SectionHeader};
use rustc_hash::FxHashMap;

use super::{Elf, Header, LE, Relocation, Section, array};
use crate::error::{Result, sound_if};
use crate::formats::image::Binding;

const FIRST_SECTION: u64 = 0x1_0000;
/// Low enough for 32-bit displacements to reach.
pub(super) const FIRST_STUB: u64 = 0x6000_0000;

/// Where a relocation applies, its type, its symbol and its addend.
type Fields = (u64, elf::RelocationType, usize, u64);

fn fields(r: &Relocation) -> Fields {
    let (kind, symbol) = (r.r_type(LE, false), r.r_sym(LE, false) as usize);
    (r.r_offset(LE), kind, symbol, r.r_addend(LE) as u64)
}

/// The symbol's slot lies 8 bytes after it.
fn stub_of(symbol: usize) -> u64 {
    FIRST_STUB + 16 * symbol as u64
}

impl<'a> Elf<'a> {
    /// Makes up an address for each section of a relocatable file, and finds its relocations.
    pub(super) fn lay_out(&mut self) -> Result<()> {
        let (mut next, mut total) = (FIRST_SECTION, 0);
        for index in 0..self.sections.len() {
            let section = &mut self.sections[index];
            let (bytes, target) = (section.bytes, section.header.sh_info(LE) as usize);
            section.address = next;
            if section.has(elf::SHF_ALLOC | elf::SHF_EXECINSTR) {
                next += bytes.len() as u64;
            }
            next = (next + 1).next_multiple_of(64);
            if section.kind == elf::SHT_RELA {
                total += bytes.len();
                let fits = bytes.len() % size_of::<Relocation>() == 0 && total <= self.data.len();
                sound_if(fits, "a relocation table is invalid")?;
                if let Some(target) = self.sections.get_mut(target) {
                    target.unapplied = array(bytes);
                }
            }
        }
        let all_fit = next < FIRST_STUB;
        sound_if(all_fit, "its sections add up to more than 1.5 GiB")
    }

    fn address_or_stub(&self, symbol: usize) -> u64 {
        self.binding(symbol).address.unwrap_or(stub_of(symbol))
    }

    /// A section's bytes, with the fields that hold addresses filled in.
    pub(super) fn linked_contents(&self, section: &Section<'a>) -> Cow<'a, [u8]> {
        use elf::{R_X86_64_GOTPCREL, R_X86_64_GOTPCRELX, R_X86_64_REX_GOTPCRELX};
        let mut bytes = Cow::Borrowed(section.bytes);
        for (offset, kind, symbol, addend) in section.unapplied.iter().map(fields) {
            let place = section.address.wrapping_add(offset);
            let target = self.address_or_stub(symbol);
            let (size, value) = match kind {
                R_X86_64_GOTPCREL | R_X86_64_GOTPCRELX | R_X86_64_REX_GOTPCRELX => {
                    (4, (stub_of(symbol) + 8).wrapping_sub(place))
                }
                elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 => (4, target.wrapping_sub(place)),
                elf::R_X86_64_PC64 => (8, target.wrapping_sub(place)),
                elf::R_X86_64_32 | elf::R_X86_64_32S => (4, target),
                _ => continue,
            };
            let rest = bytes.to_mut().get_mut(offset as usize..);
            if let Some(field) = rest.and_then(|rest| rest.get_mut(..size)) {
                field.copy_from_slice(&value.wrapping_add(addend).to_le_bytes()[..size]);
            }
        }
        bytes
    }

    /// Those that the loader applies.
    pub(super) fn dynamic_relocations(&self) -> impl Iterator<Item = Fields> {
        let plt = match self.tagged_table(elf::DT_JMPREL, elf::DT_PLTRELSZ) {
            // A static program has no dynamic section, but its IFUNCs go through a PLT.
            [] => self.section(".rela.plt").map_or(&[][..], |s| s.bytes),
            table => table,
        };
        let tables = [self.tagged_table(elf::DT_RELA, elf::DT_RELASZ), plt];
        tables.into_iter().flat_map(array).map(fields)
    }

    /// Each stored pointer to somewhere in this file: its place, and its value.
    pub(super) fn relocated_pointers(&self) -> impl Iterator<Item = (u64, u64)> {
        let relative = self.dynamic_relocations().filter_map(|(at, kind, _, to)| {
            matches!(kind, elf::R_X86_64_RELATIVE | elf::R_X86_64_IRELATIVE).then_some((at, to))
        });
        let packed = array(self.tagged_table(elf::DT_RELR, elf::DT_RELRSZ));
        let packed = RelrIterator::<Header>::new(LE, packed).take(self.data.len() / 8);
        let packed = packed.filter_map(|at| Some((at, self.memory.word_at(at)?)));
        let loaded = self.sections.iter().filter(|s| s.has(elf::SHF_ALLOC));
        let unlinked = loaded.flat_map(move |section| {
            let all = section.unapplied.iter().map(fields);
            (all.filter(|r| r.1 == elf::R_X86_64_64)).map(move |(offset, _, symbol, addend)| {
                let target = self.address_or_stub(symbol).wrapping_add(addend);
                (section.address.wrapping_add(offset), target)
            })
        });
        relative.chain(packed).chain(unlinked)
    }

    /// By the address of the GOT slot or, in a relocatable file, of the made-up stub.
    pub(super) fn slots(&self) -> FxHashMap<u64, Binding<'a>> {
        let mut slots = FxHashMap::default();
        if self.is_relocatable() {
            for symbol in 0..self.symtab.entries.len() {
                slots.extend([0, 8].map(|at| (stub_of(symbol) + at, self.binding(symbol))));
            }
        }
        for (place, kind, symbol, addend) in self.dynamic_relocations() {
            let binding = match kind {
                elf::R_X86_64_JUMP_SLOT | elf::R_X86_64_GLOB_DAT => self.binding(symbol),
                elf::R_X86_64_IRELATIVE => Binding::new(b"", Some(addend)),
                _ => continue,
            };
            slots.insert(place, binding);
        }
        slots
    }
}
