//! Runs a command under ptrace, so that it and all that it starts see another CPU.
//!
//! The command runs natively. When a file is mapped as code, the process's private copy gets an
//! `int3`, a *trap*, on each of the file's *checkpoints*: its `cpuid` and `xgetbv` instructions, and
//! those past baseline x86-64. The *shown* CPU is the one that the command is told it runs on.
//! Each module uses only those listed before it:
//!
//! - `procfs` and `tracee` read and steer a thread, and `filter` picks the system calls that stop it.
//! - `identity` answers `cpuid` and `xgetbv`.
//! - `findings` keeps what was seen, and `files` scans each file once.
//! - `stop` is all that is known when a thread has stopped.
//! - `signals` hides the side effects of tracing on the program's own signals.
//! - `probes` tells whether a program expects SIGILL, and `instructions` acts as the CPU would.
//! - `traps` handles code in files, and `generated` other code.
//! - `syscalls` handles system calls.
//! - `tracer` follows threads and processes, and passes each stop to one of those.

#![cfg(target_arch = "x86_64")]

mod files;
mod filter;
mod findings;
mod generated;
mod identity;
mod instructions;
mod probes;
mod procfs;
mod signals;
mod stop;
mod syscalls;
mod tracee;
mod tracer;
mod traps;

pub use tracer::Tracer;
