//! Symbol tables.

use object::elf::{self, Sym64};
use object::read::elf::{SectionHeader, Sym};
use object::{LittleEndian, U32};

use super::dynamic::{Dynamic, array};
use super::{Elf, LE};
use crate::error::{Result, damaged};
use crate::formats::image::{Role, Symbol};
use crate::names::Name;

pub(crate) struct SymbolTable<'i, 'a> {
    file: &'i Elf<'a>,
    entries: &'a [Sym64<LittleEndian>],
    names: &'a [u8],
    /// Section numbers past 65,279, which `st_shndx` cannot hold.
    large_indexes: &'a [U32<LittleEndian>],
}

impl<'a> Elf<'a> {
    pub fn symtab(&self) -> Result<SymbolTable<'_, 'a>> {
        self.symbol_section(elf::SHT_SYMTAB)
    }

    pub fn dynsym(&self) -> Result<SymbolTable<'_, 'a>> {
        let mut table = self.symbol_section(elf::SHT_DYNSYM)?;
        if table.entries.is_empty() {
            let dynamic = self.dynamic()?;
            let entries = array(dynamic.memory(elf::DT_SYMTAB).unwrap_or_default());
            table.entries = &entries[..entries.len().min(hashed_count(&dynamic).unwrap_or(0))];
            table.names = dynamic.table(elf::DT_STRTAB, elf::DT_STRSZ);
        }
        Ok(table)
    }

    fn symbol_section(&self, kind: elf::SectionType) -> Result<SymbolTable<'_, 'a>> {
        let find = |kind| self.sections.iter().find(|s| s.sh_type(LE) == kind);
        let contents = |kind| find(kind).map_or(&[][..], |section| self.contents(section));
        let names = find(kind).map(|section| {
            let names = self.sections.get(section.sh_link(LE) as usize);
            names.ok_or_else(|| damaged("a symbol table has no names"))
        });
        Ok(SymbolTable {
            file: self,
            entries: array(contents(kind)),
            names: names.transpose()?.map_or(&[], |names| self.contents(names)),
            large_indexes: array(contents(elf::SHT_SYMTAB_SHNDX)),
        })
    }
}

/// Without section headers, only the hash tables tell how many dynamic symbols there are.
fn hashed_count(dynamic: &Dynamic) -> Option<usize> {
    let words = |tag| dynamic.memory(tag).map(array::<U32<LittleEndian>>);
    let number = |word: &U32<LittleEndian>| word.get(LE) as usize;
    if let Some(table) = words(elf::DT_HASH) {
        return table.get(1).map(number);
    }
    let ([buckets, unhashed, bloom_words, _], rest) =
        words(elf::DT_GNU_HASH)?.split_first_chunk()?;
    let rest = rest.get(2 * number(bloom_words)..)?;
    let (buckets, chains) = rest.split_at_checked(number(buckets))?;
    let last_chain = buckets.iter().map(number).max()?;
    let Some(start) = last_chain.checked_sub(number(unhashed)) else {
        return Some(number(unhashed));
    };
    let length = (chains.get(start..)?.iter()).position(|hash| number(hash) & 1 == 1)?;
    Some(last_chain + length + 1)
}

impl<'a> SymbolTable<'_, 'a> {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn name(&self, index: usize) -> Name<'a> {
        let name = |entry: &Sym64<_>| Name::at(self.names, entry.st_name(LE).into());
        self.entries.get(index).map(name).unwrap_or_default()
    }

    pub(super) fn size(&self, index: usize) -> u64 {
        self.entries.get(index).map_or(0, |entry| entry.st_size(LE))
    }

    pub(super) fn declares(&self, name: &str) -> bool {
        (0..self.len()).any(|index| self.name(index).is(name))
    }

    fn section(&self, index: usize) -> Option<usize> {
        match self.entries.get(index)?.st_shndx(LE) {
            elf::SHN_XINDEX => Some(self.large_indexes.get(index)?.get(LE) as usize),
            small => small.index().map(Into::into),
        }
    }

    /// For a relocatable file, whose symbols count from the start of their section.
    pub(super) fn has_function_past_its_section(&self) -> bool {
        self.entries.iter().enumerate().any(|(index, entry)| {
            let section = (self.section(index)).and_then(|at| self.file.sections.get(at));
            entry.st_type() == elf::STT_FUNC
                && entry.st_size(LE) > 0
                && section.is_some_and(|section| entry.st_value(LE) >= section.sh_size(LE))
        })
    }

    /// None unless the symbol is defined in a section of this file.
    pub(super) fn address(&self, index: usize) -> Option<u64> {
        let (entry, section) = (self.entries.get(index)?, self.section(index)?);
        let base = match self.file.is_relocatable() {
            true => *self.file.addresses.get(section)?,
            false => 0,
        };
        Some(base.wrapping_add(entry.st_value(LE)))
    }

    pub(super) fn undefined(&self) -> impl Iterator<Item = Name<'a>> {
        let is_undefined = |&index: &usize| self.entries[index].st_shndx(LE) == elf::SHN_UNDEF;
        (1..self.len()).filter(is_undefined).map(|at| self.name(at))
    }

    /// The symbols that name a place in memory.
    pub fn defined(&self) -> impl Iterator<Item = Symbol<'a>> {
        self.entries
            .iter()
            .enumerate()
            .filter_map(|(index, entry)| {
                let role = match entry.st_type() {
                    elf::STT_FUNC => Role::Function,
                    elf::STT_GNU_IFUNC => Role::Resolver,
                    elf::STT_OBJECT => Role::Data,
                    elf::STT_NOTYPE => Role::Label,
                    _ => return None,
                };
                Some(Symbol {
                    name: self.name(index),
                    address: self.address(index)?,
                    size: entry.st_size(LE),
                    role,
                    global: entry.st_bind() != elf::STB_LOCAL,
                })
            })
    }
}
