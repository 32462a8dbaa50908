//! Runs one function on all the CPUs at once, and notes which of them get where.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind};

use super::body::{Body, returns_of_cold_part};
use super::branch::{Comparison, Outcome};
use super::calls::Site;
use super::cells::{Cell, VECTORS};
use super::context::{CHOOSING_DISTANCE, Context, Stage};
use super::conventions;
use super::cpus::{ALL, Ways};
use super::effects::{Call, Effects, Use};
use super::index::{self, How};
use super::machine::Step;
use super::state::{CALLER_STACK, RAX, RETURN, RSP, State};
use super::usage::result_registers;
use super::value::{Data, Slot, Value};
use super::worklist::{Onward, Worklist};
use crate::flow::Graph;

/// Stands among the features for code that a program makes or loads as data.
pub(super) const CODE_FROM_DATA: &str = "code-from-data";
/// These keep the work linear in the size of the function.
const STEPS_PER_INSTRUCTION: usize = 24;
const STEPS_FOR_CALLEES: usize = 60_000;
const MOST_DEPTH: usize = 4;

/// None if the function is too tangled to settle.
pub(super) fn walk(context: &Context, function: usize) -> Option<Effects> {
    let layout = context.layout;
    let body = Body::new(layout, context.index, function);
    let mut walker = Walker {
        context,
        function,
        factory: InstructionInfoFactory::new(),
        callees: HashMap::new(),
        effects: Effects::default(),
        steps: STEPS_FOR_CALLEES + STEPS_PER_INSTRUCTION * body.graph.instructions.len(),
        depth: 0,
        noting: true,
        noted: vec![false; body.order.len()],
        is_resolver: layout.is_resolver(layout.start_of(function)),
        trusts_constants: context.near_check.contains(&function)
            || context.is_go_initializer(function),
        cached: context.cached_by(function).into(),
        expects_first_call: false,
    };
    let given = context
        .known
        .arguments
        .get(&function)
        .map_or(&[][..], |given| given);
    let mut entry = State::on_entry();
    given
        .iter()
        .for_each(|(number, value)| entry.pass(*number, value, CALLER_STACK));
    let mut exits = Vec::from_iter(walker.run_first_call(&body, &entry));
    if !walker.effects.is_stale {
        exits.extend(walker.run(&body, entry));
    }
    // A branch on constants has kept every CPU from these, and the constants may be wrong.
    let ways = if body.has_dead_code {
        Ways::of(0)
    } else {
        Ways::ALL.unsure()
    };
    for block in 0..body.order.len() {
        if !walker.noted[block] {
            walker.note_all(&body.graph, body.graph.block(block), ways);
        }
    }
    exits
        .iter()
        .for_each(|exit| walker.effects.note_variables(exit, |_| true));
    if let [exit, others @ ..] = &mut exits[..] {
        others
            .iter()
            .for_each(|other| _ = exit.merge(other, layout, 0));
        let in_registers = result_registers(layout)
            .iter()
            .map(|&n| (n, exit.registers[n].clone()));
        // Go returns arrays on the stack.
        let is_result = |word: &(usize, Value)| layout.is_go && given.iter().all(|g| g.1 != word.1);
        let on_stack = exit.words_on_stack(CALLER_STACK).filter(is_result);
        walker.effects.exit = Some((exit.ways, in_registers.chain(on_stack).collect()));
    }
    (walker.steps > 0).then_some(walker.effects)
}

struct Walker<'w> {
    context: &'w Context<'w>,
    function: usize,
    factory: InstructionInfoFactory,
    callees: HashMap<usize, Rc<Body<'w>>>,
    effects: Effects,
    /// How many more instructions it may run.
    steps: usize,
    /// How many callees deep it is.
    depth: usize,
    /// Notes are taken in a last pass, once the states have settled.
    noting: bool,
    /// By block of the function itself.
    noted: Vec<bool>,
    is_resolver: bool,
    /// Whether a test of constants is decided. A store through a pointer may have changed them, so
    /// that is done only in the code that asks the CPU, which tests such things as the highest leaf.
    trusts_constants: bool,
    /// See `Context::cached_by`.
    cached: Arc<[u64]>,
    /// It tests whether one of those variables still has its initial value.
    expects_first_call: bool,
}

impl<'w> Walker<'w> {
    /// If the function caches an answer, run it as it is first called, with the cache still empty.
    fn run_first_call(&mut self, body: &Body, entry: &State) -> Option<State> {
        let unset = Some(self.cached.clone()).filter(|cached| !cached.is_empty())?;
        let exit = self.run(
            body,
            State {
                unset: Some(unset),
                ..entry.clone()
            },
        );
        if !self.expects_first_call {
            // Another function may always fill the cache before this one is called.
            self.effects.doubt_all();
        }
        // Until the cache's answer is known, a walk of the later calls would only blur it.
        let is_new = |cell: &Cell| {
            let is_known = self.context.known.variables.at(cell.address).is_some();
            cell.value.is_flags() && self.cached.contains(&cell.address) && !is_known
        };
        let has_new = exit.iter().flat_map(|exit| exit.memory.all()).any(is_new);
        self.effects.is_stale = has_new && self.context.stage == Stage::Readable;
        exit
    }

    /// Gives the state in which the function returns, if it does.
    fn run(&mut self, body: &Body, entry: State) -> Option<State> {
        let (mut work, is_own) = (Worklist::new(self.context.layout, body), self.depth == 0);
        for block in body.side_entries().take_while(|_| is_own) {
            work.start_at(
                block,
                State {
                    ways: Ways::ALL.unsure(),
                    ..entry.clone()
                },
            );
        }
        work.start_at(*body.order.first()?, entry);
        let noting = std::mem::replace(&mut self.noting, false);
        while self.steps > 0
            && let Some((block, state)) = work.next(is_own)
        {
            work.leave(block, self.run_block(&body.graph, block, state));
        }
        self.noting = noting;
        self.effects.may_refuse |= work.may_refuse;
        let exit = work.finish();
        for &block in body.order.iter().filter(|_| noting) {
            if let Some(state) = work.state_at(block) {
                if is_own {
                    self.noted[block] = true;
                }
                self.run_block(&body.graph, block, state);
            }
        }
        exit
    }

    fn note_all(&mut self, graph: &Graph, instructions: &[Instruction], ways: Ways) {
        for instruction in instructions
            .iter()
            .filter(|_| self.noting && self.depth == 0)
        {
            (self.effects).note(self.context.layout, graph, instruction, ways);
        }
    }

    fn step<'s>(&self, state: &'s mut State, instruction: &'s Instruction) -> Step<'s>
    where
        'w: 's,
    {
        Step {
            context: self.context,
            function: self.function,
            state,
            instruction,
            stored: Vec::new(),
        }
    }

    fn run_block(&mut self, graph: &Graph, block: usize, mut state: State) -> Onward {
        let (mut onward, layout) = (Onward::default(), self.context.layout);
        let instructions = graph.block(block);
        let cost = instructions.len() + state.memory.all().len() / 8;
        self.steps = self.steps.saturating_sub(cost);
        for (index, instruction) in instructions.iter().enumerate() {
            if instruction.flow_control() == FlowControl::ConditionalBranch {
                return self.branch(graph, instruction, state);
            }
            self.note_all(graph, &instructions[index..=index], state.ways);
            let mut step = self.step(&mut state, instruction);
            if self.noting {
                self.effects.note_operands(&step);
            }
            match instruction.flow_control() {
                _ if instruction.mnemonic() == Mnemonic::Call => {
                    let ways = state.ways.unsure();
                    let Some(after) = self.call(instruction, state) else {
                        self.note_all(graph, &instructions[index + 1..], ways);
                        return onward;
                    };
                    state = after;
                }
                FlowControl::Return => {
                    if self.noting && self.depth == 0 {
                        let how = if self.is_resolver {
                            Use::Called
                        } else {
                            Use::Kept(Slot::Other)
                        };
                        let registers = result_registers(layout).iter();
                        for &number in registers.filter(|&&n| n == RAX || state.fresh >> n & 1 != 0)
                        {
                            let how = if number == RAX || layout.is_go {
                                how
                            } else {
                                Use::Left
                            };
                            self.effects
                                .use_register(layout, &state, number, how, Use::Left);
                        }
                    }
                    onward.exit = Some(state);
                    return onward;
                }
                FlowControl::IndirectBranch => return self.jump_indirectly(graph, block, state),
                FlowControl::UnconditionalBranch => {
                    self.jump(graph, instruction, state, &mut onward);
                    return onward;
                }
                _ => {
                    step.run(&mut self.factory);
                    for stored in step.stored.iter().filter(|_| self.noting) {
                        (self.effects).note_store(&step, stored);
                    }
                }
            }
        }
        let successors = &graph.blocks[block].successors;
        let states = std::iter::repeat_n(state, successors.len());
        onward.blocks = successors.iter().copied().zip(states).collect();
        onward
    }

    fn jump(&mut self, graph: &Graph, jump: &Instruction, mut state: State, onward: &mut Onward) {
        let (context, target) = (self.context, jump.near_branch64());
        if let Some(index) = graph.index_at(target) {
            return onward.blocks.push((graph.block_of(index), state));
        }
        match returns_of_cold_part(context.layout, context.index, graph, target) {
            Some(returns) => {
                state.ways = state.ways.unsure();
                (onward.blocks).extend(returns.into_iter().map(|back| (back, state.clone())));
            }
            None => onward.exit = self.call(jump, state),
        }
    }

    fn branch(&mut self, graph: &Graph, jump: &Instruction, state: State) -> Onward {
        let condition = jump.condition_code();
        let mut outcome = match jump.is_loopcc() {
            true => Outcome::default(),
            false => state.flags.outcome(condition),
        };
        if self.is_resolver {
            // An IFUNC's resolver tests nothing but the CPU, wherever it gets its answers.
            (outcome.unsure, outcome.is_faint) = (!(outcome.holds | outcome.fails), false);
        }
        let is_check = outcome.is_about_cpu();
        let decides = self.trusts(&state) || is_check;
        self.effects.has_check |= is_check && self.noting && !outcome.is_faint;
        let is_fixed = matches!(state.flags.left, Value::Data(Data { slot: Slot::Variable(at), .. }) if self.context.is_never_set(at));
        let is_on_flag = !is_check
            && !is_fixed
            && outcome.holds | outcome.fails != ALL
            && state.flags.may_test_flag(condition);
        let mut onward = Onward {
            // Finding where its sides meet takes time, and matters only near a variant.
            is_on_flag: is_on_flag
                && self.depth == 0
                && self.context.distance(self.function) <= CHOOSING_DISTANCE,
            branch: Some((outcome, state.ways)),
            ..Onward::default()
        };
        for (holds, mut state) in [(false, state.clone()), (true, state)] {
            state.forks +=
                u32::from(!decides || state.ways.possible & !(outcome.holds | outcome.fails) != 0);
            if decides {
                state.ways = state.ways.and(outcome.side(holds));
            }
            state.ways.plain &= if is_on_flag { 0 } else { ALL };
            state.narrow(condition, holds);
            if holds {
                self.note_all(graph, std::slice::from_ref(jump), state.ways);
            }
            match graph.index_at(jump.next_ip()) {
                _ if state.ways.possible == 0 => {}
                _ if holds => self.jump(graph, jump, state, &mut onward),
                next => onward
                    .blocks
                    .extend(next.map(|index| (graph.block_of(index), state))),
            }
        }
        onward
    }

    /// Whether a test that turns out the same on every CPU goes just that one way.
    fn trusts(&mut self, state: &State) -> bool {
        let (
            context,
            Comparison {
                left, right, bytes, ..
            },
        ) = (self.context, &state.flags);
        let is_initial =
            |&at: &u64| (1..=*bytes).any(|bytes| *left == context.layout.initial(at, bytes));
        let is_cached = |&at: &u64| {
            context
                .known
                .variables
                .at(at)
                .is_some_and(|cell| cell.value == *left)
        };
        if state.unset.is_some() {
            self.expects_first_call |=
                *left == right.low(*bytes) && self.cached.iter().any(is_initial);
        }
        // A test of an answer may ask whether the check has run yet. It is trusted only where
        // another walk takes its other side: the callee's own, or that of the first call.
        self.depth > 0
            || match left.may_be_answer() {
                true => self.expects_first_call && self.cached.iter().any(is_cached),
                false => self.trusts_constants || state.unset.is_some(),
            }
    }

    fn jump_indirectly(&mut self, graph: &Graph, block: usize, mut state: State) -> Onward {
        let (mut onward, instructions) = (Onward::default(), graph.block(block));
        let Some((jump, before)) = instructions.split_last() else {
            return onward;
        };
        let target = self.step(&mut state, jump).read(0);
        let mut rest = state.clone();
        rest.ways.plain = 0;
        let inside = |(cpus, address)| Some((cpus, graph.index_at(address)?));
        for (cpus, index) in target
            .numbers(state.ways.possible)
            .filter_map(inside)
            .filter(|_| target.is_by_cpu())
        {
            let mut state = state.clone();
            state.ways = state.ways.and(Ways::of(cpus));
            rest.ways = rest.ways.and(Ways::of(!cpus));
            onward.blocks.push((graph.block_of(index), state));
        }
        if rest.ways.possible == 0 {
            return onward;
        }
        let cases = &graph.blocks[block].successors;
        // A `switch` adds an offset from its table, or else jumps through the table's entry.
        let is_switch = before.last().is_some_and(|i| {
            i.mnemonic() == Mnemonic::Add && i.op0_register() == jump.op0_register()
        });
        if cases.is_empty() && !is_switch {
            onward.exit = self.call(jump, rest.clone());
        }
        let may_be_switch = is_switch || jump.memory_index_scale() == 8 || !cases.is_empty();
        if target.may_be_answer() || !may_be_switch {
            let is_faint = !target.is_answer();
            let outcome = Outcome {
                unsure: ALL,
                is_faint,
                ..Outcome::default()
            };
            onward.branch = Some((outcome, rest.ways));
            rest.ways = rest.ways.and(outcome.side(true));
        }
        onward
            .blocks
            .extend(cases.iter().map(|&case| (case, rest.clone())));
        onward.lost = (cases.is_empty() && !jump.is_ip_rel_memory_operand()).then_some(rest);
        onward
    }

    /// The state after a call or a tail call, if that returns.
    fn call(&mut self, instruction: &Instruction, mut state: State) -> Option<State> {
        let (context, layout, ways) = (self.context, self.context.layout, state.ways);
        let mut step = self.step(&mut state, instruction);
        step.spend();
        let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
        let pointer = match is_direct {
            true => {
                Value::exactly(index::resolve(layout, (instruction.near_branch64(), How::Call)).0)
            }
            false => step.read(0),
        };
        // What a virtual function returns is as good as a field of its object.
        let result = step.new_data(
            if pointer.exact().is_some() {
                Slot::Other
            } else {
                Slot::Field(0)
            },
            1,
        );
        let site = Site::new(context, instruction, pointer, &state);
        let has_room = self.depth < MOST_DEPTH && self.steps > STEPS_FOR_CALLEES / 4;
        let entered = (site.callee)
            .filter(|&f| has_room && site.is_worth_entering(f, &state, self.function, self.depth));
        let never_returns =
            (site.pointer.exact()).is_some_and(|at| context.index.never_returns(layout, at));
        let entered = entered.filter(|_| !never_returns);
        if self.noting {
            self.note_call(&site, instruction, &state, entered.is_some());
            if !is_direct {
                self.effects
                    .use_addresses(layout, &site.pointer, ways, Use::Called);
            }
            if never_returns && ways.possible == ALL {
                self.effects.note_variables(&state, |_| true);
            }
        }
        match entered {
            _ if never_returns => None,
            Some(callee) => Some(self.enter(callee, instruction, state)),
            None => {
                site.apply(&mut state, self.function, result);
                (state.ways.possible != 0).then_some(state)
            }
        }
    }

    fn note_call(
        &mut self,
        site: &Site,
        instruction: &Instruction,
        state: &State,
        is_entered: bool,
    ) {
        let (effects, ways) = (&mut self.effects, state.ways);
        if !is_entered {
            site.note(effects, state, self.function);
        }
        if let Value::Data(Data { slot, .. }) = site.pointer
            && ways.steady != ALL
        {
            effects.checked_calls.insert(slot);
        }
        if site.pointer == Value::LIKELY {
            effects.checked_calls.insert(Slot::Other);
        }
        let Some(target) = site.pointer.exact() else {
            return;
        };
        if conventions::MAPPERS.contains(&site.name)
            && self.depth == 0
            && conventions::maps_code(site.name, |n| site.argument(state, n))
        {
            effects.needs.push((CODE_FROM_DATA, instruction.ip(), ways));
        }
        let is_known = |value: &Value| value.may_be_answer() || value.on(ALL).known != 0;
        let arguments = site
            .arguments
            .iter()
            .filter(|(_, value)| is_known(value))
            .cloned()
            .collect();
        effects.calls.push(Call {
            caller: self.function,
            target,
            ways,
            arguments,
            is_entered,
        });
    }

    /// Walk a callee as a part of its caller.
    fn enter(&mut self, callee: usize, call: &Instruction, mut state: State) -> State {
        let body = self.callees.entry(callee);
        let body =
            Rc::clone(body.or_insert_with(|| {
                Body::new(self.context.layout, self.context.index, callee).into()
            }));
        self.trusts_constants |= self.context.index.outlines[callee].asks_cpu;
        let (top, plain) = (state.registers[RSP].clone(), state.ways.plain);
        if call.mnemonic() == Mnemonic::Call {
            state.push(&RETURN);
        }
        self.depth += 1;
        let exit = self.run(&body, state.clone());
        self.depth -= 1;
        // If no return was found, the callee may have left by a jump that was not followed.
        let mut exit = exit.unwrap_or_else(|| {
            state.registers[RAX] = Value::UNKNOWN;
            state.ways = state.ways.unsure();
            state
        });
        if let Some(top) = top.exact() {
            (exit.memory).retain(|cell| cell.address < VECTORS || cell.address >= top);
        }
        exit.ways.plain = plain & exit.ways.sure;
        (exit.registers[RSP], exit.fresh) = (top, 0);
        exit
    }
}
