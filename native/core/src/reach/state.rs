//! The registers and memory of a function at one place, and how two paths merge there.

use iced_x86::{ConditionCode, Register};

use super::branch::{Comparison, Outcome};
use super::cells::{Cell, Cells, VECTORS, span};
use super::cpus::{ALL, Cpus, Ways, group};
use super::layout::Layout;
use super::value::{Bits, Data, Doubt, Operation, Slot, Value, mask};

const STACK: u64 = 0x7f00 << 32;
/// Where a function's arguments on the stack start, above its return address.
pub(super) const CALLER_STACK: u64 = STACK + 8;
/// How far into a structure an answer is looked for, from the address that the code names.
pub(super) const STRUCTURE_BYTES: u64 = 256;
const STACK_ARGUMENTS: usize = 10;
/// Further stores are forgotten, which keeps each step cheap.
const MOST_CELLS: usize = 256;

#[derive(Clone)]
pub(super) struct State {
    pub ways: Ways,
    pub registers: [Value; 16],
    /// A bit for each register that was written since the last call, and so may be an argument.
    pub fresh: u16,
    /// A bit for each register that was copied or indexed since it was written, and so may be a
    /// leftover.
    pub spent: u16,
    /// Answers were copied in a way that was not followed, so any part of the stack may hold one.
    pub is_smeared: bool,
    pub flags: Comparison,
    pub memory: Cells,
}

pub(super) const RAX: usize = 0;
pub(super) const RCX: usize = 1;
pub(super) const RDX: usize = 2;
pub(super) const RBX: usize = 3;
pub(super) const RSP: usize = 4;
pub(super) const RBP: usize = 5;
pub(super) const RSI: usize = 6;
pub(super) const RDI: usize = 7;

impl State {
    pub fn on_entry() -> Self {
        let argument = |number| Data {
            id: number as u32,
            slot: Slot::Other,
            width: 64,
        };
        let mut registers = std::array::from_fn(|number| Value::Data(argument(number)));
        registers[RSP] = Value::exactly(STACK);
        State {
            ways: Ways::ALL,
            registers,
            fresh: !0,
            spent: 0,
            is_smeared: false,
            flags: Comparison::UNKNOWN,
            memory: Cells::default(),
        }
    }

    /// Set an argument or a result: a register, or from 16 on a word of the stack, counted from
    /// `top`.
    pub fn pass(&mut self, number: usize, value: &Value, top: u64) {
        match number.checked_sub(16) {
            None => self.registers[number] = value.clone(),
            Some(word) => self.store(top.saturating_add(8 * word as u64), 8, value),
        }
    }

    /// The answers and small numbers in the first words of the stack from `top`, numbered as for
    /// `pass`.
    pub fn words_on_stack(&self, top: u64) -> impl Iterator<Item = (usize, Value)> {
        let cells = self
            .memory
            .starting_in(span(top, 8 * STACK_ARGUMENTS))
            .iter();
        let is_telling = |value: &Value| value.may_be_answer() || value.on(ALL).most() <= 0xff;
        let words = cells.filter(move |cell| cell.address % 8 == 0 && is_telling(&cell.value));
        words.map(move |cell| (16 + (cell.address - top) as usize / 8, cell.value.clone()))
    }

    /// The offset and size of each small answer in the structure at an address.
    pub fn answers_at(&self, at: u64) -> impl Iterator<Item = (u32, u8)> {
        let cells = self.memory.starting_in(span(at, STRUCTURE_BYTES as usize));
        let answers = (cells.iter()).filter(|cell| cell.value.is_flags() && cell.bytes < 8);
        answers.map(move |cell| ((cell.address - at) as u32, cell.bytes as u8))
    }

    pub fn get(&self, register: Register) -> Value {
        let Some(number) = number_of(register) else {
            return Value::UNKNOWN;
        };
        match is_high_byte(register) {
            true => self.registers[number].with(Operation::ShiftRight, 8).low(1),
            false => self.registers[number].low(register.size()),
        }
    }

    pub fn set(&mut self, register: Register, value: &Value) {
        let (Some(number), bytes) = (number_of(register), register.size()) else {
            return;
        };
        self.fresh |= 1 << number;
        self.spent &= !(1 << number);
        self.registers[number] = match &self.registers[number] {
            _ if bytes >= 4 => value.low(bytes),
            old => {
                let old = if old.doubt().is_some() {
                    &Value::UNKNOWN
                } else {
                    old
                };
                let shift = if is_high_byte(register) { 8 } else { 0 };
                let part = value.low(bytes).with(Operation::ShiftLeft, shift);
                (old.with(Operation::And, !(mask(bytes) << shift))).apply(Operation::Or, &part)
            }
        };
    }

    pub fn store(&mut self, address: u64, bytes: usize, value: &Value) {
        let written = if address < VECTORS {
            self.ways.possible
        } else {
            ALL
        };
        let value = value.low(bytes);
        let is_kept = self.memory.all().len() < MOST_CELLS || value.may_be_answer();
        self.memory.store(Cell {
            address,
            bytes,
            value,
            written,
        });
        if !is_kept {
            self.memory.retain(|cell| cell.address != address);
        }
    }

    /// Apply what one side of a branch shows about the size of a value to all its copies.
    pub fn narrow(&mut self, condition: ConditionCode, holds: bool) {
        let Some((data, limit)) = self.flags.limit(condition, holds) else {
            return;
        };
        let own = Value::Data(data).on(ALL).most();
        let bounded = |(cpus, bits): (Cpus, Bits)| (cpus, Bits::up_to(bits.most().min(own)));
        let narrowed = match Value::of_parts(limit.parts().map(bounded)) {
            Value::Plain(bits) => Value::Data(Data {
                width: bits.known.trailing_zeros() as u8,
                ..data
            }),
            by_cpu => by_cpu,
        };
        let is_copy = |value: &Value| matches!(value, Value::Data(other) if other.id == data.id);
        for register in self.registers.iter_mut().filter(|value| is_copy(value)) {
            *register = narrowed.clone();
        }
        let stack = self.memory.starting_in(VECTORS..u64::MAX).iter();
        for cell in stack
            .filter(|cell| is_copy(&cell.value))
            .cloned()
            .collect::<Vec<_>>()
        {
            self.store(cell.address, cell.bytes, &narrowed);
        }
    }

    /// Add a path to those that lead here, and say whether that changed anything. In a loop that
    /// does not settle, `widen` gives up on the values that still change.
    pub fn merge(&mut self, other: &State, layout: &Layout, widen: bool) -> bool {
        let (own, others) = (self.ways.possible, other.ways.possible);
        let undecided = own & others & !(self.ways.steady & other.ways.steady);
        let is_sure = (self.ways.sure, other.ways.sure) == (own, others);
        let mut changed = self.ways.or(other.ways) != self.ways;
        self.ways = self.ways.or(other.ways);
        self.fresh |= other.fresh;
        self.spent |= other.spent;
        changed |= other.is_smeared && !self.is_smeared;
        self.is_smeared |= other.is_smeared;
        let mut merge = |old: &mut Value, own: Cpus, new: &Value, others: Cpus| {
            if old != new {
                let merged = either(layout, (old, own), (new, others), undecided, is_sure);
                let merged = if widen && merged != *old {
                    merged.blurred()
                } else {
                    merged
                };
                changed |= merged != *old;
                *old = merged;
            }
        };
        let registers = self.registers.iter_mut().zip(&other.registers).enumerate();
        // A path with another stack depth has run on from a call that never returns.
        for (_, (old, new)) in registers.filter(|(number, _)| *number != RSP) {
            merge(old, own, new, others);
        }
        if (self.flags.bytes, self.flags.valid) != (other.flags.bytes, other.flags.valid) {
            (self.flags.bytes, self.flags.valid) = (8, Comparison::UNKNOWN.valid);
        }
        merge(&mut self.flags.left, own, &other.flags.left, others);
        merge(&mut self.flags.right, own, &other.flags.right, others);
        let mut is_grown = false;
        let adopts = |cell: &Cell| {
            let is_telling = || cell.value.may_be_answer() || layout.has_address(&cell.value);
            cell.address < VECTORS || own != others || is_telling()
        };
        self.memory
            .merge(&other.memory, adopts, |cell, new, written| {
                if cell.address >= VECTORS {
                    merge(&mut cell.value, own, &new, others);
                    return cell.value != Value::UNKNOWN;
                }
                // If an unreadable check decides whether a variable is set, the variable is an
                // answer.
                let (was_set, is_set) = (cell.written & own, written & others);
                let initial = || layout.initial(cell.address, cell.bytes);
                let (unset_here, unset_there) = (is_set & !was_set, was_set & !is_set);
                let filled = |value: &Value, set: Cpus, unset: Cpus| match unset & undecided {
                    0 => (value.clone(), set),
                    unset => (value.merge(set, &initial(), unset), set | unset),
                };
                let (mut old, was_set) = filled(&cell.value, was_set, unset_here);
                let (new, is_set) = filled(&new, is_set, unset_there);
                merge(&mut old, was_set, &new, is_set);
                // A flag that only some CPUs set is still an answer after a setting has overwritten it.
                let is_uneven = cell.written != written && cell.written.min(written) != 0;
                if is_uneven && cell.bytes < 8 && !old.is_by_cpu() && old.exact().is_none() {
                    old = Value::LIKELY;
                }
                is_grown |= written & !cell.written != 0;
                cell.value = old;
                cell.written |= written;
                true
            });
        changed || is_grown
    }
}

/// One of two values, as `cmov` and `setcc` choose it.
pub(super) fn select(layout: &Layout, outcome: Outcome, then: &Value, otherwise: &Value) -> Value {
    let sides = [(then, !outcome.fails), (otherwise, !outcome.holds)];
    match either(
        layout,
        sides[0],
        sides[1],
        outcome.unsure,
        outcome.unsure == 0,
    ) {
        chosen @ Value::Among(..) => chosen,
        _ if outcome.is_faint && then != otherwise => Value::Doubtful(Doubt::Faint),
        chosen => chosen,
    }
}

/// Merge two values, each with its CPUs. Unlike `Value::merge_paths`, this forgets no address.
fn either(
    layout: &Layout,
    a: (&Value, Cpus),
    b: (&Value, Cpus),
    undecided: Cpus,
    is_sure: bool,
) -> Value {
    let merged = a.0.merge_paths(a.1, b.0, b.1, undecided);
    let numbers = a.0.numbers(a.1).chain(b.0.numbers(b.1));
    let mut addresses = numbers.filter(|&(_, number)| layout.is_target(number));
    let all = addresses.clone();
    let is_kept = |(cpus, address): (Cpus, u64)| {
        (merged.numbers(cpus)).any(|(on, number)| (on, number) == (cpus, address))
    };
    if addresses.all(is_kept) {
        return merged;
    }
    let mut among = group(all);
    among.sort_unstable_by_key(|&(_, address)| address);
    let is_unsure = |value: &Value| matches!(value, Value::Among(_, false) | Value::Doubtful(_));
    Value::Among(among.into(), is_sure && !is_unsure(a.0) && !is_unsure(b.0))
}

pub(super) fn number_of(register: Register) -> Option<usize> {
    register
        .is_gpr()
        .then(|| register.full_register().number() % 16)
}

fn is_high_byte(register: Register) -> bool {
    (Register::AH..=Register::BH).contains(&register)
}
