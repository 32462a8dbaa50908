//! The questions that the core answers. `binary` opens a file, and each other module adds some.

mod binary;
mod calls;
mod checkpoints;
mod dirty_upper;
mod function;
mod hot_code;
mod listing;
mod locate;
mod probes;
mod reach;
mod route;
mod scan;
mod source_lines;

pub use binary::Binary;
pub use calls::CallInstruction;
pub use checkpoints::{Checkpoint, Checkpoints, Effect};
pub use dirty_upper::{UpperHalves, dirty_before};
pub use function::{Function, Selector};
pub use hot_code::{NarrowLoop, Sibling};
pub use listing::{Line, Listing};
pub use locate::{ControlFlow, Location};
pub use reach::{Summaries, judge};
pub use route::{Goal, Route, route};
pub use scan::{Finding, Scan};
pub use source_lines::{SourceLine, SourceLines};
