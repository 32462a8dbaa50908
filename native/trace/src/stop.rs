//! All that is known when a thread has stopped: of the thread, its process and the whole run.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;
use std::{fs, io};

use avxkit_core::{Checkpoint, FeatureSet};
use iced_x86::Mnemonic;
use rustc_hash::FxHashMap;

use crate::files::{CodeFile, Files};
use crate::findings::{Findings, FunctionId};
use crate::identity::{ARCH_SET_CPUID, Identity};
use crate::procfs::{self, Memory, Status};
use crate::tracee::{Registers, SYSCALL_STOP, Tracee};

/// The command, run once as one CPU.
pub struct Run {
    pub cpu: Identity,
    /// The command has ended. What it left running gets no traps.
    pub is_over: bool,
    /// The features that each function has been seen to use.
    pub seen: FxHashMap<FunctionId, FeatureSet>,
    pub findings: Findings,
}

impl Run {
    /// Those of `features` that the function has not been seen to use yet.
    pub fn unseen(&self, function: FunctionId, features: FeatureSet) -> FeatureSet {
        let mut seen = self.seen.get(&function).copied().unwrap_or_default();
        seen.add(features)
    }
}

/// A part of a file that is mapped as code. It may since have been unmapped.
#[derive(Clone)]
pub struct Mapping {
    pub range: Range<u64>,
    /// Where the range starts in the file.
    pub offset: u64,
    pub file: Rc<CodeFile>,
}

impl Mapping {
    pub fn new(file: Rc<CodeFile>, offset: u64, range: Range<u64>) -> Self {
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
    /// It has a seccomp filter or PR_SET_MDWE of its own, which may refuse the calls that we inject.
    pub is_sandboxed: bool,
    /// It has started a thread since its last `exec`, or was forked from a process that had.
    pub is_threaded: bool,
    /// Generated code from which we took PROT_EXEC, with the protection that the program asked for.
    pub withheld: Vec<(Range<u64>, i32)>,
    /// The cost of following generated code since it last ran `cpuid`, in single steps.
    pub steps: usize,
    /// What the program has set for SIGTRAP and for SIGSEGV.
    pub actions: [Action; 2],
    /// It has set a SIGILL handler, and we have not yet seen that handler fail to recover.
    pub may_probe: bool,
    /// The address of a `syscall` instruction, where we send a thread to have it make a call.
    pub syscall_at: Option<u64>,
    /// The address of room for an `Action`, which the program does not use.
    pub scratch: u64,
}

impl Process {
    pub fn can_make_calls(&self) -> bool {
        self.syscall_at.is_some() && self.memory.is_open() && !self.is_sandboxed
    }

    /// The byte at `address` as the mapped file has it, and so without any trap.
    pub fn byte_in_file(&self, address: u64) -> Option<u8> {
        let byte = |m: &Mapping| m.file.bytes().get(m.offset_of(address)? as usize).copied();
        self.mappings.iter().rev().find_map(byte)
    }
}

/// What is left to do when a system call has succeeded. It is given the call's result.
type Finish = Box<dyn FnOnce(&mut Stop, u64) -> io::Result<()>>;

#[derive(Default)]
pub struct Thread {
    pub pid: i32,
    /// A call whose exit we wait for, with the registers as the program set them.
    pub pending: Option<(Registers, Finish)>,
    /// The signal mask as the program last set it.
    pub mask: u64,
    /// The pages of generated code that it is being stepped through, and their protection.
    pub granted: Vec<(u64, i32)>,
    /// The instruction that it is stepping over.
    pub step: Option<Mnemonic>,
    /// The addresses in its debug registers.
    pub breakpoints: Vec<u64>,
    /// We have sent it a SIGILL, which is yet to be delivered.
    pub awaits_sigill: bool,
    /// When the `epoll_wait` that an ignored signal has cut short is to end.
    pub deadline: Option<Instant>,
    /// The address of its last fault, if we ignored that and let the instruction run again.
    pub retried: Option<u64>,
}

pub struct Stop<'a> {
    pub tracee: Tracee,
    pub thread: &'a mut Thread,
    pub process: &'a mut Process,
    pub run: &'a mut Run,
    pub files: &'a mut Files,
}

impl Stop<'_> {
    pub fn proc(&self, entry: impl std::fmt::Display) -> PathBuf {
        procfs::path(self.tracee.0, entry)
    }

    pub fn status(&self) -> Status {
        Status::of(self.tracee.0)
    }

    pub fn has_other_threads(&self) -> bool {
        self.status().number("Threads") != 1
    }

    /// At the entry of `call`: has the thread stop at its exit too, and does `finish` there.
    pub fn at_exit<F>(&mut self, call: Registers, finish: F)
    where
        F: FnOnce(&mut Stop, u64) -> io::Result<()> + 'static,
    {
        self.thread.pending = Some((call, Box::new(finish)));
    }

    /// Has the thread make a system call. Returns the result, and any thread that the call has made.
    ///
    /// Registers and mask are put back, but a signal that the thread had stopped for is dropped.
    pub fn call(&self, number: i64, arguments: [u64; 4]) -> io::Result<(u64, Option<Tracee>)> {
        let (tracee, before) = (self.tracee, self.tracee.registers()?);
        let (mut call, mask) = (before, tracee.mask()?);
        call.rip = self.process.syscall_at.ok_or(io::ErrorKind::Unsupported)?;
        [call.rdi, call.rsi, call.rdx, call.r10] = arguments;
        (call.rax, call.orig_rax) = (number as u64, u64::MAX);
        tracee.set_mask(u64::MAX)?;
        tracee.set_registers(&call)?;
        // It stops once at the call's entry, and once at its exit.
        let child = tracee.run_until(libc::PTRACE_SYSCALL, SYSCALL_STOP, 2)?;
        let result = tracee.registers()?.rax as i64;
        tracee.set_registers(&before)?;
        tracee.set_mask(mask)?;
        match result {
            ..0 => Err(io::Error::from_raw_os_error(-result as i32)),
            _ => Ok((result as u64, child)),
        }
    }

    /// Where `cpuid` is not allowed, it raises SIGSEGV. Threads inherit this until `exec`.
    pub fn allow_cpuid(&self, is_allowed: bool) -> io::Result<()> {
        let arguments = [ARCH_SET_CPUID, is_allowed.into(), 0, 0];
        self.call(libc::SYS_arch_prctl, arguments).map(drop)
    }

    /// None unless the file can be scanned, and has code in the part that is mapped at `range`.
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
        let mapping = Mapping::new(file.clone(), offset, range.start..end);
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
