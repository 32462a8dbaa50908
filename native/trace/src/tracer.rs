//! Follows a command's threads and processes, and passes each stop to the module that handles it.

use std::io;

use avxkit_core::cpu::Cpu;
use iced_x86::Mnemonic;
use libc::{SI_KERNEL, SIGILL, SIGSEGV, SIGTRAP};
use rustc_hash::FxHashMap;

use crate::findings::Findings;
use crate::identity::Identity;
use crate::procfs::Status;
use crate::stop::{Memory, Process, Run, Stop, Thread};
use crate::syscalls::ARCH_SET_CPUID;
use crate::tracee::{SYSCALL_STOP, Tracee};
use crate::{generated, signals, syscalls, traps, undecided};

/// With EXITKILL, the kernel kills all that is traced when the tracer ends, whatever ends it.
const OPTIONS: i32 = libc::PTRACE_O_EXITKILL
    | libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK;
const SEGV_ACCERR: i32 = 2;

pub struct Tracer {
    command: i32,
    threads: FxHashMap<i32, Thread>,
    processes: FxHashMap<i32, Process>,
    /// New threads that stopped before the one that made them did. They wait for that.
    early: Vec<i32>,
    run: Run,
}

impl Tracer {
    /// Attaches to a process that is yet to call `install_filter` and `exec`.
    pub fn attach(pid: i32, cpu: Cpu, cpuinfo: Vec<u8>, hashes_files: bool) -> io::Result<Self> {
        Tracee(pid).request(libc::PTRACE_SEIZE, OPTIONS)?;
        // SAFETY: it takes no memory, and asks for the usual state: that `cpuid` runs.
        let can_fault_cpuid =
            unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_SET_CPUID, 1) } == 0;
        let run = Run {
            identity: Identity::new(&cpu),
            cpu,
            cpuinfo,
            hashes_files,
            can_fault_cpuid,
            is_over: false,
            files: Default::default(),
            findings: Default::default(),
            seen_in_generated: Default::default(),
            events: Default::default(),
        };
        Ok(Tracer {
            command: pid,
            threads: [(
                pid,
                Thread {
                    pid,
                    ..Thread::default()
                },
            )]
            .into_iter()
            .collect(),
            processes: [(pid, Process::default())].into_iter().collect(),
            early: Vec::new(),
            run,
        })
    }

    /// Until the command has ended. What it leaves running loses its traps.
    pub fn follow(&mut self) -> io::Result<Findings> {
        while self.threads.contains_key(&self.command) {
            self.next()?;
        }
        self.run.is_over = true;
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            if let Some(mut stop) = self.stop(pid) {
                traps::disarm_all(stop.process);
                stop.unchecked("the rest of", "it was still running when the command ended");
            }
        }
        Ok(std::mem::take(&mut self.run.findings))
    }

    /// Until all that the command left running has ended. The filter cannot be taken off those
    /// processes, and with no tracer it would make their system calls fail.
    pub fn linger(&mut self) {
        while self.next().is_ok() {}
    }

    fn stop(&mut self, tid: i32) -> Option<Stop<'_>> {
        let thread = self.threads.get_mut(&tid)?;
        let process = self.processes.get_mut(&thread.pid)?;
        Some(Stop {
            tracee: Tracee(tid),
            thread,
            process,
            run: &mut self.run,
        })
    }

    fn next(&mut self) -> io::Result<()> {
        let (tid, status) = self.run.events.next()?;
        if !libc::WIFSTOPPED(status) {
            self.forget(tid);
            return Ok(());
        }
        let (event, signal) = (status >> 16, libc::WSTOPSIG(status));
        match (event, Tracee(tid)) {
            (
                libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK,
                parent,
            ) => {
                if let (Ok(child), Some(thread)) = (parent.other_id(), self.threads.get(&tid)) {
                    self.adopt(child, thread.pid, thread.mask);
                }
            }
            // A thread that calls `exec` takes the id of the main thread.
            (libc::PTRACE_EVENT_EXEC, tracee) => {
                self.threads.remove(&tracee.other_id().unwrap_or(tid));
                self.threads.insert(
                    tid,
                    Thread {
                        pid: tid,
                        ..Thread::default()
                    },
                );
            }
            _ => {}
        }
        match self.stop(tid) {
            Some(mut stop) => handle(&mut stop, event, signal),
            None => self.early.push(tid),
        }
        Ok(())
    }

    fn adopt(&mut self, tid: i32, parent: i32, mask: u64) {
        // One that was killed before its first stop has been reported already.
        if Status::of(tid).is_ok_and(|status| status.field("TracerPid") != "0") {
            let is_thread = Tracee(tid)
                .send(parent, 0)
                .map_or_else(|error| error.raw_os_error() != Some(libc::ESRCH), |()| true);
            if let Some(process) = self.processes.get(&parent).filter(|_| !is_thread) {
                let copy = Process {
                    memory: Memory::of(tid),
                    ..process.clone()
                };
                self.processes.insert(tid, copy);
            }
            let pid = if is_thread { parent } else { tid };
            self.threads.insert(
                tid,
                Thread {
                    pid,
                    mask,
                    ..Thread::default()
                },
            );
        }
        if self.early.contains(&tid) {
            self.early.retain(|&other| other != tid);
            if let Some(mut stop) = self.stop(tid) {
                handle(&mut stop, libc::PTRACE_EVENT_STOP, SIGTRAP);
            }
        }
    }

    fn forget(&mut self, tid: i32) {
        self.early.retain(|&other| other != tid);
        if let Some(thread) = self.threads.remove(&tid).filter(|thread| thread.pid == tid) {
            // A process that is killed as it forks never reports the child, which has a new parent.
            for child in self.early.clone() {
                let parent = Status::of(child)
                    .ok()
                    .and_then(|s| s.field("PPid").parse().ok());
                let is_process = Tracee(child).send(child, 0).is_ok();
                if is_process && !parent.is_some_and(|pid| self.threads.contains_key(&pid)) {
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
    // It was killed meanwhile. After an `exec` by another thread, its id is that thread's.
    if stop.run.events.has_one_for(stop.tracee.0) {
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

/// Returns the signal if it is the program's own, or else 0.
fn take_signal(stop: &mut Stop, signal: i32) -> io::Result<i32> {
    let info = stop.tracee.signal_info()?;
    let is_stepping = !stop.thread.granted.is_empty();
    let is_ours = match (signal, info.si_code) {
        // The second is the report of a step into a signal handler.
        (SIGTRAP, libc::TRAP_TRACE | SIGTRAP) if is_stepping => {
            generated::stepped(stop).map(|()| true)?
        }
        (SIGTRAP, libc::TRAP_HWBKPT) => undecided::hit(stop)?,
        (SIGTRAP, code) => traps::hit(stop, code == SI_KERNEL)?,
        // SAFETY: a fault comes with an address.
        (SIGSEGV, SEGV_ACCERR) => generated::fault(stop, unsafe { info.si_addr() } as u64)?,
        (SIGSEGV, SI_KERNEL) if stop.run.can_fault_cpuid => answer_faulting_cpuid(stop)?,
        (SIGILL, 1..) => {
            note_illegal(stop)?;
            false
        }
        _ => false,
    };
    if is_ours {
        return Ok(0);
    }
    // The instruction that it was to step over has not run.
    stop.thread.step = None;
    signals::pass_on(stop, signal).map(|()| signal)
}

fn answer_faulting_cpuid(stop: &mut Stop) -> io::Result<bool> {
    let mut registers = stop.tracee.registers()?;
    if !stop.process.memory.is_open() {
        // The instruction cannot be read, so let it try again with `cpuid` allowed.
        let is_first = stop.thread.retried.replace(registers.rip) != Some(registers.rip);
        return Ok(is_first
            && stop
                .call(libc::SYS_arch_prctl, [ARCH_SET_CPUID, 1, 0, 0])
                .is_ok());
    }
    let instruction = generated::instruction_at(stop, registers.rip);
    if instruction.mnemonic() != Mnemonic::Cpuid {
        return Ok(false);
    }
    generated::check(stop, &instruction, &mut registers)?;
    signals::restore(stop, SIGSEGV).map(|()| true)
}

/// Generated code that is no longer followed can still fault, if this machine lacks a feature too.
fn note_illegal(stop: &mut Stop) -> io::Result<()> {
    let mut registers = stop.tracee.registers()?;
    let mut mappings = stop.process.mappings.iter();
    if !mappings.any(|mapping| mapping.range.contains(&registers.rip)) {
        let instruction = generated::instruction_at(stop, registers.rip);
        generated::check(stop, &instruction, &mut registers)?;
    }
    Ok(())
}
