//! From perf's records to distinct stacks. A sample passes through these in turn:
//!
//! - `stream` reads perf.data in time order, and `sample` parses a sample's fields.
//! - `places` turns a process's addresses into places in a `module`, or in `live_code`.
//! - `unwind` finds the callers.
//! - `collector` keeps each distinct stack once, and `weights` allows for missed samples.

mod address;
mod block;
mod collector;
mod live_code;
mod module;
mod places;
mod sample;
mod stream;
mod unwind;
mod weights;

pub use address::{ImageAddress, Position, RuntimeAddress};
pub use block::Block;
pub use collector::{Collected, Collector, Columns, Stack, Thread};
pub use module::Module;
pub use places::{Code, File, Opener, Place};
pub use stream::{Event, Header, Source, Stream};
pub use unwind::Ending;
