//! Finds out how often a thread runs code that can lower a license, without changing that code.
//!
//! A *trial* sets up to four execute breakpoints in one thread, at a moment that has nothing to do
//! with what the thread is doing, and notes the thread's CPU time until each is first hit. The
//! kernel turns a breakpoint off at its first hit, so a trial is cheap however hot the code is.
//!
//! - `sites` finds the instructions of a function that are worth a breakpoint.
//! - `events` opens the kernel's events, and `trial` runs one trial with them.
//! - `choice` picks the four addresses of each trial, and `pace` says how often they run.
//! - `watcher` starts and ends the trials, on a thread of its own, which sleeps in `rings`.

mod choice;
mod events;
mod pace;
mod rings;
mod sites;
mod trial;
mod watcher;

pub(crate) use events::HIT_LAYOUT;
pub(crate) use sites::{SampledBlock, sites};
pub use watcher::{Link, News, Watched, Watcher};
