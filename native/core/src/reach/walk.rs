//! Runs one function on all the CPUs at once, and notes which of them get where.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind};

use super::branch::Outcome;
use super::calls::Site;
use super::cells::{Cell, VECTORS};
use super::context::{CHOOSING_DISTANCE, Context, Stage};
use super::conventions;
use super::cpus::{ALL, Cpus, Ways};
use super::effects::{Call, Effects, Use};
use super::index::{self, How};
use super::layout::Layout;
use super::machine::Step;
use super::routes::{Routes, cut_after_last_calls, gather_loops, returns_of_cold_part};
use super::state::{CALLER_STACK, RAX, RETURN, RSP, State};
use super::usage::result_registers;
use super::value::{Data, Slot, Value};
use crate::flow::Graph;

/// Stands among the features for code that a program makes or loads as data.
pub(super) const CODE_FROM_DATA: &str = "code-from-data";
/// These keep the work linear in the size of the function.
const STEPS_PER_INSTRUCTION: usize = 24;
const STEPS_FOR_CALLEES: usize = 60_000;
const MOST_TURNS: usize = 512;
const MOST_DEPTH: usize = 4;
const VISITS_BEFORE_WIDENING: u32 = 3;

/// None if the function is too tangled to settle.
pub(super) fn walk(context: &Context, function: usize) -> Option<Effects> {
    let body = Body::new(context, function);
    let mut walker = Walker {
        context,
        function,
        factory: InstructionInfoFactory::new(),
        callees: HashMap::new(),
        effects: Effects::default(),
        steps: STEPS_FOR_CALLEES + STEPS_PER_INSTRUCTION * body.graph.instructions.len(),
        depth: 0,
        noting: true,
        cached: context.cached_by(function).into(),
        has_tested_cache: false,
        reached: BTreeSet::new(),
        trusts_constants: context.near_check.contains(&function)
            || context.is_go_initializer(function),
        is_resolver: context
            .layout
            .is_resolver(context.layout.start_of(function)),
    };
    let mut entry = State::on_entry();
    for (register, value) in context.known.arguments.get(&function).into_iter().flatten() {
        entry.pass(*register, value, CALLER_STACK);
    }
    let (cached, mut exits) = (walker.cached.clone(), Vec::new());
    if !cached.is_empty() {
        let unset = Some(cached.clone());
        exits.extend(walker.run(
            &body,
            State {
                unset,
                ..entry.clone()
            },
        ));
        if !walker.has_tested_cache {
            // It does not expect to find them unset, so another function may always set them first.
            walker.effects.doubt_all();
        }
        // A later call would read a cache that is not known yet, and so blur the answer.
        let is_new = |cell: &Cell| {
            cell.value.is_flags()
                && cached.contains(&cell.address)
                && context.known.variables.at(cell.address).is_none()
        };
        walker.effects.is_stale = context.stage == Stage::Readable
            && exits
                .iter()
                .any(|exit| exit.memory.all().iter().any(is_new));
    }
    if !walker.effects.is_stale {
        exits.extend(walker.run(&body, entry));
    }
    let unreached = if walker.has_dead_code(&body) {
        Ways::of(0)
    } else {
        Ways::ALL.unsure()
    };
    for block in 0..body.order.len() {
        if !walker.reached.contains(&block) {
            walker.note_all(&body.graph, body.graph.block(block), unreached);
        }
    }
    exits
        .iter()
        .for_each(|exit| walker.effects.note_variables(exit, |_| true));
    if let Some(exit) = merged(context, exits) {
        let results = result_registers(context.layout).iter();
        let results = results.map(|&number| (number, exit.registers[number].clone()));
        // Go returns arrays on the stack.
        let given = context
            .known
            .arguments
            .get(&function)
            .map_or(&[][..], |given| given);
        let is_result =
            |word: &(usize, Value)| context.layout.is_go && given.iter().all(|g| g.1 != word.1);
        let on_stack = exit.words_on_stack(CALLER_STACK).filter(is_result);
        walker.effects.exit = Some((exit.ways, results.chain(on_stack).collect()));
    }
    (walker.steps > 0).then_some(walker.effects)
}

struct Body<'b> {
    graph: Graph<'b>,
    /// The blocks, each before those that it leads to, but for loops.
    order: Vec<usize>,
    /// By block, its place in `order`.
    rank: Vec<usize>,
    /// By block, whether the function's start leads to it.
    has_way: Vec<bool>,
    routes: OnceCell<Routes>,
}

impl<'b> Body<'b> {
    fn new(context: &Context<'b>, function: usize) -> Self {
        let program = context.layout.program;
        let mut graph = Graph::new(program, &program.functions[function]);
        let (_, has_way) = graph.forward_order();
        cut_after_last_calls(context.layout, context.index, &mut graph);
        let (mut order, _) = graph.forward_order();
        let rank = gather_loops(&graph, &mut order);
        Body {
            graph,
            order,
            rank,
            has_way,
            routes: OnceCell::new(),
        }
    }
}

/// What is known at the start of a block.
#[derive(Clone, Default)]
struct Arrival {
    state: Option<Box<State>>,
    visits: u32,
    /// `State::forks` at the last visit.
    forks: u32,
    /// No way to it was found, as for a landing pad.
    is_stray: bool,
    /// The CPUs at each check whose two sides meet again here.
    rejoined: Ways,
    /// A check leads straight here. So a branch on data that does too may be part of the same
    /// condition, as in `if (forced || has_avx2)`, and proves nothing.
    is_checked: bool,
    /// The CPUs that are sure to get here other than by a branch on data.
    direct: Cpus,
}

impl Arrival {
    /// Says whether that changed anything.
    fn add(&mut self, state: State, layout: &Layout, widen: bool) -> bool {
        match &mut self.state {
            Some(known) => known.merge(&state, layout, widen),
            none => none.replace(state.into()).is_none(),
        }
    }

    fn state(&self) -> Option<State> {
        let mut state = State::clone(self.state.as_ref()?);
        if self.is_checked {
            state.ways.sure &= self.direct;
            state.ways.plain &= self.direct;
        }
        state.ways = state
            .ways
            .or(self.rejoined.and(Ways::of(state.ways.possible)));
        Some(state)
    }
}

/// Where the paths go at the end of a block.
#[derive(Default)]
struct Onward {
    blocks: Vec<(usize, State)>,
    exit: Option<State>,
    /// Those that leave by a jump through a table that was not found.
    lost: Option<State>,
    /// If the block ends in a conditional branch, how that turns out and who gets to it.
    branch: Option<(Outcome, Ways)>,
    /// See `Ways::plain`.
    is_on_flag: bool,
}

struct Walker<'w> {
    context: &'w Context<'w>,
    function: usize,
    factory: InstructionInfoFactory,
    callees: HashMap<usize, Rc<Body<'w>>>,
    effects: Effects,
    steps: usize,
    /// How many callees deep it is.
    depth: usize,
    /// Notes are taken in a last pass, once the states have settled.
    noting: bool,
    is_resolver: bool,
    trusts_constants: bool,
    /// See `Context::cached_by`.
    cached: Arc<[u64]>,
    has_tested_cache: bool,
    /// The blocks of the function itself that have been noted.
    reached: BTreeSet<usize>,
}

impl<'w> Walker<'w> {
    /// Gives the state in which the function returns, if it does.
    fn run(&mut self, body: &Body, entry: State) -> Option<State> {
        let noting = std::mem::replace(&mut self.noting, false);
        let (arrivals, exit) = self.settle(body, entry)?;
        self.noting = noting;
        for &block in body.order.iter().filter(|_| noting) {
            if let Some(state) = arrivals[block].state() {
                self.reached.extend((self.depth == 0).then_some(block));
                self.run_block(&body.graph, block, state);
            }
        }
        exit
    }

    /// Run the blocks until their states no longer change. Also gives the state at the return.
    fn settle(&mut self, body: &Body, entry: State) -> Option<(Vec<Arrival>, Option<State>)> {
        let (graph, layout, count) = (&body.graph, self.context.layout, body.order.len());
        // The last one stands for the return.
        let mut arrivals = vec![Arrival::default(); count + 1];
        let (mut pending, mut exits) = (BTreeSet::new(), vec![None; count]);
        let mut lost: Option<State> = None;
        let (mut earlier, mut earlier_exits, mut turns, mut last) = (Vec::new(), Vec::new(), 0, 0);
        let from_side = State {
            ways: Ways::ALL.unsure(),
            ..entry.clone()
        };
        let mut next = vec![(0, entry)];
        next.extend(
            self.side_entries(graph)
                .map(|block| (block, from_side.clone())),
        );
        let (mut is_stray, mut is_by_data) = (false, false);
        let is_alive = self.depth > 0 || !self.has_dead_code(body);
        let mut strays = (0..count)
            .filter(|&block| is_alive && !body.has_way[block] && !is_padding(graph.block(block)));
        while self.steps > 0 && count > 0 {
            for (block, state) in next.drain(..) {
                // A loop in which every branch was decided, such as one over a table of features, is
                // run a turn at a time. The turns are merged only for the notes.
                let is_unrolled = body.rank[block] <= last
                    && turns < MOST_TURNS
                    && arrivals[block].visits == 1
                    && arrivals[block].forks == state.forks
                    && pending.range(..=last).next().is_none();
                if is_unrolled {
                    turns += 1;
                    for &inner in &body.order[body.rank[block]..=last] {
                        earlier.extend(arrivals[inner].state.take().map(|state| (inner, *state)));
                        earlier_exits.extend(exits[inner].take().map(|exit: Box<State>| *exit));
                        arrivals[inner].visits = 0;
                    }
                }
                let arrival = &mut arrivals[block];
                let direct = if is_by_data {
                    0
                } else {
                    state.ways.sure & !arrival.direct
                };
                arrival.direct |= direct;
                if arrival.state.is_none() {
                    arrival.is_stray = is_stray;
                }
                // Too little is known in a stray block to let it spoil what is known elsewhere.
                let is_changed = (!is_stray || arrival.is_stray)
                    && arrival.add(state, layout, arrival.visits > VISITS_BEFORE_WIDENING);
                pending.extend((is_changed || direct != 0).then_some(body.rank[block]));
            }
            let Some(block) = pending.pop_first().map(|position| body.order[position]) else {
                let stray = strays.find(|&block| arrivals[block].state.is_none());
                let Some(block) = stray.filter(|_| self.depth == 0 || lost.is_some()) else {
                    break;
                };
                (is_stray, is_by_data) = (lost.is_none(), false);
                next.push((block, lost.clone().unwrap_or_else(unexplained)));
                continue;
            };
            arrivals[block].visits += 1;
            last = body.rank[block];
            let state = arrivals[block].state()?;
            arrivals[block].forks = state.forks;
            let onward = self.run_block(graph, block, state);
            (next, is_stray) = (onward.blocks, arrivals[block].is_stray);
            exits[block] = onward.exit.filter(|_| !is_stray).map(Box::new);
            if let Some(state) = onward.lost.filter(|_| !is_stray) {
                // Which jump leads to which case is not known, so a case is sure only if all are.
                let known = lost.get_or_insert_with(|| state.clone());
                let sure = known.ways.sure & state.ways.sure;
                known.merge(&state, layout, false);
                known.ways.sure = sure;
            }
            let check = onward.branch.filter(|(outcome, _)| outcome.is_about_cpu());
            is_by_data = onward.branch.is_some()
                && check.is_none()
                && next.len() + usize::from(exits[block].is_some()) > 1;
            let is_on_flag = onward.is_on_flag
                && self.depth == 0
                && self.context.distance(self.function) <= CHOOSING_DISTANCE;
            if let Some((outcome, ways)) = check.or(onward.branch.filter(|_| is_on_flag)) {
                let routes =
                    (body.routes).get_or_init(|| Routes::new(layout, self.context.index, graph));
                let meeting = routes.meeting(block, !outcome.is_faint && !is_on_flag);
                for (side, state) in next.iter_mut().filter(|_| !outcome.is_faint && !is_on_flag) {
                    let side = past_jump(graph, *side);
                    arrivals[side].is_checked |= Some(side) != meeting;
                    // The side that goes on meets no other, so its values tell nothing of the
                    // check.
                    if routes.may_end(block) {
                        state.ways.steady |= ways.steady & state.ways.possible;
                        self.effects.may_refuse |= outcome.unsure != 0;
                    }
                }
                if let Some(meeting) = meeting {
                    let (old, ways) = (
                        arrivals[meeting].rejoined,
                        ways.and(Ways::of(if is_on_flag {
                            ways.plain
                        } else {
                            outcome.unsure
                        })),
                    );
                    arrivals[meeting].rejoined = old.or(ways);
                    if old.or(ways) != old && arrivals[meeting].state.is_some() {
                        pending.insert(body.rank[meeting]);
                    }
                }
            }
        }
        for (block, state) in earlier {
            arrivals[block].add(state, layout, false);
        }
        let exits = exits
            .into_iter()
            .flatten()
            .map(|exit| *exit)
            .chain(earlier_exits);
        arrivals[count].state = merged(self.context, exits).map(Box::new);
        let exit = arrivals[count].state();
        Some((arrivals, exit))
    }

    /// Whether the blocks that nothing jumps to never run, as when `#ifdef` has left out their
    /// test. With unwind data they may be landing pads, and with a return, routines that are found
    /// by offset.
    fn has_dead_code(&self, body: &Body) -> bool {
        let strays = (0..body.order.len()).filter(|&block| !body.has_way[block]);
        let mut code = strays.flat_map(|block| body.graph.block(block));
        let extent = self.context.nodes.extent(self.function);
        let mut users = self.context.index.users(extent.start + 1..extent.end);
        self.context.index.outlines[self.function].may_have_dead_code
            && code
                .all(|i| i.flow_control() != FlowControl::Return && body.graph.callee(i).is_none())
            && users.all(|(_, how)| how == How::Call)
    }

    /// The blocks that other functions jump to, as assembly may. A cold part's jumps back are not
    /// such.
    fn side_entries(&self, graph: &Graph) -> impl Iterator<Item = usize> + use<> {
        let (layout, index) = (self.context.layout, self.context.index);
        let own = &index.outlines[self.function].mentions;
        let is_cold_part = |other| {
            own.iter()
                .any(|m| layout.function_holding(m.0) == Some(other))
        };
        let is_entered = |block: &usize| {
            let mut users = index.users_of(graph.block(*block)[0].ip(), How::Call);
            users.any(|other| !is_cold_part(other))
        };
        let blocks = 1..if self.depth == 0 {
            graph.blocks.len()
        } else {
            0
        };
        blocks.filter(is_entered).collect::<Vec<_>>().into_iter()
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
        // A callee's tests of its arguments are decided, and so are those of `cpuid`'s highest
        // leaf. Other constants are not trusted that far, as a store through a pointer may have
        // changed them.
        let (is_check, flags) = (outcome.is_about_cpu(), &state.flags);
        let holds_left = |&at: &u64| match state.unset {
            Some(_) => {
                flags.left == flags.right.low(flags.bytes)
                    && (1..=flags.bytes)
                        .any(|bytes| flags.left == self.context.layout.initial(at, bytes))
            }
            None => self
                .context
                .known
                .variables
                .at(at)
                .is_some_and(|cell| cell.value == flags.left),
        };
        let tests_cache = self.cached.iter().any(holds_left);
        self.has_tested_cache |= tests_cache;
        // Where a test of whether the check has run yet is decided, another walk takes its other side.
        let decides = is_check
            || self.depth > 0
            || match flags.left.may_be_answer() {
                true => tests_cache,
                false => self.trusts_constants || state.unset.is_some(),
            };
        self.effects.has_check |= is_check && self.noting && !outcome.is_faint;
        let is_on_flag = !is_check
            && outcome.holds | outcome.fails != ALL
            && flags.may_test_flag(condition)
            && !matches!(flags.left, Value::Data(Data { slot: Slot::Variable(at), .. }) if self.context.is_never_set(at));
        let mut onward = Onward {
            is_on_flag,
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
        let body = Rc::clone(body.or_insert_with(|| Body::new(self.context, callee).into()));
        self.trusts_constants |= self.context.index.outlines[callee].asks_cpu;
        let (top, plain) = (state.registers[RSP].clone(), state.ways.plain);
        if call.mnemonic() == Mnemonic::Call {
            state.push(&RETURN);
        }
        self.depth += 1;
        let exit = self.run(&body, state.clone());
        self.depth -= 1;
        // It may only seem never to return, as when it leaves by a way that was not followed.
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

fn merged(context: &Context, states: impl IntoIterator<Item = State>) -> Option<State> {
    states.into_iter().reduce(|mut all, state| {
        all.merge(&state, context.layout, false);
        all
    })
}

/// The state in a block that is entered in some way that was not found.
fn unexplained() -> State {
    let mut state = State::on_entry();
    state.ways = state.ways.unsure();
    state
}

/// The block that one which is only a jump leads to, or else the block itself.
fn past_jump(graph: &Graph, block: usize) -> usize {
    match (graph.block(block), &graph.blocks[block].successors[..]) {
        ([only], &[next]) if only.mnemonic() == Mnemonic::Jmp => next,
        _ => block,
    }
}

fn is_padding(block: &[Instruction]) -> bool {
    (block.iter()).all(|i| matches!(i.mnemonic(), Mnemonic::Nop | Mnemonic::Int3))
}
