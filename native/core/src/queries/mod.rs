//! The questions that the core answers. `binary` opens a file, and each other module adds some.

mod binary;
mod calls;
mod checkpoints;
mod control_flow;
mod dirty_upper;
mod function;
mod hints;
mod hot_code;
mod listing;
mod locate;
mod probes;
mod reach;
mod route;
mod scan;
mod selector;
mod source_lines;

pub use binary::Binary;
pub use calls::CallInstruction;
pub use checkpoints::{Checkpoint, Checkpoints, Effect};
pub use control_flow::ControlFlow;
pub use dirty_upper::{UpperHalves, dirty_before};
pub use function::Function;
pub use hot_code::{NarrowLoop, Sibling};
pub use listing::{Line, Listing};
pub use locate::Location;
pub use reach::{Summaries, judge};
pub use route::{Goal, Route, route};
pub use scan::{Finding, Scan};
pub use selector::Selector;
pub use source_lines::{SourceLine, SourceLines};
