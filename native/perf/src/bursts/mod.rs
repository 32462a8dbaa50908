//! Finds entries into code that can lower a license, with a thread's four execute breakpoints.

mod breakpoints;
mod sites;
mod traffic;
mod watcher;

pub(crate) use breakpoints::layout;
pub use sites::Site;
pub(crate) use sites::sites;
pub use watcher::{Hits, Target, Watched, Watcher};
