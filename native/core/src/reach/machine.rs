//! What the instructions that compute with a CPU check's answer do to a `State`.

use iced_x86::{
    ConditionCode, EncodingKind, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};

use super::branch::{Comparison, Outcome};
use super::cells::VECTORS;
use super::context::Context;
use super::cpus::{self, ALL};
use super::index::field_of;
use super::state::{RAX, RBP, RBX, RCX, RDX, RSP, State};
use super::value::{Bits, Operation, Value};

/// One instruction, about to change a state. Calls and jumps are for `walk`.
pub(super) struct Step<'s> {
    pub context: &'s Context<'s>,
    pub state: &'s mut State,
    pub instruction: &'s Instruction,
    /// What it has stored outside the stack, and where if that is known.
    pub stored: Vec<(Option<u64>, Value)>,
}

impl Step<'_> {
    pub fn run(&mut self, factory: &mut InstructionInfoFactory) {
        use Mnemonic::*;
        let (instruction, bytes) = (self.instruction, self.size(0));
        let is_same = instruction.op1_kind() == OpKind::Register
            && instruction.op0_register() == instruction.op1_register();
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
            Cmpxchg => {
                self.write(0, &self.read(1));
                self.state.flags = Comparison::UNKNOWN;
            }
            Push => self.push(&self.read(0)),
            Pop => {
                let value = self.pop();
                self.write(0, &value);
            }
            Leave => {
                self.state.registers[RSP] = self.state.registers[RBP].clone();
                self.state.registers[RBP] = self.pop();
            }
            Xor | Sub if is_same => self.set_result(Value::exactly(0)),
            And => self.set_result(self.operate(Operation::And)),
            Or => self.set_result(self.operate(Operation::Or)),
            Xor => self.set_result(self.operate(Operation::Xor)),
            Add => self.set_result(self.operate(Operation::Add)),
            Shl | Sal => self.set_result(self.operate(Operation::ShiftLeft)),
            Shr => self.set_result(self.operate(Operation::ShiftRight)),
            Sar => {
                let whole = self.read(0).sign_extended(bytes);
                self.set_result(whole.apply(Operation::ShiftSigned, &self.read(1)));
            }
            // Code that is not optimized scales even a constant index at run time.
            Imul if instruction.op_count() == 3 && self.read(1).exact().is_some() => {
                let [left, right] = [1, 2].map(|operand| self.read(operand).on(0).value);
                self.set_result(Value::exactly(left.wrapping_mul(right)))
            }
            Inc => self.set_result(self.read(0).with(Operation::Add, 1)),
            Dec => self.set_result(self.read(0).with(Operation::Subtract, 1)),
            Not => self.write(0, &inverse(&self.read(0))),
            Andn => self.set_result(inverse(&self.read(1)).apply(Operation::And, &self.read(2))),
            Sub => self.subtract(self.read(0), self.read(1)),
            Neg => self.subtract(Value::exactly(0), self.read(0)),
            Cmp => self.compare(self.read(0), self.read(1)),
            Test if is_same => self.compare(self.read(0), Value::exactly(0)),
            Test => self.compare(self.operate(Operation::And), Value::exactly(0)),
            Adc | Sbb => self.carry(is_same),
            Bt | Bts | Btr => self.test_bit(),
            Cpuid => {
                let [leaf, subleaf] = [Register::EAX, Register::ECX].map(|r| self.state.get(r));
                let answers = cpus::cpuid(leaf.exact(), subleaf.exact());
                for (number, answer) in [RAX, RBX, RCX, RDX].into_iter().zip(answers) {
                    self.state.set(Register::RAX + number as u32, &answer);
                }
            }
            Xgetbv => {
                self.state.set(Register::EAX, &cpus::xgetbv());
                self.state.set(Register::EDX, &Value::exactly(0));
            }
            Rdsspd | Rdsspq => {
                // Elsewhere it leaves the register as it is, which is why that is cleared first.
                let (with, cleared) = (cpus::having("user_shstk"), Value::exactly(0));
                self.write(0, &Value::unreadable().merge(with, &cleared, ALL & !with));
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
                let chosen = match instruction.op_count() {
                    1 => self
                        .outcome()
                        .select(&Value::exactly(1), &Value::exactly(0)),
                    _ => self.outcome().select(&self.read(1), &self.read(0)),
                };
                self.write(0, &chosen);
            }
        }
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
    fn address_parts(&self) -> (Value, Value) {
        let instruction = self.instruction;
        let part = |register: Register| match register {
            Register::None | Register::RIP => Value::exactly(0),
            _ => self.state.get(register),
        };
        let base = match part(instruction.memory_base()) {
            _ if matches!(instruction.segment_prefix(), Register::FS | Register::GS) => {
                Value::UNKNOWN
            }
            base => base.with(Operation::Add, instruction.memory_displacement64()),
        };
        let scale = instruction.memory_index_scale().ilog2().into();
        let index = part(instruction.memory_index()).with(Operation::ShiftLeft, scale);
        (base, index)
    }

    fn address(&self) -> Value {
        let (base, index) = self.address_parts();
        base.apply(Operation::Add, &index)
    }

    fn load(&self, offset: u64, bytes: usize) -> Value {
        let (base, index) = self.address_parts();
        let address = base
            .apply(Operation::Add, &index)
            .with(Operation::Add, offset);
        if let Some(address) = address.exact() {
            return self.context.load(self.state, address, bytes);
        }
        let is_table = |part: &Value| part.exact().filter(|&at| self.context.layout.is_target(at));
        let table = is_table(&base).or(is_table(&index));
        if address.varying() != 0 {
            return Value::by_cpu(|cpu| match address.on(cpu).exact() {
                Some(address) => self.context.load(self.state, address, bytes).on(cpu),
                None => Bits::new(0, 0, if table.is_some() { !0 } else { 0 }),
            });
        }
        match (table, self.state.get(self.instruction.memory_base())) {
            (Some(_), _) if base == Value::Doubtful || index == Value::Doubtful => Value::Doubtful,
            (Some(table), _) => self.context.element(table),
            _ => self.context.field(field_of(self.instruction)),
        }
    }

    pub fn read(&self, operand: u32) -> Value {
        let bytes = self.size(operand).min(8);
        match self.instruction.op_kind(operand) {
            OpKind::Register => self.word_of(operand, 0, bytes),
            OpKind::Memory => self.load(0, bytes),
            _ => (self.instruction.try_immediate(operand)).map_or(Value::UNKNOWN, Value::exactly),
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
                if let Some(address) = address {
                    self.state.store(address, bytes, value);
                } else if let Some(table) = self.address_parts().0.exact()
                    && value.varying() != 0
                {
                    self.state.store(table, bytes, &value.blurred());
                }
                if address.is_none_or(|address| address < VECTORS) {
                    self.stored.push((address, value.low(bytes)));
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
        if bytes <= 8 && self.instruction.op0_register().is_xmm() {
            words.push(Value::exactly(0));
            return self.write_words(&words, 16);
        }
        self.write_words(&words, bytes);
    }

    fn push(&mut self, value: &Value) {
        let top = self.state.registers[RSP].with(Operation::Subtract, 8);
        if let Some(top) = top.exact() {
            self.state.store(top, 8, value);
        }
        self.state.registers[RSP] = top;
    }

    fn pop(&mut self) -> Value {
        let top = self.state.registers[RSP].clone();
        self.state.registers[RSP] = top.with(Operation::Add, 8);
        (top.exact()).map_or(Value::UNKNOWN, |top| self.context.load(self.state, top, 8))
    }

    fn operate(&self, operation: Operation) -> Value {
        let values = [self.read(0), self.read(1)];
        let has_answer = values.iter().any(|value| value.varying() != 0);
        let is_mask = |address| has_answer && self.context.is_never_set(address);
        let operand = |number: u32| match values[number as usize] {
            // Flags are gathered with `|=` in a variable, which starts from its initial value.
            Value::Variable(address) if operation == Operation::Or || is_mask(address) => {
                self.context.layout.initial(address, self.size(number))
            }
            ref value => value.clone(),
        };
        operand(0).apply(operation, &operand(1))
    }

    fn compare(&mut self, left: Value, right: Value) {
        let bytes = self.size(0);
        self.state.flags = Comparison { left, right, bytes };
    }

    fn set_result(&mut self, result: Value) {
        self.write(0, &result);
        self.compare(result, Value::exactly(0));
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
        self.set_result(carry.select(&result.with(operation, 1), &result));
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
            Mnemonic::Btr => self.write(0, &word.apply(Operation::And, &inverse(&bit))),
            _ => {}
        }
        // The carry is set if 0 is below the bit.
        let tested = word.apply(Operation::ShiftRight, &position);
        self.compare(Value::exactly(0), tested.with(Operation::And, 1));
    }

    /// Any other instruction. What it makes of a check's answer is still one, but unreadable.
    fn blur(&mut self, factory: &mut InstructionInfoFactory) {
        let instruction = self.instruction;
        let info = factory.info(instruction);
        let writes =
            |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::None);
        let is_operand =
            |n: &u32| matches!(instruction.op_kind(*n), OpKind::Register | OpKind::Memory);
        let operands = (0..instruction.op_count()).filter(is_operand);
        // Only SSE2 packs flags. Later extensions, and products and quotients, compute with data.
        let carries = instruction.encoding() == EncodingKind::Legacy
            && !matches!(instruction.mnemonic(), Mnemonic::Imul | Mnemonic::Mul);
        let inputs =
            (operands.clone()).filter(|&n| carries && info.op_access(n) != OpAccess::Write);
        let mut inputs = inputs.map(|number| self.read(number).blurred());
        let result = (inputs.find(Value::may_tell_cpu)).unwrap_or(Value::UNKNOWN);
        for used in info.used_registers() {
            if writes(used.access()) && used.register() != Register::RSP {
                self.state.set(used.register(), &Value::UNKNOWN);
            }
        }
        if operands.clone().next() == Some(0) && writes(info.op_access(0)) {
            let bytes = self.size(0).min(16);
            self.write_words(
                &[result.clone(), result.clone()][..bytes.div_ceil(8)],
                bytes,
            );
        }
        if instruction.rflags_modified() != 0 {
            self.state.flags = Comparison {
                left: result,
                ..Comparison::UNKNOWN
            };
        }
    }
}

fn inverse(value: &Value) -> Value {
    (value.with(Operation::Xor, !0)).marked(|lanes| lanes.inverted ^= true)
}

fn vector_address(register: Register) -> u64 {
    VECTORS + 64 * register.number() as u64
}
