//! `intrinsic-not-inlined`: rustc inlines an intrinsic only into a function that enables its target
//! feature. Elsewhere each one is a call, with its vectors passed through memory.

use iced_x86::Instruction;

use crate::decode::{Reference, Use};
use crate::flow::Graph;
use crate::recover::Program;

pub(super) const RULE: &str = "intrinsic-not-inlined";

pub(super) fn has_any(program: &Program) -> bool {
    let mut symbols = program.symbols.all().iter();
    symbols.any(|symbol| is_intrinsic(&symbol.name.text()))
}

/// The first instruction that calls an intrinsic, or that loads its address for later calls.
pub(super) fn first_call(graph: &Graph) -> Option<u64> {
    let program = graph.program;
    let names_intrinsic = |instruction: &&Instruction| {
        let symbol = Reference::made_by(instruction).and_then(|reference| match reference.how {
            Use::Load => program.symbol_in_slot(reference.target),
            Use::Label => None,
            _ => program.symbol_at(reference.target),
        });
        symbol.is_some_and(is_intrinsic)
    };
    // One intrinsic may call another, which is not the user's doing.
    let own_name = program.symbol_at(graph.instructions.first()?.ip());
    if own_name.is_some_and(|name| name.contains(CORE_ARCH)) {
        return None;
    }
    graph
        .instructions
        .iter()
        .find(names_intrinsic)
        .map(Instruction::ip)
}

/// `core::core_arch`, as both of rustc's manglings spell it.
const CORE_ARCH: &str = "4core9core_arch";

fn is_intrinsic(symbol: &str) -> bool {
    symbol.contains(CORE_ARCH) && symbol.contains("_mm")
}
