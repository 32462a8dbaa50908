//! Finds out how often a thread runs code that can lower a license, without changing that code.
//!
//! A *place* is the address of an instruction that can lower a license. A *trial* sets hardware
//! breakpoints on up to four places in one thread, at a random moment, and notes the thread's CPU
//! time until each is first *hit*. The kernel turns a breakpoint off at its first hit, so a trial
//! is cheap however hot the code is. A trial's *weight* is the CPU time that it stands for.
//!
//! A *sweep* is a longer trial, with no weight. It finds out whether places run at all.
//!
//! - The core's `burst_sites` finds the places in a function, and `choice` picks those of each trial.
//! - `events` opens the kernel's events, and `trial` runs one trial with them.
//! - `pace` says how often trials run, and `alarms` says when a thread is due for one.
//! - `schedule` starts and ends the trials, on a thread that `watcher` owns.

mod alarms;
mod choice;
mod events;
mod pace;
mod schedule;
mod trial;
mod watcher;

pub(crate) use trial::breakpoint_event;
pub use watcher::BurstWatcher;

const MILLISECOND: u64 = 1_000_000;
