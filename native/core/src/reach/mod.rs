//! Tells the code that runs only after a CPU check from the code that runs on any CPU.
//!
//! The functions that see the answer of a check are interpreted on a list of real CPUs at once
//! (`walk`, over `machine`, `state`, `cells` and `value`). `knowledge` carries the answers between
//! them, and a walk reads those from its `context`.
//! `summary` keeps of each file only which CPUs take each call. `join` links the summaries, and
//! `verdict` calls an instruction unguarded if a CPU that lacks it gets there.

mod branch;
mod cells;
mod context;
mod conventions;
mod cpus;
mod edges;
mod effects;
mod index;
mod join;
mod knowledge;
mod layout;
mod machine;
mod nodes;
mod state;
mod summary;
mod value;
mod verdict;
mod walk;

pub use join::Unit;
pub use summary::Summary;
pub use verdict::{Judgment, Reach, Verdict, judge};
