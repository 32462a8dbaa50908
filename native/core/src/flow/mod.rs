//! Where control goes: within a function, and through its calls.

mod callee;
mod graph;
mod jump_table;
mod loops;

pub(crate) use graph::{Graph, is_jump};
