//! All that is known when a thread has stopped: of the thread, its process and the whole run.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use avxkit_core::FeatureSet;
use avxkit_core::cpu::Cpu;
use iced_x86::Mnemonic;

use crate::files::{CodeFile, Files};
use crate::findings::Findings;
use crate::identity::Identity;
use crate::procfs;
use crate::tracee::{Events, Registers, Tracee};

pub(crate) struct Run {
    /// As it was asked for, with the features that this machine cannot give.
    pub cpu: Cpu,
    pub identity: Identity,
    pub cpuinfo: Vec<u8>,
    pub hashes_files: bool,
    /// The kernel can make `cpuid` fault on this machine.
    pub can_fault_cpuid: bool,
    /// The command has ended. What it left running gets no traps.
    pub is_over: bool,
    pub files: Files,
    pub findings: Findings,
    /// The features that generated code has been seen to use.
    pub seen_in_generated: FeatureSet,
    pub events: Events,
}

/// A part of a file that is mapped as code. It may since have been unmapped.
#[derive(Clone)]
pub(crate) struct Mapping {
    pub range: Range<u64>,
    pub offset: u64,
    pub file: Rc<CodeFile>,
}

impl Mapping {
    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset + (self.range.end - self.range.start)
    }
}

/// The kernel's `struct sigaction`, whose first word is the handler.
pub(crate) type Action = [u8; 32];

#[derive(Clone, Default)]
pub(crate) struct Process {
    pub memory: Memory,
    /// Oldest first.
    pub mappings: Vec<Mapping>,
    /// Stretches that may be code or data, at whose start a hardware breakpoint waits.
    pub watched: Vec<Mapping>,
    /// It has limited its own system calls, so those that we have it make may fail.
    pub is_sandboxed: bool,
    /// Generated code that was mapped without the right to run, with the protection asked for.
    pub withheld: Vec<(Range<u64>, i32)>,
    /// The cost of following generated code since it last ran `cpuid`, in single steps.
    pub steps: usize,
    /// For SIGTRAP and SIGSEGV.
    pub actions: [Action; 2],
    /// The address of a `syscall` instruction.
    pub gadget: Option<u64>,
}

/// What is left to do when a system call returns.
pub(crate) enum Pending {
    Exec,
    /// Parts of files, for `mmap` with addresses that count from its result.
    Code(Vec<Mapping>),
    Withhold,
    /// `mremap` of withheld memory, with the protection that was asked for.
    Move(i32),
    /// An `epoll_wait` that was started again with what is left of its timeout.
    Wait,
    Serve(Vec<u8>),
    Action(Action),
}

#[derive(Default)]
pub(crate) struct Thread {
    pub pid: i32,
    /// With the registers as the program set them for the call.
    pub pending: Option<(Pending, Registers)>,
    /// The signal mask as the program last set it.
    pub mask: u64,
    /// While it steps through generated code: the pages that may run for it, and their protection.
    pub granted: Vec<(u64, i32)>,
    /// The instruction that it is stepping over.
    pub step: Option<Mnemonic>,
    pub breakpoints: Vec<u64>,
    /// When the `epoll_wait` that an ignored signal has cut short is to end.
    pub deadline: Option<Instant>,
    /// The address of the last fault that it was allowed to try again.
    pub retried: Option<u64>,
}

/// A process's memory. None where the kernel keeps us out, as after PR_SET_DUMPABLE.
#[derive(Clone, Default)]
pub(crate) struct Memory(Option<Rc<File>>);

impl Memory {
    pub fn of(tid: i32) -> Self {
        let file = File::options()
            .read(true)
            .write(true)
            .open(procfs::path(tid, "mem"));
        Memory(file.ok().map(Rc::new))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// As many of the bytes as are mapped.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let count = self
            .0
            .as_ref()
            .and_then(|file| file.read_at(&mut bytes, address).ok());
        bytes.truncate(count.unwrap_or(0));
        bytes
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(self.read(address, 8).try_into().ok()?))
    }

    /// Writing to a private mapping of a file changes only the process's copy of the page.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let file = self.0.as_ref().ok_or(io::ErrorKind::PermissionDenied)?;
        file.write_all_at(bytes, address)
    }
}

pub(crate) struct Stop<'a> {
    pub tracee: Tracee,
    pub thread: &'a mut Thread,
    pub process: &'a mut Process,
    pub run: &'a mut Run,
}

impl Stop<'_> {
    pub fn proc(&self, entry: impl std::fmt::Display) -> PathBuf {
        procfs::path(self.tracee.0, entry)
    }

    /// Has the thread make a system call.
    pub fn call(&mut self, number: i64, arguments: [u64; 4]) -> io::Result<()> {
        let gadget = self.process.gadget.ok_or(io::ErrorKind::Unsupported)?;
        (self.tracee).call(&mut self.run.events, gadget, number, arguments)
    }

    pub fn code_file(&mut self, readable: &Path, path: PathBuf) -> Option<Rc<CodeFile>> {
        let started = Instant::now();
        let file = self.run.files.get(readable, path)?;
        self.run.findings.add_object(&file, self.run.hashes_files);
        self.run.findings.setup += started.elapsed();
        Some(file)
    }

    /// Notes that something in this process could not be checked.
    pub fn unchecked(&mut self, what: &str, cause: &str) {
        let name = fs::read(procfs::path(self.thread.pid, "comm")).unwrap_or_default();
        let what = format!("{what} {}", String::from_utf8_lossy(&name).trim_end());
        let entry = self.run.findings.unchecked.entry((what, cause.into()));
        entry.or_insert(self.thread.pid);
    }
}
