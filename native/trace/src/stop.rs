//! All that is known when a thread has stopped: of the thread, its process and the whole run.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use avxkit_core::{Checkpoint, FeatureSet, cpu::Cpu};
use iced_x86::Mnemonic;
use rustc_hash::FxHashMap;

use crate::files::{CodeFile, Files};
use crate::findings::{Findings, FunctionId};
use crate::identity::Identity;
use crate::procfs::{self, Status};
use crate::tracee::{Events, Registers, Tracee};

/// The command, run once as one CPU.
pub struct Run {
    /// As it was asked for, with the features that this machine cannot give.
    pub cpu: Cpu,
    pub identity: Identity,
    /// The text that the command reads from /proc/cpuinfo.
    pub cpuinfo: Vec<u8>,
    /// The kernel can make `cpuid` fault on this machine.
    pub can_fault_cpuid: bool,
    /// The command has ended. What it left running gets no traps.
    pub is_over: bool,
    /// The features that each function has been seen to use. None stands for all generated code.
    pub seen: FxHashMap<Option<FunctionId>, FeatureSet>,
    pub findings: Findings,
}

impl Run {
    /// Those of `features` that the function has not been seen to use yet.
    pub fn unseen(&self, function: Option<FunctionId>, features: FeatureSet) -> FeatureSet {
        let mut seen = self.seen.get(&function).copied().unwrap_or_default();
        seen.add(features)
    }
}

/// A part of a file that is mapped as code. It may since have been unmapped.
#[derive(Clone)]
pub struct Mapping {
    pub range: Range<u64>,
    pub offset: u64,
    pub file: Rc<CodeFile>,
}

impl Mapping {
    pub fn new(file: &Rc<CodeFile>, offset: u64, range: Range<u64>) -> Self {
        let file = Rc::clone(file);
        Mapping {
            range,
            offset,
            file,
        }
    }

    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset + (self.range.end - self.range.start)
    }

    pub fn address_of(&self, offset: u64) -> u64 {
        self.range.start + (offset - self.offset)
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        (self.range.contains(&address)).then(|| self.offset + (address - self.range.start))
    }

    pub fn points(&self) -> &[Checkpoint] {
        self.file.points_in(self.offsets())
    }
}

/// The kernel's `struct sigaction`: the handler, flags, restorer and mask.
pub type Action = [u64; 4];

#[derive(Clone, Default)]
pub struct Process {
    /// The index of the run that it belongs to.
    pub run: usize,
    pub memory: Memory,
    /// Oldest first.
    pub mappings: Vec<Mapping>,
    /// Stretches that may be code or data, at whose start a hardware breakpoint waits.
    pub watched: Vec<Mapping>,
    /// It has a seccomp filter or PR_SET_MDWE of its own, so calls that we have it make may fail.
    pub is_sandboxed: bool,
    /// Generated code from which we took PROT_EXEC, with the protection that the program asked for.
    pub withheld: Vec<(Range<u64>, i32)>,
    /// The cost of following generated code since it last ran `cpuid`, in single steps.
    pub steps: usize,
    /// What the program has set for SIGTRAP and for SIGSEGV.
    pub actions: [Action; 2],
    /// It has set an action for SIGILL, which has not been seen to end in a crash.
    pub may_probe: bool,
    /// The address of a `syscall` instruction, with which we have its threads make calls.
    pub gadget: Option<u64>,
}

impl Process {
    /// The byte that the file which is mapped at `address` has there, whatever memory holds.
    pub fn byte_in_file(&self, address: u64) -> Option<u8> {
        let byte = |m: &Mapping| m.file.bytes().get(m.offset_of(address)? as usize).copied();
        self.mappings.iter().rev().find_map(byte)
    }
}

/// What is left to do when a system call returns.
pub enum Pending {
    /// Make `cpuid` fault in the new program.
    Exec,
    /// Set the traps of these. The call's result, an address for `mmap`, is added to their ranges.
    Code(Vec<Mapping>),
    /// Note the memory from which we took PROT_EXEC.
    Withhold,
    /// Note where `mremap` has moved such memory, which has this protection.
    Move(i32),
    /// Put back the timeout argument of an `epoll_wait` that we restarted with a shorter one.
    Wait,
    /// Write this text into the file that the call returned.
    Serve(Vec<u8>),
    /// Note the action that `rt_sigaction` has set.
    Action(Action),
}

#[derive(Default)]
pub struct Thread {
    pub pid: i32,
    /// With the registers as the program set them for the call.
    pub pending: Option<(Pending, Registers)>,
    /// The signal mask as the program last set it.
    pub mask: u64,
    /// While it steps through generated code: the pages that may run for it, and their protection.
    pub granted: Vec<(u64, i32)>,
    /// The instruction that it is stepping over.
    pub step: Option<Mnemonic>,
    /// The addresses in its debug registers.
    pub breakpoints: Vec<u64>,
    /// We have sent it a SIGILL, which is yet to be delivered.
    pub awaits_sigill: bool,
    /// When the `epoll_wait` that an ignored signal has cut short is to end.
    pub deadline: Option<Instant>,
    /// The address of the last fault that it was allowed to try again.
    pub retried: Option<u64>,
}

impl Thread {
    pub fn new(pid: i32, mask: u64) -> Self {
        Thread {
            pid,
            mask,
            ..Thread::default()
        }
    }
}

/// A process's memory. None where the kernel keeps us out, as after PR_SET_DUMPABLE.
#[derive(Clone, Default)]
pub struct Memory(Option<Rc<File>>);

impl Memory {
    pub fn of(tid: i32) -> Self {
        let path = procfs::path(tid, "mem");
        let file = File::options().read(true).write(true).open(path);
        Memory(file.ok().map(Rc::new))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// As many of the bytes as are mapped.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let count = (self.0.as_ref()).and_then(|file| file.read_at(&mut bytes, address).ok());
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

pub struct Stop<'a> {
    pub tracee: Tracee,
    pub thread: &'a mut Thread,
    pub process: &'a mut Process,
    pub run: &'a mut Run,
    pub files: &'a mut Files,
    pub events: &'a mut Events,
}

impl Stop<'_> {
    pub fn proc(&self, entry: impl std::fmt::Display) -> PathBuf {
        procfs::path(self.tracee.0, entry)
    }

    pub fn status(&self) -> io::Result<Status> {
        Status::of(self.tracee.0)
    }

    pub fn has_other_threads(&self) -> bool {
        !self.status().is_ok_and(|all| all.field("Threads") == "1")
    }

    /// Has the thread make a system call. See `Tracee::call`.
    pub fn call(&mut self, number: i64, arguments: [u64; 4]) -> io::Result<(u64, Option<Tracee>)> {
        let gadget = self.process.gadget.ok_or(io::ErrorKind::Unsupported)?;
        self.tracee.call(self.events, gadget, number, arguments)
    }

    /// None unless the core reads the file, and it has code in the part that is mapped at `range`.
    pub fn mapping(
        &mut self,
        readable: &Path,
        path: &Path,
        offset: u64,
        range: Range<u64>,
    ) -> Option<Mapping> {
        let (started, findings) = (Instant::now(), &mut self.run.findings);
        let file = self.files.get(readable, path)?;
        findings.objects.insert(file.number, file.object.clone());
        findings.seconds -= started.elapsed().as_secs_f64();
        let end = range.end.min(range.start + file.bytes().len() as u64);
        let mapping = Mapping::new(&file, offset, range.start..end);
        let overlaps = |code: &Range<u64>| code.start < mapping.offsets().end && offset < code.end;
        file.points.code.iter().any(overlaps).then_some(mapping)
    }

    /// Notes a gap in the checks. Reports print "Unchecked: WHAT PROCESS, because CAUSE."
    pub fn unchecked(&mut self, what: &str, cause: &str) {
        let name = fs::read(procfs::path(self.thread.pid, "comm")).unwrap_or_default();
        let what = format!("{what} {}", String::from_utf8_lossy(&name).trim_end());
        let entry = self.run.findings.unchecked.entry((what, cause.into()));
        entry.or_insert(self.thread.pid);
    }
}
