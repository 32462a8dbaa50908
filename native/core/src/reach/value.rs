//! What is known of a value, bit by bit, on each CPU. An *answer* is a value that a CPU check gave,
//! or one that was computed from such a value.

use std::sync::Arc;

use super::cpus::{ALL, Cpus, OLDEST, Ways, group};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bits {
    pub known: u64,
    /// Zero in the bits that are not known.
    pub value: u64,
    /// The unknown bits that depend on the CPU. The other unknown bits are ordinary data.
    pub hidden: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operation {
    And,
    Or,
    Xor,
    Add,
    Subtract,
    Multiply,
    ShiftLeft,
    ShiftRight,
    ShiftSigned,
}

pub(super) fn mask(bytes: usize) -> u64 {
    u64::MAX >> (64 - 8 * bytes.clamp(1, 8))
}

impl Bits {
    pub const UNKNOWN: Bits = Bits::new(0, 0, 0);
    pub const HIDDEN: Bits = Bits::new(0, 0, !0);

    pub const fn new(known: u64, value: u64, hidden: u64) -> Self {
        Bits {
            known,
            value: value & known,
            hidden: hidden & !known,
        }
    }

    pub const fn exactly(value: u64) -> Self {
        Bits::new(!0, value, 0)
    }

    /// Any number that has no more binary digits than `limit`.
    pub fn up_to(limit: u64) -> Self {
        Bits::new(!u64::MAX.unbounded_shr(limit.leading_zeros()), 0, 0)
    }

    pub fn exact(self) -> Option<u64> {
        (self.known == !0).then_some(self.value)
    }

    pub fn low(self, bytes: usize) -> Self {
        let mask = mask(bytes);
        Bits::new(self.known | !mask, self.value & mask, self.hidden)
    }

    /// The bits that may be 1.
    pub fn most(self) -> u64 {
        self.value | !self.known
    }

    /// Whether more than three bits of its low byte are unknown, and not because of the CPU. A word
    /// of features may have a few such bits, which settings decide.
    fn is_data(self) -> bool {
        ((self.known | self.hidden) as u8).count_zeros() > 3
    }

    /// Those of the result's unknown bits that are in `varying` count as hidden.
    fn apply(self, operation: Operation, other: Bits, varying: u64) -> Bits {
        use Operation::*;
        let (a, b, both) = (self.value, other.value, self.known & other.known);
        // A length, a pointer or a hash does not become an answer by being mixed with one.
        let is_mixed = self.is_data() || other.is_data();
        let spread = if varying == 0 || is_mixed { 0 } else { !0 };
        let shifted = |shift: fn(u64, u64) -> u64, filled: u64| match other.known & 63 {
            63 => {
                let [known, value, hidden] = [self.known, a, self.hidden].map(|x| shift(x, b & 63));
                Bits::new(known | filled, value, hidden)
            }
            _ if self.is_data() || varying == 0 => Bits::UNKNOWN,
            // An answer that is shifted by an unknown count is still one, as in a test of any bit.
            _ => Bits::HIDDEN,
        };
        let arithmetic = |result: u64| {
            // A carry spoils every bit above the first unknown one.
            let known = (both ^ both.wrapping_add(1)) & both;
            Bits::new(known, result, spread)
        };
        match operation {
            And => Bits::new(both | !self.most() | !other.most(), a & b, varying),
            Add if self.most() & other.most() != 0 => arithmetic(a.wrapping_add(b)),
            Or | Add => Bits::new(both | a | b, a | b, varying),
            Xor => Bits::new(both, a ^ b, varying & spread),
            Subtract => arithmetic(a.wrapping_sub(b)),
            Multiply => arithmetic(a.wrapping_mul(b)),
            ShiftLeft => shifted(|x, count| x << count, !(!0 << (b & 63))),
            ShiftRight => shifted(|x, count| x >> count, !(!0 >> (b & 63))),
            ShiftSigned => shifted(|x, count| (x as i64 >> count) as u64, 0),
        }
    }
}

/// Where a value, such as a function pointer, is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Slot {
    Variable(u64),
    /// At this offset in some structure or table.
    Field(u32),
    Other,
}

/// A value that has nothing to do with the CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Data {
    /// The same for all its copies, so that what a comparison shows of one holds for the rest.
    pub id: u32,
    pub slot: Slot,
    /// How many of its low bits may be 1.
    pub width: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Doubt {
    /// It is probably ordinary data, but came from a kind of place that also holds an answer, such
    /// as offset 8 of some structure. Storing it spreads no doubt, or all data would soon have one.
    Faint,
    /// It is most likely an answer.
    Likely,
}

impl Doubt {
    pub fn of(is_likely: bool) -> Self {
        [Doubt::Faint, Doubt::Likely][usize::from(is_likely)]
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Lanes {
    /// Each CPU is in one part. Sorted.
    parts: Vec<(Cpus, Bits)>,
    /// The bits that are hidden, or that differ between CPUs.
    varying: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    /// The same on every CPU.
    Plain(Bits),
    Data(Data),
    /// It may point at one of these addresses or past it, each on the CPUs given.
    Among(Arc<Vec<(Ways, u64)>>),
    /// It may be an answer, of which nothing can be read.
    Doubtful(Doubt),
    Cpu(Arc<Lanes>),
}

impl Value {
    pub const UNKNOWN: Value = Value::Plain(Bits::UNKNOWN);
    pub const ZERO: Value = Value::exactly(0);
    pub const LIKELY: Value = Value::Doubtful(Doubt::Likely);
    pub const FAINT: Value = Value::Doubtful(Doubt::Faint);

    pub const fn exactly(value: u64) -> Self {
        Value::Plain(Bits::exactly(value))
    }

    pub fn data(id: u32, slot: Slot) -> Self {
        let width = 64;
        Value::Data(Data { id, slot, width })
    }

    /// An answer whose bits cannot be told.
    pub fn unreadable() -> Self {
        Value::of_parts([(ALL, Bits::HIDDEN)])
    }

    /// The parts must cover each CPU once.
    pub fn of_parts(parts: impl IntoIterator<Item = (Cpus, Bits)>) -> Self {
        let mut parts = group(parts);
        let any = |bits: fn(Bits) -> u64| parts.iter().fold(0, |all, part| all | bits(part.1));
        let varying = any(|b| b.hidden) | any(|b| b.value) & any(|b| !b.most());
        if let ([(_, bits)], 0) = (&parts[..], varying) {
            return Value::Plain(*bits);
        }
        parts.sort_unstable_by_key(|part| part.0);
        Value::Cpu(Arc::new(Lanes { parts, varying }))
    }

    /// For a value that is not `Cpu`, what it is on all of them.
    fn common(&self) -> Bits {
        match self {
            Value::Plain(bits) => *bits,
            Value::Data(data) => Bits::new(u64::MAX.unbounded_shl(data.width.into()), 0, 0),
            _ => Bits::UNKNOWN,
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = (Cpus, Bits)> + Clone {
        let (own, common) = match self {
            Value::Cpu(lanes) => (&lanes.parts[..], None),
            _ => (&[][..], Some((ALL, self.common()))),
        };
        own.iter().copied().chain(common)
    }

    /// The sets of CPUs on which neither value varies, with the bits of both.
    pub fn pairs(&self, other: &Value) -> impl Iterator<Item = (Cpus, Bits, Bits)> {
        self.parts().flat_map(|(own, left)| {
            let shared = other.parts().filter(move |part| part.0 & own != 0);
            shared.map(move |(others, right)| (own & others, left, right))
        })
    }

    pub fn on(&self, cpu: Cpus) -> Bits {
        let part = self.parts().find(|part| part.0 & cpu != 0);
        part.map_or(Bits::UNKNOWN, |part| part.1)
    }

    pub fn exact(&self) -> Option<u64> {
        match self {
            Value::Plain(bits) => bits.exact(),
            _ => None,
        }
    }

    pub fn varying(&self) -> u64 {
        match self {
            Value::Cpu(lanes) => lanes.varying,
            _ => 0,
        }
    }

    pub fn doubt(&self) -> Option<Doubt> {
        match self {
            Value::Doubtful(doubt) => Some(*doubt),
            _ => None,
        }
    }

    /// Where it was loaded from, if it is ordinary data.
    pub fn slot(&self) -> Option<Slot> {
        match self {
            Value::Data(data) => Some(data.slot),
            _ => None,
        }
    }

    /// Whether it is one number on all CPUs, and one that passes a test.
    pub fn is_exactly(&self, test: impl FnOnce(u64) -> bool) -> bool {
        self.exact().is_some_and(test)
    }

    pub fn is_by_cpu(&self) -> bool {
        matches!(self, Value::Cpu(_))
    }

    pub fn may_be_answer(&self) -> bool {
        matches!(self, Value::Cpu(_) | Value::Doubtful(_))
    }

    pub fn is_answer(&self) -> bool {
        self.is_by_cpu() && !self.is_tinged() || *self == Value::LIKELY
    }

    /// Whether it is data of which a few bits may depend on the CPU. That is as weak a sign as a
    /// faint doubt.
    pub fn is_tinged(&self) -> bool {
        let is_alike = |(_, bits): (_, Bits)| bits.is_data() && bits.known == self.on(ALL).known;
        self.is_by_cpu() && self.parts().all(is_alike)
    }

    /// Whether some of its bits are known to differ between CPUs, or the oldest has none hidden.
    pub fn is_readable(&self) -> bool {
        let any = |bits: fn(Bits) -> u64| self.parts().fold(0, |all, part| all | bits(part.1));
        let differs = any(|bits| bits.value) & any(|bits| !bits.most()) != 0;
        self.is_by_cpu() && !self.is_tinged() && (differs || self.on(OLDEST).hidden == 0)
    }

    /// Whether it is a flag or a word of features, and not data that some CPUs compute another way.
    pub fn is_flags(&self) -> bool {
        self.varying() != 0 && self.parts().all(|(_, bits)| !bits.is_data())
            || *self == Value::LIKELY
    }

    pub fn apply(&self, operation: Operation, other: &Value) -> Value {
        use Operation::{Add, And, Or, ShiftRight, Subtract};
        if let Some(doubt) = self.doubt().max(other.doubt()) {
            let is_data = |value: &Value| !value.may_be_answer() && value.common().is_data();
            let is_test =
                matches!(operation, And | Or) || operation == ShiftRight && !is_data(self);
            // A length, a pointer or a hash does not become an answer by being mixed with one.
            return match !is_test && (is_data(self) || is_data(other)) {
                true => Value::UNKNOWN,
                false => Value::Doubtful(doubt),
            };
        }
        match (self, other) {
            (Value::Among(..), _) if matches!(operation, Add | Subtract) => self.clone(),
            (_, Value::Among(..)) if operation == Add => other.clone(),
            (Value::Cpu(_), _) | (_, Value::Cpu(_)) => {
                let varying = self.varying() | other.varying();
                let part =
                    |(cpus, a, b): (Cpus, Bits, Bits)| (cpus, a.apply(operation, b, varying));
                Value::of_parts(self.pairs(other).map(part))
            }
            _ => Value::Plain(self.common().apply(operation, other.common(), 0)),
        }
    }

    pub fn with(&self, operation: Operation, constant: u64) -> Value {
        self.apply(operation, &Value::exactly(constant))
    }

    pub fn low(&self, bytes: usize) -> Value {
        match *self {
            _ if bytes >= 8 => self.clone(),
            Value::Plain(bits) => Value::Plain(bits.low(bytes)),
            // The low bytes get their own id, since `al < 8` says nothing about the rest of rax.
            Value::Data(data) if usize::from(data.width) > 8 * bytes => Value::Data(Data {
                id: data.id ^ (bytes as u32) << 28,
                width: 8 * bytes as u8,
                ..data
            }),
            Value::Cpu(_) => self.with(Operation::And, mask(bytes)),
            _ => self.clone(),
        }
    }

    pub fn sign_extended(&self, bytes: usize) -> Value {
        let spare = 64 - 8 * bytes.clamp(1, 8) as u64;
        (self.with(Operation::ShiftLeft, spare)).with(Operation::ShiftSigned, spare)
    }

    /// Where two paths meet, each taken by some CPUs. This is how `if (avx2) level = 3` is read.
    pub fn merge(&self, own: Cpus, other: &Value, others: Cpus) -> Value {
        self.merge_paths(own, other, others, 0)
    }

    /// On the `undecided` CPUs the paths parted at a check that could not be read, so a constant
    /// that differs between them is an answer too.
    pub fn merge_paths(&self, own: Cpus, other: &Value, others: Cpus, undecided: Cpus) -> Value {
        if self == other || others == 0 {
            return self.clone();
        } else if own == 0 {
            return other.clone();
        } else if let Some(doubt) = self.doubt().max(other.doubt()) {
            return Value::Doubtful(doubt);
        } else if let (Value::Data(a), Value::Data(b)) = (self, other)
            && a.id == b.id
        {
            return Value::Data(if a.width > b.width { *a } else { *b });
        }
        let varying = self.varying() | other.varying();
        let either = |a: Bits, b: Bits, hidden| {
            Bits::new(a.known & b.known & !(a.value ^ b.value), a.value, hidden)
        };
        if own == others && undecided == 0 && !self.is_by_cpu() && !other.is_by_cpu() {
            return Value::Plain(either(self.common(), other.common(), 0));
        }
        let both = own & others;
        Value::of_parts(self.pairs(other).flat_map(|(cpus, a, b)| {
            let constant = (a.known | a.hidden) & (b.known | b.hidden);
            let is_flag = |bits: Bits| bits.exact().is_some_and(|number| number <= 1);
            let chosen = constant | u64::from(is_flag(a) || is_flag(b));
            [
                (cpus & !others, a),
                (cpus & others & !own, b),
                (cpus & both & !undecided, either(a, b, varying)),
                (cpus & both & undecided, either(a, b, varying | chosen)),
            ]
        }))
    }

    /// The result of an operation that is not modelled.
    pub fn blurred(&self) -> Value {
        match self {
            Value::Doubtful(_) | Value::Among(..) => self.clone(),
            _ if self.is_flags() => Value::unreadable(),
            _ => Value::UNKNOWN,
        }
    }

    /// Each number that it may be, with those of these CPUs on which it may.
    pub fn choices(&self, among: Ways) -> impl Iterator<Item = (Ways, u64)> + Clone {
        let listed = match self {
            Value::Among(addresses) => &addresses[..],
            _ => &[],
        };
        let exact = (self.parts()).filter_map(|(cpus, bits)| Some((Ways::of(cpus), bits.exact()?)));
        let all = exact.chain(listed.iter().copied());
        all.map(move |(ways, number)| (ways.and(among), number))
            .filter(|(ways, _)| ways.possible != 0)
    }

    pub fn numbers(&self, among: Cpus) -> impl Iterator<Item = (Cpus, u64)> + Clone {
        (self.choices(Ways::of(among))).map(|(ways, number)| (ways.possible, number))
    }
}
