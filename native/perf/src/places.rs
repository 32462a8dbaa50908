//! Follows what each process has mapped, and numbers the distinct places that samples touch.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;

use avxkit_core::{BlockRow, FileOffset, block_row};
use rangemap::RangeMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::code::{Code, KERNEL, Memory, PAGE};
use crate::module::{ImageAddress, Module};
use crate::sample::RuntimeAddress;
use crate::{cfi, way_out};

/// Numbers its keys in the order in which they came.
pub type Numbered<K, V = ()> = indexmap::IndexMap<K, V, FxBuildHasher>;

/// A mapped file as the recording names it: its path, its build id or its inode, and the process
/// in whose /proc perf found it. In that last case, perf may have identified another file.
pub type File = (OsString, Option<String>, Option<u64>, Option<i32>);

/// Gives a file's module if that is at hand, and says whether its code was made at run time.
pub type Opener = Box<dyn Fn(&File) -> io::Result<(Option<Arc<Module>>, bool)> + Send>;

#[derive(Default)]
pub struct FileState {
    /// A process that was sampled had it mapped.
    pub is_loaded: bool,
    pub module: Option<Arc<Module>>,
    is_jit: bool,
    is_opened: bool,
}

/// A place has either an offset or an address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Place {
    /// An index into the files. None where nothing is mapped.
    pub file: Option<usize>,
    pub offset: Option<u64>,
    /// For the code of a JIT compiler or of the kernel, and where nothing is mapped.
    pub address: Option<RuntimeAddress>,
    /// Whose address that is.
    pub pid: i32,
    /// Of JIT code's bytes. The compiler may put other code here, which is then another place.
    hash: u64,
}

/// What has been worked out about a place. The cells are the unwinder's.
#[derive(Default)]
pub struct PlaceState {
    /// Of JIT code's last sample, since its first can be from before these bytes replaced others.
    pub time: u64,
    /// Only for sampled code in memory.
    pub block: Option<BlockRow>,
    pub table: OnceCell<Option<cfi::Rule>>,
    /// From an instruction that was interrupted, and from the last byte of a call.
    pub way_out: [OnceCell<Option<way_out::Rule>>; 2],
    pub ends_call: OnceCell<bool>,
    pub has_frame_pointer: OnceCell<bool>,
}

#[derive(Default)]
struct Process {
    /// The file at each address, and what to add to the address to get its offset in that file.
    mappings: RangeMap<u64, (usize, u64)>,
    /// The places of addresses in files, and in the kernel.
    known: FxHashMap<RuntimeAddress, u32>,
    memory: OnceCell<Option<Memory>>,
    files_are_noted: bool,
}

#[derive(Default)]
pub struct Places {
    pub all: Numbered<Place, PlaceState>,
    pub files: Numbered<File, FileState>,
    pub open: Option<Opener>,
    /// What `open` has failed with, for the caller to take.
    pub failure: Option<io::Error>,
    /// The processes are running on this machine, so that their memory can be read.
    pub is_live: bool,
    processes: FxHashMap<i32, Process>,
    /// Of the sample at hand.
    pid: i32,
    time: u64,
}

impl Places {
    pub fn map(&mut self, pid: i32, [start, size, offset]: [u64; 3], file: File) {
        let (range, entry) = (start..start.saturating_add(size), self.files.entry(file));
        let number = entry.index();
        entry.or_default();
        if range.is_empty() {
            return;
        }
        let process = self.processes.entry(pid).or_default();
        let mut replaced = (process.mappings.overlapping(&range)).map(|(_, at)| &self.files[at.0]);
        if replaced.any(|file| file.is_opened && !file.is_jit) {
            process.known.clear();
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
                self.files[file].is_loaded = true;
            }
        }
    }

    /// The number of the place at an address.
    #[inline]
    pub fn at(&mut self, address: RuntimeAddress) -> u32 {
        let is_kernels = address.is_in_kernel();
        let pid = if is_kernels { KERNEL } else { self.pid };
        (self.known(pid, address)).unwrap_or_else(|| self.find(pid, address))
    }

    /// None if the process has nothing mapped there.
    #[inline]
    pub fn mapped_at(&mut self, address: RuntimeAddress) -> Option<u32> {
        (self.known(self.pid, address))
            .or_else(|| self.is_mapped(address).then(|| self.at(address)))
    }

    pub fn is_mapped(&self, address: RuntimeAddress) -> bool {
        (self.processes.get(&self.pid)).is_some_and(|own| own.mappings.contains_key(&address.0))
    }

    #[inline]
    fn known(&self, pid: i32, address: RuntimeAddress) -> Option<u32> {
        self.processes.get(&pid)?.known.get(&address).copied()
    }

    fn find(&mut self, pid: i32, address: RuntimeAddress) -> u32 {
        let mappings = &self.processes.entry(pid).or_default().mappings;
        let (mapping, mut place) = (mappings.get(&address.0).copied(), Place::default());
        (place.file, place.address, place.pid) = (mapping.map(|at| at.0), Some(address), pid);
        if let Some((file, shift)) = mapping.filter(|_| pid != KERNEL) {
            if !self.opened(file).is_jit {
                (place.address, place.pid) = (None, 0);
                place.offset = Some(address.0.wrapping_add(shift));
            } else if let Some(code) = self.memory(pid) {
                let start = address.0 - (address.0 % PAGE).min(128);
                place.hash = FxBuildHasher.hash_one(code.bytes(start, 256));
            }
        }
        let entry = self.all.entry(place);
        let (number, state) = (entry.index() as u32, entry.or_default());
        if pid == KERNEL || place.offset.is_some() {
            (self.processes.entry(pid).or_default().known).insert(address, number);
        } else if self.is_live {
            state.time = self.time;
        }
        number
    }

    fn opened(&mut self, file: usize) -> &FileState {
        if let (false, Some(open)) = (self.files[file].is_opened, &self.open) {
            let found = open(&self.files.keys()[file]).map_err(|error| self.failure = Some(error));
            let state = &mut self.files[file];
            (state.module, state.is_jit) = found.unwrap_or_default();
            state.is_opened = true;
        }
        &self.files[file]
    }

    pub fn place(&self, number: u32) -> Place {
        self.all.keys()[number as usize]
    }

    pub fn state(&self, number: u32) -> &PlaceState {
        &self.all[number as usize]
    }

    pub fn is_jit(&self, number: u32) -> bool {
        (self.place(number).file).is_some_and(|file| self.files[file].is_jit)
    }

    /// The module that holds a place, and the place's address in it.
    pub fn in_module(&self, number: u32) -> Option<(&Arc<Module>, ImageAddress)> {
        let place = self.place(number);
        let module = self.files[place.file?].module.as_ref()?;
        Some((module, module.address_of(FileOffset(place.offset?))?))
    }

    /// The code that holds a place, if it can be read, and the place's address in that code.
    pub fn code(&self, number: u32) -> Option<(Code<'_>, u64)> {
        if let Some((module, address)) = self.in_module(number) {
            return Some((Code::File(module), address.0));
        }
        let place = self.place(number);
        let is_code = place.file.is_some() || place.pid == KERNEL;
        let address = place.address.filter(|_| is_code)?.0;
        let code = self.memory(place.pid)?;
        (code.bytes(address, 1).len() == 1).then_some((code, address))
    }

    pub fn memory(&self, pid: i32) -> Option<Code<'_>> {
        let process = self.processes.get(&pid).filter(|_| self.is_live)?;
        let memory = process.memory.get_or_init(|| Memory::open(pid)).as_ref()?;
        // The kernel's code does not change, so a copy of any age will do.
        let time = if pid == KERNEL { 0 } else { self.time };
        Some(Code::Memory(memory, time))
    }

    /// Classes a sampled place that is in no file, while its code can still be read.
    pub fn read_block(&mut self, number: u32) {
        if self.place(number).address.is_some() && self.state(number).block.is_none() {
            let block = (self.code(number)).and_then(|(code, address)| code.block_at(address));
            self.all[number as usize].block = block.as_deref().map(block_row);
        }
    }
}
