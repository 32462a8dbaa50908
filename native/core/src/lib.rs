//! Reads x86-64 machine code. Each stage uses only those listed before it:
//!
//! - `cpu` is the table of CPU models and their features.
//! - `formats` loads a file as an `Image`, and is the only stage that knows about file formats.
//! - `decode` says what an instruction needs of the CPU, and what it refers to.
//! - `recover` cuts the image into functions and tells their code from data, giving a `Program`.
//! - `function` names one function, and tallies its instructions.
//! - `flow` builds a function's control-flow graph, and finds where its calls lead.
//! - `lint` checks that graph against its rules.
//! - `hint` says what a nameless function probably is.
//! - `reach` tells the code that a CPU check guards from the code that runs on any CPU.
//! - `siblings` finds the wide functions that can run in place of another.
//! - `queries` answers the questions that a [`Binary`] can be asked.

pub mod cpu;
mod decode;
mod error;
mod flow;
mod formats;
mod function;
mod hint;
mod lint;
pub mod names;
mod queries;
mod reach;
mod recover;
mod siblings;

pub use decode::{FEATURES, FeatureSet, Width};
pub use decode::{is_heavy_operation, is_packed, license, operand, width};
pub use error::{Cause, Error, Result};
pub use formats::{Facts, FileOffset, Format, Kind, archive::thin_members, identify};
pub use formats::{SourceLine, SourceLines, supplementary_file};
pub use function::{Function, Selector};
pub use lint::Finding;
pub use queries::*;
pub use reach::{Judgment, Lineup, Links, Reach, Verdict};
pub use siblings::{Evidence, Sibling};
