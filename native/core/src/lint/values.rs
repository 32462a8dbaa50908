//! A small interpreter that tracks where each value in a loop comes from.

use std::collections::HashMap;

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use crate::decode::operand::{Address, is_read, is_write};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Storage {
    Register(Register),
    Flags,
    Stack(Address),
}

/// A memory operand, with its base named by where that was when the loop began.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Cell {
    base: Storage,
    index: Register,
    offset: u64,
}

/// The default is a constant that the loop itself makes.
#[derive(Clone, Copy, Default)]
pub(super) struct Value {
    /// It depends on the iteration before, as a counter or a moving pointer does.
    pub carried: bool,
    /// It depends on something that another thread can change.
    pub polled: bool,
    /// It depends on something that was settled before the loop.
    pub given: bool,
    /// It was polled on the iteration before.
    pub stale: bool,
    /// It depends on the result of a function of which nothing is known.
    pub answered: bool,
    pub known: Option<Known>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Known {
    Number(u64),
    StackPointer(Address),
    /// Exactly what a load from here gave.
    Loaded(Cell),
    /// The address of the function that this GOT slot holds.
    Import(u64),
    /// Something with bits set in it, as a lock word is when it is taken.
    BitsSet,
    /// The flags of a compare-and-swap.
    Swapped,
    /// Exactly what this place held when the iteration began.
    Initial(Storage),
}

impl Value {
    const CONSTANT: Value = Value {
        carried: false,
        polled: false,
        given: false,
        stale: false,
        answered: false,
        known: None,
    };
    pub const CARRIED: Value = Value {
        carried: true,
        ..Value::CONSTANT
    };
    pub const POLLED: Value = Value {
        polled: true,
        ..Value::CONSTANT
    };
    pub const GIVEN: Value = Value {
        given: true,
        ..Value::CONSTANT
    };

    pub fn exactly(known: Known) -> Value {
        Value {
            known: Some(known),
            ..Value::default()
        }
    }

    pub fn is_invariant(self) -> bool {
        !(self.polled || self.carried)
    }

    pub fn mix(self, other: Value) -> Value {
        Value {
            carried: self.carried || other.carried,
            polled: self.polled || other.polled,
            given: self.given || other.given,
            stale: self.stale || other.stale,
            answered: self.answered || other.answered,
            known: None,
        }
    }
}

/// What an instruction did, beyond changing places.
#[derive(Default)]
pub(super) struct Step {
    /// All its inputs, mixed.
    pub input: Value,
    /// The address of its memory operand, unless that is on the stack.
    pub pointer: Option<Value>,
    pub cell: Option<Cell>,
    pub stores: bool,
}

pub(super) struct Machine {
    pub places: HashMap<Storage, Value>,
    /// Whether a stack slot that nothing here wrote is polled, as opposed to a spilled register.
    pub shares_stack: bool,
    has_frame_pointer: bool,
    factory: InstructionInfoFactory,
}

impl Machine {
    pub fn new(has_frame_pointer: bool) -> Self {
        Machine {
            places: HashMap::new(),
            shares_stack: false,
            has_frame_pointer,
            factory: InstructionInfoFactory::new(),
        }
    }

    pub fn get(&self, place: Storage) -> Value {
        let initial = Value {
            known: Some(Known::Initial(place)),
            ..Value::GIVEN
        };
        let unwritten = match place {
            Storage::Stack(_) => Value {
                polled: self.shares_stack,
                ..initial
            },
            Storage::Register(Register::RSP) => {
                Value::exactly(Known::StackPointer(Address::at(Register::RSP)))
            }
            _ => initial,
        };
        self.places.get(&place).copied().unwrap_or(unwritten)
    }

    pub fn register(&self, register: Register) -> Value {
        self.get(Storage::Register(register.full_register()))
    }

    /// A call leaves `result` in rax, and nothing known in the other scratch registers.
    pub fn finish_call(&mut self, result: Value) {
        use Register::{R8, R9, R10, R11, RAX, RCX, RDI, RDX, RSI};
        for register in [RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11] {
            self.places.insert(Storage::Register(register), result);
        }
    }

    /// The numbers and addresses that these instructions leave, if they run in a line.
    pub fn constants(
        &mut self,
        instructions: &[Instruction],
        is_import: impl Fn(u64) -> bool,
    ) -> HashMap<Storage, Value> {
        for instruction in instructions {
            match instruction.mnemonic() {
                Mnemonic::Call => self.finish_call(Value::default()),
                // Part of an early return, which is not on the way to what follows.
                Mnemonic::Pop => {}
                Mnemonic::Mov
                    if instruction.is_ip_rel_memory_operand()
                        && is_import(instruction.ip_rel_memory_address()) =>
                {
                    let import = Known::Import(instruction.ip_rel_memory_address());
                    let register = Storage::Register(instruction.op0_register());
                    self.places.insert(register, Value::exactly(import));
                }
                _ => drop(self.step(instruction)),
            }
        }
        let mut places = std::mem::take(&mut self.places);
        places.retain(|_, value| {
            use Known::{Import, Number, StackPointer};
            matches!(value.known, Some(Number(_) | StackPointer(_) | Import(_)))
        });
        places
    }

    /// Execute anything but a call.
    pub fn step(&mut self, instruction: &Instruction) -> Step {
        let (reads, writes, memory) = self.accesses(instruction);
        let mut step = Step::default();
        let mut inputs: Vec<_> = reads.iter().map(|&place| self.get(place)).collect();
        if let Some(access) = memory {
            let pointer = self.address_value(instruction);
            let (cell, is_fixed) = self.cell(instruction);
            step.cell = Some(cell);
            step.pointer = Some(pointer);
            step.stores = is_write(access);
            inputs.push(Value {
                known: is_fixed.then_some(Known::Loaded(cell)),
                ..pointer.mix(Value::POLLED)
            });
        }
        step.input = inputs.iter().copied().fold(Value::default(), Value::mix);
        let result = self.result(instruction, &inputs).unwrap_or(step.input);
        for place in writes {
            self.places.insert(place, result);
            if let (Storage::Stack(slot), 16) = (place, instruction.memory_size().size()) {
                self.places.insert(Storage::Stack(slot.plus(8)), result);
            }
        }
        if instruction.mnemonic() == Mnemonic::Cmpxchg {
            let known = Some(Known::Swapped);
            self.places
                .insert(Storage::Flags, Value { known, ..result });
        }
        step
    }

    /// Also whether the cell is sure to mean the same address wherever it is used.
    fn cell(&self, instruction: &Instruction) -> (Cell, bool) {
        let Address {
            base,
            index,
            offset,
            ..
        } = Address::of(instruction);
        let (base, offset, is_fixed) = match self.register(base).known {
            Some(Known::Initial(place)) => (place, offset, true),
            Some(Known::Number(number)) => (
                Storage::Register(Register::None),
                offset.wrapping_add(number),
                true,
            ),
            _ => (Storage::Register(base), offset, false),
        };
        (
            Cell {
                base,
                index,
                offset,
            },
            is_fixed,
        )
    }

    /// The result, where it is not simply a mix of the inputs.
    fn result(&self, instruction: &Instruction, inputs: &[Value]) -> Option<Value> {
        use Mnemonic::*;
        let zero = Value::exactly(Known::Number(0));
        match (instruction.mnemonic(), inputs) {
            (Mov, []) => {
                (instruction.try_immediate(1).ok()).map(|n| Value::exactly(Known::Number(n)))
            }
            (Xor | Xorps | Pxor | Vxorps | Vpxor, []) => Some(zero),
            (Mov | Movzx | Movaps | Movups | Movdqa | Vmovaps | Vmovups | Vmovdqa, &[only]) => {
                Some(only)
            }
            (Lea, _) if instruction.is_ip_rel_memory_operand() => Some(Value::exactly(
                Known::Number(instruction.ip_rel_memory_address()),
            )),
            (Lea, _) => self
                .stack_slot(instruction)
                .map(|slot| Value::exactly(Known::StackPointer(slot))),
            // Whatever they were given, what comes back is the lock's old state.
            (Xchg | Cmpxchg, [.., loaded]) if loaded.polled => Some(Value {
                carried: loaded.carried,
                ..Value::POLLED
            }),
            (Rdtsc | Rdtscp, _) => Some(Value::CARRIED),
            // Reading twice until the two agree is how one takes a snapshot, not how one waits.
            (Cmp, &[a, b]) if is_reread(a, b) => Some(Value::GIVEN),
            (Or, _) => Some(Value {
                known: Some(Known::BitsSet),
                ..inputs.iter().copied().fold(Value::default(), Value::mix)
            }),
            _ => None,
        }
    }

    /// The places read and written, and the access to memory other than the stack.
    fn accesses(
        &mut self,
        instruction: &Instruction,
    ) -> (Vec<Storage>, Vec<Storage>, Option<OpAccess>) {
        let slot = self.stack_slot(instruction).map(Storage::Stack);
        let info = self.factory.info(instruction);
        let mut operands = 0..instruction.op_count();
        let operand = operands.find(|&operand| instruction.op_kind(operand) == OpKind::Memory);
        let memory = (operand.map(|operand| info.op_access(operand)))
            .filter(|&access| is_read(access) || is_write(access));
        // Only forming the address reads these, unless they are operands too.
        let forms_address = |register: Register| {
            let is_operand = (0..instruction.op_count()).any(|operand| {
                is_read(info.op_access(operand))
                    && instruction.op_register(operand).full_register() == register
            });
            memory.is_some()
                && !is_operand
                && [instruction.memory_base(), instruction.memory_index()].contains(&register)
        };
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        let registers = (info.used_registers().iter())
            .map(|used| (used.register().full_register(), used.access()))
            .filter(|&(register, _)| {
                register != Register::RSP || instruction.mnemonic() == Mnemonic::Mov
            });
        for (register, access) in registers {
            reads.extend(
                (is_read(access) && !forms_address(register))
                    .then_some(Storage::Register(register)),
            );
            writes.extend(is_write(access).then_some(Storage::Register(register)));
        }
        reads.extend((instruction.rflags_read() != 0).then_some(Storage::Flags));
        writes.extend((instruction.rflags_modified() != 0).then_some(Storage::Flags));
        reads.extend(slot.filter(|_| memory.is_some_and(is_read)));
        writes.extend(slot.filter(|_| memory.is_some_and(is_write)));
        (reads, writes, memory.filter(|_| slot.is_none()))
    }

    fn address_value(&self, instruction: &Instruction) -> Value {
        (self.register(instruction.memory_base())).mix(self.register(instruction.memory_index()))
    }

    fn stack_slot(&self, instruction: &Instruction) -> Option<Address> {
        let address = Address::of(instruction);
        let is_frame = address.base == Register::RBP && self.has_frame_pointer;
        let is_stack = is_frame || address.base == Register::RSP;
        (is_stack && address.is_plain()).then_some(address)
    }
}

fn is_reread(a: Value, b: Value) -> bool {
    let same_cell = matches!(a.known, Some(Known::Loaded(_))) && a.known == b.known;
    let is_exchanged = |value: Value| value.polled && value.known.is_none();
    same_cell || is_exchanged(a) && is_exchanged(b) && a.stale != b.stale
}
