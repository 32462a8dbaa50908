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
use crate::procfs::Status;
use crate::stop::{Memory, Process, Run, Stop, Thread};
use crate::syscalls::ARCH_SET_CPUID;
use crate::tracee::{Events, SYSCALL_STOP, Tracee};
use crate::{filter, generated, probes, signals, syscalls, traps, undecided};

/// With EXITKILL, the kernel kills all that is traced when the tracer ends, whatever ends it.
const OPTIONS: i32 = libc::PTRACE_O_EXITKILL
    | libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK;
const SEGV_ACCERR: i32 = 2;

/// avxprof/native.pyi documents its methods.
#[pyclass(unsendable, module = "avxprof.native")]
#[derive(Default)]
pub struct Tracer {
    threads: FxHashMap<i32, Thread>,
    processes: FxHashMap<i32, Process>,
    /// New threads whose first stop came before their parent reported them. They wait for that.
    early: Vec<i32>,
    runs: Vec<Run>,
    files: Files,
    events: Events,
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

    fn attach(
        &mut self,
        pid: i32,
        cpu: (String, String, u32, Vec<String>),
        cpuinfo: Vec<u8>,
    ) -> io::Result<()> {
        Tracee(pid).request(libc::PTRACE_SEIZE, OPTIONS)?;
        self.threads.insert(pid, Thread::new(pid, 0));
        self.processes.entry(pid).or_default().run = self.runs.len();
        let (name, vendor, signature, flags) = cpu;
        let cpu = Cpu::new(&name, Vendor::with_id(&vendor), signature, flags);
        // SAFETY: it takes no memory. It only lets our own `cpuid` run, as that does already.
        let refusal = unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_SET_CPUID, 1) };
        self.runs.push(Run {
            identity: Identity::new(&cpu),
            cpu,
            cpuinfo,
            can_fault_cpuid: refusal == 0,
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

    /// A seccomp filter cannot be removed, and with no tracer ours would make system calls fail.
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
            events: &mut self.events,
        })
    }

    /// Waits for any thread to stop or end, and handles that.
    fn next(&mut self) -> io::Result<()> {
        let (tid, status) = self.events.next()?;
        if !libc::WIFSTOPPED(status) {
            self.forget(tid);
            return Ok(());
        }
        let (event, signal) = (status >> 16, libc::WSTOPSIG(status));
        match event {
            libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK => {
                if let (Ok(child), Some(parent)) = (Tracee(tid).other_id(), self.threads.get(&tid))
                {
                    self.adopt(child, parent.pid, parent.mask);
                }
            }
            // A thread that calls `exec` takes the id of the main thread.
            libc::PTRACE_EVENT_EXEC => {
                self.threads.remove(&Tracee(tid).other_id().unwrap_or(tid));
                self.threads.insert(tid, Thread::new(tid, 0));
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
        // If it was killed before its first stop, we have seen its death already.
        if Status::of(tid).is_ok_and(|status| status.field("TracerPid") != "0") {
            let sent = Tracee(tid).send(parent, 0);
            let is_process = sent.is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH));
            if is_process && let Some(mut copy) = self.processes.get(&parent).cloned() {
                copy.memory = Memory::of(tid);
                self.processes.insert(tid, copy);
            }
            let pid = if is_process { tid } else { parent };
            self.threads.insert(tid, Thread::new(pid, mask));
        }
        let is_waiting = self.early.extract_if(.., |other| *other == tid).count() > 0;
        if is_waiting && let Some(mut stop) = self.stop(tid) {
            handle(&mut stop, libc::PTRACE_EVENT_STOP, SIGTRAP);
        }
    }

    fn forget(&mut self, tid: i32) {
        self.early.retain(|&other| other != tid);
        if let Some(thread) = self.threads.remove(&tid).filter(|thread| thread.pid == tid) {
            // A process that is killed during `fork` never reports its child. So adopt each
            // waiting process whose parent is now one that we do not trace.
            for child in self.early.clone() {
                let parent = Status::of(child).map(|status| status.field("PPid").parse());
                let has_parent = matches!(parent, Ok(Ok(pid)) if self.threads.contains_key(&pid));
                let is_process = Tracee(child).send(child, 0).is_ok();
                if is_process && !has_parent {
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
    if stop.events.has_one_for(stop.tracee.0) {
        return;
    }
    let handled = handled.and_then(|signal| undecided::update(stop).map(|()| signal));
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

/// Handles a signal. Returns it if the program is to get it, or 0 if the tracer caused it.
fn take_signal(stop: &mut Stop, signal: i32) -> io::Result<i32> {
    let info = stop.tracee.signal_info()?;
    let is_stepping = !stop.thread.granted.is_empty();
    let is_ours = match (signal, info.si_code) {
        // The code is SIGTRAP if the step has led into a signal handler.
        (SIGTRAP, libc::TRAP_TRACE | SIGTRAP) if is_stepping => {
            generated::stepped(stop).map(|()| true)?
        }
        (SIGTRAP, libc::TRAP_HWBKPT) => undecided::hit(stop)?,
        (SIGTRAP, code) => traps::hit(stop, code == SI_KERNEL)?,
        // SAFETY: a fault comes with an address.
        (SIGSEGV, SEGV_ACCERR) => generated::fault(stop, unsafe { info.si_addr() } as u64)?,
        (SIGSEGV, SI_KERNEL) if stop.run.can_fault_cpuid => answer_faulting_cpuid(stop)?,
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
    signals::pass_on(stop, signal).map(|()| signal)
}

/// Handles a SIGSEGV that may be from `cpuid`, which we made fault. Returns whether it is.
fn answer_faulting_cpuid(stop: &mut Stop) -> io::Result<bool> {
    let rip = stop.tracee.registers()?.rip;
    if !stop.process.memory.is_open() {
        // We cannot read the instruction, so let it try once more with `cpuid` allowed.
        let is_first = stop.thread.retried.replace(rip) != Some(rip);
        let allow = [ARCH_SET_CPUID, 1, 0, 0];
        return Ok(is_first && stop.call(libc::SYS_arch_prctl, allow).is_ok());
    }
    let instruction = generated::instruction_at(stop, rip);
    if instruction.mnemonic() != Mnemonic::Cpuid {
        return Ok(false);
    }
    generated::check(stop, &instruction)?;
    signals::restore(stop, SIGSEGV).map(|()| true)
}

/// Notes a real SIGILL in generated code that we do not step, where this machine lacks a feature
/// too. Returns true if trying the program's handler used up the signal, which then comes again.
fn note_illegal(stop: &mut Stop) -> io::Result<bool> {
    let (rip, might_probe) = (stop.tracee.registers()?.rip, stop.process.may_probe);
    if stop.process.byte_in_file(rip).is_none() {
        generated::check(stop, &generated::instruction_at(stop, rip))?;
    }
    Ok(stop.thread.awaits_sigill || might_probe != stop.process.may_probe)
}
