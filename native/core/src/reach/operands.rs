//! Reads and writes the operands of one instruction, in a `State`.

use iced_x86::{ConditionCode, Instruction, Mnemonic, OpKind, Register};

use super::cells::{VECTOR_BYTES, VECTORS, span};
use super::context::Context;
use super::index::field_of;
use super::state::{ARRAY_BYTES, LENT, RSP, State};
use super::value::{Bits, Operation, Slot, Value};
use crate::decode::operand::{Address, Operand};

/// One instruction, about to change a state.
pub(super) struct Step<'s> {
    pub context: &'s Context<'s>,
    /// The function that is being walked.
    pub function: usize,
    pub state: &'s mut State,
    pub instruction: &'s Instruction,
    pub stored: Vec<Stored>,
}

/// A word that an instruction has stored outside the stack: its address if that is known, its
/// offset from the instruction's memory operand, and its value.
pub(super) type Stored = (Option<u64>, u64, Value);

impl<'c> Context<'c> {
    pub fn step(&'c self, function: usize, state: &'c mut State, at: &'c Instruction) -> Step<'c> {
        Step {
            context: self,
            function,
            state,
            instruction: at,
            stored: Vec::new(),
        }
    }
}

impl Step<'_> {
    pub fn size(&self, operand: u32) -> usize {
        match self.instruction.op_kind(operand) {
            OpKind::Register => self.instruction.op_register(operand).size(),
            _ => self.instruction.memory_size().size(),
        }
    }

    /// The memory operand without its index, and that index, scaled.
    pub fn address_parts(&self) -> (Value, Value) {
        let address = Address::of(self.instruction);
        let part = |register: Register| match register {
            Register::None => Value::ZERO,
            _ => self.state.get(register),
        };
        let base = match address.is_thread_local {
            true => Value::UNKNOWN,
            false => part(address.base).with(Operation::Add, address.offset),
        };
        let index = part(address.index).with(Operation::ShiftLeft, address.scale.ilog2().into());
        (base, index)
    }

    pub fn address(&self) -> Value {
        let (base, index) = self.address_parts();
        base.apply(Operation::Add, &index)
    }

    /// A value that this instruction brings in. `offset` tells apart the words of one vector.
    pub fn new_data(&self, slot: Slot, offset: u64) -> Value {
        Value::data(self.instruction.next_ip32() ^ (offset as u32) << 22, slot)
    }

    pub fn read(&self, operand: u32) -> Value {
        let bytes = self.size(operand).min(8);
        match Operand::of(self.instruction, operand) {
            Operand::Register(_) | Operand::Memory(_) => self.read_word(operand, 0, bytes),
            Operand::Immediate(number) => Value::exactly(number),
            Operand::Other => Value::UNKNOWN,
        }
    }

    pub fn read_word(&self, operand: u32, offset: u64, bytes: usize) -> Value {
        match self.instruction.op_register(operand) {
            Register::None => match self.load(offset, bytes) {
                (Value::Plain(Bits::UNKNOWN), slot) => self.new_data(slot, offset).low(bytes),
                (value, _) => value.low(bytes),
            },
            register if register.is_vector_register() => {
                (self.context).load(self.state, vector_address(register) + offset, bytes)
            }
            register => self.state.get(register),
        }
    }

    fn load(&self, offset: u64, bytes: usize) -> (Value, Slot) {
        let (context, (base, index)) = (self.context, self.address_parts());
        let address = (base.apply(Operation::Add, &index)).with(Operation::Add, offset);
        let as_table = |part: &Value| part.exact().filter(|&at| context.layout.is_target(at));
        let table = || as_table(&base).or(as_table(&index));
        let field = || context.field(self.function, field_of(self.instruction));
        let in_field = Slot::Field(self.instruction.memory_displacement32());
        let load = |at| context.load(self.state, at, bytes);
        match address.exact() {
            Some(at) if LENT.contains(&at) => {
                let stored = self.state.memory.load(at, bytes, field);
                (stored.unwrap_or_else(field), in_field)
            }
            Some(at @ VECTORS..) => (load(at), Slot::Other),
            Some(at) => match load(at) {
                Value::Plain(Bits::UNKNOWN) if context.is_unset_flag(self.function, at, bytes) => {
                    (context.layout.initial(at, bytes), Slot::Other)
                }
                value => (value, Slot::Variable(at)),
            },
            None if address.varying() != 0 => {
                let mut parts = Vec::new();
                for (cpus, bits) in address.parts() {
                    let unknown = || table().map_or(Value::UNKNOWN, |_| Value::unreadable());
                    let value = bits.exact().map_or_else(unknown, load);
                    let value = value.doubt().map_or(value, |_| Value::unreadable());
                    parts.extend(value.parts().map(|(on, bits)| (on & cpus, bits)));
                }
                (Value::of_parts(parts), in_field)
            }
            None if address.doubt().is_some() => (address, Slot::Other),
            None if base.doubt().is_some() => (base, Slot::Other),
            None => match table() {
                Some(table) => (context.element(table), Slot::Field(0)),
                None => (field(), in_field),
            },
        }
    }

    pub fn write(&mut self, operand: u32, value: &Value) {
        self.write_word(operand, 0, self.size(operand).clamp(1, 8), value);
    }

    /// Fill the first operand, of this many bytes in all.
    pub fn write_words(&mut self, words: &[Value], bytes: usize) {
        for (index, word) in words.iter().enumerate() {
            self.write_word(0, 8 * index as u64, bytes.clamp(1, 8), word);
        }
    }

    pub fn write_word(&mut self, operand: u32, offset: u64, bytes: usize, value: &Value) {
        match self.instruction.op_register(operand) {
            Register::None => self.store(offset, bytes, value),
            // After `alloca`, the stack pointer is somewhere far below.
            Register::RSP if value.exact().is_none() => {
                let top = &mut self.state.registers[RSP];
                *top = top.with(Operation::Subtract, 1 << 20);
            }
            register if register.is_vector_register() => {
                (self.state).store(vector_address(register) + offset, bytes, value);
            }
            register => {
                // After `mov al, 1` or `sete al`, the rest of a leftover address in rax would make
                // the flag pass for another address.
                let is_move = self.instruction.mnemonic() == Mnemonic::Mov
                    || self.instruction.condition_code() != ConditionCode::None;
                let old = || self.state.get(register.full_register());
                if is_move && register.size() < 4 && self.context.layout.has_address(&old()) {
                    self.state.set(register.full_register(), &Value::UNKNOWN);
                }
                self.state.set(register, value)
            }
        }
    }

    fn store(&mut self, offset: u64, bytes: usize, value: &Value) {
        let address = self.address().with(Operation::Add, offset).exact();
        let lent = address.filter(|at| LENT.contains(at));
        // If this replaces an answer in a structure of the caller's, the caller must learn of it.
        let old = lent.and_then(|at| self.state.memory.at(at));
        let is_replaced = old.is_some_and(|old| old.value.is_flags() && old.value != *value);
        // To clear a bit at an unknown index only turns a feature off.
        let clears = self.instruction.mnemonic() == Mnemonic::And || *value == Value::FAINT;
        if let Some(address) = address {
            self.state.store(address, bytes, value);
        } else if let Some(table) = self.address_parts().0.exact().filter(|_| !clears) {
            match value.is_flags() {
                true => self.state.store(table, bytes, &value.blurred()),
                false => self.state.blur(span(table, ARRAY_BYTES.into())),
            }
        }
        let address = address.filter(|_| lent.is_none());
        if address.is_none_or(|address| address < VECTORS) {
            let value = if is_replaced { &Value::LIKELY } else { value };
            self.stored.push((address, offset, value.low(bytes)));
        }
    }
}

pub(super) fn vector_address(register: Register) -> u64 {
    VECTORS + VECTOR_BYTES * register.number() as u64
}
