//! Which CPUs take which side of a branch.

use iced_x86::ConditionCode;

use super::cpus::{self, ALL, Cpus, FUTURE};
use super::value::{Bits, Value, mask};

/// The CPUs that get to a place in a function.
///
/// A check that cannot be read is tried twice: as if it always said no, and as if it always said
/// yes. What runs both times does not depend on it, such as the code after an `if`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Ways {
    /// Those that are not ruled out.
    pub possible: Cpus,
    /// Those that no CPU check is known to keep out.
    pub open: Cpus,
    if_no: Cpus,
    if_yes: Cpus,
}

impl Ways {
    pub const ALL: Ways = Ways::of(ALL);
    /// For code that is entered in some way that was not found.
    pub const UNSURE: Ways = Ways {
        if_yes: 0,
        ..Ways::ALL
    };

    pub const fn of(cpus: Cpus) -> Ways {
        Ways {
            possible: cpus,
            open: cpus,
            if_no: cpus,
            if_yes: cpus,
        }
    }

    /// Those that get there whatever the unreadable checks say.
    pub fn sure(self) -> Cpus {
        self.if_no & self.if_yes
    }

    fn zip(self, other: Ways, join: fn(Cpus, Cpus) -> Cpus) -> Ways {
        Ways {
            possible: join(self.possible, other.possible),
            open: join(self.open, other.open),
            if_no: join(self.if_no, other.if_no),
            if_yes: join(self.if_yes, other.if_yes),
        }
    }

    pub fn and(self, other: Ways) -> Ways {
        self.zip(other, |a, b| a & b)
    }

    pub fn or(self, other: Ways) -> Ways {
        self.zip(other, |a, b| a | b)
    }
}

/// The flags, as the comparison that would have set them.
#[derive(Clone, PartialEq)]
pub(super) struct Comparison {
    pub left: Value,
    pub right: Value,
    pub bytes: usize,
}

/// How a condition turns out. On the CPUs in none of these sets, it depends on ordinary data.
#[derive(Clone, Copy, Default)]
pub(super) struct Outcome {
    holds: Cpus,
    fails: Cpus,
    unreadable: Cpus,
    doubtful: Cpus,
    /// Whether the condition seems to hold on the CPU that has more.
    holds_means_yes: bool,
    stored: bool,
}

impl Comparison {
    pub const UNKNOWN: Comparison = Comparison {
        left: Value::UNKNOWN,
        right: Value::UNKNOWN,
        bytes: 8,
    };

    pub fn outcome(&self, condition: ConditionCode) -> Outcome {
        use ConditionCode::{a, ae, e, g, ge, ne, ns, s};
        let (left, right) = (&self.left, &self.right);
        let lanes = left.lanes().or(right.lanes());
        let is_with_zero = [left, right].iter().any(|side| side.exact() == Some(0));
        let means_yes = match condition {
            e | ne => (condition == ne) == is_with_zero,
            s | ns => condition == s,
            _ => matches!(condition, a | ae | g | ge) == left.may_tell_cpu(),
        };
        let mut outcome = Outcome {
            holds_means_yes: means_yes != lanes.is_some_and(|lanes| lanes.inverted),
            stored: lanes.is_some_and(|lanes| lanes.stored),
            ..Outcome::default()
        };
        if *left == Value::Doubtful || *right == Value::Doubtful {
            outcome.doubtful = ALL;
            return outcome;
        }
        let mut undecided = 0;
        for cpu in cpus::each(if lanes.is_some() { ALL } else { 1 }) {
            let these = if lanes.is_some() { 1 << cpu } else { ALL };
            let (left, right) = (left.on(cpu).low(self.bytes), right.on(cpu).low(self.bytes));
            match decide(condition, left, right, self.bytes) {
                Some(true) => outcome.holds |= these,
                Some(false) => outcome.fails |= these,
                None if left.hidden | right.hidden != 0 => outcome.unreadable |= these,
                None => undecided |= these,
            }
        }
        let differs = |side: &Value| {
            cpus::each(ALL).any(|cpu| side.on(cpu).low(self.bytes) != side.on(0).low(self.bytes))
        };
        if undecided != ALL || lanes.is_some() && (differs(left) || differs(right)) {
            outcome.doubtful = undecided;
        }
        outcome
    }
}

fn decide(condition: ConditionCode, left: Bits, right: Bits, bytes: usize) -> Option<bool> {
    use ConditionCode::{a, ae, b, be, e, g, ge, l, le, ne, ns, s};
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
    pub fn is_about_cpu(self) -> bool {
        let is_fixed = |cpus: Cpus| cpus == ALL || self.stored && cpus | FUTURE == ALL;
        // Such a test asks whether the check has run yet, or is no check at all.
        !(is_fixed(self.holds) || is_fixed(self.fails))
            && self.holds | self.fails | self.unreadable | self.doubtful != 0
    }

    pub fn is_doubtful(self) -> bool {
        self.doubtful == ALL
    }

    /// For code in which every branch is known to be a CPU check.
    pub fn as_check(self) -> Outcome {
        Outcome {
            unreadable: ALL & !(self.holds | self.fails),
            doubtful: 0,
            ..self
        }
    }

    /// The CPUs on which the condition may turn out this way.
    pub fn side(self, holds: bool) -> Ways {
        let possible = ALL & !if holds { self.fails } else { self.holds };
        let unless = |cpus: Cpus, is_out: bool| possible & !if is_out { cpus } else { 0 };
        let is_yes = holds == self.holds_means_yes;
        Ways {
            possible,
            open: unless(self.unreadable, is_yes),
            if_no: unless(self.unreadable | self.doubtful, is_yes),
            if_yes: unless(self.unreadable | self.doubtful, !is_yes),
        }
    }

    /// One of two values, as `cmov` and `setcc` choose it.
    pub fn select(self, then: &Value, otherwise: &Value) -> Value {
        if self.doubtful == ALL {
            return Value::Doubtful;
        }
        let unsure = self.unreadable | self.doubtful;
        let merged = then.merge_paths(ALL & !self.fails, otherwise, ALL & !self.holds, unsure);
        if unsure == 0 || merged == Value::Doubtful || then == otherwise {
            return merged;
        }
        let lane = |cpu: usize| match merged.on(cpu) {
            bits if unsure >> cpu & 1 == 0 => bits,
            bits => Bits::new(bits.known, bits.value, !0),
        };
        let is_flag = then.exact() == Some(1) && otherwise.exact() == Some(0);
        Value::by_cpu(lane).marked(|lanes| lanes.inverted = is_flag && !self.holds_means_yes)
    }
}
