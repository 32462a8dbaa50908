//! Tells the code that runs only after a CPU check from the code that runs on any CPU.
//!
//! For each place it finds two sets of CPUs. Those that are *possible* are not kept out by a check
//! that was read. Those that are *sure* have a way there on which no unreadable answer decides
//! anything. Code is guarded if no CPU that lacks its feature is possible, and unguarded if one is
//! sure. Each module uses only those listed before it:
//!
//! - `cpus`, `value`, `branch`, `cells` and `interfaces` hold what is known on each CPU.
//! - `layout`, `index`, `nodes`, `conventions`, `dead_code` and `body` describe a file without
//!   running it.
//! - `state`, `usage`, `context`, `memory`, `operands`, `machine`, `effects`, `calls`, `worklist`
//!   and `walk` interpret one function, which is called *walking* it.
//! - `knowledge` and `follow` carry the answers from one function to the next.
//! - `obstacle`, `edges` and `summary` reduce a file to a graph of which CPUs take each call.
//! - `exchange` and `join` link the files, and `verdict` judges each use of a feature.

mod body;
mod branch;
mod calls;
mod cells;
mod context;
mod conventions;
mod cpus;
mod dead_code;
mod edges;
mod effects;
mod exchange;
mod follow;
mod index;
mod interfaces;
mod join;
mod knowledge;
mod layout;
mod machine;
#[cfg(all(test, target_arch = "x86_64", target_os = "linux"))]
mod machine_tests;
mod memory;
mod nodes;
mod obstacle;
mod operands;
mod state;
mod summary;
mod usage;
mod value;
mod verdict;
mod walk;
mod worklist;

pub(crate) use context::Exchange;
pub use cpus::Lineup;
pub use exchange::Links;
pub(crate) use summary::Summary;
pub(crate) use verdict::judge;
pub use verdict::{Judgment, Reach, Verdict};
