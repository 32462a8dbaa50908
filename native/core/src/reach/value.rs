//! What is known of a value, bit by bit, on each of the CPUs in `cpus`.

use std::sync::Arc;

use super::cpus::{self, ALL, COUNT, Cpus};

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

    /// What holds of both. `varying` are the bits that tell CPUs apart, here and in `apply`.
    fn either(self, other: Bits, varying: u64) -> Bits {
        let known = self.known & other.known & !(self.value ^ other.value);
        Bits::new(known, self.value, varying)
    }

    fn apply(self, operation: Operation, other: Bits, varying: u64) -> Bits {
        use Operation::*;
        let (a, b, both) = (self.value, other.value, self.known & other.known);
        let shifted = |shift: fn(u64, u64) -> u64, filled: u64| match other.known & 63 {
            63 => {
                let [known, value, hidden] = [self.known, a, self.hidden].map(|x| shift(x, b & 63));
                Bits::new(known | filled, value, hidden)
            }
            _ => Bits::new(0, 0, if varying == 0 { 0 } else { !0 }),
        };
        let arithmetic = |result: u64| {
            let known = (both ^ both.wrapping_add(1)) & both;
            // A length or a pointer does not become a CPU check by having one added to it.
            let is_data = |bits: Bits| (bits.known | bits.hidden) & 0xff == 0;
            let is_hidden = varying != 0 && !is_data(self) && !is_data(other);
            Bits::new(known, result, if is_hidden { !0 } else { 0 })
        };
        match operation {
            And => Bits::new(both | !self.most() | !other.most(), a & b, varying),
            Add if self.most() & other.most() != 0 => arithmetic(a.wrapping_add(b)),
            Or | Add => Bits::new(both | a | b, a | b, varying),
            Xor => Bits::new(both, a ^ b, varying),
            Subtract => arithmetic(a.wrapping_sub(b)),
            ShiftLeft => shifted(|x, count| x << count, !(!0 << (b & 63))),
            ShiftRight => shifted(|x, count| x >> count, !(!0 >> (b & 63))),
            ShiftSigned => shifted(|x, count| (x as i64 >> count) as u64, 0),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Lanes {
    bits: [Bits; COUNT],
    /// The bits that are hidden, or that differ between CPUs.
    varying: u64,
    /// Its hidden bits are 1 where a feature is absent.
    pub inverted: bool,
    /// It was read from a variable, which holds something else until the check has run.
    pub stored: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    /// The same on every CPU.
    Plain(Bits),
    /// Whatever the variable at this address holds.
    Variable(u64),
    /// Some entry of the table at this address.
    Element(u64),
    /// It may be the answer of a CPU check, but came by a way that other data takes too.
    Doubtful,
    Cpu(Arc<Lanes>),
}

impl Value {
    pub const UNKNOWN: Value = Value::Plain(Bits::UNKNOWN);

    pub const fn exactly(value: u64) -> Self {
        Value::Plain(Bits::exactly(value))
    }

    /// The answer of a CPU check whose bits cannot be told.
    pub fn unreadable() -> Self {
        Value::by_cpu(|_| Bits::HIDDEN)
    }

    pub fn by_cpu(lane: impl FnMut(usize) -> Bits) -> Self {
        let bits: [Bits; COUNT] = std::array::from_fn(lane);
        let any = |part: fn(&Bits) -> u64| bits.iter().fold(0, |all, lane| all | part(lane));
        let varying = any(|b| b.hidden) | any(|b| b.value) & any(|b| !b.most());
        match varying == 0 && bits.iter().all(|lane| *lane == bits[0]) {
            true => Value::Plain(bits[0]),
            false => Value::Cpu(Arc::new(Lanes {
                bits,
                varying,
                inverted: false,
                stored: false,
            })),
        }
    }

    pub fn on(&self, cpu: usize) -> Bits {
        match self {
            Value::Plain(bits) => *bits,
            Value::Cpu(lanes) => lanes.bits[cpu],
            _ => Bits::UNKNOWN,
        }
    }

    pub fn exact(&self) -> Option<u64> {
        match self {
            Value::Plain(bits) => bits.exact(),
            _ => None,
        }
    }

    pub fn lanes(&self) -> Option<&Lanes> {
        match self {
            Value::Cpu(lanes) => Some(lanes),
            _ => None,
        }
    }

    pub fn varying(&self) -> u64 {
        self.lanes().map_or(0, |lanes| lanes.varying)
    }

    /// Whether it is all about the CPU, as opposed to data that some CPUs compute another way.
    /// A few of its bits may hang on settings.
    pub fn is_flags(&self) -> bool {
        let low_bits = (self.on(0).known | self.on(0).hidden) as u8;
        self.varying() != 0 && low_bits.count_ones() > 4
    }

    /// The highest leaf of `cpuid` does not, since it is open only on the future CPU.
    pub fn tells_real_cpus_apart(&self) -> bool {
        let differs = |cpu| self.on(cpu).hidden != 0 || self.on(cpu) != self.on(0);
        self.varying() != 0 && cpus::each(ALL & !cpus::FUTURE).any(differs)
    }

    pub fn may_tell_cpu(&self) -> bool {
        matches!(self, Value::Cpu(_) | Value::Doubtful)
    }

    pub fn marked(mut self, mark: impl FnOnce(&mut Lanes)) -> Value {
        if let Value::Cpu(lanes) = &mut self {
            mark(Arc::make_mut(lanes));
        }
        self
    }

    fn made_from(self, sources: [&Value; 2]) -> Value {
        let mut sources = sources.into_iter().filter_map(Value::lanes);
        let stored = sources.clone().any(|lanes| lanes.stored);
        let inverted = sources.any(|lanes| lanes.inverted);
        self.marked(|lanes| (lanes.stored, lanes.inverted) = (stored, inverted))
    }

    /// The bits that do not become unreadable when they are mixed with ordinary data. A feature that
    /// a CPU is known to have may be switched off, but a test of it is then no stricter a check.
    fn stay_readable(&self, other: &Value, cpu: usize) -> u64 {
        let (own, others) = (self.on(cpu), other.on(cpu));
        let may_be_set = own.most() & self.varying() | others.most() & other.varying();
        match 1 << cpu {
            cpus::FUTURE => 0,
            _ => may_be_set & !own.hidden & !others.hidden,
        }
    }

    pub fn apply(&self, operation: Operation, other: &Value) -> Value {
        let varying = self.varying() | other.varying();
        let lane = |cpu| {
            let is_bitwise = matches!(operation, Operation::And | Operation::Or | Operation::Xor);
            let kept = self.stay_readable(other, cpu) * u64::from(is_bitwise);
            self.on(cpu)
                .apply(operation, other.on(cpu), varying & !kept)
        };
        let is_sum = operation == Operation::Add;
        match (self, other) {
            (Value::Doubtful, _) | (_, Value::Doubtful) if !is_sum => Value::Doubtful,
            (Value::Doubtful, flags) | (flags, Value::Doubtful) if flags.is_flags() => {
                Value::Doubtful
            }
            (Value::Cpu(_), _) | (_, Value::Cpu(_)) => Value::by_cpu(lane).made_from([self, other]),
            _ => Value::Plain(lane(0)),
        }
    }

    pub fn with(&self, operation: Operation, constant: u64) -> Value {
        self.apply(operation, &Value::exactly(constant))
    }

    pub fn low(&self, bytes: usize) -> Value {
        match self {
            Value::Plain(bits) => Value::Plain(bits.low(bytes)),
            Value::Variable(_) => self.clone(),
            _ if bytes >= 8 => self.clone(),
            _ => self.with(Operation::And, mask(bytes)),
        }
    }

    pub fn sign_extended(&self, bytes: usize) -> Value {
        let spare = 64 - 8 * bytes.clamp(1, 8) as u64;
        (self.with(Operation::ShiftLeft, spare)).with(Operation::ShiftSigned, spare)
    }

    /// Where two paths meet, each taken by some CPUs. This is how `if (avx2) level = 3` is read.
    pub fn merge(&self, own: Cpus, other: &Value, others: Cpus) -> Value {
        self.merge_paths(own, other, others, ALL)
    }

    /// On the `undecided` CPUs, the paths may have parted at a check that could not be read.
    pub fn merge_paths(&self, own: Cpus, other: &Value, others: Cpus, undecided: Cpus) -> Value {
        let varying = self.varying() | other.varying();
        let lane = |cpu: usize| match (own >> cpu & 1, others >> cpu & 1) {
            (1, 0) => self.on(cpu),
            (0, 1) => other.on(cpu),
            _ => {
                let kept = self.stay_readable(other, cpu) * u64::from(!undecided >> cpu & 1);
                self.on(cpu).either(other.on(cpu), varying & !kept)
            }
        };
        match (self, other) {
            _ if self == other || others == 0 => self.clone(),
            _ if own == 0 => other.clone(),
            (Value::Doubtful, _) | (_, Value::Doubtful) => Value::Doubtful,
            _ if own == others && !self.may_tell_cpu() && !other.may_tell_cpu() => {
                Value::Plain(lane(0))
            }
            _ => Value::by_cpu(lane).made_from([self, other]),
        }
    }

    /// Sets the unreadable bits that are 1 in another answer on these CPUs. A detection is walked
    /// both alone and from its caller, and only one of those walks may know all its inputs.
    pub fn with_ones_of(&self, answer: &Value, cpus: Cpus) -> Value {
        if self.varying() == 0 || !answer.is_flags() {
            return self.clone();
        }
        let lane = |cpu: usize| {
            let bits = self.on(cpu);
            let ones = bits.hidden & (answer.on(cpu).value * u64::from(cpus >> cpu & 1));
            Bits::new(bits.known | ones, bits.value | ones, bits.hidden)
        };
        Value::by_cpu(lane).made_from([self, answer])
    }

    /// The result of an operation that is not modelled.
    pub fn blurred(&self) -> Value {
        match self {
            Value::Doubtful => Value::Doubtful,
            _ if self.varying() != 0 => Value::unreadable(),
            _ => Value::UNKNOWN,
        }
    }

    /// Each number that it is on some of these CPUs, with those CPUs.
    pub fn numbers(&self, among: Cpus) -> Vec<(u64, Cpus)> {
        if self.lanes().is_none() {
            return Vec::from_iter(self.exact().map(|number| (number, among)));
        }
        let mut numbers: Vec<(u64, Cpus)> = Vec::new();
        for (cpu, number) in cpus::each(among).filter_map(|c| Some((c, self.on(c).exact()?))) {
            match numbers.iter_mut().find(|(known, _)| *known == number) {
                Some((_, cpus)) => *cpus |= 1 << cpu,
                None => numbers.push((number, 1 << cpu)),
            }
        }
        numbers
    }
}
