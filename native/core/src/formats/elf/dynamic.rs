//! The dynamic section, read through the program headers as ld.so reads it.

use object::elf::{self, Dyn64, DynamicTag};
use object::read::elf::{Dyn, ProgramHeader};
use object::{LittleEndian, pod};

use super::{Elf, LE};
use crate::error::{Result, damaged};
use crate::names::Name;

pub(super) struct Dynamic<'i, 'a> {
    file: &'i Elf<'a>,
    entries: &'a [Dyn64<LittleEndian>],
}

impl<'a> Elf<'a> {
    pub(super) fn dynamic(&self) -> Result<Dynamic<'_, 'a>> {
        let segment = self.segment(elf::PT_DYNAMIC);
        let bytes = match segment.filter(|_| !self.is_debug_file()) {
            Some(segment) => segment.data(LE, self.data),
            None => Ok(&[][..]),
        };
        let bytes = bytes.map_err(|()| damaged("its dynamic section is cut off"))?;
        let entries: &[Dyn64<LittleEndian>] = array(bytes);
        let end = entries.iter().position(|e| e.d_tag(LE) == elf::DT_NULL);
        if end == Some(0) && !self.has_sections() {
            return Err(damaged("its dynamic section is blank"));
        }
        Ok(Dynamic {
            file: self,
            entries: &entries[..end.unwrap_or(entries.len())],
        })
    }
}

impl<'a> Dynamic<'_, 'a> {
    fn values(&self, tag: DynamicTag) -> impl Iterator<Item = u64> {
        let tagged = self.entries.iter().filter(move |e| e.d_tag(LE) == tag);
        tagged.map(|entry| entry.d_val(LE))
    }

    pub fn value(&self, tag: DynamicTag) -> Option<u64> {
        self.values(tag).last()
    }

    /// The bytes from the address in a tag to the end of their segment.
    pub fn memory(&self, tag: DynamicTag) -> Option<&'a [u8]> {
        self.file.memory.bytes_from(self.value(tag)?)
    }

    /// The table that one tag points to and another gives the size of.
    pub fn table(&self, address: DynamicTag, size: DynamicTag) -> &'a [u8] {
        let table = || self.memory(address)?.get(..self.value(size)? as usize);
        table().unwrap_or_default()
    }

    pub fn strings(&self, tag: DynamicTag) -> Result<Vec<&'a [u8]>> {
        let table = self.memory(elf::DT_STRTAB).unwrap_or_default();
        let string = |(count, offset): (usize, u64)| match offset < table.len() as u64 {
            true if count < 4096 => Ok(Name::at(table, offset).bytes()),
            _ => Err(damaged("its dynamic section names strings that it lacks")),
        };
        self.values(tag).enumerate().map(string).collect()
    }
}

/// As many whole entries as the bytes hold.
pub(super) fn array<T: pod::Pod>(bytes: &[u8]) -> &[T] {
    pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(entries, _)| entries)
}
