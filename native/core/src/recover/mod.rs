//! Cuts an image into functions, and tells their instructions from data.
//!
//! `declared` takes the bounds that the file states. `trace` follows control flow through the rest
//! of the code, and `gaps` cuts that into functions. `program` runs them, and keeps the result.

mod declared;
mod gaps;
mod go_pclntab;
mod ifunc;
mod int3_bounds;
mod pointers;
mod program;
mod ranges;
mod symbols;
mod trace;

pub(crate) use pointers::Pointers;
pub(crate) use program::Program;
pub(crate) use ranges::{between, holder};
pub(crate) use trace::Hole;
