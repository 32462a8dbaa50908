//! From perf's records to distinct stacks. A sample passes through these in turn:
//!
//! - `input` gives the bytes of perf.data, `header` its description and `stream` its records.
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
mod input;
mod live_code;
mod module;
mod places;
mod sample;
mod stream;
mod unwind;

pub use address::{ImageAddress, Position, RuntimeAddress};
pub use backtrace::backtrace;
pub use block::Block;
pub use bursts::{Link, News, Watcher};
pub use collector::printed::{PrintedFrame, PrintedSample, TextCollector};
pub use collector::{Collected, Collector, Stack, Thread};
pub use columns::Columns;
pub use family::Family;
pub use header::{Event, Header};
pub use input::Input;
pub use live_code::now;
pub use memmap2::{Mmap, MmapOptions};
pub use module::Module;
pub use places::{Code, File, Opener, Place};
pub use stream::Stream;
pub use unwind::Ending;
