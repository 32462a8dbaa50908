//! Symbol tables, and the symbols that were stripped into a second ELF file.

use std::io::Read;

use lzma_rust2::XzReader;
use object::elf::{self, Sym64};
use object::read::elf::{GnuHashTable, HashTable, SectionHeader, Sym};

use super::{Elf, Header, LE, array};
use crate::error::{Result, damaged, sound_if};
use crate::formats::contents::{Contents, DebugFile};
use crate::formats::image::{Binding, Role, Symbol};
use crate::names::{Name, tail};

#[derive(Clone, Copy, Default)]
pub(super) struct SymbolTable<'a> {
    pub entries: &'a [Sym64<LE>],
    names: &'a [u8],
    /// Section numbers past 65,279, which `st_shndx` cannot hold.
    large_indexes: &'a [object::U32<LE>],
}

impl<'a> SymbolTable<'a> {
    pub fn name(self, index: usize) -> &'a [u8] {
        (self.entries.get(index)).map_or(&[], |entry| tail(self.names, entry.st_name(LE).into()))
    }

    pub fn declares(self, name: &str) -> bool {
        (0..self.entries.len()).any(|index| Name::new(self.name(index)).is(name))
    }

    pub fn undefined(self) -> impl Iterator<Item = Name<'a>> {
        let is_undefined = move |&at: &usize| self.entries[at].st_shndx(LE) == elf::SHN_UNDEF;
        ((1..self.entries.len()).filter(is_undefined)).map(move |at| Name::new(self.name(at)))
    }

    fn section(self, index: usize) -> Option<usize> {
        match self.entries.get(index)?.st_shndx(LE) {
            elf::SHN_XINDEX => Some(self.large_indexes.get(index)?.get(LE) as usize),
            small => small.index().map(Into::into),
        }
    }
}

impl<'a> Elf<'a> {
    pub(super) fn read_symbol_tables(&mut self) -> Result<()> {
        self.symtab = self.symbol_section(elf::SHT_SYMTAB)?;
        self.dynsym = self.symbol_section(elf::SHT_DYNSYM)?;
        if self.dynsym.entries.is_empty() {
            let entries = array(self.tagged_memory(elf::DT_SYMTAB));
            let count = self.hashed_count().unwrap_or(0) as usize;
            self.dynsym.entries = &entries[..entries.len().min(count)];
            self.dynsym.names = self.tagged_table(elf::DT_STRTAB, elf::DT_STRSZ);
        }
        Ok(())
    }

    fn symbol_section(&self, kind: elf::SectionType) -> Result<SymbolTable<'a>> {
        let Some(table) = self.section_of_kind(kind) else {
            return Ok(SymbolTable::default());
        };
        let names = self.sections.get(table.header.sh_link(LE) as usize);
        let large_indexes = self.section_of_kind(elf::SHT_SYMTAB_SHNDX);
        Ok(SymbolTable {
            entries: array(table.bytes),
            names: names.ok_or(damaged("a symbol table has no names"))?.bytes,
            large_indexes: large_indexes.map_or(&[], |section| array(section.bytes)),
        })
    }

    /// Without section headers, only the hash tables tell how many dynamic symbols there are.
    fn hashed_count(&self) -> Option<u32> {
        if let Ok(table) = HashTable::<Header>::parse(LE, self.tagged_memory(elf::DT_HASH)) {
            return Some(table.symbol_table_length());
        }
        let table = GnuHashTable::<Header>::parse(LE, self.tagged_memory(elf::DT_GNU_HASH)).ok()?;
        Some(table.symbol_table_length(LE).unwrap_or(table.symbol_base()))
    }

    /// The table that relocations and other files refer to.
    pub(super) fn linker_symbols(&self) -> SymbolTable<'a> {
        match self.is_relocatable() {
            true => self.symtab,
            false => self.dynsym,
        }
    }

    /// For a relocatable file, whose symbols count from the start of their section.
    pub(super) fn has_function_past_its_section(&self) -> bool {
        (self.symtab.entries.iter().enumerate()).any(|(index, entry)| {
            let section = (self.symtab.section(index)).and_then(|at| self.sections.get(at));
            entry.st_type() == elf::STT_FUNC
                && entry.st_size(LE) > 0
                && section.is_some_and(|section| entry.st_value(LE) >= section.header.sh_size(LE))
        })
    }

    /// None unless the symbol is defined in a section of this file.
    fn address(&self, table: SymbolTable, index: usize) -> Option<u64> {
        let section = table.section(index)?;
        let value = table.entries[index].st_value(LE);
        match self.is_relocatable() {
            true => Some(self.sections.get(section)?.address.wrapping_add(value)),
            false => Some(value),
        }
    }

    pub(super) fn binding(&self, index: usize) -> Binding<'a> {
        let table = self.linker_symbols();
        Binding::new(table.name(index), self.address(table, index))
    }

    /// The symbols that name a place in memory.
    pub(super) fn defined(&self, table: SymbolTable<'a>) -> impl Iterator<Item = Symbol<'a>> {
        (table.entries.iter().enumerate()).filter_map(move |(index, entry)| {
            let role = match entry.st_type() {
                elf::STT_FUNC => Role::Function,
                elf::STT_GNU_IFUNC => Role::Resolver,
                elf::STT_OBJECT => Role::Data,
                elf::STT_NOTYPE => Role::Label,
                _ => return None,
            };
            let (name, address) = (table.name(index), self.address(table, index)?);
            let global = entry.st_bind() != elf::STB_LOCAL;
            Some(Symbol::new(name, address, entry.st_size(LE), role, global))
        })
    }

    pub(super) fn all_symbols(&self, debug: &'a DebugFile) -> Result<Vec<Symbol<'a>>> {
        let second = match (debug.get(), self.section(".gnu_debugdata")) {
            // The addresses made up for a relocatable file's sections would not agree.
            _ if self.is_relocatable() => None,
            (Some(file), _) => Some(Elf::parse(file)?),
            (None, Some(packed)) => {
                let unpacked = unpack(packed.bytes)?;
                let file = Elf::parse(debug.get_or_init(|| Contents::Copied(unpacked)));
                Some(file.map_err(|_| damaged("its MiniDebugInfo is invalid"))?)
            }
            (None, None) => None,
        };
        let stripped = second.iter().flat_map(|file| file.defined(file.symtab));
        let symbols = self.defined(self.symtab).chain(stripped);
        Ok(symbols.chain(self.defined(self.dynsym)).collect())
    }
}

/// MiniDebugInfo is an ELF file that holds a symbol table, compressed with xz.
fn unpack(packed: &[u8]) -> Result<Vec<u8>> {
    const LIMIT: u32 = 128 << 20;
    let mut file = Vec::new();
    let reader = XzReader::new_mem_limit(packed, false, LIMIT >> 10);
    let size = (reader.take(u64::from(LIMIT) + 1).read_to_end(&mut file))
        .map_err(|error| damaged(format!("its MiniDebugInfo does not unpack: {error}")))?;
    let damage = "its MiniDebugInfo unpacks to more than the limit of 128 MiB";
    sound_if(size <= LIMIT as usize, damage).map(|()| file)
}
