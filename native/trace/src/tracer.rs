//! Follows a command's threads and processes, and passes each stop to the module that handles it.

use std::io;
use std::time::Instant;

use avxkit_core::cpu::{Cpu, Vendor};
use iced_x86::Mnemonic;
use libc::{SI_KERNEL, SIGILL, SIGSEGV, SIGTRAP};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::files::Files;
use crate::findings::Findings;
use crate::identity::Identity;
use crate::procfs::{Memory, Status};
use crate::stop::{Process, Run, Stop, Thread};
use crate::tracee::{SYSCALL_STOP, Tracee, next_event};
use crate::{filter, generated, probes, signals, syscalls, traps};

/// With EXITKILL, the kernel kills all that is traced when the tracer ends, whatever ends it.
const OPTIONS: i32 = libc::PTRACE_O_EXITKILL
    | libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK;
const SEGV_ACCERR: i32 = 2;

type CpuFields = (String, String, u32, Vec<String>);

/// avxprof/native.pyi documents its methods.
#[pyclass(unsendable, module = "avxprof.native")]
#[derive(Default)]
pub struct Tracer {
    threads: FxHashMap<i32, Thread>,
    processes: FxHashMap<i32, Process>,
    /// New threads that stopped before their parent reported them. They stay stopped until it does.
    early: Vec<i32>,
    runs: Vec<Run>,
    files: Files,
}

#[pymethods]
impl Tracer {
    #[new]
    fn new(wants_sha256: bool) -> Self {
        let mut tracer = Tracer::default();
        tracer.files.wants_sha256 = wants_sha256;
        tracer
    }

    #[staticmethod]
    fn install_filter() -> io::Result<()> {
        filter::install_filter()
    }

    fn attach(&mut self, pid: i32, cpu: CpuFields, cpuinfo: Vec<u8>) -> io::Result<()> {
        Tracee(pid).request(libc::PTRACE_SEIZE, OPTIONS)?;
        self.threads.entry(pid).or_default().pid = pid;
        self.processes.entry(pid).or_default().run = self.runs.len();
        let (name, vendor, signature, flags) = cpu;
        let cpu = Cpu::new(&name, Vendor::with_id(&vendor), signature, flags);
        self.runs.push(Run {
            cpu: Identity::new(cpu, cpuinfo),
            is_over: false,
            seen: FxHashMap::default(),
            findings: Findings::default(),
        });
        Ok(())
    }

    fn follow(&mut self, pid: i32) -> io::Result<Findings> {
        let (run, started) = (self.processes[&pid].run, Instant::now());
        while self.threads.contains_key(&pid) {
            self.next()?;
        }
        // The time for scans and traps has been subtracted already.
        self.runs[run].findings.seconds += started.elapsed().as_secs_f64();
        for left in self.processes.keys().copied().collect::<Vec<_>>() {
            if let Some(mut stop) = self.stop(left).filter(|stop| !stop.run.is_over) {
                traps::disarm_all(stop.process);
                stop.unchecked("the rest of", "it was still running when the command ended");
            }
        }
        self.runs[run].is_over = true;
        Ok(std::mem::take(&mut self.runs[run].findings))
    }

    /// Serves what is left running: our filter stays on it, and with no tracer its calls would fail.
    fn linger(&mut self) {
        while self.next().is_ok() {}
    }
}

impl Tracer {
    fn stop(&mut self, tid: i32) -> Option<Stop<'_>> {
        let thread = self.threads.get_mut(&tid)?;
        let process = self.processes.get_mut(&thread.pid)?;
        Some(Stop {
            tracee: Tracee(tid),
            run: &mut self.runs[process.run],
            thread,
            process,
            files: &mut self.files,
        })
    }

    /// Waits for any thread to stop or end, and handles that.
    fn next(&mut self) -> io::Result<()> {
        let (tid, status) = next_event(|_| true)?;
        if !libc::WIFSTOPPED(status) {
            self.forget(tid);
            return Ok(());
        }
        let (event, signal) = (status >> 16, libc::WSTOPSIG(status));
        match event {
            libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK => {
                if let (Ok(child), Some(old)) = (Tracee(tid).other_id(), self.threads.get(&tid)) {
                    self.adopt(child, old.pid, old.mask);
                }
            }
            // A thread that calls `exec` takes the id of the main thread.
            libc::PTRACE_EVENT_EXEC => {
                self.threads.remove(&Tracee(tid).other_id().unwrap_or(tid));
                self.threads.remove(&tid);
                self.threads.entry(tid).or_default().pid = tid;
            }
            _ => {}
        }
        match self.stop(tid) {
            Some(mut stop) => handle(&mut stop, event, signal),
            None => self.early.push(tid),
        }
        Ok(())
    }

    /// Starts to follow `tid`: a new thread of the process `parent`, or a new child of it.
    fn adopt(&mut self, tid: i32, parent: i32, mask: u64) {
        let status = Status::of(tid);
        // If it was killed before its first stop, we have seen its death already.
        if let (1.., Some(old)) = (status.number("TracerPid"), self.processes.get_mut(&parent)) {
            let thread = self.threads.entry(tid).or_default();
            (thread.pid, thread.mask) = (status.number("Tgid"), mask);
            if thread.pid == tid {
                let (memory, copy) = (Memory::of(tid), old.clone());
                self.processes.insert(tid, Process { memory, ..copy });
            } else {
                old.is_threaded = true;
            }
        }
        let is_waiting = self.early.extract_if(.., |other| *other == tid).count() > 0;
        if is_waiting && let Some(mut stop) = self.stop(tid) {
            handle(&mut stop, libc::PTRACE_EVENT_STOP, SIGTRAP);
        }
    }

    /// For a thread that has ended.
    fn forget(&mut self, tid: i32) {
        self.early.retain(|&other| other != tid);
        if let Some(thread) = self.threads.remove(&tid).filter(|thread| thread.pid == tid) {
            // A process that is killed during `fork` never reports its child. Such a child is in
            // `early`, and has been handed to a parent that we do not trace.
            for child in self.early.clone() {
                let status = Status::of(child);
                let has_parent = self.threads.contains_key(&status.number("PPid"));
                if status.number("Tgid") == child && !has_parent {
                    self.adopt(child, tid, thread.mask);
                }
            }
            self.processes.remove(&tid);
        }
    }
}

/// Handles a stop, and lets the thread go on.
fn handle(stop: &mut Stop, event: i32, signal: i32) {
    let handled = match event {
        libc::PTRACE_EVENT_STOP if signal != SIGTRAP => {
            // Job control has stopped it. It stays so until SIGCONT, when it reports again.
            let _ = stop.tracee.request(libc::PTRACE_LISTEN, 0);
            return;
        }
        libc::PTRACE_EVENT_EXEC => syscalls::exec(stop).map(|()| 0),
        libc::PTRACE_EVENT_SECCOMP => syscalls::enter(stop).map(|()| 0),
        0 if signal == SYSCALL_STOP => syscalls::exit(stop).map(|()| 0),
        0 => take_signal(stop, signal),
        _ => Ok(0),
    };
    // Do not resume it if it was killed meanwhile: a thread that called `exec` may have its id now.
    if stop.tracee.has_queued_event() {
        return;
    }
    let handled = handled.and_then(|signal| traps::update_breakpoints(stop).map(|()| signal));
    let signal = handled.unwrap_or_else(|error| {
        if stop.tracee.registers().is_ok() {
            stop.unchecked("a part of", &format!("tracing it failed: {error}"));
        }
        0
    });
    let request = match (&stop.thread.pending, stop.thread.granted.is_empty()) {
        (Some(_), _) => libc::PTRACE_SYSCALL,
        (None, false) => libc::PTRACE_SINGLESTEP,
        (None, true) => libc::PTRACE_CONT,
    };
    let _ = stop.tracee.request(request, signal);
}

/// Handles a signal. Returns the one to resume the thread with, or 0 for none.
fn take_signal(stop: &mut Stop, signal: i32) -> io::Result<i32> {
    let info = stop.tracee.signal_info()?;
    let is_stepping = !stop.thread.granted.is_empty();
    let is_ours = match (signal, info[1] as i32) {
        // A step that leads into a signal handler is reported with SIGTRAP as its code.
        (SIGTRAP, libc::TRAP_TRACE | SIGTRAP) if is_stepping => {
            generated::stepped(stop).map(|()| true)?
        }
        (SIGTRAP, libc::TRAP_HWBKPT) => traps::hit_breakpoint(stop)?,
        (SIGTRAP, code) => traps::hit(stop, code == SI_KERNEL)?,
        (SIGSEGV, SEGV_ACCERR) => generated::fault(stop, info[2])?,
        (SIGSEGV, SI_KERNEL) if stop.run.cpu.can_fault_cpuid => answer_faulting_cpuid(stop)?,
        (SIGILL, _) if std::mem::take(&mut stop.thread.awaits_sigill) => {
            probes::disguise(stop.tracee).map(|()| false)?
        }
        (SIGILL, 1..) => note_illegal(stop)?,
        _ => false,
    };
    if is_ours {
        return Ok(0);
    }
    // If it was being stepped, the signal came before that instruction ran.
    stop.thread.step = None;
    signals::pass_on(stop, signal, &info)
}

/// Handles a SIGSEGV that may be from `cpuid`, which we made fault. Returns whether it is.
fn answer_faulting_cpuid(stop: &mut Stop) -> io::Result<bool> {
    let rip = stop.tracee.registers()?.rip;
    if !stop.process.memory.is_open() {
        // We cannot read the instruction, so let it try once more with `cpuid` allowed.
        let is_first = stop.thread.retried.replace(rip) != Some(rip);
        return Ok(is_first && stop.allow_cpuid(true).is_ok());
    }
    let instruction = generated::instruction_at(stop, rip);
    if instruction.mnemonic() != Mnemonic::Cpuid {
        return Ok(false);
    }
    generated::check(stop, &instruction)?;
    signals::restore(stop, SIGSEGV).map(|()| true)
}

/// Handles a SIGILL from the real CPU. In generated code, which may have run unchecked, this is the
/// first that we hear of the instruction. Trying the program's handler drops the signal, so then this
/// returns true: the signal has been sent anew, or the instruction will raise it again.
fn note_illegal(stop: &mut Stop) -> io::Result<bool> {
    let (rip, might_probe) = (stop.tracee.registers()?.rip, stop.process.may_probe);
    if stop.process.byte_in_file(rip).is_none() {
        generated::check(stop, &generated::instruction_at(stop, rip))?;
    }
    Ok(stop.thread.awaits_sigill || might_probe != stop.process.may_probe)
}
