//! Where control and values go: within a function, and through its calls.

mod callee;
mod graph;
mod jump_table;
mod mentions;
mod pointer_use;
mod transfer;

pub(crate) use crate::decode::{falls_through, is_jump};
pub(crate) use callee::never_returns;
pub(crate) use graph::{Graph, index_at};
pub(crate) use mentions::{Mention, Mentions, Reading, addresses_in};
pub(crate) use pointer_use::{PointerUse, pointer_use};
pub(crate) use transfer::{ARGUMENTS, Place, SCRATCH, Transfer};
