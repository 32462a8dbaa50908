//! What one iteration of a loop does, and whether that amounts to waiting.

use iced_x86::{ConditionCode, FlowControl, Instruction, Mnemonic};
use rustc_hash::FxHashSet;

use super::values::{ANSWERED, CARRIED, Cell, GIVEN, POLLED, Value};

/// A wait reads a word or two, and perhaps the pointers to them.
const MOST_CELLS: usize = 4;

/// What happens on one path around the loop.
#[derive(Default)]
pub(super) struct Iteration {
    /// It stores or walks through memory.
    pub works: bool,
    /// It does more arithmetic than a wait needs, unless to decide when to yield.
    pub computes: bool,
    pub yields: bool,
    pub blocks: bool,
    /// It keeps a count of tries, or watches a clock.
    pub counts: bool,
    /// Calls to functions of which nothing is known.
    pub other_calls: usize,
    pub conditions: Vec<Condition>,
    pub loads: FxHashSet<Cell>,
    pub lock: Option<Cell>,
    /// A compare-and-swap that expects what it last saw, and whether it only sets bits.
    pub update: Option<bool>,
    /// This path is taken after a compare-and-swap that succeeded.
    pub swapped: bool,
    /// It counts in steps the size of an array element, and so is going through one.
    pub strides: bool,
}

/// A conditional branch on the path.
pub(super) struct Condition {
    pub flags: Value,
    /// It can leave the loop.
    pub leaves: bool,
    /// It compares by size, as a bounds check does.
    pub is_ordered: bool,
    /// The mask that it tests, and whether the path needs those bits clear.
    pub bits: Option<(u64, bool)>,
}

impl Iteration {
    /// It only compares several words by size, as a check that they were read at one moment does.
    pub fn rereads(&self) -> bool {
        self.loads.len() > 1 && self.conditions.iter().any(|test| test.is_ordered)
    }

    /// Whether only another thread can bring it to an end.
    /// The flags say whether any path of the loop has an atomic instruction, or a delay loop.
    pub fn polls(&self, may_lock: bool, has_delay: bool) -> bool {
        // A test that never changes would have been hoisted out of a loop that is meant to
        // repeat. The compiler has merged paths here, and this path is never taken twice.
        // The first test of a delay's counter is the exception.
        let never_changes = (self.conditions.iter())
            .any(|test| test.flags.is_invariant() && (test.flags.is(GIVEN) || !has_delay));
        let bits = || self.conditions.iter().filter_map(|test| test.bits);
        let is_unreal =
            never_changes || bits().any(|(mask, clear)| bits().any(|b| b == (mask, !clear)));
        // One count limits the tries, and a second may decide when to yield.
        let limits = (self.conditions.iter()).filter(|test| test.flags.is(CARRIED));
        let is_busy = self.blocks
            || self.strides
            || self.loads.len() > MOST_CELLS
            || limits.count() > 1 + usize::from(self.yields);
        // If it reads the lock before trying to take it, this path runs only after a lost race.
        let lost_a_race = self.lock.is_some_and(|lock| self.loads.contains(&lock));
        // Clang takes a bit lock by swapping the bit in, and then testing the old word.
        let updates = (self.update).is_some_and(|sets_bits| !(sets_bits && self.swapped));
        let waits_for = |test: &Condition| {
            test.flags.is(POLLED) && !test.flags.is(CARRIED)
                // A counted loop that merely consults memory on its way is not waiting for it.
                && (!self.counts || (test.leaves || may_lock) && !test.is_ordered)
                // A call whose answer is not what the loop waits for is work.
                && (test.flags.is(ANSWERED) || self.other_calls == 0)
        };
        !(is_unreal || lost_a_race || updates || is_busy) && self.conditions.iter().any(waits_for)
    }
}

/// What a retry count or a deadline needs. Anything else done to a carried value is real work.
pub(super) fn keeps_count(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Add | Sub | Inc | Dec | Lea | Shl | Or | And | Cmp | Test => true,
        Mov | Movsxd | Movzx | Cdqe | Xchg | Cmpxchg => true,
        _ if instruction.flow_control() != FlowControl::Next => true,
        _ => instruction.condition_code() != ConditionCode::None,
    }
}

/// What it takes to test a polled word, or to make the next one. `operand` is the second.
pub(super) fn inspects(instruction: &Instruction, operand: Value) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        // To pick a bit by the word is to look it up in a set, as a parser does with a character.
        Bt | Bts | Btr => operand.is_invariant(),
        Cmova | Cmovae | Cmovb | Cmovbe | Cmovg | Cmovge | Cmovl | Cmovle => false,
        Movsx | Xor | Not | Neg | Shr | Sar | Xadd | Andn | Imul => true,
        Movss | Movsd | Comiss | Comisd | Ucomiss | Ucomisd => true,
        _ => keeps_count(instruction),
    }
}
