//! What PE and Mach-O files share: tables that are read whole on loading, and checked code ranges.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::image::{
    Binding, DataSection, Extent, FileOffset, Image, Linkage, Memory, Region, Role, Symbol, Tables,
};
use crate::error::{Result, damaged};
use crate::names::Name;

/// Far above any real address, and low enough that sums of addresses and sizes cannot overflow.
const ADDRESS_LIMIT: u64 = u64::MAX - (1 << 40);

#[derive(Default)]
pub(super) struct Listed<'a> {
    pub code: Vec<Region<'a>>,
    pub memory: Vec<(u64, &'a [u8])>,
    pub symbols: Vec<Symbol<'a>>,
    pub slots: FxHashMap<u64, Binding<'a>>,
    pub unwind_ranges: Vec<Extent>,
    pub likely_functions: Vec<Extent>,
    pub pointers: Vec<(u64, u64)>,
    pub bound_pointers: Vec<(u64, Binding<'a>)>,
    pub imports: Vec<Name<'a>>,
    pub exports: Vec<Symbol<'a>>,
    pub program_entry: Option<u64>,
    pub initializers: Vec<u64>,
    /// Each section of data, and whether it is writable.
    pub data: Vec<(Extent, bool)>,
}

pub(super) fn checked_address(address: u64, size: u64) -> Result<u64> {
    let is_sound = address
        .checked_add(size)
        .is_some_and(|end| end < ADDRESS_LIMIT);
    (is_sound.then_some(address)).ok_or_else(|| damaged("it has an address that is out of range"))
}

/// `bytes` are a part of `file`.
pub(super) fn region<'a>(file: &[u8], address: u64, bytes: &'a [u8], name: &'a [u8]) -> Region<'a> {
    Region {
        address,
        offset: FileOffset(bytes.as_ptr().addr().wrapping_sub(file.as_ptr().addr()) as u64),
        bytes: Cow::Borrowed(bytes),
        stored: bytes,
        section: Some(Name::at(name, 0)),
        bias: 0,
        may_hold_any_data: false,
    }
}

pub(super) fn symbol(name: &[u8], address: u64, role: Role, global: bool) -> Symbol<'_> {
    let name = Name::at(name, 0);
    Symbol {
        name,
        address,
        size: 0,
        role,
        global,
    }
}

impl<'a> Listed<'a> {
    pub fn is_code(&self, address: u64) -> bool {
        let after = self.code.partition_point(|region| region.end() <= address);
        self.code.get(after).is_some_and(|r| r.address <= address)
    }

    /// Put the code in order, which `is_code` and `into_image` count on.
    pub fn sort_code(&mut self, file_size: usize) -> Result<()> {
        self.code.retain(|region| !region.bytes.is_empty());
        self.code.sort_by_key(|region| region.address);
        let overlaps = self
            .code
            .windows(2)
            .any(|two| two[0].end() > two[1].address);
        let code: usize = self.code.iter().map(|region| region.bytes.len()).sum();
        let memory: usize = self.memory.iter().map(|(_, bytes)| bytes.len()).sum();
        match overlaps || code.max(memory) > file_size {
            true => Err(damaged("its sections overlap")),
            false => Ok(()),
        }
    }

    pub fn into_image(mut self) -> Image<'a> {
        self.data.sort_by_key(|(extent, _)| extent.start);
        self.data.dedup_by(|next, kept| next.0.start < kept.0.end);
        let is_go = |(_, bytes): &(u64, &[u8])| {
            let mut aligned = bytes.chunks(16).take(256);
            aligned.any(|chunk| chunk.starts_with(b"\xff Go buildinf:"))
        };
        Image {
            may_be_go: self.memory.iter().any(is_go),
            code: std::mem::take(&mut self.code),
            memory: Memory(std::mem::take(&mut self.memory)),
            entries: self
                .initializers
                .iter()
                .copied()
                .chain(self.program_entry)
                .collect(),
            symbols: std::mem::take(&mut self.symbols),
            slots: std::mem::take(&mut self.slots),
            fixed_span: None,
            first_undefined: None,
            tables: Box::new(self),
        }
    }
}

impl Tables for Listed<'_> {
    fn unwind_ranges(&self) -> Vec<Extent> {
        self.unwind_ranges.clone()
    }

    fn likely_functions(&self) -> Vec<Extent> {
        self.likely_functions.clone()
    }

    fn pointers(&self) -> Box<dyn Iterator<Item = (u64, u64)> + '_> {
        Box::new(self.pointers.iter().copied())
    }

    fn imports(&self) -> Vec<Name<'_>> {
        self.imports.clone()
    }

    fn linkage(&self) -> Linkage<'_> {
        let data = self.data.iter().cloned();
        Linkage {
            program_entry: self.program_entry,
            initializers: self.initializers.clone(),
            exports: self.exports.clone(),
            bound_pointers: self.bound_pointers.clone(),
            data: (data.map(|(extent, writable)| DataSection { extent, writable })).collect(),
            ..Linkage::default()
        }
    }
}
