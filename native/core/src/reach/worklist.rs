//! Decides which block of a function runs next, until the state at each block no longer changes.

use std::collections::BTreeSet;

use super::body::Body;
use super::branch::Outcome;
use super::cpus::{Cpus, NEWEST, Ways};
use super::layout::Layout;
use super::state::State;

/// How many turns of loops are run one at a time, in one function.
const MOST_TURNS: usize = 512;

/// Where the paths go at the end of a block.
#[derive(Default)]
pub(super) struct Onward {
    pub blocks: Vec<(usize, State)>,
    pub exit: Option<State>,
    /// Those that leave by a jump through a table that was not found.
    pub lost: Option<State>,
    /// If the block ends in a branch, how that turns out and which CPUs get to it.
    pub branch: Option<(Outcome, Ways)>,
    /// The branch is no check, but may be on a flag: see `Ways::plain`.
    pub is_on_flag: bool,
}

impl Onward {
    pub fn go_to(&mut self, blocks: &[usize], state: State) {
        let states = std::iter::repeat_n(state, blocks.len());
        self.blocks.extend(blocks.iter().copied().zip(states));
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
    /// The CPUs that were at a branch whose sides meet again here. Whichever side they took, they
    /// get here.
    rejoined: Ways,
    /// A check leads straight here. So a branch on data that does too may be part of the same
    /// condition, as in `if (forced || has_avx2)`, and proves nothing.
    is_checked: bool,
    /// The CPUs that are sure to get here other than by a branch on data.
    direct: Cpus,
}

impl Arrival {
    /// Says whether that changed anything.
    fn add(&mut self, state: State, layout: &Layout, visits: u32) -> bool {
        match &mut self.state {
            Some(known) => known.merge(&state, layout, visits),
            none => none.replace(state.into()).is_none(),
        }
    }

    fn state(&self) -> Option<State> {
        let mut state = State::clone(self.state.as_ref()?);
        let ways = &mut state.ways;
        if self.is_checked {
            ways.sure &= self.direct;
        }
        *ways = ways.or(self.rejoined.and(Ways::of(ways.possible)));
        ways.plain &= ways.sure;
        Some(state)
    }
}

pub(super) struct Worklist<'w> {
    layout: &'w Layout<'w>,
    body: &'w Body<'w>,
    /// By block. One more at the end stands for the return.
    arrivals: Vec<Arrival>,
    /// The blocks that are to run, by their place in `Body::order`.
    pending: BTreeSet<usize>,
    /// The blocks that the function's start does not lead to, and that have yet to be tried.
    strays: std::vec::IntoIter<usize>,
    /// By block, the state in which it returns.
    exits: Vec<Option<Box<State>>>,
    /// See `Onward::lost`. The strays are then taken to be that table's cases.
    lost: Option<State>,
    /// The states of the turns of loops that are over, by block.
    earlier: Vec<(usize, State)>,
    turns: usize,
    /// A check may end the program on some CPUs, but which is not sure.
    pub may_refuse: bool,
}

impl<'w> Worklist<'w> {
    pub fn new(layout: &'w Layout<'w>, body: &'w Body<'w>) -> Self {
        Worklist {
            layout,
            body,
            arrivals: vec![Arrival::default(); body.order.len() + 1],
            pending: BTreeSet::new(),
            strays: body.strays.clone().into_iter(),
            exits: vec![None; body.order.len()],
            lost: None,
            earlier: Vec::new(),
            turns: 0,
            may_refuse: false,
        }
    }

    pub fn start_at(&mut self, block: usize, state: State) {
        self.arrive(block, state, false, false);
    }

    /// The block to run next, with its state. A stray runs only `with_strays` or as a lost case.
    pub fn next(&mut self, with_strays: bool) -> Option<(usize, State)> {
        if self.pending.is_empty() && (with_strays || self.lost.is_some()) {
            let block = (self.strays).find(|&block| self.arrivals[block].state.is_none())?;
            let state = (self.lost.clone()).unwrap_or_else(|| State::on_entry().unsure());
            self.arrive(block, state, self.lost.is_none(), false);
        }
        let block = self.body.order[self.pending.pop_first()?];
        let arrival = &mut self.arrivals[block];
        let state = arrival.state()?;
        (arrival.visits, arrival.forks) = (arrival.visits + 1, state.forks);
        Some((block, state))
    }

    /// Hand on the states in which a block has ended.
    pub fn leave(&mut self, block: usize, mut onward: Onward) {
        let is_stray = self.arrivals[block].is_stray;
        self.exits[block] = onward.exit.take().filter(|_| !is_stray).map(Box::new);
        if let Some(state) = onward.lost.take().filter(|_| !is_stray) {
            // Which jump leads to which case is not known, so a case is sure only if all are.
            let known = self.lost.get_or_insert_with(|| state.clone());
            let sure = known.ways.sure & state.ways.sure;
            known.merge(&state, self.layout, 0);
            known.ways.sure = sure;
        }
        let sides = onward.blocks.len() + usize::from(self.exits[block].is_some());
        let mut is_by_data = false;
        match onward.branch {
            Some((outcome, ways)) if outcome.is_about_cpu() => {
                self.pass_check(block, (outcome, ways), &mut onward.blocks)
            }
            Some((_, ways)) => {
                is_by_data = sides > 1;
                if onward.is_on_flag {
                    let mut plain = Ways::of(0);
                    plain.plain = ways.plain;
                    self.rejoin(self.body.routes().meeting(block, false), plain);
                }
            }
            None => {}
        }
        for (next, state) in onward.blocks {
            self.start_turn(self.body.rank[next], self.body.rank[block], state.forks);
            self.arrive(next, state, is_stray, is_by_data);
        }
    }

    fn pass_check(&mut self, block: usize, check: (Outcome, Ways), sides: &mut [(usize, State)]) {
        let ((outcome, ways), routes) = (check, self.body.routes());
        let meeting = routes.meeting(block, !outcome.is_faint);
        for (side, state) in sides.iter_mut().filter(|_| !outcome.is_faint) {
            let side = self.body.past_jump(*side);
            self.arrivals[side].is_checked |= Some(side) != meeting;
            // If one side ends the program, the other is never merged with it. So the constants
            // that it sets are no answers.
            if routes.may_end(block) {
                state.ways.steady |= ways.steady & state.ways.possible;
                self.may_refuse |= outcome.unsure != 0;
            }
        }
        if let (Some(meeting), [(first, a), (second, b)]) = (meeting, sides) {
            for (side, other, state) in [(*first, *second, a), (*second, *first, b)] {
                if state.ways.possible & NEWEST == 0 && self.body.may_refuse(side, other, meeting) {
                    state.ways = state.ways.unsure();
                    self.may_refuse = true;
                }
            }
        }
        self.rejoin(meeting, ways.and(Ways::of(outcome.unsure)));
    }

    fn rejoin(&mut self, meeting: Option<usize>, ways: Ways) {
        let Some(meeting) = meeting else { return };
        let arrival = &mut self.arrivals[meeting];
        let joined = arrival.rejoined.or(ways);
        if std::mem::replace(&mut arrival.rejoined, joined) != joined && arrival.state.is_some() {
            self.pending.insert(self.body.rank[meeting]);
        }
    }

    /// Unroll a loop in which every branch was decided, such as one over a table of features. At
    /// the jump back, set this turn's states aside, so that the next turn's are not merged with them.
    fn start_turn(&mut self, first: usize, last: usize, forks: u32) {
        let start = &self.arrivals[self.body.order[first]];
        let is_decided = first <= last && (start.visits, start.forks) == (1, forks);
        if !is_decided || self.turns == MOST_TURNS || self.pending.range(..=last).next().is_some() {
            return;
        }
        self.turns += 1;
        for &block in &self.body.order[first..=last] {
            let (arrival, exit) = (&mut self.arrivals[block], self.exits[block].take());
            arrival.visits = 0;
            for (block, state) in [(block, arrival.state.take()), (self.exits.len(), exit)] {
                self.earlier.extend(state.map(|state| (block, *state)));
            }
        }
    }

    fn arrive(&mut self, block: usize, state: State, is_stray: bool, is_by_data: bool) {
        let arrival = &mut self.arrivals[block];
        let direct = !arrival.direct & if is_by_data { 0 } else { state.ways.sure };
        arrival.direct |= direct;
        if arrival.state.is_none() {
            arrival.is_stray = is_stray;
        }
        // Too little is known in a stray block to let it spoil what is known elsewhere.
        let is_changed =
            (!is_stray || arrival.is_stray) && arrival.add(state, self.layout, arrival.visits);
        self.pending
            .extend((is_changed || direct != 0).then_some(self.body.rank[block]));
    }

    /// Merge the turns of each loop, and give the state at the return.
    pub fn finish(&mut self) -> Option<State> {
        let end = self.exits.len();
        let exits = self.exits.drain(..).flatten().map(|state| (end, *state));
        for (block, state) in self.earlier.drain(..).chain(exits) {
            self.arrivals[block].add(state, self.layout, 0);
        }
        self.arrivals[end].state()
    }

    /// Once it is finished. None for a block that no CPU gets to.
    pub fn state_at(&self, block: usize) -> Option<State> {
        self.arrivals[block].state()
    }
}
