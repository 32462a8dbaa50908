//! From perf's records to distinct stacks. A sample passes through these in turn:
//!
//! - `reader` is called from Python, and has `stream` put the records of perf.data in time order.
//! - `sample` parses a sample's fields.
//! - `places` turns a process's addresses into places, whose `code` is in a `module` or in memory.
//! - `unwind` finds the callers, by the rules of `cfi` and `way_out`.
//! - `collector` keeps each distinct stack once, and a row in `columns` for each sample.
//!
//! `bursts` takes samples of its own, which join perf's in the collector. `queries` then tells
//! Python what is at each place.

mod backtrace;
mod block;
mod bursts;
mod cfi;
mod code;
mod collector;
mod columns;
mod module;
mod places;
mod queries;
mod reader;
mod sample;
mod stream;
mod unwind;
mod way_out;

pub use block::{LONGEST_INSTRUCTION, decoder};
pub use {backtrace::backtrace, bursts::BurstWatcher, code::now, module::Module};
pub use {queries::SharedModule, reader::read_perf_data};
