//! What the instructions that compute with a CPU check's answer do. Calls and jumps are for `walk`.

use iced_x86::{ConditionCode, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::branch::{Comparison, Outcome, Valid};
use super::index::number_of;
use super::operands::{Step, vector_address};
use super::state::{RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP, select};
use super::value::{Operation, Slot, Value};
use crate::decode;
use crate::decode::operand::{is_write, written_registers};

impl Step<'_> {
    pub fn run(&mut self, factory: &mut InstructionInfoFactory) {
        use Mnemonic::*;
        let (instruction, lineup, bytes) = (self.instruction, self.context.lineup, self.size(0));
        let is_same = instruction.op1_kind() == OpKind::Register
            && instruction.op0_register() == instruction.op1_register();
        self.spend();
        if self.copy_structure() {
            return;
        }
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
            Xor | Sub if is_same => self.set_result(Value::ZERO, Valid::All),
            And => self.set_result(self.operate(Operation::And), Valid::All),
            Or => self.set_result(self.operate(Operation::Or), Valid::All),
            Xor => self.set_result(self.operate(Operation::Xor), Valid::All),
            Add => self.set_result(self.operate(Operation::Add), Valid::ZeroAndSign),
            Inc => self.set_result(self.read(0).with(Operation::Add, 1), Valid::ZeroAndSign),
            Dec => self.set_result(
                self.read(0).with(Operation::Subtract, 1),
                Valid::ZeroAndSign,
            ),
            Shl | Sal => self.shift(self.read(0), Operation::ShiftLeft),
            Shr => self.shift(self.read(0), Operation::ShiftRight),
            Sar => self.shift(self.read(0).sign_extended(bytes), Operation::ShiftSigned),
            Imul if instruction.op_count() > 1 => {
                let [left, right] = [2, 1].map(|back| self.read(instruction.op_count() - back));
                self.set_result(left.apply(Operation::Multiply, &right), Valid::None);
            }
            Not => self.write(0, &inverse(&self.read(0))),
            Andn => {
                let [left, right] = self.operands(1);
                self.set_result(inverse(&left).apply(Operation::And, &right), Valid::All)
            }
            Sub => self.subtract(self.read(0), self.read(1)),
            Neg => self.subtract(Value::ZERO, self.read(0)),
            Cmp => {
                // A test of which function a pointer holds may repeat the check that chose it.
                let is_function =
                    |v: &Value| v.is_exactly(|at| self.context.layout.is_function(at));
                let [left, right] = self.operands(0);
                let (left, right) = match (is_function(&left), is_function(&right)) {
                    (true, false) if !right.is_by_cpu() => (left, Value::FAINT),
                    (false, true) if !left.is_by_cpu() => (Value::FAINT, right),
                    _ => (left, right),
                };
                self.compare(left, right, Valid::All)
            }
            Test if is_same => self.compare(self.read(0), Value::ZERO, Valid::All),
            Test => self.compare(self.operate(Operation::And), Value::ZERO, Valid::All),
            Adc => self.carry(Operation::Add, self.operate(Operation::Add)),
            Sbb if is_same => self.carry(Operation::Subtract, Value::ZERO),
            Sbb => self.carry(Operation::Subtract, self.operate(Operation::Subtract)),
            Bt | Bts | Btr => self.test_bit(),
            Cpuid => {
                let [leaf, subleaf] = [Register::EAX, Register::ECX].map(|r| self.state.get(r));
                for (index, number) in [RAX, RBX, RCX, RDX].into_iter().enumerate() {
                    let answer = lineup.cpuid(leaf.exact(), subleaf.exact(), index);
                    self.state.set(Register::EAX + number as u32, &answer);
                }
            }
            Xgetbv => {
                self.state.set(Register::EAX, &lineup.xgetbv());
                self.state.set(Register::EDX, &Value::ZERO);
            }
            // Without shadow stacks it leaves the register as it is, which programs clear first.
            Rdsspd | Rdsspq => self.write(0, &lineup.flag("user_shstk", &Value::unreadable())),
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
            Pxor | Xorps if is_same => self.write_words(&[Value::ZERO; 2], 16),
            _ if instruction.condition_code() == ConditionCode::None => self.blur(factory),
            _ if self.is_cmov() => self.choose(&self.read(1), &self.read(0)),
            _ => self.choose(&Value::exactly(1), &Value::ZERO),
        }
    }

    /// Mark the registers that the instruction copies, or makes an address of.
    pub fn spend(&mut self) {
        use Mnemonic::{Add, Mov, Movq};
        let instruction = self.instruction;
        let is_move = matches!(instruction.mnemonic(), Mov | Movq | Add) || self.is_cmov();
        let source = is_move.then(|| instruction.op1_register());
        let address = [instruction.memory_base(), instruction.memory_index()];
        for number in source.into_iter().chain(address).filter_map(number_of) {
            self.state.spent |= 1 << number;
        }
    }

    /// A structure is copied by `rep movs`, or in a loop that steps a pointer through it. Says
    /// whether the instruction was such a copy, and could be run exactly.
    fn copy_structure(&mut self) -> bool {
        let (instruction, registers) = (self.instruction, &self.state.registers);
        if instruction.mnemonic() == Mnemonic::Movsq && instruction.has_rep_prefix() {
            let [to, from, words] = [RDI, RSI, RCX].map(|number| registers[number].exact());
            let bytes = words.and_then(|words| words.checked_mul(8));
            if self.context.copy(self.state, [to, from, bytes]) {
                for register in [Register::RDI, Register::RSI, Register::RCX] {
                    self.state.set(register, &Value::UNKNOWN);
                }
                return true;
            }
        }
        let registers = &self.state.registers;
        let source = match number_of(instruction.memory_base()).filter(|_| self.size(0) >= 16) {
            Some(base) => Some(&registers[base]).filter(|v| matches!(v, Value::Among(..))),
            None => instruction.is_string_instruction().then(|| &registers[RSI]),
        };
        self.state.is_smeared |= source.is_some_and(|source| self.context.is_in_structure(source));
        false
    }

    pub fn is_cmov(&self) -> bool {
        self.instruction.condition_code() != ConditionCode::None && self.instruction.op_count() == 2
    }

    pub fn outcome(&self) -> Outcome {
        self.state.flags.outcome(self.instruction.condition_code())
    }

    fn choose(&mut self, then: &Value, otherwise: &Value) {
        let chosen = select(self.context.layout, self.outcome(), then, otherwise);
        self.write(0, &chosen);
    }

    fn copy(&mut self) {
        let bytes = self.size(0).min(self.size(1));
        let word = |index| self.read_word(1, 8 * index as u64, bytes.min(8));
        let mut words: Vec<_> = (0..bytes.div_ceil(8)).map(word).collect();
        let is_merge = self.instruction.op1_register().is_xmm()
            && self.instruction.mnemonic() == Mnemonic::Movsd;
        if bytes <= 8 && self.instruction.op0_register().is_xmm() && !is_merge {
            words.push(Value::ZERO);
            return self.write_words(&words, 16);
        }
        self.write_words(&words, bytes);
    }

    fn pop(&mut self) -> Value {
        let top = self.state.registers[RSP].clone();
        self.state.registers[RSP] = top.with(Operation::Add, 8);
        (top.exact()).map_or(Value::UNKNOWN, |top| self.context.load(self.state, top, 8))
    }

    /// Two operands in a row. Beside an answer, a variable that is never set is read as a constant.
    fn operands(&self, first: u32) -> [Value; 2] {
        let values = [self.read(first), self.read(first + 1)];
        if !values.iter().any(Value::is_by_cpu) {
            return values;
        }
        values.map(
            |value| match (self.context.constant_behind(&value), &value) {
                (Some(at), Value::Data(data)) => {
                    (self.context.layout).initial(at, data.width.div_ceil(8).into())
                }
                _ => value,
            },
        )
    }

    fn operate(&self, operation: Operation) -> Value {
        let initial = |at| self.context.layout.initial(at, self.size(0));
        let [left, right] = self.operands(0).map(|value| match value.slot() {
            // Flags are gathered with `|=` in a variable, which starts from its initial value.
            Some(Slot::Variable(at)) if operation == Operation::Or => initial(at),
            _ => value,
        });
        left.apply(operation, &right)
    }

    fn compare(&mut self, left: Value, right: Value, valid: Valid) {
        self.state.flags = Comparison::new(left, right, self.size(0), valid);
    }

    /// The `valid` flags become as if the result were compared with 0.
    fn set_result(&mut self, result: Value, valid: Valid) {
        self.write(0, &result);
        self.compare(result, Value::ZERO, valid);
    }

    fn shift(&mut self, value: Value, operation: Operation) {
        let count = (self.read(1)).with(Operation::And, if self.size(0) == 8 { 63 } else { 31 });
        let old = self.state.flags.left.blurred();
        self.set_result(value.apply(operation, &count), Valid::ZeroAndSign);
        // A shift by 0 leaves the flags as they were.
        if count.exact().is_none_or(|count| count == 0) {
            (self.state.flags.valid, self.state.flags.right) = (Valid::None, old);
        }
    }

    fn subtract(&mut self, left: Value, right: Value) {
        self.write(0, &left.apply(Operation::Subtract, &right));
        self.compare(left, right, Valid::All);
    }

    /// Add the carry flag to a result, or subtract it.
    fn carry(&mut self, operation: Operation, result: Value) {
        let (layout, carry) = (
            self.context.layout,
            self.state.flags.outcome(ConditionCode::b),
        );
        let result = select(layout, carry, &result.with(operation, 1), &result);
        self.set_result(result, Valid::ZeroAndSign);
    }

    fn test_bit(&mut self) {
        let word = self.read(0);
        let position = (self.read(1)).with(Operation::And, 8 * self.size(0) as u64 - 1);
        let bit = Value::exactly(1).apply(Operation::ShiftLeft, &position);
        match self.instruction.mnemonic() {
            Mnemonic::Bts => self.write(0, &word.apply(Operation::Or, &bit)),
            // This turns off a feature in a table at an unknown index, and makes no new answer.
            Mnemonic::Btr if word == Value::LIKELY => self.write(0, &Value::FAINT),
            Mnemonic::Btr => self.write(0, &word.apply(Operation::And, &inverse(&bit))),
            _ => {}
        }
        // The carry is set if 0 is below the bit.
        let tested = word.apply(Operation::ShiftRight, &position);
        self.compare(Value::ZERO, tested.with(Operation::And, 1), Valid::Carry);
    }

    /// Any other instruction. What it makes of a check's answer is still one, but unreadable.
    fn blur(&mut self, factory: &mut InstructionInfoFactory) {
        let (instruction, target) = (self.instruction, self.instruction.op0_register());
        // Only SSE2 packs flags. Later extensions, and products and quotients, compute with data.
        let is_later = !decode::features(instruction).is_empty();
        if is_later && instruction.rflags_modified() == 0 && target.is_vector_register() {
            // Kernels consist of such instructions, so spare them the slow `factory.info`.
            return (self.state).store(vector_address(target), 16, &Value::UNKNOWN);
        }
        let info = factory.info(instruction);
        let is_place = |n| matches!(instruction.op_kind(n), OpKind::Register | OpKind::Memory);
        let is_product = matches!(instruction.mnemonic(), Mnemonic::Imul | Mnemonic::Mul);
        let inputs = (0..instruction.op_count()).filter(|_| !is_later && !is_product);
        let inputs = inputs.filter(|&n| is_place(n) && info.op_access(n) != OpAccess::Write);
        let mut inputs = inputs.map(|number| self.read(number).blurred());
        let result = (inputs.find(Value::may_be_answer)).unwrap_or(Value::UNKNOWN);
        for register in written_registers(info).filter(|&register| register != Register::RSP) {
            self.state.set(register, &Value::UNKNOWN);
        }
        if instruction.op_count() > 0 && is_place(0) && is_write(info.op_access(0)) {
            let (words, bytes) = ([result.clone(), result.clone()], self.size(0).min(16));
            self.write_words(&words[..bytes.div_ceil(8)], bytes);
        }
        if instruction.rflags_modified() != 0 {
            self.state.flags = Comparison::depending_on(result);
        }
    }
}

fn inverse(value: &Value) -> Value {
    value.with(Operation::Xor, !0)
}
