//! What the instructions that compute with a CPU check's answer do to a `State`.

use iced_x86::{
    ConditionCode, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::branch::{Comparison, Outcome, Valid};
use super::cells::{VECTOR_BYTES, VECTORS, span};
use super::context::Context;
use super::index::{field_of, number_of};
use super::state::{ARRAY_BYTES, LENT, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP, State, select};
use super::value::{Bits, Data, Doubt, Operation, Slot, Value};
use crate::decode;
use crate::decode::operand::{Address, Operand, is_write, written_registers};

/// One instruction, about to change a state. Calls and jumps are for `walk`.
pub(super) struct Step<'s> {
    pub context: &'s Context<'s>,
    /// The function that is being walked.
    pub function: usize,
    pub state: &'s mut State,
    pub instruction: &'s Instruction,
    pub stored: Vec<Stored>,
}

/// A word that an instruction has stored outside the stack.
pub(super) struct Stored {
    pub address: Option<u64>,
    /// From the instruction's memory operand.
    pub offset: u64,
    pub value: Value,
}

impl Step<'_> {
    pub fn run(&mut self, factory: &mut InstructionInfoFactory) {
        use Mnemonic::*;
        let (instruction, bytes) = (self.instruction, self.size(0));
        let is_same = instruction.op1_kind() == OpKind::Register
            && instruction.op0_register() == instruction.op1_register();
        self.spend();
        if instruction.mnemonic() == Movsq && instruction.has_rep_prefix() {
            let [to, from, words] =
                [RDI, RSI, RCX].map(|number| self.state.registers[number].exact());
            if self.context.copy(
                self.state,
                [to, from, words.and_then(|words| words.checked_mul(8))],
            ) {
                [Register::RDI, Register::RSI, Register::RCX]
                    .iter()
                    .for_each(|&r| self.state.set(r, &Value::UNKNOWN));
                return;
            }
        }
        // A structure is copied by `rep movs`, or in a loop that steps a pointer through it.
        let source = match number_of(instruction.memory_base()).filter(|_| self.size(0) >= 16) {
            Some(base) => {
                Some(&self.state.registers[base]).filter(|v| matches!(v, Value::Among(..)))
            }
            None => instruction
                .is_string_instruction()
                .then(|| &self.state.registers[RSI]),
        };
        self.state.is_smeared |= source.is_some_and(|source| self.context.is_in_structure(source));
        match instruction.mnemonic() {
            Nop | Endbr64 | Vzeroupper => {}
            Mov | Movzx => self.write(0, &self.read(1)),
            Movsx | Movsxd => self.write(0, &self.read(1).sign_extended(self.size(1))),
            Cdqe => (self.state).set(Register::RAX, &self.state.registers[RAX].sign_extended(4)),
            Lea => self.write(0, &self.address()),
            Xchg => {
                let (first, second) = (self.read(0), self.read(1));
                self.write(0, &second);
                self.write(1, &first);
            }
            // A cached answer is set this way, and the exchange is taken to succeed.
            Cmpxchg => {
                self.write(0, &self.read(1));
                self.state.set(Register::RAX, &Value::UNKNOWN);
                self.state.flags = Comparison::UNKNOWN;
            }
            Push => self.state.push(&self.read(0)),
            Pop => {
                let value = self.pop();
                self.write(0, &value);
            }
            Leave => {
                self.state.registers[RSP] = self.state.registers[RBP].clone();
                self.state.registers[RBP] = self.pop();
            }
            Xor | Sub if is_same => self.set_bits(Value::exactly(0)),
            And => self.set_bits(self.operate(Operation::And)),
            Or => self.set_bits(self.operate(Operation::Or)),
            Xor => self.set_bits(self.operate(Operation::Xor)),
            Add => self.set_result(self.operate(Operation::Add)),
            Shl | Sal => self.shift(self.read(0), Operation::ShiftLeft),
            Shr => self.shift(self.read(0), Operation::ShiftRight),
            Sar => self.shift(self.read(0).sign_extended(bytes), Operation::ShiftSigned),
            Imul if instruction.op_count() > 1 => {
                let last = instruction.op_count() - 1;
                let product = self
                    .read(last - 1)
                    .apply(Operation::Multiply, &self.read(last));
                self.write(0, &product);
                self.state.flags = Comparison::depending_on(product);
            }
            Inc => self.set_result(self.read(0).with(Operation::Add, 1)),
            Dec => self.set_result(self.read(0).with(Operation::Subtract, 1)),
            Not => self.write(0, &inverse(&self.read(0))),
            Andn => {
                let [left, right] = self.operands(1);
                self.set_bits(inverse(&left).apply(Operation::And, &right))
            }
            Sub => self.subtract(self.read(0), self.read(1)),
            Neg => self.subtract(Value::exactly(0), self.read(0)),
            Cmp => {
                let [left, right] = self.operands(0);
                // A test of which function a pointer holds may repeat the check that chose it.
                let is_function = |at| self.context.layout.function_starting(at).is_some();
                match (left.is_exactly(is_function), right.is_exactly(is_function)) {
                    (true, false) if !right.is_by_cpu() => {
                        self.compare(left, Value::Doubtful(Doubt::Faint))
                    }
                    (false, true) if !left.is_by_cpu() => {
                        self.compare(Value::Doubtful(Doubt::Faint), right)
                    }
                    _ => self.compare(left, right),
                }
            }
            Test if is_same => self.compare(self.read(0), Value::exactly(0)),
            Test => self.compare(self.operate(Operation::And), Value::exactly(0)),
            Adc | Sbb => self.carry(is_same),
            Bt | Bts | Btr => self.test_bit(),
            Cpuid => {
                let [leaf, subleaf] = [Register::EAX, Register::ECX].map(|r| self.state.get(r));
                for (index, number) in [RAX, RBX, RCX, RDX].into_iter().enumerate() {
                    let answer = self
                        .context
                        .lineup
                        .cpuid(leaf.exact(), subleaf.exact(), index);
                    self.state
                        .set(Register::RAX + number as u32, &answer.low(4));
                }
            }
            Xgetbv => {
                self.state.set(Register::EAX, &self.context.lineup.xgetbv());
                self.state.set(Register::EDX, &Value::exactly(0));
            }
            // Without shadow stacks it leaves the register as it is, which programs clear first.
            Rdsspd | Rdsspq => self.write(
                0,
                &self.context.lineup.flag("user_shstk", &Value::unreadable()),
            ),
            // Compilers store two pointers at once by packing them into a vector.
            Punpcklqdq | Movlhps | Movhps | Pinsrq
                if instruction.op0_register().is_xmm()
                    && instruction.try_immediate(2).ok() != Some(0) =>
            {
                self.write_word(0, 8, 8, &self.read(1))
            }
            Movd | Movq | Movss | Movsd | Movups | Movaps | Movdqu | Movdqa | Movupd | Movapd
            | Vmovd | Vmovq | Vmovups | Vmovaps | Vmovdqu | Vmovdqa
                if !instruction.is_string_instruction() =>
            {
                self.copy()
            }
            Pxor | Xorps if is_same => self.write_words(&[const { Value::exactly(0) }; 2], 16),
            _ if instruction.condition_code() == ConditionCode::None => self.blur(factory),
            _ => {
                let (then, otherwise) = match self.is_cmov() {
                    true => (self.read(1), self.read(0)),
                    false => (Value::exactly(1), Value::exactly(0)),
                };
                self.write(
                    0,
                    &select(self.context.layout, self.outcome(), &then, &otherwise),
                );
            }
        }
    }

    /// Mark the registers that the instruction copies, or makes an address of.
    pub fn spend(&mut self) {
        let instruction = self.instruction;
        let is_move = matches!(
            instruction.mnemonic(),
            Mnemonic::Mov | Mnemonic::Movq | Mnemonic::Add
        ) || self.is_cmov();
        let source = Some(instruction.op1_register()).filter(|_| is_move);
        let registers = source
            .into_iter()
            .chain([instruction.memory_base(), instruction.memory_index()]);
        registers
            .filter_map(number_of)
            .for_each(|number| self.state.spent |= 1 << number);
    }

    pub fn is_cmov(&self) -> bool {
        self.instruction.condition_code() != ConditionCode::None && self.instruction.op_count() == 2
    }

    pub fn outcome(&self) -> Outcome {
        self.state.flags.outcome(self.instruction.condition_code())
    }

    fn size(&self, operand: u32) -> usize {
        match self.instruction.op_kind(operand) {
            OpKind::Register => self.instruction.op_register(operand).size(),
            _ => self.instruction.memory_size().size(),
        }
    }

    /// The memory operand without its index, and that index, scaled.
    pub fn address_parts(&self) -> (Value, Value) {
        let address = Address::of(self.instruction);
        let part = |register: Register| match register {
            Register::None => Value::exactly(0),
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

    fn load(&self, offset: u64, bytes: usize) -> Value {
        let (context, (base, index)) = (self.context, self.address_parts());
        let address = base
            .apply(Operation::Add, &index)
            .with(Operation::Add, offset);
        let is_table = |part: &Value| part.exact().filter(|&at| context.layout.is_target(at));
        let table = is_table(&base).or(is_table(&index));
        let field = field_of(self.instruction);
        let (value, slot) = match (address.exact(), table) {
            (Some(at), _) if LENT.contains(&at) => {
                let beneath = || context.field(self.function, field);
                let value = self
                    .state
                    .memory
                    .load(at, bytes, beneath)
                    .unwrap_or_else(beneath);
                (value, Slot::Field(self.instruction.memory_displacement32()))
            }
            (Some(at @ VECTORS..), _) => (context.load(self.state, at, bytes), Slot::Other),
            (Some(at), _) => match context.load(self.state, at, bytes) {
                // Go's packages copy the flags of every architecture, and only this one's are ever set.
                Value::Plain(Bits::UNKNOWN)
                    if bytes == 1
                        && context.is_go_initializer(self.function)
                        && context.is_untouched(at) =>
                {
                    (context.layout.initial(at, bytes), Slot::Other)
                }
                value => (value, Slot::Variable(at)),
            },
            _ if address.varying() != 0 => {
                let loaded = address.parts().flat_map(|(cpus, bits)| {
                    let value = match bits.exact() {
                        Some(at) => context.load(self.state, at, bytes),
                        None if table.is_some() => Value::unreadable(),
                        None => Value::UNKNOWN,
                    };
                    let hidden = value.doubt().map(|_| Bits::HIDDEN);
                    let parts = value
                        .parts()
                        .map(|(on, bits)| (on & cpus, hidden.unwrap_or(bits)));
                    parts.collect::<Vec<_>>()
                });
                (
                    Value::of_parts(loaded),
                    Slot::Field(self.instruction.memory_displacement32()),
                )
            }
            _ if address.doubt().is_some() => (address, Slot::Other),
            _ if base.doubt().is_some() => (base, Slot::Other),
            (_, Some(table)) => (context.element(table), Slot::Field(0)),
            _ => {
                let offset = self.instruction.memory_displacement32();
                (context.field(self.function, field), Slot::Field(offset))
            }
        };
        match value == Value::UNKNOWN {
            true => self.new_data(slot, offset).low(bytes),
            false => value.low(bytes),
        }
    }

    /// A value that this instruction brings in. `offset` tells apart the words of one vector.
    pub fn new_data(&self, slot: Slot, offset: u64) -> Value {
        let id = self.instruction.next_ip32() ^ (offset as u32) << 22;
        Value::Data(Data {
            id,
            slot,
            width: 64,
        })
    }

    pub fn read(&self, operand: u32) -> Value {
        let bytes = self.size(operand).min(8);
        match Operand::of(self.instruction, operand) {
            Operand::Register(_) | Operand::Memory(_) => self.word_of(operand, 0, bytes),
            Operand::Immediate(number) => Value::exactly(number),
            Operand::Other => Value::UNKNOWN,
        }
    }

    fn word_of(&self, operand: u32, offset: u64, bytes: usize) -> Value {
        match self.instruction.op_register(operand) {
            Register::None => self.load(offset, bytes),
            register if register.is_vector_register() => {
                (self.context).load(self.state, vector_address(register) + offset, bytes)
            }
            register => self.state.get(register),
        }
    }

    fn write(&mut self, operand: u32, value: &Value) {
        self.write_word(operand, 0, self.size(operand).clamp(1, 8), value);
    }

    fn write_word(&mut self, operand: u32, offset: u64, bytes: usize, value: &Value) {
        match self.instruction.op_register(operand) {
            Register::None => {
                let address = self.address().with(Operation::Add, offset).exact();
                let old =
                    address.and_then(|at| self.state.memory.at(at).filter(|_| LENT.contains(&at)));
                // The caller must learn that its answer has been replaced.
                let is_replaced =
                    old.is_some_and(|old| old.value.is_flags() && old.value != *value);
                // To clear a bit at an unknown index only turns a feature off.
                let clears = self.instruction.mnemonic() == Mnemonic::And
                    || value.doubt() == Some(Doubt::Faint);
                match (address, self.address_parts().0.exact().filter(|_| !clears)) {
                    (Some(address), _) => self.state.store(address, bytes, value),
                    (None, Some(table)) if value.is_flags() => {
                        self.state.store(table, bytes, &value.blurred())
                    }
                    (None, Some(table)) => self.state.blur(span(table, ARRAY_BYTES.into())),
                    (None, None) => {}
                }
                let value = if is_replaced { &Value::LIKELY } else { value };
                let address = address.filter(|address| !LENT.contains(address));
                if address.is_none_or(|address| address < VECTORS) {
                    let value = value.low(bytes);
                    self.stored.push(Stored {
                        address,
                        offset,
                        value,
                    });
                }
            }
            // After `alloca`, the stack pointer is somewhere far below.
            Register::RSP if value.exact().is_none() => {
                let top = &mut self.state.registers[RSP];
                *top = top.with(Operation::Subtract, 1 << 20);
            }
            register if register.is_vector_register() => {
                (self.state).store(vector_address(register) + offset, bytes, value);
            }
            register => self.state.set(register, value),
        }
    }

    fn write_words(&mut self, words: &[Value], bytes: usize) {
        for (index, word) in words.iter().enumerate() {
            self.write_word(0, 8 * index as u64, bytes.clamp(1, 8), word);
        }
    }

    fn copy(&mut self) {
        let bytes = self.size(0).min(self.size(1));
        let word = |index| self.word_of(1, 8 * index as u64, bytes.min(8));
        let mut words: Vec<_> = (0..bytes.div_ceil(8)).map(word).collect();
        let is_merge = self.instruction.op1_register().is_xmm()
            && self.instruction.mnemonic() == Mnemonic::Movsd;
        if bytes <= 8 && self.instruction.op0_register().is_xmm() && !is_merge {
            words.push(Value::exactly(0));
            return self.write_words(&words, 16);
        }
        self.write_words(&words, bytes);
    }

    fn pop(&mut self) -> Value {
        let top = self.state.registers[RSP].clone();
        self.state.registers[RSP] = top.with(Operation::Add, 8);
        (top.exact()).map_or(Value::UNKNOWN, |top| self.context.load(self.state, top, 8))
    }

    /// Two operands in a row. A variable that is never set is a constant, as masks often are.
    fn operands(&self, first: u32) -> [Value; 2] {
        let values = [self.read(first), self.read(first + 1)];
        let has_answer = values.iter().any(|value| value.varying() != 0);
        values.map(|value| match value {
            Value::Data(Data {
                slot: Slot::Variable(at),
                width,
                ..
            }) if has_answer && self.context.is_never_set(at) => self
                .context
                .layout
                .initial(at, usize::from(width).div_ceil(8)),
            value => value,
        })
    }

    fn operate(&self, operation: Operation) -> Value {
        let [left, right] = self.operands(0).map(|value| match value {
            // Flags are gathered with `|=` in a variable, which starts from its initial value.
            Value::Data(Data {
                slot: Slot::Variable(at),
                ..
            }) if operation == Operation::Or => self.context.layout.initial(at, self.size(0)),
            value => value,
        });
        left.apply(operation, &right)
    }

    fn compare(&mut self, left: Value, right: Value) {
        let (bytes, valid) = (self.size(0), Valid::All);
        self.state.flags = Comparison {
            left,
            right,
            bytes,
            valid,
        };
    }

    /// After `and`, `or` and `xor`, all flags are as if the result were compared with 0.
    fn set_bits(&mut self, result: Value) {
        self.write(0, &result);
        self.compare(result, Value::exactly(0));
    }

    fn set_result(&mut self, result: Value) {
        self.set_bits(result);
        self.state.flags.valid = Valid::ZeroAndSign;
    }

    fn shift(&mut self, value: Value, operation: Operation) {
        let count = (self.read(1)).with(Operation::And, if self.size(0) == 8 { 63 } else { 31 });
        let old = self.state.flags.left.blurred();
        self.set_result(value.apply(operation, &count));
        // A shift by 0 leaves the flags as they were.
        if count.exact().is_none_or(|count| count == 0) {
            self.state.flags.valid = Valid::None;
            self.state.flags.right = old;
        }
    }

    fn subtract(&mut self, left: Value, right: Value) {
        self.write(0, &left.apply(Operation::Subtract, &right));
        self.compare(left, right);
    }

    fn carry(&mut self, is_same: bool) {
        let carry = self.state.flags.outcome(ConditionCode::b);
        let operation = match self.instruction.mnemonic() {
            Mnemonic::Adc => Operation::Add,
            _ => Operation::Subtract,
        };
        let result = match operation {
            Operation::Subtract if is_same => Value::exactly(0),
            _ => self.operate(operation),
        };
        let carried = result.with(operation, 1);
        self.set_result(select(self.context.layout, carry, &carried, &result));
    }

    fn test_bit(&mut self) {
        let position = self
            .read(1)
            .with(Operation::And, 8 * self.size(0) as u64 - 1);
        let (word, bit) = (
            self.read(0),
            Value::exactly(1).apply(Operation::ShiftLeft, &position),
        );
        match self.instruction.mnemonic() {
            Mnemonic::Bts => self.write(0, &word.apply(Operation::Or, &bit)),
            // This turns off a feature in a table at an unknown index, and makes no new answer.
            Mnemonic::Btr if word == Value::LIKELY => self.write(0, &Value::Doubtful(Doubt::Faint)),
            Mnemonic::Btr => self.write(0, &word.apply(Operation::And, &inverse(&bit))),
            _ => {}
        }
        // The carry is set if 0 is below the bit.
        let tested = word.apply(Operation::ShiftRight, &position);
        self.compare(Value::exactly(0), tested.with(Operation::And, 1));
        self.state.flags.valid = Valid::Carry;
    }

    /// Any other instruction. What it makes of a check's answer is still one, but unreadable.
    fn blur(&mut self, factory: &mut InstructionInfoFactory) {
        let instruction = self.instruction;
        // Only SSE2 packs flags. Later extensions, and products and quotients, compute with data.
        let is_later = !decode::features(instruction).is_empty();
        let (target, is_plain) = (
            instruction.op0_register(),
            instruction.rflags_modified() == 0,
        );
        if is_later && is_plain && target.is_vector_register() {
            // Kernels consist of such instructions, so spare them the slow `factory.info`.
            return self
                .state
                .store(vector_address(target), 16, &Value::UNKNOWN);
        }
        let info = factory.info(instruction);
        let is_operand =
            |n: &u32| matches!(instruction.op_kind(*n), OpKind::Register | OpKind::Memory);
        let operands = (0..instruction.op_count()).filter(is_operand);
        let carries =
            !is_later && !matches!(instruction.mnemonic(), Mnemonic::Imul | Mnemonic::Mul);
        let inputs =
            (operands.clone()).filter(|&n| carries && info.op_access(n) != OpAccess::Write);
        let mut inputs = inputs.map(|number| self.read(number).blurred());
        let result = (inputs.find(Value::may_be_answer)).unwrap_or(Value::UNKNOWN);
        for register in written_registers(info).filter(|&register| register != Register::RSP) {
            self.state.set(register, &Value::UNKNOWN);
        }
        if operands.clone().next() == Some(0) && is_write(info.op_access(0)) {
            let bytes = self.size(0).min(16);
            self.write_words(
                &[result.clone(), result.clone()][..bytes.div_ceil(8)],
                bytes,
            );
        }
        if instruction.rflags_modified() != 0 {
            self.state.flags = Comparison::depending_on(result);
        }
    }
}

fn inverse(value: &Value) -> Value {
    value.with(Operation::Xor, !0)
}

fn vector_address(register: Register) -> u64 {
    VECTORS + VECTOR_BYTES * register.number() as u64
}
