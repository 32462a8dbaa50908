//! An executable or shared library that ran.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use avxkit_core::{Binary, FileOffset, Function, Location, Result, Width};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSegment};

use crate::address::ImageAddress;
use crate::block::Block;
use crate::bursts::sites;
use crate::unwind::cfi;

const MOST_THREADS: usize = 4;

/// Unwinding by its tables needs no scan, so a large library does not hold up the samples.
pub struct Module {
    pub has_lines: bool,
    binary: Binary,
    scanned: OnceLock<()>,
    wide: OnceLock<Vec<Function>>,
    /// The address of each loaded segment, and where it lies in the file.
    segments: Vec<(u64, Range<u64>)>,
    eh_frame: Option<(u64, Range<u64>)>,
    unwind_index: OnceLock<cfi::Index>,
}

impl Module {
    pub fn open(path: &Path, debug_file: Option<&Path>) -> Result<Self> {
        let mut binary = Binary::open(path)?;
        if let Some(debug_file) = debug_file {
            binary = binary.with_debug_file(debug_file)?;
        }
        let (mut segments, mut eh_frame, mut has_lines) = (Vec::new(), None, false);
        if let Ok(elf) = ElfFile64::<LittleEndian>::parse(binary.bytes()) {
            let span = |(offset, size): (u64, u64)| offset..offset.saturating_add(size);
            segments.extend(elf.segments().map(|s| (s.address(), span(s.file_range()))));
            has_lines = elf.section_by_name(".debug_line").is_some();
            let section = elf.section_by_name(".eh_frame");
            eh_frame = section.and_then(|s| Some((s.address(), span(s.file_range()?))));
        }
        Ok(Module {
            has_lines,
            binary,
            scanned: OnceLock::new(),
            wide: OnceLock::new(),
            segments,
            eh_frame,
            unwind_index: OnceLock::new(),
        })
    }

    /// With its functions found.
    pub fn binary(&self) -> Result<&Binary> {
        if self.scanned.get().is_none() {
            in_parallel(|| self.scanned.get_or_init(|| drop(self.binary.extent_at(0))))?;
        }
        Ok(&self.binary)
    }

    pub fn wide_functions(&self) -> Result<&[Function]> {
        if let Some(known) = self.wide.get() {
            return Ok(known);
        }
        let found = self.ask(Binary::wide_functions)?;
        Ok(self.wide.get_or_init(|| found))
    }

    /// Where bursts can begin in the file, each with the address of its function.
    pub fn burst_sites(&self) -> Result<Vec<(FileOffset, u64)>> {
        let mut all = Vec::new();
        for function in (self.wide_functions()?.iter()).filter(|f| f.tally.license > 0) {
            let flow = self.binary.control_flow_at(function.address)?;
            let placed = |site| Some((self.offset_of(site)?, function.address));
            all.extend(flow.iter().flat_map(sites).filter_map(placed));
        }
        Ok(all)
    }

    /// For a question that the core answers on several threads.
    pub fn ask<T: Send>(&self, question: impl Send + FnOnce(&Binary) -> Result<T>) -> Result<T> {
        let binary = self.binary()?;
        in_parallel(|| question(binary))?
    }

    /// What is at each offset. Only a block that is wide has its instructions counted.
    pub fn locate(&self, offsets: &[FileOffset]) -> Result<Vec<Option<(Location, Block)>>> {
        let mut flows = rustc_hash::FxHashMap::default();
        let mut wide_block = |at: &Location| {
            let function = at.function.as_ref();
            let start = function
                .filter(|_| at.block_width != Width::Scalar)?
                .address;
            let find = || self.binary.control_flow_at(start).ok().flatten();
            let flow = flows.entry(start).or_insert_with(find).as_ref()?;
            let index = (flow.instructions).partition_point(|i| i.next_ip() <= at.address);
            let (block, _) = flow.blocks.iter().find(|(block, _)| block.end > index)?;
            Some(Block::of(&flow.instructions[block.clone()]))
        };
        let mut with_block = |at: Location| {
            let mut block = wide_block(&at).unwrap_or_default();
            block.is_packed = at.is_packed;
            (at, block)
        };
        let found = self.ask(|binary| binary.locate(offsets))?.into_iter();
        Ok(found.map(|at| at.map(&mut with_block)).collect())
    }

    pub(crate) fn address_of(&self, FileOffset(offset): FileOffset) -> Option<ImageAddress> {
        let (address, span) = self.segments.iter().find(|(_, s)| s.contains(&offset))?;
        Some(ImageAddress(address.wrapping_add(offset - span.start)))
    }

    pub(crate) fn offset_of(&self, ImageAddress(address): ImageAddress) -> Option<FileOffset> {
        self.segments.iter().find_map(|(start, span)| {
            let offset = address.checked_sub(*start)?.checked_add(span.start)?;
            span.contains(&offset).then_some(FileOffset(offset))
        })
    }

    /// Up to `reach` bytes on each side of an address, and its index among them.
    pub(crate) fn bytes_around(&self, at: ImageAddress, reach: usize) -> Option<(&[u8], usize)> {
        let offset = self.offset_of(at)?.0 as usize;
        let span = offset.saturating_sub(reach)..self.binary.bytes().len().min(offset + reach);
        Some((self.binary.bytes().get(span.clone())?, offset - span.start))
    }

    /// From an address to the end of the file.
    pub(crate) fn bytes_from(&self, address: ImageAddress) -> &[u8] {
        let offset = self
            .offset_of(address)
            .map_or(usize::MAX, |at| at.0 as usize);
        self.binary.bytes().get(offset..).unwrap_or_default()
    }

    pub(crate) fn function_extent(&self, address: ImageAddress) -> Option<Range<u64>> {
        self.binary().ok()?.extent_at(address.0).ok()?
    }

    pub(crate) fn unwind_rule(&self, address: ImageAddress) -> Option<cfi::Rule> {
        let (start, span) = self.eh_frame.clone()?;
        let bytes = self
            .binary
            .bytes()
            .get(span.start as usize..span.end as usize)?;
        let table = cfi::Table::new(ImageAddress(start), bytes);
        table.rule(self.unwind_index.get_or_init(|| table.index()), address)
    }
}

/// On threads that end with the work, because rayon's own would not survive a fork.
pub(crate) fn in_parallel<T: Send>(work: impl Send + FnOnce() -> T) -> io::Result<T> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.min(MOST_THREADS));
    Ok(pool.build().map_err(io::Error::other)?.install(work))
}
