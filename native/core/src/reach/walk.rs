//! Runs one function on all the CPUs at once, and notes which of them get where.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic};

use super::body::Body;
use super::branch::Outcome;
use super::calls::Site;
use super::cells::{Cell, VECTORS};
use super::context::{Context, Stage};
use super::cpus::{ALL, Ways};
use super::effects::Effects;
use super::state::{CALLER_STACK, RAX, RETURN, RSP, State};
use super::usage::result_registers;
use super::value::Value;
use super::worklist::{Onward, Worklist};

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
        is_resolver: layout.resolvers.contains(&layout.start_of(function)),
        trusts_constants: context.near_check.contains(&function)
            || context.is_go_initializer(function),
        cached: context.cached_by(function).into(),
        expects_first_call: false,
    };
    let given = (context.known.arguments.get(&function)).map_or(&[][..], |given| given);
    let mut entry = State::on_entry();
    for (number, value) in given {
        entry.pass(*number, value, CALLER_STACK);
    }
    let mut exits = Vec::from_iter(walker.run_first_call(&body, entry.clone()));
    if !walker.effects.is_stale {
        exits.extend(walker.run(&body, entry));
    }
    // A branch on constants has kept every CPU from these blocks, and the constants may be wrong.
    let ways = Ways::of(if body.has_dead_code { 0 } else { ALL }).unsure();
    for block in 0..body.order.len() {
        if !walker.noted[block] {
            walker.note_all(&body, body.graph.block(block), ways);
        }
    }
    let mut effects = walker.effects;
    (exits.iter()).for_each(|exit| effects.note_variables(exit, |_| true));
    if let [exit, others @ ..] = &mut exits[..] {
        (others.iter()).for_each(|other| _ = exit.merge(other, layout, 0));
        let in_register = |&number: &usize| (number, exit.registers[number].clone());
        let in_registers = result_registers(layout).iter().map(in_register);
        // Go returns arrays on the stack.
        let is_result = |word: &(usize, Value)| layout.is_go && given.iter().all(|g| g.1 != word.1);
        let on_stack = exit.words_on_stack(CALLER_STACK).filter(is_result);
        effects.exit = Some((exit.ways, in_registers.chain(on_stack).collect()));
    }
    (walker.steps > 0).then_some(effects)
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

impl Walker<'_> {
    /// If the function caches an answer, run it as it is first called, with the cache still empty.
    fn run_first_call(&mut self, body: &Body, mut entry: State) -> Option<State> {
        entry.unset = Some(Some(self.cached.clone()).filter(|cached| !cached.is_empty())?);
        let exit = self.run(body, entry);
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
            work.start_at(block, entry.clone().unsure());
        }
        work.start_at(*body.order.first()?, entry);
        let noting = std::mem::replace(&mut self.noting, false);
        while self.steps > 0
            && let Some((block, state)) = work.next(is_own)
        {
            work.leave(block, self.run_block(body, block, state));
        }
        self.noting = noting;
        self.effects.may_refuse |= work.may_refuse;
        let exit = work.finish();
        for &block in body.order.iter().filter(|_| noting) {
            if let Some(state) = work.state_at(block) {
                if is_own {
                    self.noted[block] = true;
                }
                self.run_block(body, block, state);
            }
        }
        exit
    }

    fn note_all(&mut self, body: &Body, code: &[Instruction], ways: Ways) {
        for instruction in code.iter().filter(|_| self.noting && self.depth == 0) {
            (self.effects).note(self.context.layout, &body.graph, instruction, ways);
        }
    }

    fn run_block(&mut self, body: &Body, block: usize, mut state: State) -> Onward {
        let (mut onward, instructions) = (Onward::default(), body.graph.block(block));
        let cost = instructions.len() + state.memory.all().len() / 8;
        self.steps = self.steps.saturating_sub(cost);
        for (index, instruction) in instructions.iter().enumerate() {
            if instruction.flow_control() == FlowControl::ConditionalBranch {
                return self.branch(body, instruction, state);
            }
            self.note_all(body, &[*instruction], state.ways);
            let mut step = self.context.step(self.function, &mut state, instruction);
            if self.noting {
                self.effects.note_operands(&step);
            }
            match instruction.flow_control() {
                _ if instruction.mnemonic() == Mnemonic::Call => {
                    let ways = state.ways.unsure();
                    let Some(after) = self.call(instruction, state) else {
                        self.note_all(body, &instructions[index + 1..], ways);
                        return onward;
                    };
                    state = after;
                }
                FlowControl::Return => {
                    if self.noting && self.depth == 0 {
                        (self.effects).note_results(self.context.layout, &state, self.is_resolver);
                    }
                    onward.exit = Some(state);
                    return onward;
                }
                FlowControl::IndirectBranch => return self.jump_indirectly(body, block, state),
                FlowControl::UnconditionalBranch => {
                    self.jump(body, instruction, state, &mut onward);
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
        onward.go_to(&body.graph.blocks[block].successors, state);
        onward
    }

    fn jump(&mut self, body: &Body, jump: &Instruction, state: State, onward: &mut Onward) {
        if let Some(block) = body.block_at(jump.near_branch64()) {
            onward.blocks.push((block, state));
        } else if let Some(returns) = body.returns_of_cold_part(jump.near_branch64()) {
            onward.go_to(&returns, state.unsure());
        } else {
            onward.exit = self.call(jump, state);
        }
    }

    fn branch(&mut self, body: &Body, jump: &Instruction, state: State) -> Onward {
        let (context, condition) = (self.context, jump.condition_code());
        let mut outcome = match jump.is_loopcc() {
            true => Outcome::default(),
            false => state.flags.outcome(condition),
        };
        let undecided = !(outcome.holds | outcome.fails);
        if self.is_resolver {
            // An IFUNC's resolver tests nothing but the CPU, wherever it gets its answers.
            (outcome.unsure, outcome.is_faint) = (undecided, false);
        }
        let is_check = outcome.is_about_cpu();
        let decides = self.trusts(&state) || is_check;
        self.effects.has_check |= is_check && self.noting && !outcome.is_faint;
        let is_on_flag = !is_check
            && undecided != 0
            && state.flags.may_test_flag(condition)
            && context.constant_behind(&state.flags.left).is_none();
        let mut onward = Onward {
            // Finding where its sides meet takes time, and matters only near a variant.
            is_on_flag: is_on_flag && self.depth == 0 && context.may_choose(self.function),
            branch: Some((outcome, state.ways)),
            ..Onward::default()
        };
        for (holds, mut state) in [(false, state.clone()), (true, state)] {
            state.forks += u32::from(!decides || state.ways.possible & undecided != 0);
            if decides {
                state.ways = state.ways.and(outcome.side(holds));
            }
            state.ways = state.ways.past_flag(is_on_flag);
            state.narrow(condition, holds);
            if holds {
                self.note_all(body, &[*jump], state.ways);
            }
            match holds {
                _ if state.ways.possible == 0 => {}
                true => self.jump(body, jump, state, &mut onward),
                false => onward.go_to(body.block_at(jump.next_ip()).as_slice(), state),
            }
        }
        onward
    }

    /// Whether a test that turns out the same on every CPU goes just that one way.
    fn trusts(&mut self, state: &State) -> bool {
        let (context, left, bytes) = (self.context, &state.flags.left, state.flags.bytes);
        let is_initial = |&at: &u64| (1..=bytes).any(|n| *left == context.layout.initial(at, n));
        if state.unset.is_some() && *left == state.flags.right.low(bytes) {
            self.expects_first_call |= self.cached.iter().any(is_initial);
        }
        // A test of an answer may ask whether the check has run yet. It is trusted only where
        // another walk takes its other side: the callee's own, or that of the first call.
        let mut cached = (self.cached.iter()).filter_map(|&at| context.known.variables.at(at));
        match left.may_be_answer() {
            _ if self.depth > 0 => true,
            true => self.expects_first_call && cached.any(|cell| cell.value == *left),
            false => self.trusts_constants || state.unset.is_some(),
        }
    }

    fn jump_indirectly(&mut self, body: &Body, block: usize, mut state: State) -> Onward {
        let mut onward = Onward::default();
        let [before @ .., jump] = body.graph.block(block) else {
            return onward;
        };
        let target = self.context.step(self.function, &mut state, jump).read(0);
        let mut rest = state.clone();
        rest.ways.plain = 0;
        for (cpus, address) in target.numbers(state.ways.possible) {
            if let Some(case) = body.block_at(address).filter(|_| target.is_by_cpu()) {
                let mut state = state.clone();
                state.ways = state.ways.and(Ways::of(cpus));
                rest.ways = rest.ways.and(Ways::of(!cpus));
                onward.blocks.push((case, state));
            }
        }
        if rest.ways.possible == 0 {
            return onward;
        }
        let cases = &body.graph.blocks[block].successors;
        // A `switch` adds an offset from its table, or else jumps through the table's entry.
        let is_switch = before.last().is_some_and(|i| {
            i.mnemonic() == Mnemonic::Add && i.op0_register() == jump.op0_register()
        });
        if cases.is_empty() && !is_switch {
            onward.exit = self.call(jump, rest.clone());
        }
        let may_be_switch = is_switch || jump.memory_index_scale() == 8 || !cases.is_empty();
        if target.may_be_answer() || !may_be_switch {
            let outcome = Outcome::unreadable(!target.is_answer());
            onward.branch = Some((outcome, rest.ways));
            rest.ways = rest.ways.and(outcome.side(true));
        }
        onward.go_to(cases, rest.clone());
        onward.lost = (cases.is_empty() && !jump.is_ip_rel_memory_operand()).then_some(rest);
        onward
    }

    /// The state after a call or a tail call, if that returns.
    fn call(&mut self, instruction: &Instruction, mut state: State) -> Option<State> {
        let site = Site::new(self.context, self.function, instruction, &mut state);
        let has_room = self.depth < MOST_DEPTH && self.steps > STEPS_FOR_CALLEES / 4;
        let entered = (site.callee).filter(|_| has_room && !site.never_returns);
        let entered = entered.filter(|&callee| site.is_worth_entering(callee, &state, self.depth));
        if self.noting {
            site.note(&mut self.effects, &state, entered.is_some(), self.depth);
        }
        match entered {
            _ if site.never_returns => None,
            Some(callee) => Some(self.enter(callee, instruction, state)),
            None => Some(site.apply(state)).filter(|state| state.ways.possible != 0),
        }
    }

    /// Walk a callee as a part of its caller.
    fn enter(&mut self, callee: usize, call: &Instruction, mut state: State) -> State {
        let new = || Body::new(self.context.layout, self.context.index, callee).into();
        let body = Rc::clone(self.callees.entry(callee).or_insert_with(new));
        self.trusts_constants |= self.context.index.outlines[callee].asks_cpu;
        let (top, plain) = (state.registers[RSP].clone(), state.ways.plain);
        if call.mnemonic() == Mnemonic::Call {
            state.push(&RETURN);
        }
        self.depth += 1;
        let exit = self.run(&body, state.clone());
        self.depth -= 1;
        // If no return was found, the callee may have left by a jump that was not followed.
        state.registers[RAX] = Value::UNKNOWN;
        let mut exit = exit.unwrap_or(state.unsure());
        if let Some(top) = top.exact() {
            (exit.memory).retain(|cell| cell.address < VECTORS || cell.address >= top);
        }
        exit.ways.plain = plain & exit.ways.sure;
        (exit.registers[RSP], exit.fresh) = (top, 0);
        exit
    }
}
