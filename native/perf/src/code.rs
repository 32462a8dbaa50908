//! Reads machine code: from a file, from a running process or from the kernel.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use iced_x86::Instruction;
use nix::{sys::time::TimeValLike, time::ClockId};
use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache};
use rustc_hash::FxHashMap;

use crate::block::{LONGEST_INSTRUCTION, block_around, decoder};
use crate::module::{ImageAddress, Module};

pub(crate) const PAGE: u64 = 4096;
/// perf gives the kernel's mappings to this process.
pub(crate) const KERNEL: i32 = -1;
/// Bytes on either side of a sampled address in which to look for the bounds of its block.
const BLOCK_REACH: usize = 1024;

/// Nanoseconds on the monotonic clock, which `record` has perf use too.
pub fn now() -> u64 {
    let time = ClockId::CLOCK_MONOTONIC.now();
    time.map_or(0, |time| time.num_nanoseconds() as u64)
}

pub(crate) enum Code<'a> {
    /// It takes the file's own addresses.
    File(&'a Module),
    /// It takes runtime addresses, and reads again any page that it copied before this time.
    Memory(&'a Memory, u64),
}

impl Code<'_> {
    /// As many as can be read, up to `size`.
    pub fn bytes(&self, address: u64, size: usize) -> Cow<'_, [u8]> {
        match self {
            Code::File(module) => {
                let rest = module.bytes_from(ImageAddress(address)).unwrap_or_default();
                Cow::Borrowed(&rest[..size.min(rest.len())])
            }
            Code::Memory(memory, time) => Cow::Owned(memory.read(address, size, *time)),
        }
    }

    pub fn instruction(&self, address: u64) -> Option<Instruction> {
        let instruction = decoder(&self.bytes(address, LONGEST_INSTRUCTION), address).decode();
        (!instruction.is_invalid()).then_some(instruction)
    }

    /// The start of the function that holds an address. Only a file says where its functions are.
    pub fn function_at(&self, address: u64) -> Option<u64> {
        match self {
            Code::File(module) => Some(module.binary().ok()?.extent_at(address).ok()??.start),
            Code::Memory(..) => None,
        }
    }

    pub fn block_at(&self, address: u64) -> Option<Vec<Instruction>> {
        // What comes before the address may not be readable.
        let reaches = [BLOCK_REACH, address as usize % BLOCK_REACH, 0];
        reaches.into_iter().find_map(|at| {
            let bytes = self.bytes(address.wrapping_sub(at as u64), 2 * BLOCK_REACH);
            block_around(&bytes, at, address)
        })
    }
}

/// When a page was last tried, and its bytes if it could ever be read.
type Page = (u64, Option<Vec<u8>>);

/// Keeps the pages that it has read, for the last samples of a process that has since exited.
pub(crate) struct Memory {
    file: File,
    /// The address, size and file offset of each part.
    parts: Vec<(u64, u64, u64)>,
    pages: RefCell<FxHashMap<u64, Page>>,
}

impl Memory {
    pub fn open(pid: i32) -> Option<Self> {
        let (file, parts) = if pid == KERNEL {
            let core = ReadCache::new(File::open("/proc/kcore").ok()?);
            let header = FileHeader64::<LE>::parse(&core).ok()?;
            let parts = (header.program_headers(LE, &core).ok()?.iter())
                .filter(|part| part.p_type(LE) == PT_LOAD)
                .map(|part| (part.p_vaddr(LE), part.p_filesz(LE), part.p_offset(LE)))
                .collect();
            (core.into_inner(), parts)
        } else {
            // The first thread may have ended, and then has no memory.
            let threads = std::fs::read_dir(format!("/proc/{pid}/task")).ok()?;
            let mut folders = threads.flatten().map(|thread| thread.path());
            let living = folders.find(|folder| folder.join("exe").read_link().is_ok())?;
            (File::open(living.join("mem")).ok()?, vec![(0, 1 << 63, 0)])
        };
        let pages = RefCell::default();
        Some(Memory { file, parts, pages })
    }

    fn read(&self, start: u64, size: usize, time: u64) -> Vec<u8> {
        let (mut bytes, mut pages) = (Vec::new(), self.pages.borrow_mut());
        while bytes.len() < size {
            let address = start.wrapping_add(bytes.len() as u64);
            let (tried_at, page) = pages.entry(address / PAGE).or_default();
            if *tried_at <= time {
                *tried_at = now();
                *page = self.page(address - address % PAGE).or(page.take());
            }
            let Some(page) = page else { break };
            let rest = &page[(address % PAGE) as usize..];
            bytes.extend_from_slice(&rest[..rest.len().min(size - bytes.len())]);
        }
        bytes
    }

    fn page(&self, start: u64) -> Option<Vec<u8>> {
        let holds = |part: &&(u64, u64, u64)| start.wrapping_sub(part.0) < part.1;
        let (address, _, offset) = self.parts.iter().find(holds)?;
        let (mut bytes, offset) = (vec![0; PAGE as usize], offset + (start - address));
        self.file.read_exact_at(&mut bytes, offset).ok()?;
        Some(bytes)
    }
}
