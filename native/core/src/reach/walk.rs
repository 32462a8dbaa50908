//! Runs one function on all the model CPUs at once, and notes which of them get where.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use iced_x86::{ConditionCode, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind};

use super::branch::{Comparison, Outcome, Ways};
use super::cells::VECTORS;
use super::context::{Context, STACK_ARGUMENTS};
use super::cpus::{ALL, FUTURE, OLDEST};
use super::effects::{Effects, Pointer};
use super::index::{self, How};
use super::machine::Step;
use super::state::{RAX, RDX, RSP, State};
use super::value::{Operation, Value};
use crate::flow::Graph;

/// These keep the work linear in the size of the function.
const STEPS_PER_INSTRUCTION: usize = 24;
const STEPS_FOR_CALLEES: usize = 60_000;
const MOST_DEPTH: usize = 4;
const VISITS_BEFORE_WIDENING: u32 = 3;
/// A getter, a setter, or a test of one bit.
const SMALL_BYTES: u64 = 200;
/// It can only return a constant.
const STUB_BYTES: u64 = 12;

/// None if the function is too tangled to settle.
pub(super) fn walk(context: &Context, function: usize) -> Option<Effects> {
    let extent = &context.layout.program.functions[function];
    let graph = Graph::new(context.layout.program, extent);
    let mut walker = Walker {
        context,
        factory: InstructionInfoFactory::new(),
        callees: HashMap::new(),
        effects: Effects::default(),
        steps: STEPS_FOR_CALLEES + STEPS_PER_INSTRUCTION * graph.instructions.len(),
        depth: 0,
        noting: true,
        is_resolver: context.layout.is_resolver(extent.start),
    };
    let mut entry = State::on_entry();
    if context.may_be_told(function) {
        let numbers = [1, 2, 6, 7, 8, 9]
            .into_iter()
            .chain(16..16 + STACK_ARGUMENTS as usize);
        numbers.for_each(|number| entry.pass(number, &Value::Doubtful));
    }
    for (register, value) in context.arguments(function) {
        entry.pass(*register, value);
    }
    let exit = walker.run(&graph, entry);
    if let Some(exit) = exit {
        walker.effects.note_variables(&exit, true);
        let is_own = exit.fresh & 1 << RAX != 0 || extent.end - extent.start <= SMALL_BYTES;
        let value = if is_own {
            exit.registers[RAX].clone()
        } else {
            Value::UNKNOWN
        };
        walker.effects.exit = Some((exit.ways, value));
    }
    (walker.steps > 0).then_some(walker.effects)
}

struct Walker<'w> {
    context: &'w Context<'w>,
    factory: InstructionInfoFactory,
    callees: HashMap<usize, Rc<Graph<'w>>>,
    effects: Effects,
    steps: usize,
    /// How many callees deep it is.
    depth: usize,
    /// Notes are taken in a last pass, once the states have settled.
    noting: bool,
    is_resolver: bool,
}

/// Where the paths go at the end of a block.
#[derive(Default)]
struct Onward {
    blocks: Vec<(usize, State)>,
    exit: Option<State>,
    /// Those that leave by a jump whose targets were not found.
    lost: Option<State>,
}

fn join(into: &mut Option<State>, state: Option<State>) {
    match (into.as_mut(), state) {
        (Some(known), Some(state)) => drop(known.merge(&state, false)),
        (None, state) => *into = state,
        _ => {}
    }
}

impl<'w> Walker<'w> {
    /// Gives the state in which the function returns, if it does.
    fn run(&mut self, graph: &Graph, entry: State) -> Option<State> {
        let noting = std::mem::replace(&mut self.noting, false);
        let (order, has_way) = graph.forward_order();
        let mut rank = vec![0; order.len()];
        (order.iter().enumerate()).for_each(|(position, &block)| rank[block] = position);
        // By rank, each block's state on entry and the number of its visits.
        let mut states: Vec<Option<Box<(State, u32)>>> = vec![None; order.len()];
        states[*rank.first()?] = Some((entry, 0).into());
        let mut pending = BTreeSet::from([rank[0]]);
        let mut strays = (0..order.len()).filter(|&block| !has_way[block]);
        let (mut lost, mut exit) = (None, None);
        while self.steps > 0 {
            let Some(position) = pending.pop_first() else {
                // Landing pads, and the cases of a table that was not found.
                let stray = strays.find(|&block| {
                    states[rank[block]].is_none() && !is_padding(graph.block(block))
                });
                let Some(block) = stray.filter(|_| self.depth == 0 || lost.is_some()) else {
                    break;
                };
                let mut state = lost.clone().unwrap_or_else(State::on_entry);
                state.ways = state.ways.and(Ways::UNSURE);
                states[rank[block]] = Some((state, 0).into());
                pending.insert(rank[block]);
                continue;
            };
            let (state, visits) = states[position].as_deref_mut()?;
            *visits += 1;
            let onward = self.run_block(graph, order[position], state.clone());
            join(&mut lost, onward.lost);
            if !noting && has_way[order[position]] {
                join(&mut exit, onward.exit);
            }
            for (block, state) in onward.blocks {
                let is_changed = match states[rank[block]].as_deref_mut() {
                    // What a stray block hands back is not known well enough to spoil the rest.
                    Some(_) if lost.is_none() && has_way[block] && !has_way[order[position]] => {
                        false
                    }
                    Some((known, visits)) => known.merge(&state, *visits > VISITS_BEFORE_WIDENING),
                    None => states[rank[block]].replace((state, 0).into()).is_none(),
                };
                pending.extend(is_changed.then_some(rank[block]));
            }
        }
        self.noting = noting;
        for (position, &block) in order.iter().enumerate().filter(|_| noting) {
            match states[position].take() {
                Some(settled) => {
                    let onward = self.run_block(graph, block, settled.0);
                    join(
                        &mut exit,
                        onward.exit.filter(|_| has_way[block] || lost.is_some()),
                    );
                }
                None => graph
                    .block(block)
                    .iter()
                    .for_each(|i| self.note(graph, i, Ways::UNSURE)),
            }
        }
        exit
    }

    fn note(&mut self, graph: &Graph, instruction: &Instruction, ways: Ways) {
        if self.noting && self.depth == 0 {
            self.effects
                .note(self.context.layout, graph, instruction, ways);
        }
    }

    fn step<'s>(&'s self, state: &'s mut State, instruction: &'s Instruction) -> Step<'s> {
        Step {
            context: self.context,
            state,
            instruction,
            stored: Vec::new(),
        }
    }

    fn outcome(&self, state: &State, instruction: &Instruction) -> Outcome {
        let outcome = state.flags.outcome(instruction.condition_code());
        if self.is_resolver {
            outcome.as_check()
        } else {
            outcome
        }
    }

    fn run_block(&mut self, graph: &Graph, block: usize, mut state: State) -> Onward {
        let mut onward = Onward::default();
        let instructions = graph.block(block);
        self.steps = self
            .steps
            .saturating_sub(instructions.len() + state.memory.all().len() / 8);
        for (index, instruction) in instructions.iter().enumerate() {
            if instruction.flow_control() != FlowControl::ConditionalBranch {
                self.note(graph, instruction, state.ways);
            }
            match instruction.flow_control() {
                _ if instruction.mnemonic() == Mnemonic::Call => {
                    let Some(after) = self.call(instruction, state) else {
                        let rest = instructions[index + 1..].iter();
                        rest.for_each(|i| self.note(graph, i, Ways::UNSURE));
                        return onward;
                    };
                    state = after;
                }
                FlowControl::Return => {
                    let (result, layout) = (&state.registers[RAX], self.context.layout);
                    if self.depth == 0 && self.is_resolver {
                        self.use_pointer(result, state.ways, Pointer::Called);
                    } else if self.depth == 0 && self.noting {
                        self.effects.note_result(layout, result, state.ways);
                    }
                    onward.exit = Some(state);
                    return onward;
                }
                FlowControl::ConditionalBranch => return self.branch(graph, block, state),
                FlowControl::IndirectBranch => return self.jump_indirectly(graph, block, state),
                FlowControl::UnconditionalBranch if graph.blocks[block].successors.is_empty() => {
                    onward.exit = self.call(instruction, state);
                    return onward;
                }
                FlowControl::UnconditionalBranch => {}
                _ => self.execute(instruction, &mut state),
            }
        }
        let successors = &graph.blocks[block].successors;
        let states = std::iter::repeat_n(state, successors.len());
        onward.blocks = successors.iter().copied().zip(states).collect();
        onward
    }

    fn execute(&mut self, instruction: &Instruction, state: &mut State) {
        let is_cmov =
            instruction.condition_code() != ConditionCode::None && instruction.op_count() == 2;
        if is_cmov && self.noting {
            let outcome = self.outcome(state, instruction);
            for (operand, holds) in [(0, false), (1, true)] {
                let value = self.step(state, instruction).read(operand);
                self.use_pointer(&value, state.ways.and(outcome.side(holds)), Pointer::Held);
            }
        }
        let mut step = Step {
            context: self.context,
            state,
            instruction,
            stored: Vec::new(),
        };
        step.run(&mut self.factory);
        for (address, value) in step.stored.into_iter().filter(|_| self.noting) {
            let layout = self.context.layout;
            (self.effects).note_store(layout, instruction, address, &value, state.ways);
        }
    }

    fn use_pointer(&mut self, value: &Value, ways: Ways, how: Pointer) {
        if self.noting {
            self.effects
                .use_pointer(self.context.layout, value, ways, how);
        }
    }

    fn branch(&mut self, graph: &Graph, block: usize, state: State) -> Onward {
        let jump = &graph.instructions[graph.blocks[block].instructions.end - 1];
        let outcome = self.outcome(&state, jump);
        // A callee's tests of its arguments are decided. The function's own constants are not
        // trusted that far, as a store through a pointer may have changed them.
        let is_check = outcome.is_about_cpu() && !jump.is_loopcc();
        let decides = is_check || self.depth > 0 && !state.flags.left.may_tell_cpu();
        self.effects.has_check |= is_check && self.noting && !outcome.is_doubtful();
        let mut onward = Onward::default();
        for (holds, mut state) in [(false, state.clone()), (true, state)] {
            if decides {
                state.ways = state.ways.and(outcome.side(holds));
            }
            if holds {
                self.note(graph, jump, state.ways);
            }
            let target = if holds {
                jump.near_branch64()
            } else {
                jump.next_ip()
            };
            match graph.index_at(target) {
                _ if state.ways.possible == 0 => {}
                Some(index) => onward.blocks.push((graph.block_of(index), state)),
                None if holds && self.context.layout.function_starting(target).is_some() => {
                    onward.exit = self.call(jump, state);
                }
                // A cold part may jump back, so these CPUs are not turned away for good.
                None => self.effects.leaves_midway |= self.depth == 0,
            }
        }
        onward
    }

    fn jump_indirectly(&mut self, graph: &Graph, block: usize, mut state: State) -> Onward {
        let jump = &graph.instructions[graph.blocks[block].instructions.end - 1];
        let target = self.step(&mut state, jump).read(0);
        let (mut onward, mut rest) = (Onward::default(), state.clone());
        for (address, cpus) in target.numbers(state.ways.possible) {
            if let Some(index) = graph.index_at(address) {
                let mut state = state.clone();
                state.ways = state.ways.and(Ways::of(cpus));
                rest.ways = rest.ways.and(Ways::of(ALL & !cpus));
                onward.blocks.push((graph.block_of(index), state));
            }
        }
        let cases = &graph.blocks[block].successors;
        if rest.ways.possible != 0 && cases.is_empty() {
            onward.exit = self.call(jump, rest.clone());
        }
        if target.may_tell_cpu() {
            let (left, right) = (target.blurred(), Value::exactly(0));
            let chosen = Comparison {
                left,
                right,
                bytes: 8,
            }
            .outcome(ConditionCode::ne);
            rest.ways = rest.ways.and(chosen.side(true));
        }
        if rest.ways.possible != 0 {
            onward
                .blocks
                .extend(cases.iter().map(|&case| (case, rest.clone())));
            onward.lost = (cases.is_empty() && !jump.is_ip_rel_memory_operand()).then_some(rest);
        }
        onward
    }

    /// The state after a call or a tail call, if that returns.
    fn call(&mut self, instruction: &Instruction, mut state: State) -> Option<State> {
        let (context, layout) = (self.context, self.context.layout);
        let mut candidates = Vec::new();
        let target = match instruction.op0_kind() {
            OpKind::NearBranch64 => {
                Some(index::resolve(layout, (instruction.near_branch64(), How::Call)).0)
            }
            _ => {
                let pointer = self.step(&mut state, instruction).read(0);
                self.use_pointer(&pointer, state.ways, Pointer::Called);
                if pointer.varying() != 0 {
                    candidates = pointer.numbers(state.ways.possible);
                }
                pointer.exact()
            }
        };
        let name = target.map_or("", |target| layout.name_at(target));
        let callee = target.and_then(|target| layout.function_starting(target));
        let callee = callee.filter(|_| !target.is_some_and(|at| layout.is_resolver(at)));
        let mut arguments = context.arguments_in(&state, instruction.mnemonic() == Mnemonic::Call);
        // One of the functions that the callee was picked from is a leftover, not an argument.
        arguments.retain(|(_, value)| !candidates.iter().any(|c| value.exact() == Some(c.0)));
        if self.noting {
            self.effects
                .note_call(layout, name, callee, &arguments, &state);
        }
        if target.is_some_and(|target| context.index.never_returns(layout, target, name)) {
            if self.noting && state.ways.possible == ALL {
                self.effects.note_variables(&state, true);
            }
            return None;
        }
        if let Some(callee) = callee.filter(|&f| self.is_worth_entering(f, &arguments, &state)) {
            return self.enter(callee, instruction, state);
        }
        let (ways, result) = match callee.and_then(|callee| context.exit(callee)) {
            Some(exit) => exit.clone(),
            None => (
                Ways::ALL,
                context.result_of(target, name, &arguments, &state),
            ),
        };
        // The callee may change any variable, and whatever it is given a pointer to.
        let lent = arguments.iter().filter_map(|(_, value)| value.exact());
        let lent = lent.filter(|&address| address >= VECTORS).min();
        if self.noting {
            self.effects.loses_answer |= lent.is_some_and(|at| context.holds_answer(&state, at));
            self.effects.note_variables(&state, false);
        }
        state.memory.retain(|cell| match cell.address < VECTORS {
            _ if cell.value.may_tell_cpu() => true,
            true => cell.written != ALL,
            false => lent.is_none_or(|lent| cell.address < lent),
        });
        // A compiler that knows the callee may keep an answer in any register, but Go's keeps none.
        for (number, value) in state.registers.iter_mut().enumerate() {
            let is_scratch = matches!(number, 1 | 6..=11) && !value.may_tell_cpu();
            if is_scratch || context.is_go && number != RSP {
                *value = Value::UNKNOWN;
            }
        }
        (state.registers[RAX], state.registers[RDX]) = (result, Value::UNKNOWN);
        (state.fresh, state.flags) = (0, Comparison::UNKNOWN);
        state.ways = state.ways.and(ways);
        (state.ways.possible != 0).then_some(state)
    }

    /// Whether what a callee does depends on this call of it.
    fn is_worth_entering(
        &self,
        callee: usize,
        arguments: &[(usize, Value)],
        state: &State,
    ) -> bool {
        let (context, layout) = (self.context, self.context.layout);
        let extent = &layout.program.functions[callee];
        let outline = &context.index.outlines[callee];
        let is_small = extent.end - extent.start <= SMALL_BYTES;
        let values = || arguments.iter().map(|(_, value)| value);
        let numbers = || values().filter_map(Value::exact);
        let is_given_answer = || {
            arguments
                .iter()
                .any(|(n, value)| *n < 16 && value.varying() != 0)
        };
        let is_given_callback = || numbers().any(|at| layout.function_starting(at).is_some());
        let is_given_room = || numbers().any(|at| at >= VECTORS || layout.is_variable(at));
        let sets_variable = || outline.mentions.iter().any(|&(_, how)| how == How::Store);
        self.depth < MOST_DEPTH
            && self.steps > STEPS_FOR_CALLEES / 4
            && match is_small {
                _ if outline.asks_cpu && (is_small || is_given_answer()) => true,
                _ if context.is_near_check(callee) && is_given_room() => true,
                _ if context.relays_check(callee) && numbers().any(|at| at >= VECTORS) => true,
                false => false,
                true => {
                    is_given_answer()
                        || context
                            .exit(callee)
                            .is_some_and(|(_, value)| value.may_tell_cpu())
                        || numbers().any(|at| context.holds_answer(state, at))
                        || outline.has_indirect_call && is_given_callback()
                        || state.ways.possible != ALL && sets_variable()
                        || self.is_stub_after_check(callee, state.ways)
                }
            }
    }

    fn is_stub_after_check(&self, callee: usize, ways: Ways) -> bool {
        let extent = &self.context.layout.program.functions[callee];
        let is_fallback = ways.sure() & OLDEST != 0 && ways.sure() != ALL;
        is_fallback && extent.end - extent.start <= STUB_BYTES
    }

    fn enter(&mut self, callee: usize, call: &Instruction, mut state: State) -> Option<State> {
        let program = self.context.layout.program;
        let graph = self.callees.entry(callee);
        let graph = Rc::clone(
            graph.or_insert_with(|| Graph::new(program, &program.functions[callee]).into()),
        );
        let top = state.registers[RSP].clone();
        if call.mnemonic() == Mnemonic::Call {
            state.registers[RSP] = top.with(Operation::Subtract, 8);
        }
        self.depth += 1;
        let exit = self.run(&graph, state.clone());
        self.depth -= 1;
        // With these arguments it may only seem never to return, as a cold part is not followed.
        let mut exit = exit.unwrap_or_else(|| {
            state.registers[RAX] = Value::UNKNOWN;
            state
        });
        if let Some(top) = top.exact() {
            (exit.memory).retain(|cell| cell.address < VECTORS || cell.address >= top);
        }
        // As in `has_avx2() || has_neon()`, where a stub says no for the other architecture.
        let is_stub = self.is_stub_after_check(callee, exit.ways);
        if is_stub && exit.registers[RAX].exact() == Some(0) {
            exit.registers[RAX] =
                Value::exactly(0).merge(ALL & !FUTURE, &Value::unreadable(), FUTURE);
        }
        (exit.registers[RSP], exit.fresh) = (top, 0);
        Some(exit)
    }
}

fn is_padding(block: &[Instruction]) -> bool {
    (block.iter()).all(|i| matches!(i.mnemonic(), Mnemonic::Nop | Mnemonic::Int3))
}
