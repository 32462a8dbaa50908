//! Steps to the caller with no unwind data, by following the instructions to a `ret`.
//!
//! Whatever a function does to its stack, it undoes before it returns. So this needs neither its
//! start nor its compiler's conventions, and serves assembly, Go and JIT code alike.

use std::collections::VecDeque;

use avxkit_core::operand::{Operand, written_registers};
use iced_x86::Mnemonic::{Add, Hlt, Lea, Leave, Mov, Pop, Push, Sub};
use iced_x86::{FlowControl::*, Instruction, InstructionInfoFactory, Register};
use rustc_hash::FxHashSet;

use crate::code::Code;
use crate::sample::{BP, IP, Registers, SP, StackCopy};
use Followed::{At, Number, Whole};

const MOST_INSTRUCTIONS: usize = 8000;
/// DWARF's number for each register, in the order of their encodings.
const DWARF_NUMBERS: [usize; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];

/// In terms of the sampled state: a register, then an offset and a load for each of `loads`.
#[derive(Clone, Copy, Default, PartialEq)]
struct Value {
    /// Numbers past the last register's stand for values that cannot be known.
    base: usize,
    loads: [Option<i32>; 2],
    offset: i32,
}

/// An operand, if it is of a kind that can carry a stack address or a saved register.
#[derive(Clone, Copy)]
enum Followed {
    /// A 64-bit register, by its DWARF number.
    Whole(usize),
    /// Memory at this address.
    At(Value),
    Number(i32),
    Not,
}

/// The registers as they will be after the return.
pub(crate) struct Rule(Vec<(usize, Value)>);

#[derive(Clone)]
struct Path {
    address: u64,
    registers: [Value; IP],
    /// What it has stored, and where.
    stores: Vec<(Value, Value)>,
    next_unknown: usize,
    since_call: bool,
}

impl Value {
    fn of(base: usize) -> Self {
        let unset = Value::default();
        Value { base, ..unset }
    }

    fn plus(mut self, more: i32) -> Self {
        self.offset = self.offset.wrapping_add(more);
        self
    }

    fn is_known(&self) -> bool {
        self.base < IP
    }
}

impl Rule {
    pub fn find(code: &Code, address: u64, after_call: bool) -> Option<Self> {
        let mut paths = VecDeque::from([Path {
            address,
            registers: std::array::from_fn(Value::of),
            stores: Vec::new(),
            next_unknown: IP,
            since_call: after_call,
        }]);
        let (mut seen, mut factory) = (FxHashSet::default(), InstructionInfoFactory::new());
        // A call that never returns is often the last instruction before another function.
        let has_left =
            |at: &Path| at.since_call && code.function_at(at.address) == Some(at.address);
        // Paths that rest on a guess, such as that a call returns, wait at the back.
        while let Some(mut path) = paths.pop_front() {
            while seen.len() < MOST_INSTRUCTIONS
                && !has_left(&path)
                && seen.insert(path.address)
                && let Some(instruction) = code.instruction(path.address)
            {
                path.address = instruction.next_ip();
                let target = instruction.near_branch_target();
                let is_tail_call =
                    instruction.is_jmp_near_indirect() && instruction.is_ip_rel_memory_operand();
                match instruction.flow_control() {
                    flow if flow == Return || is_tail_call => match path.returning(&instruction) {
                        Some(rule) => return Some(rule),
                        None => break,
                    },
                    Next if instruction.mnemonic() != Hlt => path.run(&instruction, &mut factory),
                    UnconditionalBranch => (path.address, path.since_call) = (target, false),
                    ConditionalBranch => {
                        path.since_call = false;
                        paths.push_front(path.clone());
                        paths[0].address = target;
                    }
                    // In an interpreter, what follows the jump has nothing to do with its target.
                    IndirectBranch if matches!(code, Code::Memory(..)) => break,
                    // One of a jump table's cases follows its jump. After a tail call another
                    // function does, and either starts at the depth of the jump.
                    flow @ (Call | IndirectCall | IndirectBranch) => {
                        path.since_call = flow != IndirectBranch;
                        paths.push_back(path);
                        break;
                    }
                    _ => break,
                }
            }
        }
        None
    }

    /// None if the return address lies beyond the copy of the stack.
    pub fn caller(&self, registers: &Registers, stack: &StackCopy) -> Option<Registers> {
        let mut caller = *registers;
        for (register, value) in &self.0 {
            let load = |at: u64, by: &i32| stack.word(at.wrapping_add_signed((*by).into()));
            let mut loads = value.loads.iter().flatten();
            match loads.try_fold(registers[value.base], load) {
                Some(found) => caller[*register] = found.wrapping_add_signed(value.offset.into()),
                None if matches!(*register, IP | SP) => return None,
                None => {}
            }
        }
        Some(caller)
    }
}

impl Path {
    fn returning(&mut self, instruction: &Instruction) -> Option<Rule> {
        let address = self.pop();
        if instruction.code() == iced_x86::Code::Retnq_imm16 {
            self.add(SP, instruction.immediate16().into());
        }
        let all = self.registers.into_iter().chain([address]).enumerate();
        let changed = all.filter(|&(number, value)| value.is_known() && value != Value::of(number));
        (address.is_known() && self.registers[SP].is_known()).then(|| Rule(changed.collect()))
    }

    fn run(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let [first, second] = [0, 1].map(|index| self.operand(instruction, index));
        match (instruction.mnemonic(), first, second) {
            (Mov, Whole(to), Whole(from)) => self.registers[to] = self.registers[from],
            (Mov, Whole(to), At(from)) => self.registers[to] = self.load(from),
            (Mov, At(to), Whole(from)) => self.stores.push((to, self.registers[from])),
            (Lea, Whole(to), At(address)) => self.registers[to] = address,
            (Add, Whole(to), Number(by)) => self.add(to, by),
            (Sub, Whole(to), Number(by)) => self.add(to, by.wrapping_neg()),
            (Push, ..) => {
                let value = match first {
                    Whole(from) => self.registers[from],
                    _ => self.unknown(),
                };
                self.add(SP, -8);
                self.stores.push((self.registers[SP], value));
            }
            (Pop, Whole(to), _) => self.registers[to] = self.pop(),
            (Leave, ..) => {
                self.registers[SP] = self.registers[BP];
                self.registers[BP] = self.pop();
            }
            _ if instruction.stack_pointer_increment() != 0 => {
                self.add(SP, instruction.stack_pointer_increment());
            }
            _ => {
                let written = written_registers(factory.info(instruction));
                for register in written.filter_map(|register| number(register.full_register())) {
                    self.registers[register] = self.unknown();
                }
            }
        }
    }

    fn operand(&self, instruction: &Instruction, index: u32) -> Followed {
        let followed = match Operand::of(instruction, index) {
            Operand::Register(register) => number(register).map(Whole),
            Operand::Memory(address) if address.is_plain() => number(address.base)
                .map(|base| At(self.registers[base].plus(address.offset as i32))),
            Operand::Immediate(value) => Some(Number(value as i32)),
            _ => None,
        };
        followed.unwrap_or(Followed::Not)
    }

    fn add(&mut self, register: usize, amount: i32) {
        self.registers[register] = self.registers[register].plus(amount);
    }

    fn pop(&mut self) -> Value {
        let top = self.registers[SP];
        self.registers[SP] = top.plus(8);
        self.load(top)
    }

    fn load(&mut self, address: Value) -> Value {
        if let Some(&(_, value)) = self.stores.iter().rfind(|(at, _)| *at == address) {
            return value;
        }
        let Some(free) = address.loads.iter().position(Option::is_none) else {
            return self.unknown();
        };
        let mut value = address;
        (value.loads[free], value.offset) = (Some(address.offset), 0);
        value
    }

    fn unknown(&mut self) -> Value {
        self.next_unknown += 1;
        Value::of(self.next_unknown)
    }
}

fn number(register: Register) -> Option<usize> {
    (register.is_gpr64()).then(|| DWARF_NUMBERS[register.number()])
}
