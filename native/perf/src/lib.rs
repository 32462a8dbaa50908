//! From perf's records to distinct stacks. A sample passes through these in turn:
//!
//! - `stream` reads the records of perf.data, and `header` its description.
//! - `sample` parses a sample's fields.
//! - `places` turns a process's addresses into places in a `module`, or in `live_code`.
//! - `unwind` finds the callers.
//! - `collector` keeps each distinct stack once, and a row in `columns` for each sample.
//!
//! `bursts` takes samples of its own, which join perf's in the collector. `family` keeps the records
//! of other processes from it.

mod address;
mod backtrace;
mod block;
mod bursts;
mod collector;
mod columns;
mod family;
mod header;
mod live_code;
mod module;
mod places;
mod sample;
mod stream;
mod unwind;

pub use address::Position;
pub use backtrace::backtrace;
pub use block::Block;
pub use bursts::{Link, News, Watcher};
pub use collector::{Collector, Stack, Thread};
pub use family::Family;
pub use header::Header;
pub use live_code::now;
pub use memmap2::MmapOptions;
pub use module::Module;
pub use places::{Code, File};
pub use stream::{Input, read};
