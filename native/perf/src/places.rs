//! Follows what each process has mapped, and numbers the distinct places that samples touch.

use std::ffi::OsString;
use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;

use avxkit_core::FileOffset;
use rangemap::RangeMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::address::{ImageAddress, Position, RuntimeAddress};
use crate::block::Block;
use crate::live_code::{LiveCode, PAGE};
use crate::module::Module;

/// Numbers its keys in the order in which they came.
pub type Numbered<K, V = ()> = indexmap::IndexMap<K, V, FxBuildHasher>;

/// perf gives the kernel's mappings to this process.
const KERNEL: i32 = -1;
/// Bytes on either side of a sampled address in which to look for the bounds of its block.
const BLOCK_REACH: usize = 1024;

/// A mapped file as the recording names it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct File {
    pub path: OsString,
    pub build_id: Vec<u8>,
    pub inode: u64,
    /// Set if perf read the mapping from /proc. It may then have identified another file.
    pub found_in: Option<i32>,
}

pub enum Code {
    Module(Arc<Module>),
    /// A file that is not at hand.
    Missing,
    /// It was made at run time.
    InMemory,
}

pub type Opener = Box<dyn FnMut(&File) -> io::Result<Code> + Send>;

/// What tells places apart: the file; the offset or else the address; the process, for code in
/// memory; and a hash of that code's bytes, or the label of a printed frame.
type Key = (Option<usize>, u64, i32, u64);

pub struct Place {
    /// An index into the files. None where nothing is mapped.
    pub file: Option<usize>,
    pub position: Position,
    /// When JIT code was last sampled, or 0 if its bytes were not read. The first sample would not
    /// do, since it can be from before these bytes replaced others.
    pub time: u64,
    /// For sampled code in memory that could be read.
    pub block: Option<Block>,
}

#[derive(Default)]
struct Process {
    /// The file at each address, and what to add to the address to get its offset in that file.
    mappings: RangeMap<u64, (usize, u64)>,
    /// The places of addresses in files, and in the kernel.
    known: FxHashMap<RuntimeAddress, u32>,
    memory: Option<Option<LiveCode>>,
    files_are_noted: bool,
}

#[derive(Default)]
pub struct Places {
    pub all: Numbered<Key, Place>,
    /// Each with whether a sampled process had it loaded, and with its code once that was needed.
    pub files: Numbered<File, (bool, Option<Code>)>,
    pub open: Option<Opener>,
    /// The processes are running on this machine, so that their memory can be read.
    pub live: bool,
    processes: FxHashMap<i32, Process>,
    /// Of the sample at hand.
    pid: i32,
    time: u64,
}

impl Places {
    pub fn map(&mut self, pid: i32, [start, size, offset]: [u64; 3], file: File) {
        let range = start..start.saturating_add(size);
        let entry = self.files.entry(file);
        let number = entry.index();
        entry.or_default();
        if range.is_empty() {
            return;
        }
        let process = self.processes.entry(pid).or_default();
        for (_, &(replaced, _)) in process.mappings.overlapping(&range) {
            if !matches!(self.files[replaced].1, None | Some(Code::InMemory)) {
                process.known.clear();
            }
        }
        (process.mappings).insert(range, (number, offset.wrapping_sub(start)));
        process.files_are_noted = false;
    }

    pub fn fork(&mut self, pid: i32, parent: i32) {
        self.forget(pid);
        let inherited = self.processes.entry(parent).or_default().mappings.clone();
        self.processes.entry(pid).or_default().mappings = inherited;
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
            for (_, &(file, _)) in process.mappings.iter() {
                self.files[file].0 = true;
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
        let mapping = self.mapping_at(pid, address);
        let mut key = (mapping.map(|(file, _)| file), address.0, pid, 0);
        let mut position = Position::InMemory(address);
        if let Some((file, offset)) = mapping.filter(|_| pid != KERNEL) {
            if let (Some((name, (_, code @ None))), Some(open)) =
                (self.files.get_index_mut(file), &mut self.open)
            {
                *code = Some(open(name)?);
            }
            if let Some(Code::InMemory) = self.files[file].1 {
                // A JIT compiler may put other code here, which is then another place.
                let mut bytes = [0; 256];
                let before = (address.0 % PAGE).min(bytes.len() as u64 / 2);
                self.read(RuntimeAddress(address.0 - before), &mut bytes);
                key.3 = FxBuildHasher.hash_one(bytes);
            } else {
                (key, position) = ((Some(file), offset.0, 0, 0), Position::InFile(offset));
            }
        }
        let place = self.number(key, position);
        if pid == KERNEL || matches!(position, Position::InFile(_)) {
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
    pub fn at_printed(&mut self, address: u64, path: Option<OsString>, label: u64) -> u32 {
        let address = RuntimeAddress(address);
        let is_named = |file| self.files.get_index(file).map(|(f, _)| &f.path) == path.as_ref();
        if let Some((file, offset)) = self.mapping_at(self.pid, address)
            && (path.is_none() || is_named(file))
        {
            return self.number((Some(file), offset.0, 0, label), Position::InFile(offset));
        }
        let mappings = self.processes.entry(self.pid).or_default().mappings.iter();
        let file = mappings.map(|(_, at)| at.0).find(|&file| is_named(file));
        self.number((file, u64::MAX, 0, label), Position::InMemory(address))
    }

    fn number(&mut self, key: Key, position: Position) -> u32 {
        let entry = self.all.entry(key);
        let number = entry.index() as u32;
        entry.or_insert(Place {
            file: key.0,
            position,
            time: 0,
            block: None,
        });
        number
    }

    fn mapping_at(&self, pid: i32, address: RuntimeAddress) -> Option<(usize, FileOffset)> {
        let &(file, shift) = self.processes.get(&pid)?.mappings.get(&address.0)?;
        Some((file, FileOffset(address.0.wrapping_add(shift))))
    }

    pub fn is_mapped(&self, address: RuntimeAddress) -> bool {
        self.mapping_at(self.pid, address).is_some()
    }

    /// The module that holds a place, and the place's address in it.
    pub fn in_module(&self, place: u32) -> Option<(Arc<Module>, ImageAddress)> {
        let place = &self.all[place as usize];
        match (&self.files[place.file?].1, place.position) {
            (Some(Code::Module(module)), Position::InFile(offset)) => {
                Some((module.clone(), module.address_of(offset)?))
            }
            _ => None,
        }
    }

    /// The address of a place in code that was made at run time.
    pub fn in_jit(&self, place: u32) -> Option<RuntimeAddress> {
        let place = &self.all[place as usize];
        match (&self.files[place.file?].1, place.position) {
            (Some(Code::InMemory), Position::InMemory(address)) => Some(address),
            _ => None,
        }
    }

    /// Classes a sampled place that is in no file, while its code can still be read.
    pub fn read_block(&mut self, place: u32) {
        let at = &self.all[place as usize];
        if let (Position::InMemory(address), None, true) = (at.position, at.block, self.live)
            && (at.file.is_some() || address.is_in_kernel())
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
        if let Some((module, address)) = self.in_module(place) {
            let (bytes, at) = module.bytes_around(address, BLOCK_REACH)?;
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
        let process = self.processes.entry(pid).or_default();
        let memory = process.memory.get_or_insert_with(|| match pid {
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
