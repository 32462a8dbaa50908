//! Whether a value depends on the CPU's features.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::body::{Body, wide_bits};
use super::choices::{Base, Branch, Call, Source, Store};
use super::mentions::{How, Mentions};
use crate::flow::Graph;
use crate::formats::Role;
use crate::recover::{Program, holder};

/// How many functions and variables may lie between `cpuid` and a check.
const MOST_STEPS: usize = 5;
/// Of the functions that mention one address.
pub(super) const MOST_USERS: usize = 64;
const MOST_WRITERS: usize = 24;
/// How far into a structure of CPU features one of its flags may lie.
const FEATURES_BYTES: u64 = 128;

/// A source, its function if that matters, and how many steps were left to follow it.
type Question = (Option<usize>, Source, usize);

/// Reads the functions of a file as they are asked for. They go by their index in the program.
pub(super) struct Checks<'p> {
    pub program: &'p Program<'p>,
    pub mentions: Mentions,
    bodies: RefCell<FxHashMap<usize, Rc<Body<'p>>>>,
    known: RefCell<FxHashMap<Question, bool>>,
}

impl<'p> Checks<'p> {
    pub fn new(program: &'p Program<'p>) -> Self {
        let (mentions, (bodies, known)) = (Mentions::new(program), Default::default());
        Checks {
            program,
            mentions,
            bodies,
            known,
        }
    }

    pub fn body(&self, function: usize) -> Rc<Body<'p>> {
        let read = || {
            let graph = Graph::new(self.program, &self.program.functions[function]);
            Rc::new(Body::new(graph, &self.mentions))
        };
        Rc::clone(
            self.bodies
                .borrow_mut()
                .entry(function)
                .or_insert_with(read),
        )
    }

    pub fn function_at(&self, address: u64) -> Option<usize> {
        holder(&self.program.functions, address)
    }

    pub fn enters(&self, call: &Call, function: usize) -> bool {
        (call.targets.iter()).any(|&target| self.function_at(target) == Some(function))
    }

    pub fn is_wide(&self, address: u64) -> bool {
        let function = self
            .function_at(address)
            .filter(|&f| self.program.baseline[f].is_none());
        function.is_some_and(|f| wide_bits(&self.body(f).graph.instructions) > 0)
    }

    /// The functions that mention any address in a function.
    pub fn users(&self, function: usize) -> impl Iterator<Item = usize> {
        let mentions = self
            .mentions
            .within(self.program.functions[function].clone());
        mentions
            .iter()
            .map(|mention| mention.function)
            .take(MOST_USERS)
    }

    /// Whether a value in a function goes back to `cpuid`.
    pub fn is_check(&self, function: usize, sources: &[Source]) -> bool {
        self.any_from_cpu(function, sources, MOST_STEPS)
    }

    fn any_from_cpu(&self, function: usize, sources: &[Source], steps: usize) -> bool {
        sources.iter().any(|&source| {
            let key = (
                matches!(source, Source::Entry(_)).then_some(function),
                source,
                steps,
            );
            let known = self.known.borrow().get(&key).copied();
            known.unwrap_or_else(|| {
                let answer = source == Source::Cpuid
                    || (steps > 0 && self.is_from_cpu(function, source, steps - 1));
                self.known.borrow_mut().insert(key, answer);
                answer
            })
        })
    }

    fn is_from_cpu(&self, function: usize, source: Source, steps: usize) -> bool {
        // A large function has hundreds of inputs, so only small ones and `cpuid` are followed far.
        let steps_in = |function: usize| {
            let extent = &self.program.functions[function];
            if extent.end - extent.start < 2048 {
                steps
            } else {
                steps.min(1)
            }
        };
        match source {
            Source::Cpuid | Source::Bits | Source::Outside => false,
            Source::Call(address) => self.function_at(address).is_some_and(|callee| {
                let body = self.body(callee);
                let mut results = body
                    .choices
                    .stores
                    .iter()
                    .filter(|s| s.slot.0 == Base::Result);
                let mut jumps = body
                    .choices
                    .calls
                    .iter()
                    .filter(|c| !c.instruction.is_call_near());
                body.choices.runs_cpuid
                    || results.any(|store| self.stores_answer(callee, store, steps_in(callee)))
                    || jumps.any(|jump| self.asks(callee, &jump.targets, steps_in(callee)))
            }),
            Source::Variable(address) => {
                let near = address.saturating_sub(FEATURES_BYTES)..address.saturating_add(1);
                let writers = self
                    .mentions
                    .within(near)
                    .iter()
                    .rev()
                    .filter(|m| m.how != How::Read);
                (writers.take(MOST_WRITERS)).any(|m| self.fills(m.function, address, steps))
            }
            Source::Entry(register) => self.users(function).take(4).any(|user| {
                let body = self.body(user);
                let mut calls = body
                    .choices
                    .calls
                    .iter()
                    .filter(|c| self.enters(c, function));
                calls.any(|c| self.any_from_cpu(user, &c.passes(register).sources, steps_in(user)))
            }),
        }
    }

    /// Whether a function stores the CPU's answer in a variable, or has a callee do so.
    fn fills(&self, function: usize, variable: u64, steps: usize) -> bool {
        let is_within =
            |(base, at), bytes| base == Base::Image && variable.wrapping_sub(at) < bytes;
        let choices = &self.body(function).choices;
        // A flag may be a byte in a word, or a word in a vector.
        let bytes = if choices.runs_cpuid { 16 } else { 4 };
        let mut stores = choices
            .stores
            .iter()
            .filter(|store| is_within(store.slot, bytes));
        stores.any(|store| self.stores_answer(function, store, steps))
            || choices.calls.iter().any(|call| {
                call.arguments()
                    .any(|(_, pointer)| is_within(pointer, FEATURES_BYTES))
                    && self.asks(function, &call.targets, steps.min(2))
            })
    }

    fn asks(&self, function: usize, callees: &[u64], steps: usize) -> bool {
        (callees.iter()).any(|&callee| self.any_from_cpu(function, &[Source::Call(callee)], steps))
    }

    /// A constant counts if the function asks about the CPU, as in `if (ebx & AVX2) flag = 1`.
    fn stores_answer(&self, function: usize, store: &Store, steps: usize) -> bool {
        let body = self.body(function);
        let from_cpu = |sources: &[Source]| self.any_from_cpu(function, sources, steps);
        // In `flags |= AVX2` the only input is the variable itself.
        let is_constant = (store.value.sources.iter())
            .all(|s| [Source::Variable(store.slot.1), Source::Bits].contains(s));
        let decides = |branch: &Branch| is_constant && from_cpu(&branch.sources);
        let mut calls = body.choices.calls.iter();
        from_cpu(&store.value.sources)
            || body.choices.branches.iter().any(decides)
            || is_constant && calls.any(|call| self.asks(function, &call.targets, steps.min(1)))
    }

    /// Whether ld.so calls a function to pick the variant of an IFUNC.
    pub fn is_resolver(&self, function: usize) -> bool {
        let extent = &self.program.functions[function];
        let mut slots = self.program.image.slots.values();
        (self.program.symbols.within(extent).iter()).any(|symbol| symbol.role == Role::Resolver)
            || slots.any(|slot| slot.name.is_empty() && slot.address == Some(extent.start))
    }
}
