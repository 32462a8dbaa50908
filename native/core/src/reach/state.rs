//! The registers and memory of a function at one place, and how two paths merge there.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::{ConditionCode, Register};

use super::branch::{Comparison, Outcome};
use super::cells::{Cell, Cells, VECTORS, span};
use super::cpus::{ALL, Cpus, Ways};
use super::index::number_of;
use super::layout::Layout;
use super::value::{Bits, Data, Operation, Slot, Value, mask};

const STACK: u64 = 0x7f00 << 32;
/// Where a function's arguments on the stack start, above its return address.
pub(super) const CALLER_STACK: u64 = STACK + 8;
/// Made-up addresses for the structures on its callers' stacks that a function gets pointers to.
pub(super) const LENT: Range<u64> = STACK + (1 << 32)..STACK + (2 << 32);
pub(super) const POINTEES: usize = 256;
/// Stands for the return address of a callee that is being walked, and so marks the end of its frame.
pub(super) const RETURN: Value = Value::exactly(0x7c00 << 32);
/// How far into a structure an answer is looked for, from the address that the code names.
pub(super) const STRUCTURE_BYTES: u64 = 256;
/// How much of an array a store at an unknown index is taken to change.
pub(super) const ARRAY_BYTES: u8 = 32;
const STACK_ARGUMENTS: usize = 16;
/// Further stores are forgotten, which keeps each step cheap.
const MOST_CELLS: usize = 256;
const VISITS_FOR_ANSWERS: u32 = 3;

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
    /// The variables that are taken to hold their initial values still. See `Context::cached_by`.
    pub unset: Option<Arc<[u64]>>,
    /// How many branches on the way here a CPU could have taken either way.
    pub forks: u32,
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
        let mut registers = std::array::from_fn(|number| Value::data(number as u32, Slot::Other));
        registers[RSP] = Value::exactly(STACK);
        State {
            ways: Ways::ALL,
            registers,
            fresh: !0,
            spent: 0,
            is_smeared: false,
            unset: None,
            forks: 0,
            flags: Comparison::UNKNOWN,
            memory: Cells::default(),
        }
    }

    /// The same, on a way that no CPU is sure to take.
    pub fn unsure(mut self) -> Self {
        self.ways = self.ways.unsure();
        self
    }

    /// Set an argument or a result: a register, or from 16 on a word of the stack, counted from
    /// `top`, or from `POINTEES` on a field of what a register points to.
    pub fn pass(&mut self, number: usize, value: &Value, top: u64) {
        match number.checked_sub(16) {
            None => self.registers[number] = value.clone(),
            Some(word @ ..STACK_ARGUMENTS) => {
                self.store(top.saturating_add(8 * word as u64), 8, value)
            }
            Some(_) => {
                let (register, bytes, offset) = (number % 16, number / 16 % 16, number / 256 - 1);
                let structure = LENT.start + ((register as u64) << 24);
                self.registers[register] = Value::exactly(structure);
                self.store(structure + offset as u64, bytes, value);
            }
        }
    }

    /// The answers in the structure on the stack that a register points to, numbered as for `pass`.
    pub fn pointees(&self, register: usize) -> impl Iterator<Item = (usize, Value)> {
        let at = self.registers[register].exact().filter(|&at| at >= VECTORS);
        let extent = at.map_or(0..0, |at| span(at, STRUCTURE_BYTES as usize));
        let cells = self.memory.starting_in(extent.clone()).iter();
        let answers = cells.filter(|cell| cell.value.is_by_cpu() || cell.value.is_answer());
        answers.map(move |cell| {
            let offset = (cell.address - extent.start) as usize;
            let number = POINTEES * (offset + 1) + 16 * cell.bytes + register;
            (number, cell.value.clone())
        })
    }

    /// The answers and small numbers in the first words from `top`, numbered as for `pass`.
    pub fn words_on_stack(&self, top: u64) -> impl Iterator<Item = (usize, Value)> {
        let cells = self.memory.starting_in(span(top, 8 * STACK_ARGUMENTS));
        let is_telling = |value: &Value| value.may_be_answer() || value.on(ALL).most() <= 0xff;
        (cells.iter())
            .filter(move |cell| cell.address % 8 == 0 && is_telling(&cell.value))
            .map(move |cell| (16 + (cell.address - top) as usize / 8, cell.value.clone()))
    }

    /// The offset and size of each small answer in the structure at an address.
    pub fn answers_at(&self, at: u64) -> impl Iterator<Item = (u32, u8)> {
        let cells = self.memory.starting_in(span(at, STRUCTURE_BYTES as usize));
        let answers = (cells.iter()).filter(|cell| cell.value.is_flags() && cell.bytes < 8);
        answers.map(move |cell| ((cell.address - at) as u32, cell.bytes as u8))
    }

    /// How far up a callee may write, given this address of the stack: to the end of that frame, or
    /// with no limit if the frame holds a pointer into an outer one.
    pub fn end_of_frame(&self, address: u64) -> u64 {
        let above = self.memory.starting_in(address..u64::MAX);
        let Some(count) = above.iter().position(|cell| cell.value == RETURN) else {
            return u64::MAX;
        };
        let end = above[count].address;
        // The word below the return address is the saved frame pointer.
        let mut own = above[..count].iter().filter(|cell| cell.address + 8 < end);
        let points_up = own.any(|cell| cell.value.is_exactly(|at| (end..1 << 47).contains(&at)));
        if points_up { u64::MAX } else { end }
    }

    /// Whether a register at a call or a return is likely left over: see `spent`.
    pub fn is_left_over(&self, number: usize) -> bool {
        self.spent >> number & 1 != 0 && !self.registers[number].is_by_cpu()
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
                let old = old.doubt().map_or(old, |_| &Value::UNKNOWN);
                let shift = if is_high_byte(register) { 8 } else { 0 };
                let part = value.low(bytes).with(Operation::ShiftLeft, shift);
                (old.with(Operation::And, !(mask(bytes) << shift))).apply(Operation::Or, &part)
            }
        };
    }

    pub fn store(&mut self, address: u64, bytes: usize, value: &Value) {
        let mut cell = Cell::new(address, bytes, value.low(bytes));
        if address < VECTORS {
            cell.written = self.ways.possible;
        }
        let is_kept = self.memory.all().len() < MOST_CELLS || cell.value.may_be_answer();
        self.memory.store(cell);
        if !is_kept {
            self.memory.retain(|cell| cell.address != address);
        }
    }

    /// Overwrite the cells in an extent whose values pass a test.
    fn replace(&mut self, extent: Range<u64>, is_replaced: impl Fn(&Value) -> bool, new: &Value) {
        let cells = self.memory.starting_in(extent).iter();
        let cells = cells.filter(|cell| is_replaced(&cell.value));
        for (address, bytes) in Vec::from_iter(cells.map(|cell| (cell.address, cell.bytes))) {
            self.store(address, bytes, new);
        }
    }

    /// Make the answers in some memory unreadable, since they may have been overwritten.
    pub fn blur(&mut self, extent: Range<u64>) {
        self.replace(extent, Value::is_flags, &Value::LIKELY);
    }

    pub fn push(&mut self, value: &Value) {
        let top = self.registers[RSP].with(Operation::Subtract, 8);
        if let Some(top) = top.exact() {
            self.store(top, 8, value);
        }
        self.registers[RSP] = top;
    }

    /// After a branch such as `if (n <= limit)`, give that limit to every copy of `n`.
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
        self.replace(VECTORS..u64::MAX, is_copy, &narrowed);
    }

    /// Add a path to those that lead here, and say whether that changed anything. In a loop that
    /// does not settle, a value that still changes is given up: ordinary data after one of the
    /// `visits` so far, and an answer after a few.
    pub fn merge(&mut self, other: &State, layout: &Layout, visits: u32) -> bool {
        let (own, others) = (self.ways.possible, other.ways.possible);
        let undecided = own & others & !(self.ways.steady & other.ways.steady);
        let sides = (self.ways, other.ways);
        let mut changed = self.ways.or(other.ways) != self.ways;
        self.ways = self.ways.or(other.ways);
        self.fresh |= other.fresh;
        self.forks = self.forks.max(other.forks);
        changed |= self.unset.take_if(|_| other.unset.is_none()).is_some();
        self.spent |= other.spent;
        changed |= other.is_smeared && !self.is_smeared;
        self.is_smeared |= other.is_smeared;
        let mut merge = |old: &mut Value, own: Cpus, new: &Value, others: Cpus| {
            if old != new {
                let (own, others) = (sides.0.and(Ways::of(own)), sides.1.and(Ways::of(others)));
                let mut merged = either(layout, (old, own), (new, others), undecided);
                let is_patient = visits == 0 || visits <= VISITS_FOR_ANSWERS && merged.is_flags();
                if !is_patient && merged != *old {
                    merged = merged.blurred();
                }
                changed |= merged != *old;
                *old = merged;
            }
        };
        let registers = self.registers.iter_mut().zip(&other.registers).enumerate();
        // Keep rsp. It differs only on a false path, past a call that never returns.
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
        let merge_cell = |cell: &mut Cell, new: Value, written: Cpus| {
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
            let is_flag = |value: &Value| value.exact().is_some() || value.on(ALL).most() <= 1;
            let has_flag = is_flag(&old) || is_flag(&new);
            merge(&mut old, was_set, &new, is_set);
            // A flag that only some CPUs set is still an answer after a setting has overwritten it.
            let is_uneven = cell.written != written && cell.written.min(written) != 0;
            let is_lost = !old.is_by_cpu() && old.exact().is_none();
            if is_uneven && has_flag && cell.bytes < 8 && is_lost {
                old = Value::LIKELY;
            }
            is_grown |= written & !cell.written != 0;
            cell.value = old;
            cell.written |= written;
            true
        };
        self.memory.merge(&other.memory, adopts, merge_cell);
        changed || is_grown
    }
}

/// Whether a value is what a register held when the function was called.
pub(super) fn is_argument(value: &Value) -> bool {
    matches!(value, Value::Data(data) if data.id < 16) || value.is_exactly(|at| LENT.contains(&at))
}

/// One of two values, as `cmov` and `setcc` choose it.
pub(super) fn select(layout: &Layout, outcome: Outcome, then: &Value, otherwise: &Value) -> Value {
    let (then, otherwise) = ((then, outcome.side(true)), (otherwise, outcome.side(false)));
    match either(layout, then, otherwise, outcome.unsure) {
        chosen @ Value::Among(..) => chosen,
        _ if outcome.is_faint && then.0 != otherwise.0 => Value::FAINT,
        chosen => chosen,
    }
}

/// Merge two values, each with its CPUs. Unlike `Value::merge_paths`, this forgets no address.
fn either(layout: &Layout, a: (&Value, Ways), b: (&Value, Ways), undecided: Cpus) -> Value {
    let merged = a.0.merge_paths(a.1.possible, b.0, b.1.possible, undecided);
    let choices = a.0.choices(a.1).chain(b.0.choices(b.1));
    let mut addresses: Vec<_> = choices.filter(|&(_, at)| layout.is_target(at)).collect();
    let is_kept = |&(ways, address): &(Ways, u64)| {
        (merged.numbers(ways.possible)).any(|number| number == (ways.possible, address))
    };
    if addresses.iter().all(is_kept) {
        return merged;
    }
    addresses.sort_unstable_by_key(|&(_, address)| address);
    addresses.dedup_by(|(ways, address), first| {
        if *address == first.1 {
            first.0 = first.0.or(*ways);
        }
        *address == first.1
    });
    Value::Among(addresses.into())
}

fn is_high_byte(register: Register) -> bool {
    (Register::AH..=Register::BH).contains(&register)
}
