//! Which CPUs take which side of a branch.

use iced_x86::ConditionCode;

use super::cpus::{ALL, Cpus, Ways};
use super::value::{Bits, Data, Doubt, Value, mask};

/// Which of the flags are as a comparison would have set them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Valid {
    All,
    ZeroAndSign,
    Carry,
    None,
}

/// The flags, as the comparison that would have set them.
#[derive(Clone, PartialEq)]
pub(super) struct Comparison {
    pub left: Value,
    pub right: Value,
    pub bytes: usize,
    pub valid: Valid,
}

/// How a condition turns out. On the CPUs in none of these sets, it depends on ordinary data.
#[derive(Clone, Copy, Default)]
pub(super) struct Outcome {
    pub holds: Cpus,
    pub fails: Cpus,
    /// On these it may depend on an answer that cannot be read.
    pub unsure: Cpus,
    pub is_faint: bool,
}

impl Comparison {
    pub const UNKNOWN: Comparison = Comparison::depending_on(Value::UNKNOWN);

    /// Flags that were computed from a value in some way that is not modelled.
    pub const fn depending_on(left: Value) -> Self {
        Comparison::new(left, Value::UNKNOWN, 8, Valid::None)
    }

    pub const fn new(left: Value, right: Value, bytes: usize, valid: Valid) -> Self {
        Comparison {
            left,
            right,
            bytes,
            valid,
        }
    }

    pub fn outcome(&self, condition: ConditionCode) -> Outcome {
        use ConditionCode::{ae, b, e, ne, ns, s};
        if let Some(doubt) = self.left.doubt().max(self.right.doubt()) {
            return Outcome::unreadable(doubt == Doubt::Faint);
        }
        let mut outcome = Outcome::default();
        let is_valid = match self.valid {
            Valid::All => true,
            Valid::ZeroAndSign => matches!(condition, e | ne | s | ns),
            Valid::Carry => matches!(condition, b | ae),
            Valid::None => false,
        };
        let (mut first, mut is_hidden, mut differs) = (None, false, false);
        for (cpus, left, right) in self.left.pairs(&self.right) {
            let (left, right) = (left.low(self.bytes), right.low(self.bytes));
            is_hidden |= left.hidden | right.hidden != 0;
            differs |= *first.get_or_insert((left, right)) != (left, right);
            match decide(condition, left, right, self.bytes).filter(|_| is_valid) {
                Some(true) => outcome.holds |= cpus,
                Some(false) => outcome.fails |= cpus,
                None => {}
            }
        }
        if is_hidden || differs {
            outcome.unsure = !(outcome.holds | outcome.fails);
            // If the answer is exact and yet decides the branch on no CPU, the other operand is
            // likely a length, and the answer its limit.
            let is_limit = !is_hidden && outcome.unsure == ALL;
            outcome.is_faint = is_limit || !self.left.is_answer() && !self.right.is_answer();
        }
        outcome
    }

    /// Whether this may test a flag, as opposed to a length, a pointer's order or two constants.
    pub fn may_test_flag(&self, condition: ConditionCode) -> bool {
        let is_order = self.bytes == 8
            && self.valid == Valid::All
            && !matches!(condition, ConditionCode::e | ConditionCode::ne);
        !is_order && self.left.exact().and(self.right.exact()).is_none()
    }

    /// A value, and a limit that it cannot exceed on one side of a branch.
    pub fn limit(&self, condition: ConditionCode, holds: bool) -> Option<(Data, &Value)> {
        use ConditionCode::{a, ae, b, be, g, ge, l, le};
        let is_left_lower = match condition {
            _ if self.valid != Valid::All || self.bytes != 8 => return None,
            b | be | l | le => holds,
            a | ae | g | ge => !holds,
            _ => return None,
        };
        let (lower, limit) = match is_left_lower {
            true => (&self.left, &self.right),
            false => (&self.right, &self.left),
        };
        // What is held against a limit that a check has set is a length, and so is not negative.
        let is_unsigned = matches!(condition, a | ae | b | be) || limit.varying() != 0;
        let is_known = limit.parts().all(|(_, bits)| bits.most() >> 63 == 0);
        match lower {
            Value::Data(data) if is_unsigned && is_known => Some((*data, limit)),
            _ => None,
        }
    }
}

fn decide(condition: ConditionCode, left: Bits, right: Bits, bytes: usize) -> Option<bool> {
    use ConditionCode::{a, ae, b, be, e, g, ge, l, le, ne, ns, s};
    if matches!(condition, s | ns) && right.exact() != Some(0) {
        let difference = left.exact()?.wrapping_sub(right.exact()?);
        return Some((difference >> (8 * bytes - 1) & 1 != 0) == (condition == s));
    }
    // With the sign bit flipped, signed numbers are in the order of unsigned ones.
    let is_signed = matches!(condition, l | le | g | ge | s | ns);
    let sign = u64::from(is_signed) * (mask(bytes) / 2 + 1);
    let [left, right] = [left, right].map(|bits| Bits::new(bits.known, bits.value ^ sign, 0));
    let is_less = |x: Bits, y: Bits| match () {
        () if x.most() < y.value => Some(true),
        () => (x.value >= y.most()).then_some(false),
    };
    let answer = match condition {
        e | ne if (left.value ^ right.value) & left.known & right.known != 0 => false,
        e | ne => left.exact()? == right.exact()?,
        b | ae | l | ge | s | ns => is_less(left, right)?,
        a | be | g | le => is_less(right, left)?,
        _ => return None,
    };
    Some(answer != matches!(condition, ne | ae | ge | ns | be | le))
}

impl Outcome {
    pub fn unreadable(is_faint: bool) -> Self {
        Outcome {
            unsure: ALL,
            is_faint,
            ..Outcome::default()
        }
    }
    /// A test that turns out the same on every CPU is no check. It may ask whether the check has
    /// run yet, so both of its sides are taken.
    pub fn is_about_cpu(self) -> bool {
        self.holds != ALL && self.fails != ALL && self.holds | self.fails | self.unsure != 0
    }

    /// The CPUs on which the condition may turn out this way.
    pub fn side(self, holds: bool) -> Ways {
        let possible = !if holds { self.fails } else { self.holds };
        let sure = possible & !self.unsure;
        Ways {
            possible,
            steady: if self.is_faint { possible } else { sure },
            sure,
            plain: sure,
        }
    }
}
