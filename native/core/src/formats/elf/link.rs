//! Links a relocatable file in memory, so that the rest of the core sees one address space.
//!
//! Sections are placed one after another. Each symbol also gets a made-up PLT stub and GOT slot
//! above them, which is where references to undefined symbols lead.

use std::borrow::Cow;
use std::collections::HashMap;

use object::elf::{self, Rela64};
use object::read::elf::{Rela, SectionHeader};
use object::{LittleEndian, pod};

use super::symbols::SymbolTable;
use super::{Elf, FIRST_STUB, LE};
use crate::error::{Result, damaged};

pub(super) type Relocation = Rela64<LittleEndian>;

pub(super) fn stub_of(symbol: usize) -> u64 {
    FIRST_STUB + 16 * symbol as u64
}

pub(super) fn slot_of(symbol: usize) -> u64 {
    stub_of(symbol) + 8
}

pub(super) struct Linker<'i, 'a> {
    file: &'i Elf<'a>,
    pub symbols: SymbolTable<'i, 'a>,
    /// By the index of the section that they apply to. Empty for a file that is already linked.
    pub relocations: HashMap<usize, &'a [Relocation]>,
}

impl<'i, 'a> Linker<'i, 'a> {
    pub fn new(file: &'i Elf<'a>) -> Result<Self> {
        let mut relocations = HashMap::new();
        let mut total = 0;
        for section in file.sections {
            if file.is_relocatable() && section.sh_type(LE) == elf::SHT_RELA {
                let bytes = file.contents(section);
                total += bytes.len();
                let table = pod::slice_from_all_bytes(bytes).ok();
                let table = table.filter(|_| total <= file.data.len());
                let table = table.ok_or_else(|| damaged("a relocation table is invalid"))?;
                relocations.insert(section.sh_info(LE) as usize, table);
            }
        }
        Ok(Linker {
            file,
            symbols: file.symtab()?,
            relocations,
        })
    }

    /// The address that a relocation names, addend included.
    pub fn target(&self, relocation: &Relocation) -> u64 {
        let symbol = relocation.r_sym(LE, false) as usize;
        let address = match relocation.r_type(LE, false) {
            elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => {
                slot_of(symbol)
            }
            _ => self.symbols.address(symbol).unwrap_or(stub_of(symbol)),
        };
        address.wrapping_add_signed(relocation.r_addend(LE))
    }

    /// A section's bytes, with the fields that hold addresses filled in.
    pub fn contents(&self, index: usize) -> Cow<'a, [u8]> {
        let mut bytes = Cow::Borrowed(self.file.contents(&self.file.sections[index]));
        for relocation in self.relocations.get(&index).copied().unwrap_or_default() {
            let offset = relocation.r_offset(LE);
            let place = self.file.addresses[index].wrapping_add(offset);
            let (size, base) = match relocation.r_type(LE, false) {
                elf::R_X86_64_PC32
                | elf::R_X86_64_PLT32
                | elf::R_X86_64_GOTPCREL
                | elf::R_X86_64_GOTPCRELX
                | elf::R_X86_64_REX_GOTPCRELX => (4, place),
                elf::R_X86_64_PC64 => (8, place),
                elf::R_X86_64_32 | elf::R_X86_64_32S => (4, 0),
                _ => continue,
            };
            let value = self.target(relocation).wrapping_sub(base).to_le_bytes();
            let rest = bytes.to_mut().get_mut(offset as usize..);
            if let Some(field) = rest.and_then(|rest| rest.get_mut(..size)) {
                field.copy_from_slice(&value[..size]);
            }
        }
        bytes
    }
}
