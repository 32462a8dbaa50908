//! What relocations reveal: pointers to code, and the names behind GOT slots.

use object::elf;
use object::read::elf::{Rela, RelrIterator};
use rustc_hash::FxHashMap;

use super::dynamic::array;
use super::link::{Linker, Relocation, slot_of, stub_of};
use super::{Elf, Header, LE, is_allocated};
use crate::error::Result;
use crate::formats::image::{Binding, Role, Symbol};
use crate::names::Name;

pub(super) struct Relocations<'i, 'a> {
    file: &'i Elf<'a>,
    linker: Linker<'i, 'a>,
    dynamic: [&'a [Relocation]; 2],
    packed: &'a [u8],
}

impl<'i, 'a> Relocations<'i, 'a> {
    pub fn new(file: &'i Elf<'a>) -> Result<Self> {
        let dynamic = file.dynamic()?;
        let plt = match dynamic.table(elf::DT_JMPREL, elf::DT_PLTRELSZ) {
            // A static program has no dynamic section, but its IFUNCs go through a PLT.
            [] => file
                .section(".rela.plt")
                .map_or(&[][..], |(_, bytes)| bytes),
            table => table,
        };
        Ok(Relocations {
            file,
            linker: Linker::new(file)?,
            dynamic: [dynamic.table(elf::DT_RELA, elf::DT_RELASZ), plt].map(array),
            packed: dynamic.table(elf::DT_RELR, elf::DT_RELRSZ),
        })
    }

    /// Each stored pointer to somewhere in this file: its place, and its value.
    pub fn pointers(self) -> impl Iterator<Item = (u64, u64)> {
        let unlinked: Vec<_> = self.unlinked_pointers().collect();
        let relative = self.dynamic.into_iter().flatten().filter(|relocation| {
            let kind = relocation.r_type(LE, false);
            kind == elf::R_X86_64_RELATIVE || kind == elf::R_X86_64_IRELATIVE
        });
        let packed = RelrIterator::<Header>::new(LE, array(self.packed));
        let packed = packed.take(self.file.data.len() / 8);
        (relative.map(|relocation| (relocation.r_offset(LE), relocation.r_addend(LE) as u64)))
            .chain(packed.filter_map(move |at| Some((at, self.file.memory.word_at(at)?))))
            .chain(unlinked)
    }

    fn unlinked_pointers(&self) -> impl Iterator<Item = (u64, u64)> {
        let sections = self.file.sections.iter().enumerate();
        let tables = sections.filter_map(|(index, section)| {
            let table = self.linker.relocations.get(&index)?;
            is_allocated(section).then_some((self.file.addresses[index], *table))
        });
        tables.flat_map(move |(address, table)| {
            let absolute = |r: &&Relocation| r.r_type(LE, false) == elf::R_X86_64_64;
            table.iter().filter(absolute).map(move |relocation| {
                let place = address.wrapping_add(relocation.r_offset(LE));
                (place, self.linker.target(relocation))
            })
        })
    }

    /// The pointers in data that name a symbol, as those of a C++ vtable do.
    pub fn bound_pointers(&self) -> Result<Vec<(u64, Binding<'a>)>> {
        let symbols = self.file.dynsym()?;
        let bound = self.of_type(elf::R_X86_64_64).map(|relocation| {
            let index = relocation.r_sym(LE, false) as usize;
            let offset = |address: u64| address.wrapping_add_signed(relocation.r_addend(LE));
            let (name, address) = (symbols.name(index), symbols.address(index).map(offset));
            (relocation.r_offset(LE), Binding { name, address })
        });
        Ok(bound.collect())
    }

    pub fn copied_variables(&self) -> Result<Vec<Symbol<'a>>> {
        let symbols = self.file.dynsym()?;
        let copied = self.of_type(elf::R_X86_64_COPY).map(|relocation| {
            let index = relocation.r_sym(LE, false) as usize;
            Symbol {
                name: symbols.name(index),
                address: relocation.r_offset(LE),
                size: symbols.size(index),
                role: Role::Data,
                global: true,
            }
        });
        Ok(copied.collect())
    }

    fn of_type(&self, kind: elf::RelocationType) -> impl Iterator<Item = &'a Relocation> {
        let all = self.dynamic.into_iter().flatten();
        all.filter(move |relocation| relocation.r_type(LE, false) == kind)
    }

    /// By the address of the GOT slot or, in a relocatable file, of the made-up stub.
    pub fn slots(&self) -> Result<FxHashMap<u64, Binding<'a>>> {
        let mut slots = FxHashMap::default();
        let symbols = match self.file.is_relocatable() {
            true => self.file.symtab()?,
            false => self.file.dynsym()?,
        };
        let named = |index| Binding {
            name: symbols.name(index),
            address: symbols.address(index),
        };
        if self.file.is_relocatable() {
            for index in 0..symbols.len() {
                slots.extend([stub_of(index), slot_of(index)].map(|at| (at, named(index))));
            }
        }
        for relocation in self.dynamic.into_iter().flatten() {
            let binding = match relocation.r_type(LE, false) {
                elf::R_X86_64_JUMP_SLOT | elf::R_X86_64_GLOB_DAT => {
                    named(relocation.r_sym(LE, false) as usize)
                }
                elf::R_X86_64_IRELATIVE => Binding {
                    name: Name::default(),
                    address: Some(relocation.r_addend(LE) as u64),
                },
                _ => continue,
            };
            slots.insert(relocation.r_offset(LE), binding);
        }
        Ok(slots)
    }
}
