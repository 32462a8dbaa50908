//! One function's choices, and which of its blocks can follow which in one turn of a loop.

use std::cell::OnceCell;
use std::rc::Rc;

use iced_x86::{Instruction, Register};
use rustc_hash::FxHashMap;

use crate::decode::{self, work};
use crate::flow::{ARGUMENTS, Graph, Place};

/// Of the pointers and of the sources that one value keeps.
pub(super) const MOST_KEPT: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Base {
    /// The offset is an address in the file.
    Image,
    /// What a register held on entry.
    Entry(Register),
    /// What the instruction at this address computed.
    Made(u64),
    /// Stands for the function's return value.
    Result,
}

/// A base and an offset from it.
pub(super) type Pointer = (Base, u64);

/// What a value was computed from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Cpuid,
    /// A test of a word's bits against a constant, which is how CPU flags are checked.
    Bits,
    Variable(u64),
    /// The result of a function of this file.
    Call(u64),
    /// The result of any other call.
    Outside,
    Entry(Register),
}

#[derive(Clone, Default)]
pub(super) struct Value {
    /// Each with its offset in a vector register. Compilers fill tables two pointers at a time.
    pub held: Vec<(Pointer, u64)>,
    pub sources: Vec<Source>,
}

impl Value {
    pub fn new(pointer: Pointer, source: Option<Source>) -> Value {
        let (held, sources) = (vec![(pointer, 0)], Vec::from_iter(source));
        Value { held, sources }
    }

    pub fn pointer(&self) -> Option<Pointer> {
        Some(self.held.first()?.0)
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        (self.held.iter()).filter_map(|&((base, at), _)| (base == Base::Image).then_some(at))
    }
}

pub(super) type State = FxHashMap<Place, Rc<Value>>;

/// A value that is written to memory, returned, called, or passed to a call.
pub(super) struct Store {
    pub block: usize,
    pub slot: Pointer,
    pub value: Value,
}

/// A call, or a jump out of the function.
pub(super) struct Call {
    pub block: usize,
    pub instruction: Instruction,
    pub targets: Vec<u64>,
    pub state: State,
}

impl Call {
    pub fn passes(&self, register: Register) -> Option<&Value> {
        Some(self.state.get(&Place::Register(register))?)
    }

    pub fn arguments(&self) -> impl Iterator<Item = (Register, Pointer)> {
        let pointer = |register| Some((register, self.passes(register)?.pointer()?));
        ARGUMENTS.into_iter().filter_map(pointer)
    }
}

pub(super) struct Branch {
    pub block: usize,
    pub sources: Vec<Source>,
}

pub(super) struct Body<'p> {
    pub graph: Graph<'p>,
    pub stores: Vec<Store>,
    pub calls: Vec<Call>,
    pub branches: Vec<Branch>,
    pub runs_cpuid: bool,
    /// The width of its vectors, or 0.
    pub bits: u32,
    /// Each block's place in forward order. An edge to an earlier block closes a loop.
    ranks: Vec<usize>,
    /// The first block of each loop, and all its blocks.
    loops: Vec<(usize, Vec<usize>)>,
    reached: Vec<OnceCell<Vec<bool>>>,
}

impl<'p> Body<'p> {
    /// With no choices yet.
    pub fn new(graph: Graph<'p>, ranks: Vec<usize>) -> Self {
        let with_first = |all: Vec<usize>| Some((*all.iter().min_by_key(|&&b| ranks[b])?, all));
        // Much scalar code has a packed block or two, so 128 is for a function that is mostly packed.
        let blocks = (0..ranks.len()).map(|block| graph.block(block));
        let packed: usize = blocks.filter(|b| work::is_packed(b)).map(<[_]>::len).sum();
        let is_mostly_packed = 2 * packed > graph.instructions.len();
        Body {
            bits: (decode::widest(&graph.instructions).bits())
                .max(128 * u32::from(is_mostly_packed)),
            loops: graph.loops().into_iter().filter_map(with_first).collect(),
            graph,
            stores: Vec::new(),
            calls: Vec::new(),
            branches: Vec::new(),
            runs_cpuid: false,
            reached: vec![OnceCell::new(); ranks.len()],
            ranks,
        }
    }

    /// Whether a way leads from one block to another, or they are the same, with no loop's next turn.
    pub fn leads(&self, from: usize, to: usize) -> bool {
        let is_ahead = |block: usize, next: usize| self.ranks[next] > self.ranks[block];
        self.reached[from].get_or_init(|| self.graph.reached_from(vec![from], is_ahead))[to]
    }

    /// Which ways out of a branch lead to a block: bit 0 for falling through, and bit 1 for jumping.
    pub fn side(&self, branch: &Branch, block: usize) -> u8 {
        let ways = &self.graph.blocks[branch.block].successors;
        let leads =
            |way: usize| self.ranks[way] > self.ranks[branch.block] && self.leads(way, block);
        // A conditional jump to another function is in the branch's own block.
        let jumps_out = block == branch.block && ways.len() < 2;
        let leading = (0..ways.len()).filter(|&way| leads(ways[way]));
        leading.fold(2 * u8::from(jumps_out), |sides, way| sides | 1 << way)
    }

    /// Whether only one way out of a branch leads to a block.
    pub fn is_guarded(&self, branch: &Branch, block: usize) -> bool {
        matches!(self.side(branch, block), 1 | 2)
    }

    /// Whether neither block runs after the other, in the same turn of a loop or after that loop.
    pub fn are_exclusive(&self, one: usize, other: usize) -> bool {
        let follows = |first: usize, second: usize| {
            let leaves = |all: &[usize]| {
                all.binary_search(&first).is_ok() && all.binary_search(&second).is_err()
            };
            self.leads(first, second)
                || (self.loops.iter()).any(|(start, all)| leaves(all) && self.leads(*start, second))
        };
        !follows(one, other) && !follows(other, one)
    }
}
