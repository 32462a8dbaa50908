//! Where control goes: within a function, and through its calls.

mod callee;
mod graph;
mod jump_table;
mod loops;
mod pointer_use;

pub(crate) use callee::never_returns;
pub(crate) use graph::{Graph, falls_through, is_jump};
pub(crate) use pointer_use::{PointerUse, pointer_use};
