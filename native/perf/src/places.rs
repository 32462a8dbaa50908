//! Follows what each process has mapped, and numbers the distinct places that samples touch.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;

use avxkit_core::FileOffset;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::address::{Position, RuntimeAddress};
use crate::block::Block;
use crate::live_code::{LiveCode, PAGE};
use crate::module::Module;

/// perf gives the kernel's mappings to this process.
const KERNEL: i32 = -1;
/// Bytes on either side of a sampled address in which to look for the bounds of its block.
const BLOCK_REACH: usize = 1024;

/// A mapped file as the recording names it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct File {
    pub path: Vec<u8>,
    pub build_id: Vec<u8>,
    pub inode: u64,
    /// Set if perf read the mapping from /proc. It may then have identified another file.
    pub found_in: Option<i32>,
}

#[derive(Clone)]
pub enum Code {
    Module(Arc<Module>),
    /// A file that is not at hand.
    Missing,
    /// It was made at run time, or is the kernel's.
    InMemory,
}

pub type Opener<'a> = dyn FnMut(&File) -> io::Result<Code> + 'a;

pub struct Place {
    /// An index into the files. None where nothing is mapped.
    pub file: Option<u32>,
    pub position: Position,
    /// The process in which it was first seen.
    pub pid: i32,
    /// When JIT code was last sampled, or 0 if its bytes were not read. The first sample would not
    /// do, since it can be from before these bytes replaced others.
    pub time: u64,
    /// For sampled code in memory that could be read.
    pub block: Option<Block>,
}

#[derive(Clone, Copy)]
struct Mapping {
    end: RuntimeAddress,
    offset: FileOffset,
    file: u32,
}

impl Mapping {
    fn offset_after(self, bytes: u64) -> FileOffset {
        FileOffset(self.offset.0.wrapping_add(bytes))
    }
}

/// A place's file and position, and for code in memory its process and a hash of its bytes.
type Key = (Option<u32>, u64, i32, u64);

#[derive(Default)]
struct Process {
    mappings: BTreeMap<RuntimeAddress, Mapping>,
    /// The places of addresses in files, and in the kernel.
    known: FxHashMap<RuntimeAddress, u32>,
    memory: Option<Option<LiveCode>>,
    files_are_noted: bool,
}

pub(crate) struct Places<'a> {
    pub all: Vec<Place>,
    /// Each with whether a sampled process had it loaded.
    pub files: Vec<(File, bool)>,
    code: Vec<Option<Code>>,
    file_numbers: FxHashMap<File, u32>,
    numbers: FxHashMap<Key, u32>,
    processes: FxHashMap<i32, Process>,
    open: &'a mut Opener<'a>,
    /// The processes are running on this machine, so that their memory can be read.
    live: bool,
    /// Of the sample at hand.
    pid: i32,
    time: u64,
}

impl<'a> Places<'a> {
    pub fn new(open: &'a mut Opener<'a>, live: bool) -> Self {
        Places {
            all: Vec::new(),
            files: Vec::new(),
            code: Vec::new(),
            file_numbers: FxHashMap::default(),
            numbers: FxHashMap::default(),
            processes: FxHashMap::default(),
            open,
            live,
            pid: 0,
            time: 0,
        }
    }

    pub fn map(
        &mut self,
        pid: i32,
        start: RuntimeAddress,
        size: u64,
        offset: FileOffset,
        file: File,
    ) {
        let file = *self.file_numbers.entry(file).or_insert_with_key(|file| {
            self.files.push((file.clone(), false));
            self.code.push(None);
            self.files.len() as u32 - 1
        });
        let end = RuntimeAddress(start.0.saturating_add(size));
        let process = self.processes.entry(pid).or_default();
        while let Some((&old_start, &old)) = (process.mappings.range(..end).next_back())
            .filter(|(_, old)| old.end > start && size > 0)
        {
            process.mappings.remove(&old_start);
            if old.end > end {
                let offset = old.offset_after(end.0 - old_start.0);
                process.mappings.insert(end, Mapping { offset, ..old });
            }
            if old_start < start {
                process
                    .mappings
                    .insert(old_start, Mapping { end: start, ..old });
            }
            if !matches!(self.code[old.file as usize], None | Some(Code::InMemory)) {
                process.known.clear();
            }
        }
        process
            .mappings
            .insert(start, Mapping { end, offset, file });
        process.files_are_noted = false;
    }

    pub fn fork(&mut self, pid: i32, parent: i32) {
        let mappings = self.processes.get(&parent).map(|p| p.mappings.clone());
        let mappings = mappings.unwrap_or_default();
        self.processes.insert(
            pid,
            Process {
                mappings,
                ..Process::default()
            },
        );
    }

    pub fn forget(&mut self, pid: i32) {
        self.processes.remove(&pid);
    }

    /// Frees what can be worked out again. Its other threads may still run.
    pub fn exit(&mut self, pid: i32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            (process.known, process.memory) = Default::default();
        }
    }

    /// Later calls are about this process at this time.
    pub fn enter(&mut self, pid: i32, time: u64) {
        (self.pid, self.time) = (pid, time);
        let process = self.processes.entry(pid).or_default();
        if !std::mem::replace(&mut process.files_are_noted, true) {
            for mapping in process.mappings.values() {
                self.files[mapping.file as usize].1 = true;
            }
        }
    }

    #[inline]
    pub fn at(&mut self, address: RuntimeAddress) -> io::Result<u32> {
        let pid = self.owner(address);
        (self.known(pid, address)).map_or_else(|| self.find(pid, address), Ok)
    }

    /// None if the process has nothing mapped there.
    #[inline]
    pub fn mapped_at(&mut self, address: RuntimeAddress) -> io::Result<Option<u32>> {
        match self.known(self.pid, address) {
            None if self.is_mapped(address) => self.at(address).map(Some),
            known => Ok(known),
        }
    }

    #[inline]
    fn known(&self, pid: i32, address: RuntimeAddress) -> Option<u32> {
        self.processes.get(&pid)?.known.get(&address).copied()
    }

    fn find(&mut self, pid: i32, address: RuntimeAddress) -> io::Result<u32> {
        let process = self.processes.entry(pid).or_default();
        let mapping = mapping_at(process, address);
        let file = mapping.map(|(_, mapping)| mapping.file);
        let mut position = Position::InMemory(address);
        let mut key = (file, address.0, pid, 0);
        let mut lasts = pid == KERNEL;
        if let Some((start, Mapping { offset, file, .. })) = mapping.filter(|_| pid != KERNEL) {
            let code = match &mut self.code[file as usize] {
                Some(code) => code,
                unopened => unopened.insert((self.open)(&self.files[file as usize].0)?),
            };
            if let Code::InMemory = code {
                // A JIT compiler may put other code here, which is then another place.
                let mut bytes = [0; 256];
                let before = (address.0 % PAGE).min(bytes.len() as u64 / 2);
                self.read(RuntimeAddress(address.0 - before), &mut bytes);
                key.3 = FxBuildHasher.hash_one(bytes);
            } else {
                let offset = offset.0.wrapping_add(address.0 - start.0);
                position = Position::InFile(FileOffset(offset));
                (key, lasts) = ((Some(file), offset, 0, 0), true);
            }
        }
        let place = self.number(key, file, position, pid);
        if lasts {
            (self.processes.entry(pid).or_default().known).insert(address, place);
        } else if self.live {
            self.all[place as usize].time = self.time;
        }
        Ok(place)
    }

    /// The place of a frame in `perf script` text. Frames with different labels never share one.
    ///
    /// Older perfs print file offsets in call chains. So if the named file is not mapped at
    /// `address`, the place gets the file and the bare number, and the caller decides.
    pub fn at_printed(&mut self, address: RuntimeAddress, path: Option<&[u8]>, label: u32) -> u32 {
        let process = self.processes.entry(self.pid).or_default();
        let is_named = |found: &Mapping| Some(&self.files[found.file as usize].0.path[..]) == path;
        let here = mapping_at(process, address).filter(|(_, at)| path.is_none() || is_named(at));
        let (file, offset) = match here {
            Some((start, at)) => (Some(at.file), Some(at.offset_after(address.0 - start.0))),
            None => (
                process
                    .mappings
                    .values()
                    .find(|at| is_named(at))
                    .map(|at| at.file),
                None,
            ),
        };
        let key = (
            file,
            offset.map_or(u64::MAX, |offset| offset.0),
            0,
            label.into(),
        );
        let position = offset.map_or(Position::InMemory(address), Position::InFile);
        self.number(key, file, position, self.pid)
    }

    fn number(&mut self, key: Key, file: Option<u32>, position: Position, pid: i32) -> u32 {
        *self.numbers.entry(key).or_insert_with(|| {
            let (time, block) = (0, None);
            self.all.push(Place {
                file,
                position,
                pid,
                time,
                block,
            });
            self.all.len() as u32 - 1
        })
    }

    pub fn is_mapped(&self, address: RuntimeAddress) -> bool {
        let process = self.processes.get(&self.pid);
        process.is_some_and(|p| p.known.contains_key(&address) || mapping_at(p, address).is_some())
    }

    pub fn code_of(&self, place: u32) -> Code {
        let file = self.all[place as usize].file;
        (file.and_then(|file| self.code[file as usize].clone())).unwrap_or(Code::Missing)
    }

    /// Classes a sampled place that is in no file, while its code can still be read.
    pub fn read_block(&mut self, place: u32) {
        let Place {
            position,
            block,
            file,
            ..
        } = self.all[place as usize];
        if let (Position::InMemory(address), None, true) = (position, block, self.live)
            && (file.is_some() || address.is_in_kernel())
        {
            self.all[place as usize].block = self.code_around(place, address, Block::around);
        }
    }

    /// Gives `decode` the bytes on both sides of a place, and the place's index among them.
    pub fn code_around<T>(
        &mut self,
        place: u32,
        address: RuntimeAddress,
        decode: impl Fn(&[u8], usize) -> Option<T>,
    ) -> Option<T> {
        let position = self.all[place as usize].position;
        if let (Code::Module(module), Position::InFile(offset)) = (self.code_of(place), position) {
            let (bytes, at) = module.bytes_around(offset, BLOCK_REACH)?;
            return decode(bytes, at);
        }
        let mut bytes = [0; 2 * BLOCK_REACH];
        // The page before may not be readable.
        let reaches = [BLOCK_REACH, address.0 as usize % BLOCK_REACH];
        reaches.into_iter().find_map(|at| {
            let start = RuntimeAddress(address.0.wrapping_sub(at as u64));
            let count = self.read(start, &mut bytes);
            decode(&bytes[..count], at)
        })
    }

    /// Returns how many of the bytes could be read.
    pub fn read(&mut self, address: RuntimeAddress, bytes: &mut [u8]) -> usize {
        let pid = self.owner(address);
        let memory = self
            .processes
            .entry(pid)
            .or_default()
            .memory
            .get_or_insert_with(|| match pid {
                _ if !self.live => None,
                KERNEL => LiveCode::of_kernel(),
                _ => LiveCode::of_process(pid),
            });
        (memory.as_mut()).map_or(0, |memory| memory.read(address, self.time, bytes))
    }

    fn owner(&self, address: RuntimeAddress) -> i32 {
        if address.is_in_kernel() {
            KERNEL
        } else {
            self.pid
        }
    }
}

fn mapping_at(process: &Process, address: RuntimeAddress) -> Option<(RuntimeAddress, Mapping)> {
    let (&start, &mapping) = process.mappings.range(..=address).next_back()?;
    (address < mapping.end).then_some((start, mapping))
}
