//! Where a value in a loop comes from, what one iteration does, and whether that is waiting.

use iced_x86::{ConditionCode, FlowControl, Instruction, Mnemonic, Register};
use rustc_hash::FxHashSet;

use crate::decode::operand::Address;
use crate::flow::Place;

/// A wait reads a word or two, and perhaps the pointers to them.
const MOST_CELLS: usize = 4;

/// A memory operand's base, index and offset. The base is named by where it was when the loop began.
pub(super) type Cell = (Place, Register, u64);

/// It depends on the iteration before, as a counter or a moving pointer does.
pub(super) const CARRIED: u8 = 1;
/// It depends on something that another thread can change.
pub(super) const POLLED: u8 = 2;
/// It depends on something that was settled before the loop.
pub(super) const GIVEN: u8 = 4;
/// It was polled on the iteration before.
pub(super) const STALE: u8 = 8;
/// It depends on the result of a function of which nothing is known.
pub(super) const ANSWERED: u8 = 16;

/// The default is a constant that the loop itself makes.
#[derive(Clone, Copy, Default)]
pub(super) struct Value {
    /// Any of the bits above.
    pub origins: u8,
    pub known: Option<Known>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Known {
    Number(u64),
    StackPointer(Address),
    /// Exactly what a load from here gave.
    Loaded(Cell),
    /// The address of the function that this GOT slot holds.
    Import(u64),
    /// Something with bits set in it, as a lock word is when it is taken.
    BitsSet,
    /// The flags of a compare-and-swap.
    Swapped,
    /// Exactly what this place held when the iteration began.
    Initial(Place),
}

impl Value {
    pub fn new(origins: u8, known: Option<Known>) -> Value {
        Value { origins, known }
    }

    pub fn exactly(known: Known) -> Value {
        Value::new(0, Some(known))
    }

    pub fn is(self, any_of: u8) -> bool {
        self.origins & any_of != 0
    }

    pub fn is_invariant(self) -> bool {
        !self.is(POLLED | CARRIED)
    }
}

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

/// Reading twice until the two agree is how one takes a snapshot, not how one waits.
pub(super) fn is_reread(a: Value, b: Value) -> bool {
    let same_cell = matches!(a.known, Some(Known::Loaded(_))) && a.known == b.known;
    let is_exchanged = |value: Value| value.is(POLLED) && value.known.is_none();
    same_cell || is_exchanged(a) && is_exchanged(b) && a.is(STALE) != b.is(STALE)
}
