//! Gives an ELF file as an `Image`.

use object::read::elf::ProgramHeader;

use super::relocations::Relocations;
use super::{Elf, LE, code, debug_symbols, eh_frame, link};
use crate::error::Result;
use crate::formats::contents::DebugFile;
use crate::formats::image::{Extent, Image, Linkage, Symbol, Tables};
use crate::names::Name;

impl<'a> Elf<'a> {
    pub fn load(self, debug: &'a DebugFile) -> Result<Image<'a>> {
        let code = code::regions(&self)?;
        let (symbols, slots) = rayon::join(
            || self.all_symbols(debug),
            || Relocations::new(&self)?.slots(),
        );
        let start = self.loads().map(|load| load.p_vaddr(LE)).min();
        let ends = (self.loads()).map(|load| load.p_vaddr(LE).saturating_add(load.p_memsz(LE)));
        let span = start.unwrap_or(0)..=ends.max().unwrap_or(0);
        Ok(Image {
            code,
            memory: self.memory.clone(),
            entries: vec![self.entry()],
            symbols: symbols?,
            slots: slots?,
            fixed_span: self.is_position_dependent().then_some(span),
            first_undefined: self.is_relocatable().then_some(link::stub_of(0)),
            may_be_go: !self.has_sections() || self.section(".go.buildinfo").is_some(),
            tables: Box::new(self),
        })
    }

    fn all_symbols(&self, debug: &'a DebugFile) -> Result<Vec<Symbol<'a>>> {
        let mut symbols: Vec<_> = self.symtab()?.defined().collect();
        symbols.extend(debug_symbols::read(self, debug)?);
        symbols.extend(self.dynsym()?.defined());
        Ok(symbols)
    }
}

/// `load` has read the same tables, and has reported any damage to them.
impl Tables for Elf<'_> {
    fn unwind_ranges(&self) -> Vec<Extent> {
        eh_frame::ranges(self)
    }

    fn pointers(&self) -> Box<dyn Iterator<Item = (u64, u64)> + '_> {
        Box::new((Relocations::new(self).into_iter()).flat_map(Relocations::pointers))
    }

    fn imports(&self) -> Vec<Name<'_>> {
        (self.dynsym()).map_or(Vec::new(), |table| table.undefined().collect())
    }

    fn linkage(&self) -> Linkage<'_> {
        self.read_linkage().unwrap_or_default()
    }
}
