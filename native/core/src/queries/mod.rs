//! The questions that the core answers. `binary` opens a file, and each other module adds some.

mod binary;
mod burst_sites;
mod calls;
mod checkpoints;
mod hot_code;
mod listing;
mod locate;
mod probes;
mod reach;
mod scan;

pub use binary::Binary;
pub use calls::{CallInstruction, Goal, Route, route};
pub use checkpoints::{Checkpoint, Checkpoints, Effect};
pub use hot_code::{NarrowLoop, UpperHalves, dirty_before};
pub use listing::{Line, Listing};
pub use locate::{BlockRow, Location, block_row, has_license};
pub use reach::{Summaries, judge};
pub use scan::Scan;
