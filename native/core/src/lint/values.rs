//! A small interpreter that tracks where each value in a loop comes from.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, Register};
use rustc_hash::FxHashMap;

use crate::decode::operand::{Address, is_write};
use crate::flow::{Place, SCRATCH, Transfer};
use crate::recover::Program;

/// A memory operand's base, index and offset. The base is named by where it was when the loop began.
pub(super) type Cell = (Place, Register, u64);

/// It depends on the iteration before, as a counter or a moving pointer does.
pub(super) const CARRIED: u8 = 1;
/// It depends on something that another thread can change.
pub(super) const POLLED: u8 = 2;
/// It depends on something that was settled before the loop.
pub(super) const GIVEN: u8 = 4;
/// It was polled on the iteration before.
pub(super) const STALE: u8 = 8;
/// It depends on the result of a function of which nothing is known.
pub(super) const ANSWERED: u8 = 16;

/// The default is a constant that the loop itself makes.
#[derive(Clone, Copy, Default)]
pub(super) struct Value {
    /// Any of the bits above.
    pub origins: u8,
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
    Initial(Place),
}

impl Value {
    pub fn new(origins: u8, known: Option<Known>) -> Value {
        Value { origins, known }
    }

    pub fn exactly(known: Known) -> Value {
        Value::new(0, Some(known))
    }

    pub fn is(self, any_of: u8) -> bool {
        self.origins & any_of != 0
    }

    pub fn is_invariant(self) -> bool {
        !self.is(POLLED | CARRIED)
    }
}

/// What an instruction did, beyond changing places.
#[derive(Default)]
pub(super) struct Step {
    /// All its inputs, mixed.
    pub input: Value,
    /// Its memory operand is not on the stack, and its address is carried.
    pub walks: bool,
    pub cell: Option<Cell>,
    pub stores: bool,
}

pub(super) type Places = FxHashMap<Place, Value>;

pub(super) struct Machine {
    pub places: Places,
    /// Whether a stack slot that nothing here wrote is polled, as opposed to a spilled register.
    pub shares_stack: bool,
    has_frame_pointer: bool,
    factory: InstructionInfoFactory,
}

impl Machine {
    pub fn new(has_frame_pointer: bool) -> Self {
        Machine {
            places: FxHashMap::default(),
            shares_stack: false,
            has_frame_pointer,
            factory: InstructionInfoFactory::new(),
        }
    }

    pub fn get(&self, place: Place) -> Value {
        let unwritten = match place {
            Place::Register(rsp @ Register::RSP) => {
                Value::exactly(Known::StackPointer(Address::at(rsp)))
            }
            _ => Value::new(self.origins_on_entry(place), Some(Known::Initial(place))),
        };
        self.places.get(&place).copied().unwrap_or(unwritten)
    }

    pub fn origins_on_entry(&self, place: Place) -> u8 {
        match place {
            Place::Stack(_) if self.shares_stack => GIVEN | POLLED,
            _ => GIVEN,
        }
    }

    pub fn register(&self, register: Register) -> Value {
        self.get(Place::Register(register.full_register()))
    }

    /// A call leaves `result` in rax, and nothing known in the other scratch registers.
    pub fn finish_call(&mut self, result: Value) {
        (self.places).extend(SCRATCH.map(|register| (Place::Register(register), result)));
    }

    /// The numbers and addresses that these instructions leave, if they run in a line.
    pub fn constants(&mut self, program: &Program, code: &[Instruction]) -> Places {
        use Known::{Import, Number, StackPointer};
        for instruction in code {
            let slot = instruction.ip_rel_memory_address();
            let is_import =
                || instruction.is_ip_rel_memory_operand() && program.symbol_in_slot(slot).is_some();
            match instruction.mnemonic() {
                Mnemonic::Call => self.finish_call(Value::default()),
                // Part of an early return, which is not on the way to what follows.
                Mnemonic::Pop => {}
                Mnemonic::Mov if is_import() => {
                    let register = Place::Register(instruction.op0_register());
                    self.places.insert(register, Value::exactly(Import(slot)));
                }
                _ => drop(self.step(instruction)),
            }
        }
        let mut places = std::mem::take(&mut self.places);
        places.retain(|_, v| matches!(v.known, Some(Number(_) | StackPointer(_) | Import(_))));
        places
    }

    /// Execute anything but a call.
    pub fn step(&mut self, instruction: &Instruction) -> Step {
        let transfer = Transfer::of(instruction, self.stack_slot(instruction), &mut self.factory);
        let mut inputs: Vec<_> = transfer.reads.iter().map(|&from| self.get(from)).collect();
        let mut step = Step::default();
        if let Some(access) = transfer.memory {
            let address = Address::of(instruction);
            let (base, index) = (self.register(address.base), self.register(address.index));
            let cell = |base, more| (base, address.index, address.offset.wrapping_add(more));
            // Only these are sure to mean the same address wherever they are used.
            let fixed = match base.known {
                Some(Known::Initial(place)) => Some(cell(place, 0)),
                Some(Known::Number(number)) => Some(cell(Place::Register(Register::None), number)),
                _ => None,
            };
            step.cell = fixed.or(Some(cell(Place::Register(address.base), 0)));
            let origins = base.origins | index.origins | POLLED;
            let loaded = Value::new(origins, fixed.map(Known::Loaded));
            (step.walks, step.stores) = (loaded.is(CARRIED), is_write(access));
            inputs.push(loaded);
        }
        step.input.origins = inputs.iter().fold(0, |all, input| all | input.origins);
        let result = self.result(instruction, &inputs, step.input);
        for place in transfer.writes {
            self.places.insert(place, result);
            if let (Place::Stack(slot), 16) = (place, instruction.memory_size().size()) {
                self.places.insert(Place::Stack(slot.plus(8)), result);
            }
        }
        if instruction.mnemonic() == Mnemonic::Cmpxchg {
            let flags = Value::new(result.origins, Some(Known::Swapped));
            self.places.insert(Place::Flags, flags);
        }
        step
    }

    fn result(&self, instruction: &Instruction, inputs: &[Value], mixed: Value) -> Value {
        use Mnemonic::*;
        let number = |number| Value::exactly(Known::Number(number));
        let stack_pointer = |slot| Value::exactly(Known::StackPointer(slot));
        match (instruction.mnemonic(), inputs) {
            (Mov, []) => instruction.try_immediate(1).map_or(mixed, number),
            (Xor | Xorps | Pxor | Vxorps | Vpxor, []) => number(0),
            (Mov | Movzx | Movaps | Movups | Movdqa | Vmovaps | Vmovups | Vmovdqa, &[only]) => only,
            (Lea, _) if instruction.is_ip_rel_memory_operand() => {
                number(instruction.ip_rel_memory_address())
            }
            (Lea, _) => self.stack_slot(instruction).map_or(mixed, stack_pointer),
            // Whatever they were given, what comes back is the lock's old state.
            (Xchg | Cmpxchg, [.., old]) if old.is(POLLED) => {
                Value::new(old.origins & (CARRIED | POLLED), None)
            }
            (Rdtsc | Rdtscp, _) => Value::new(CARRIED, None),
            // Reading twice until the two agree is how one takes a snapshot, not how one waits.
            (Cmp, &[a, b]) if is_reread(a, b) => Value::new(GIVEN, None),
            (Or, _) => Value::new(mixed.origins, Some(Known::BitsSet)),
            _ => mixed,
        }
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
    let is_exchanged = |value: Value| value.is(POLLED) && value.known.is_none();
    same_cell || is_exchanged(a) && is_exchanged(b) && a.is(STALE) != b.is(STALE)
}
