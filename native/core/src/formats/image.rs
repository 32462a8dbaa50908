//! A file's code and what the file declares about it, in terms that no format owns.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};

use object::pod;
use rustc_hash::FxHashMap;

use crate::error::{Result, sound_if};
use crate::names::Name;

/// A position in the file. Plain `u64`s in this crate are addresses.
#[derive(Clone, Copy, Debug)]
pub struct FileOffset(pub u64);

/// A range of addresses.
pub(crate) type Extent = Range<u64>;

/// Refuses what ends so high that sums of addresses and sizes could overflow.
pub(super) fn checked_extent(start: u64, size: u64) -> Result<Extent> {
    let end = start.saturating_add(size);
    let is_in_range = end < u64::MAX - (1 << 40);
    sound_if(is_in_range, "it has an address that is out of range").map(|()| start..end)
}

/// As many whole entries as the bytes hold.
pub(super) fn array<T: pod::Pod>(bytes: &[u8]) -> &[T] {
    pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(entries, _)| entries)
}

#[derive(Default)]
pub(crate) struct Image<'a> {
    /// Sorted and disjoint.
    pub code: Vec<Region<'a>>,
    pub memory: Memory<'a>,
    /// Where the system starts running it.
    pub entries: Vec<u64>,
    /// In no order. `recover` takes them, to sort them.
    pub symbols: Vec<Symbol<'a>>,
    /// The code that each unwind entry covers, in no order. `recover` takes these too.
    pub unwind_ranges: Vec<Extent>,
    /// Sorted ranges that each start with a function or a table, and may end in padding or data.
    pub likely_functions: Vec<Extent>,
    /// The symbols that it needs from libraries.
    pub imports: Vec<Name<'a>>,
    /// What the dynamic linker binds, by the address of the slot that calls go through.
    pub slots: FxHashMap<u64, Binding<'a>>,
    /// The addresses that it takes up, if it cannot be loaded at any others.
    pub fixed_span: Option<RangeInclusive<u64>>,
    /// In a file that is yet to be linked, addresses from here on stand for undefined symbols.
    pub first_undefined: Option<u64>,
    pub may_be_go: bool,
    pub tables: Tables<'a>,
}

/// What a scan seldom needs. A format either lists it on loading, or reads it when asked.
#[derive(Default)]
pub(crate) struct Tables<'a> {
    pub(super) pointers: Vec<(u64, u64)>,
    pub(super) linkage: Linkage<'a>,
    pub(super) reader: Option<Box<dyn TableReader + 'a>>,
}

pub(super) trait TableReader: Send + Sync {
    fn pointers(&self) -> Box<dyn Iterator<Item = (u64, u64)> + '_>;
    fn linkage(&self) -> Linkage<'_>;
}

impl Tables<'_> {
    /// Each relocation that stores a pointer into this file: where, and the pointer.
    pub fn pointers(&self) -> impl Iterator<Item = (u64, u64)> {
        let read = self.reader.iter().flat_map(|reader| reader.pointers());
        self.pointers.iter().copied().chain(read)
    }

    pub fn linkage(&self) -> Linkage<'_> {
        let mut linkage = (self.reader.as_ref()).map_or(self.linkage.clone(), |r| r.linkage());
        linkage.data.sort_by_key(|section| section.extent.start);
        (linkage.data).dedup_by(|next, kept| next.extent.start < kept.extent.end);
        linkage
    }
}

/// An executable section, or a part of an executable segment that no section describes.
pub(crate) struct Region<'a> {
    pub address: u64,
    pub offset: FileOffset,
    /// With relocations applied, in a relocatable file.
    pub bytes: Cow<'a, [u8]>,
    /// As they are in the file.
    pub stored: &'a [u8],
    pub section: Option<Name<'a>>,
    /// Subtract this from an address before showing it: a `.o` counts from each section's start.
    pub bias: u64,
    /// No section calls it code, and the linker may have put all read-only data here too.
    pub may_hold_any_data: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Function,
    /// A function that picks the variant which its name stands for: an IFUNC.
    Resolver,
    Data,
    /// Assembly often gives no type. This can be a function, a place inside one, or a table.
    Label,
}

#[derive(Clone, Copy)]
pub(crate) struct Symbol<'a> {
    pub name: Name<'a>,
    pub address: u64,
    pub size: u64,
    pub role: Role,
    pub global: bool,
}

/// The symbol whose address the dynamic linker, or the linker, will put in a slot.
#[derive(Clone, Copy)]
pub(crate) struct Binding<'a> {
    /// Empty for an IFUNC of this file, which is known by its resolver's address alone.
    pub name: Name<'a>,
    /// Its definition in this file, if any.
    pub address: Option<u64>,
}

/// The ways into a file's code from outside it, and the pointers that its data holds.
///
/// Imports are the `Image::slots` with no address. Pointers to the file itself that need no symbol
/// are `Tables::pointers`.
#[derive(Clone, Default)]
pub(crate) struct Linkage<'a> {
    /// Where a program starts, or its `main`. None for a library.
    pub program_entry: Option<u64>,
    /// What the system calls whenever it loads or unloads the file: constructors, destructors,
    /// TLS callbacks and `DllMain`.
    pub initializers: Vec<u64>,
    /// The functions and data that other files can bind to, named as their imports name them.
    pub exports: Vec<Symbol<'a>>,
    /// The words of data, other than slots, that the loader fills with a symbol's address.
    pub bound_pointers: Vec<(u64, Binding<'a>)>,
    /// Variables of a library that a program keeps in its own data, by their address there.
    pub copied_variables: Vec<Symbol<'a>>,
    /// Each section of data, zero-filled ones included, sorted and disjoint.
    pub data: Vec<DataSection>,
}

#[derive(Clone)]
pub(crate) struct DataSection {
    pub extent: Extent,
    /// Whether the program can still change it once it is loaded.
    pub writable: bool,
}

/// The address and contents of each loaded segment.
#[derive(Clone, Default)]
pub(crate) struct Memory<'a>(pub(super) Vec<(u64, &'a [u8])>);

impl<'a> Image<'a> {
    /// Put the code in order, which all look-ups count on.
    pub(super) fn sort_code(&mut self, file_size: usize) -> Result<()> {
        let code = &mut self.code;
        code.retain(|region| !region.bytes.is_empty());
        code.sort_by_key(|region| region.address);
        // The margin lets addresses be rounded up and stepped past without overflow.
        let wraps = |r: &Region| r.address.checked_add(r.bytes.len() as u64 + 64).is_none();
        let overlaps = code.iter().any(wraps)
            || code.windows(2).any(|two| two[0].end() > two[1].address)
            || code.iter().map(|r| r.bytes.len()).sum::<usize>() > file_size;
        sound_if(!overlaps, "its sections overlap")
    }

    /// For PE and Mach-O, once their tables are listed: fills in what follows from those.
    pub(super) fn completed(mut self) -> Self {
        let is_go = |(_, bytes): &(u64, &[u8])| {
            (bytes.chunks(16).take(256)).any(|chunk| chunk.starts_with(b"\xff Go buildinf:"))
        };
        self.may_be_go = self.memory.0.iter().any(is_go);
        self.entries = self.tables.linkage.initializers.clone();
        self.entries.extend(self.tables.linkage.program_entry);
        self
    }

    pub(super) fn add_export(&mut self, name: &'a [u8], address: u64) {
        let role = match self.is_code(address) {
            true => Role::Function,
            false => Role::Data,
        };
        (self.tables.linkage.exports).push(Symbol::new(name, address, 0, role, true));
    }

    pub(super) fn add_data(&mut self, extent: Extent, writable: bool) {
        (self.tables.linkage.data).push(DataSection { extent, writable });
    }

    /// Whether addresses appear in code and data as plain numbers, with no relocation.
    pub fn is_position_dependent(&self) -> bool {
        self.fixed_span.is_some()
    }

    /// The words that may be pointers though no relocation says so, each after its address.
    pub fn plain_words(&self) -> impl Iterator<Item = (u64, u64)> {
        self.fixed_span.iter().flat_map(|_| self.memory.words())
    }

    pub fn is_fixed_address(&self, number: u64) -> bool {
        (self.fixed_span.as_ref()).is_some_and(|span| span.contains(&number))
    }

    /// From the start of the first code to the end of the last.
    pub fn code_hull(&self) -> Extent {
        self.code.first().map_or(0, |r| r.address)..self.code.last().map_or(0, Region::end)
    }

    pub fn is_undefined(&self, address: u64) -> bool {
        self.first_undefined.is_some_and(|first| address >= first)
    }

    pub fn region_at(&self, address: u64) -> Option<&Region<'a>> {
        let index = self.code.partition_point(|region| region.end() <= address);
        self.code.get(index).filter(|r| r.address <= address)
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.region_at(address).is_some()
    }

    pub fn may_hold_any_data(&self, address: u64) -> bool {
        self.region_at(address).is_some_and(|r| r.may_hold_any_data)
    }

    /// The code from `start` to `end`, or to the end of its region if that comes first.
    pub fn code_between(&self, start: u64, end: u64) -> &[u8] {
        self.region_at(start).map_or(&[], |region| {
            let end = end.clamp(start, region.end());
            &region.bytes[(start - region.address) as usize..(end - region.address) as usize]
        })
    }

    pub fn code_of(&self, extent: &Extent) -> &[u8] {
        self.code_between(extent.start, extent.end)
    }

    pub fn code_address(&self, FileOffset(offset): FileOffset) -> Option<u64> {
        self.code.iter().find_map(|region| {
            let inside = offset.checked_sub(region.offset.0)?;
            (inside < region.bytes.len() as u64).then(|| region.address + inside)
        })
    }
}

impl<'a> Region<'a> {
    /// `bytes` are a part of `file`.
    pub(super) fn new(file: &[u8], address: u64, bytes: &'a [u8], name: Option<&'a [u8]>) -> Self {
        Region {
            address,
            offset: FileOffset(bytes.as_ptr().addr().wrapping_sub(file.as_ptr().addr()) as u64),
            bytes: Cow::Borrowed(bytes),
            stored: bytes,
            section: name.map(Name::new),
            bias: 0,
            may_hold_any_data: false,
        }
    }

    pub fn offset_of(&self, address: u64) -> FileOffset {
        FileOffset(self.offset.0 + (address - self.address))
    }

    pub fn end(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }

    pub fn stored_between(&self, start: u64, end: u64) -> &'a [u8] {
        &self.stored[(start - self.address) as usize..(end - self.address) as usize]
    }
}

impl<'a> Symbol<'a> {
    pub fn new(name: &'a [u8], address: u64, size: u64, role: Role, global: bool) -> Self {
        Symbol {
            name: Name::new(name),
            address,
            size,
            role,
            global,
        }
    }

    pub fn is_function(&self) -> bool {
        matches!(self.role, Role::Function | Role::Resolver)
    }
}

impl<'a> Binding<'a> {
    pub(super) fn new(name: &'a [u8], address: Option<u64>) -> Self {
        let name = Name::new(name);
        Binding { name, address }
    }
}

impl<'a> Memory<'a> {
    pub(super) fn new(segments: Vec<(u64, &'a [u8])>, file: &[u8]) -> Result<Self> {
        // Each look-up of an address goes through them all, and a search through all their bytes.
        sound_if(segments.len() <= 256, "it has more than 256 segments")?;
        let size: usize = segments.iter().map(|(_, bytes)| bytes.len()).sum();
        sound_if(size <= 2 * file.len(), "its segments overlap").map(|()| Memory(segments))
    }

    /// Each aligned 64-bit word, with its address.
    pub fn words(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().flat_map(|&(address, bytes)| {
            let skip = (address.wrapping_neg() % 8) as usize;
            let words = bytes.get(skip..).unwrap_or_default().as_chunks().0;
            words.iter().enumerate().map(move |(index, &word)| {
                let at = address.wrapping_add((skip + 8 * index) as u64);
                (at, u64::from_le_bytes(word))
            })
        })
    }

    /// The bytes from an address to the end of its segment.
    pub fn bytes_from(&self, address: u64) -> Option<&'a [u8]> {
        self.0.iter().find_map(|&(start, bytes)| {
            let rest = bytes.get(address.checked_sub(start)? as usize..)?;
            (!rest.is_empty()).then_some(rest)
        })
    }

    pub fn words_from(&self, address: u64) -> impl Iterator<Item = u64> + use<'a> {
        let words = self.bytes_from(address).unwrap_or_default().as_chunks().0;
        words.iter().map(|&word| u64::from_le_bytes(word))
    }

    pub fn word_at(&self, address: u64) -> Option<u64> {
        self.words_from(address).next()
    }
}
