//! The registers and memory of a function at one place, and how two paths merge there.

use iced_x86::Register;

use super::branch::{Comparison, Ways};
use super::cells::{Cell, Cells, VECTORS};
use super::cpus::{ALL, Cpus};
use super::value::{Bits, Operation, Value, mask};

/// Above this, a number may be an address.
const LARGEST_SETTING: u64 = 0xfff;

const STACK: u64 = 0x7f00 << 32;
/// Further stores are forgotten, which keeps each step cheap.
const MOST_CELLS: usize = 256;

#[derive(Clone)]
pub(super) struct State {
    pub ways: Ways,
    pub registers: [Value; 16],
    /// A bit for each register that was written since the last call, and so may be an argument.
    pub fresh: u16,
    pub flags: Comparison,
    pub memory: Cells,
}

pub(super) const RAX: usize = 0;
pub(super) const RCX: usize = 1;
pub(super) const RDX: usize = 2;
pub(super) const RBX: usize = 3;
pub(super) const RSP: usize = 4;
pub(super) const RBP: usize = 5;
pub(super) const RDI: usize = 7;

impl State {
    pub fn on_entry() -> Self {
        let mut registers = [Value::UNKNOWN; 16];
        registers[RSP] = Value::exactly(STACK);
        State {
            ways: Ways::ALL,
            registers,
            fresh: !(1 << RAX),
            flags: Comparison::UNKNOWN,
            memory: Cells::default(),
        }
    }

    /// Set an argument on entry: a register, or from 16 on a word of the stack.
    pub fn pass(&mut self, number: usize, value: &Value) {
        match number.checked_sub(16) {
            None => self.registers[number] = value.clone(),
            Some(word) => self.store(STACK + 8 + 8 * word as u64, 8, value),
        }
    }

    pub fn get(&self, register: Register) -> Value {
        if !register.is_gpr() {
            return Value::UNKNOWN;
        }
        let whole = &self.registers[register.full_register().number() % 16];
        match is_high_byte(register) {
            true => whole.with(Operation::ShiftRight, 8).low(1),
            false => whole.low(register.size()),
        }
    }

    pub fn set(&mut self, register: Register, value: &Value) {
        if !register.is_gpr() {
            return;
        }
        let (number, bytes) = (register.full_register().number() % 16, register.size());
        self.fresh |= 1 << number;
        self.registers[number] = match &self.registers[number] {
            _ if bytes >= 4 => value.low(bytes),
            Value::Doubtful => value.clone(),
            old => {
                let shift = if is_high_byte(register) { 8 } else { 0 };
                let part = value.low(bytes).with(Operation::ShiftLeft, shift);
                (old.with(Operation::And, !(mask(bytes) << shift))).apply(Operation::Or, &part)
            }
        };
    }

    pub fn store(&mut self, address: u64, bytes: usize, value: &Value) {
        let cell = Cell {
            address,
            bytes,
            value: value.low(bytes),
            written: if address < VECTORS {
                self.ways.possible
            } else {
                ALL
            },
        };
        self.memory.store(cell);
        if self.memory.all().len() > MOST_CELLS && !value.may_tell_cpu() {
            self.memory.retain(|cell| cell.address != address);
        }
    }

    /// Add a path to those that lead here, and say whether that changed anything. In a loop that
    /// does not settle, `widen` gives up on the values that still change.
    pub fn merge(&mut self, other: &State, widen: bool) -> bool {
        let (own, others) = (self.ways.possible, other.ways.possible);
        // The CPUs that an unreadable check may have sent either way.
        let undecided = (self.ways.open ^ other.ways.open) & own & others;
        let mut changed = self.ways.or(other.ways) != self.ways;
        self.ways = self.ways.or(other.ways);
        self.fresh |= other.fresh;
        let mut merge = |old: &mut Value, own: Cpus, new: &Value, others: Cpus| {
            if old != new {
                let merged = old.merge_paths(own, new, others, undecided);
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
        if self.flags.bytes != other.flags.bytes {
            self.flags = Comparison::UNKNOWN;
        }
        merge(&mut self.flags.left, own, &other.flags.left, others);
        merge(&mut self.flags.right, own, &other.flags.right, others);
        let mut is_grown = false;
        let adopts =
            |cell: &Cell| cell.address < VECTORS || own != others || cell.value.may_tell_cpu();
        self.memory
            .merge(&other.memory, adopts, |cell, new, written| {
                if cell.address >= VECTORS {
                    merge(&mut cell.value, own, &new, others);
                    return cell.value != Value::UNKNOWN;
                }
                // A flag or a limit that each side of such a check sets is as good as its answer.
                let small = |value: &Value| value.exact().filter(|&n| n <= LARGEST_SETTING);
                let new = match (small(&cell.value), small(&new)) {
                    (Some(a), Some(b)) if undecided != 0 && a != b => {
                        Value::by_cpu(|cpu| match undecided >> cpu & 1 {
                            0 => Bits::exactly(b),
                            _ => Bits::new(!(a ^ b), a, a ^ b),
                        })
                    }
                    _ => new,
                };
                // A CPU that stored it earlier, but took the other path, brings no value along this one.
                merge(&mut cell.value, cell.written & own, &new, written & others);
                is_grown |= written & !cell.written != 0;
                cell.written |= written;
                true
            });
        changed || is_grown
    }
}

fn is_high_byte(register: Register) -> bool {
    (Register::AH..=Register::BH).contains(&register)
}
