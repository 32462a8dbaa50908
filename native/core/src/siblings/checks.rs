//! Whether a value depends on the CPU's features.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::body::{Base, Body, Branch, Call, Source, Store};
use super::choices;
use crate::decode::Use;
use crate::flow::{Graph, Mention, Mentions, Reading};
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
    pub resolvers: BTreeSet<u64>,
    bodies: Vec<OnceCell<Box<Body<'p>>>>,
    known: RefCell<FxHashMap<Question, bool>>,
}

impl<'p> Checks<'p> {
    pub fn new(program: &'p Program<'p>) -> Self {
        Checks {
            program,
            mentions: Mentions::new(program, Reading::Exact, |at| Some(program.past_stub(at))),
            bodies: program.functions.iter().map(|_| OnceCell::new()).collect(),
            resolvers: program.resolvers(),
            known: RefCell::default(),
        }
    }

    pub fn body(&self, function: usize) -> &Body<'p> {
        let graph = || Graph::new(self.program, &self.program.functions[function]);
        self.bodies[function].get_or_init(|| Box::new(choices::read(graph(), &self.mentions)))
    }

    pub fn function_at(&self, address: u64) -> Option<usize> {
        holder(&self.program.functions, address)
    }

    pub fn calls_to(&self, caller: usize, callee: usize) -> impl Iterator<Item = &Call> {
        let is_inside = move |target| self.program.functions[callee].contains(target);
        (self.body(caller).calls.iter()).filter(move |call| call.targets.iter().any(is_inside))
    }

    /// The functions that mention an address.
    pub fn users_of(&self, address: u64) -> impl Iterator<Item = usize> {
        (self.mentions.of(address).iter().map(Mention::function)).take(MOST_USERS)
    }

    /// The other functions that mention any address in a function.
    pub fn users(&self, function: usize) -> impl Iterator<Item = usize> {
        let extent = self.program.functions[function].clone();
        let users = self.mentions.within(extent).iter().map(Mention::function);
        users.filter(move |&user| user != function).take(MOST_USERS)
    }

    /// Whether a value in a function goes back to `cpuid`.
    pub fn is_check(&self, function: usize, sources: &[Source]) -> bool {
        self.any_from_cpu(function, sources, MOST_STEPS)
    }

    fn any_from_cpu(&self, function: usize, sources: &[Source], steps: usize) -> bool {
        sources.iter().any(|&source| {
            let owner = matches!(source, Source::Entry(_)).then_some(function);
            let key = (owner, source, steps);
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
            let is_small = extent.end - extent.start < 2048;
            if is_small { steps } else { steps.min(1) }
        };
        match source {
            Source::Cpuid | Source::Bits | Source::Outside => false,
            Source::Call(address) => self.function_at(address).is_some_and(|callee| {
                let body = self.body(callee);
                let mut results = body.stores.iter().filter(|s| s.slot.0 == Base::Result);
                let mut jumps = body.calls.iter().filter(|c| !c.instruction.is_call_near());
                body.runs_cpuid
                    || results.any(|store| self.stores_answer(callee, store, steps_in(callee)))
                    || jumps.any(|jump| self.asks(callee, &jump.targets, steps_in(callee)))
            }),
            Source::Variable(address) => {
                let near = address.saturating_sub(FEATURES_BYTES)..address.saturating_add(1);
                let mentions = self.mentions.within(near).iter().rev();
                let writers = mentions.filter(|m| matches!(m.how, Use::Store | Use::Address));
                (writers.take(MOST_WRITERS)).any(|m| self.fills(m.function(), address, steps))
            }
            Source::Entry(register) => self.users(function).take(4).any(|user| {
                let mut passed =
                    (self.calls_to(user, function)).filter_map(|call| call.passes(register));
                passed.any(|value| self.any_from_cpu(user, &value.sources, steps_in(user)))
            }),
        }
    }

    /// Whether a function stores the CPU's answer in a variable, or has a callee do so.
    fn fills(&self, function: usize, variable: u64, steps: usize) -> bool {
        let is_in = |(base, at), bytes| base == Base::Image && variable.wrapping_sub(at) < bytes;
        let body = self.body(function);
        // A flag may be a byte in a word, or a word in a vector.
        let bytes = if body.runs_cpuid { 16 } else { 4 };
        let mut stores = body.stores.iter().filter(|s| is_in(s.slot, bytes));
        let passes_it = |call: &&Call| call.arguments().any(|(_, at)| is_in(at, FEATURES_BYTES));
        let mut calls = body.calls.iter().filter(passes_it);
        stores.any(|store| self.stores_answer(function, store, steps))
            || calls.any(|call| self.asks(function, &call.targets, steps.min(2)))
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
        let mut calls = body.calls.iter();
        from_cpu(&store.value.sources)
            || body.branches.iter().any(decides)
            || is_constant && calls.any(|call| self.asks(function, &call.targets, steps.min(1)))
    }
}
