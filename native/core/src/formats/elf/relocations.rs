//! What relocations reveal: pointers to code, and the names behind GOT slots.

use std::collections::HashMap;

use object::elf;
use object::read::elf::{Rela, RelrIterator};

use super::dynamic::array;
use super::link::{Linker, Relocation, slot_of, stub_of};
use super::{Header, Image, LE, is_allocated};
use crate::error::Result;
use crate::names::Name;

/// What ld.so, or the linker, will put in a GOT slot.
#[derive(Clone, Copy)]
pub(crate) struct Import<'a> {
    /// Empty for an IFUNC of this file, which is known by its resolver's address alone.
    pub name: Name<'a>,
    /// Its definition in this file, if any.
    pub address: Option<u64>,
}

pub(crate) struct Relocations<'i, 'a> {
    image: &'i Image<'a>,
    linker: Linker<'i, 'a>,
    dynamic: [&'a [Relocation]; 2],
    packed: &'a [u8],
}

impl<'i, 'a> Relocations<'i, 'a> {
    pub fn new(image: &'i Image<'a>) -> Result<Self> {
        let dynamic = image.dynamic()?;
        let plt = match dynamic.table(elf::DT_JMPREL, elf::DT_PLTRELSZ) {
            // A static program has no dynamic section, but its IFUNCs go through a PLT.
            [] => image
                .section(".rela.plt")
                .map_or(&[][..], |(_, bytes)| bytes),
            table => table,
        };
        Ok(Relocations {
            image,
            linker: Linker::new(image)?,
            dynamic: [dynamic.table(elf::DT_RELA, elf::DT_RELASZ), plt].map(array),
            packed: dynamic.table(elf::DT_RELR, elf::DT_RELRSZ),
        })
    }

    /// Each stored pointer to somewhere in this file: its place, and its value.
    pub fn pointers(&self) -> impl Iterator<Item = (u64, u64)> {
        let relative = self.dynamic.into_iter().flatten().filter(|relocation| {
            let kind = relocation.r_type(LE, false);
            kind == elf::R_X86_64_RELATIVE || kind == elf::R_X86_64_IRELATIVE
        });
        let packed = RelrIterator::<Header>::new(LE, array(self.packed));
        let packed = packed.take(self.image.data.len() / 8);
        (relative.map(|relocation| (relocation.r_offset(LE), relocation.r_addend(LE) as u64)))
            .chain(packed.filter_map(|place| Some((place, self.image.word_at(place)?))))
            .chain(self.unlinked_pointers())
    }

    fn unlinked_pointers(&self) -> impl Iterator<Item = (u64, u64)> {
        let sections = self.image.sections.iter().enumerate();
        let tables = sections.filter_map(|(index, section)| {
            let table = self.linker.relocations.get(&index)?;
            is_allocated(section).then_some((self.image.addresses[index], *table))
        });
        tables.flat_map(move |(address, table)| {
            let absolute = |r: &&Relocation| r.r_type(LE, false) == elf::R_X86_64_64;
            table.iter().filter(absolute).map(move |relocation| {
                let place = address.wrapping_add(relocation.r_offset(LE));
                (place, self.linker.target(relocation))
            })
        })
    }

    /// By the address of the GOT slot or, in a relocatable file, of the made-up stub.
    pub fn imports(&self) -> Result<HashMap<u64, Import<'a>>> {
        let mut imports = HashMap::new();
        let symbols = match self.image.is_relocatable() {
            true => self.image.symtab()?,
            false => self.image.dynsym()?,
        };
        let named = |index| Import {
            name: symbols.name(index),
            address: symbols.address(index),
        };
        if self.image.is_relocatable() {
            for index in 0..symbols.len() {
                imports.extend([stub_of(index), slot_of(index)].map(|at| (at, named(index))));
            }
        }
        for relocation in self.dynamic.into_iter().flatten() {
            let import = match relocation.r_type(LE, false) {
                elf::R_X86_64_JUMP_SLOT | elf::R_X86_64_GLOB_DAT => {
                    named(relocation.r_sym(LE, false) as usize)
                }
                elf::R_X86_64_IRELATIVE => Import {
                    name: Name::default(),
                    address: Some(relocation.r_addend(LE) as u64),
                },
                _ => continue,
            };
            imports.insert(relocation.r_offset(LE), import);
        }
        Ok(imports)
    }
}
