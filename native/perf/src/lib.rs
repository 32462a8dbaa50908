//! From perf's records to distinct stacks. A sample passes through these in turn:
//!
//! - `stream` reads perf.data in time order, and `sample` parses a sample's fields.
//! - `places` turns a process's addresses into places in a `module`, or in `live_code`.
//! - `unwind` finds the callers.
//! - `collector` keeps each distinct stack once, and `weights` allows for missed samples.
//!
//! `bursts` takes samples of its own, which join perf's in the collector.

mod address;
mod backtrace;
mod block;
mod bursts;
mod collector;
mod live_code;
mod module;
mod places;
mod sample;
mod stream;
mod unwind;
mod weights;

pub use address::{ImageAddress, Position, RuntimeAddress};
pub use backtrace::backtrace;
pub use block::Block;
pub use bursts::{Hits, Site, Target, Watched, Watcher};
pub use collector::{Collected, Collector, Columns, Stack, Thread};
pub use live_code::now;
pub use module::Module;
pub use places::{Code, File, Opener, Place};
pub use stream::{Event, Header, Source, Stream};
pub use unwind::Ending;
