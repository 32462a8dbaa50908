//! What a profiler asks about code that took much time: why it is no wider.

use std::collections::HashSet;

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::binary::Binary;
use super::function::Function;
use crate::decode::operand::written_registers;
use crate::decode::{self, FeatureSet, Width, work};
use crate::error::Result;
use crate::flow::Graph;
use crate::siblings::{Evidence, Found, siblings};

/// A SIMD function that can run in place of another.
pub struct Sibling {
    pub function: Function,
    /// If it holds both paths, these are of the wide one.
    pub bits: u32,
    pub features: Vec<&'static str>,
    pub evidence: Evidence,
}

/// An innermost loop that does arithmetic, with no ymm or zmm register.
pub struct NarrowLoop {
    /// The start and end of each block.
    pub blocks: Vec<(u64, u64)>,
    pub is_packed: bool,
    pub is_float: bool,
}

impl Binary {
    /// For the code at each address. Ask for all at once, since it takes a pass over the file.
    pub fn siblings(&self, addresses: &[u64]) -> Result<Vec<Vec<Sibling>>> {
        self.with_kept_program(|program| {
            let sibling = |(index, (evidence, bits, path)): (usize, (_, _, Option<FeatureSet>))| {
                let function = Function::new(program, &program.functions[index]);
                let features = path.unwrap_or(function.tally.features).names().collect();
                Sibling {
                    function,
                    bits,
                    features,
                    evidence,
                }
            };
            let convert = |some: Found| some.into_iter().map(sibling).collect();
            Vec::from_iter(siblings(program, addresses).into_iter().map(convert))
        })
    }

    /// Those of the function that holds an address.
    pub fn narrow_loops(&self, address: u64) -> Result<Vec<NarrowLoop>> {
        self.with_graph_at(address, |graph| {
            let loops = graph.loops();
            let holds = |outer: &Vec<usize>, inner: &Vec<usize>| {
                inner.len() < outer.len() && outer.binary_search(&inner[0]).is_ok()
            };
            let innermost = (loops.iter()).filter(|outer| !loops.iter().any(|l| holds(outer, l)));
            innermost.filter_map(|l| narrow_loop(graph, l)).collect()
        })
    }

    pub(super) fn with_graph_at<T: Default>(
        &self,
        at: u64,
        ask: impl Fn(&Graph) -> T,
    ) -> Result<T> {
        let answer = self.with_kept_program(|p| Some(ask(&Graph::new(p, p.function_at(at)?))));
        answer.map(Option::unwrap_or_default)
    }
}

fn narrow_loop(graph: &Graph, blocks: &[usize]) -> Option<NarrowLoop> {
    let all: Vec<_> = graph.blocks_of(blocks).copied().collect();
    let is_packed = work::is_packed(&all);
    let is_float = all.iter().any(work::is_scalar_arithmetic);
    let is_narrow = decode::widest(&all) == Width::Scalar;
    let bounds = |&at: &usize| Some((graph.block(at)[0].ip(), graph.block(at).last()?.next_ip()));
    (is_narrow && (is_packed || is_float || computes_on_arrays(&all))).then(|| NarrowLoop {
        blocks: blocks.iter().filter_map(bounds).collect(),
        is_packed,
        is_float,
    })
}

/// Whether an integer loop steps through memory and does arithmetic besides the stepping. That
/// leaves out searches, copies, walks along pointers, and loops around a call.
fn computes_on_arrays(body: &[Instruction]) -> bool {
    use Mnemonic::*;
    let is_step = |instruction: &Instruction| match instruction.mnemonic() {
        Add | Sub => {
            instruction.op0_kind() == OpKind::Register && instruction.try_immediate(1).is_ok()
        }
        Lea => instruction.memory_index() == Register::None,
        mnemonic => matches!(mnemonic, Inc | Dec),
    };
    let mut factory = InstructionInfoFactory::new();
    let (mut stepped, mut computed) = (HashSet::new(), HashSet::new());
    for instruction in body {
        let written = written_registers(factory.info(instruction)).map(Register::full_register);
        match is_step(instruction) {
            true => stepped.extend(written),
            false => computed.extend(written),
        }
    }
    let walks = |instruction: &Instruction| {
        let registers = [instruction.memory_base(), instruction.memory_index()];
        !matches!(instruction.mnemonic(), Lea | Nop)
            && registers.iter().any(|register| stepped.contains(register))
            && !registers.iter().any(|register| computed.contains(register))
    };
    let arithmetic = [Add, Sub, Imul, And, Or, Xor, Shl, Shr, Sar];
    let computes = |i: &Instruction| arithmetic.contains(&i.mnemonic()) && !is_step(i);
    let has_call = body.iter().any(|i| i.mnemonic() == Call);
    body.iter().any(walks) && body.iter().any(computes) && !has_call
}
