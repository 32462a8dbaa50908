//! Interprets one path around a loop: where each value comes from, and what the path does.

use iced_x86::{ConditionCode, FlowControl, Instruction, Mnemonic, Register};
use rustc_hash::FxHashMap;

use super::iteration::{ANSWERED, CARRIED, GIVEN, POLLED, STALE};
use super::iteration::{Condition, Iteration, Known, Value, inspects, is_reread, keeps_count};
use crate::decode::operand::{Address, is_write};
use crate::flow::{Graph, Place, SCRATCH, Transfer};
use crate::names::plain;

/// How often a path is run, so that the values which one iteration hands to the next settle.
const ITERATIONS: usize = 3;
/// How far back to look for the constants that a loop is given.
const MOST_SETUP: usize = 200;
/// Enough for an accessor, a wrapper or a loop of `pause`.
const SMALL_BYTES: u64 = 96;
const SYS_SCHED_YIELD: u64 = 24;

/// What a well-known function does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    Yield,
    TryLock,
    Clock,
    /// It gives one thread the same answer every time.
    Identity,
    /// It gives up the CPU until something happens.
    Block,
}

pub(super) struct LoopRunner<'r> {
    graph: &'r Graph<'r>,
    blocks: &'r [usize],
    has_frame_pointer: bool,
    /// Whether a stack slot that nothing here wrote is polled, as opposed to a spilled register.
    shares_stack: bool,
    /// The constants in place when the loop is entered.
    given: Vec<(Place, Value)>,
    places: FxHashMap<Place, Value>,
    seen: Iteration,
}

impl<'r> LoopRunner<'r> {
    /// `blocks` are those of one loop.
    pub fn new(graph: &'r Graph<'r>, blocks: &'r [usize]) -> Self {
        let sets_frame_pointer = |i: &Instruction| {
            (i.mnemonic(), i.op0_register(), i.op1_register())
                == (Mnemonic::Mov, Register::RBP, Register::RSP)
        };
        let mut runner = LoopRunner {
            graph,
            blocks,
            has_frame_pointer: graph.instructions.iter().take(8).any(sets_frame_pointer),
            shares_stack: false,
            given: Vec::new(),
            places: FxHashMap::default(),
            seen: Iteration::default(),
        };
        // Constants matter only as the arguments of calls.
        if graph.blocks_of(blocks).any(is_call) {
            runner.find_constants();
        }
        runner
    }

    /// Runs the instructions before the loop as if they were a straight line.
    fn find_constants(&mut self) {
        use Known::{Import, Number, StackPointer};
        let program = self.graph.program;
        let start = self.graph.blocks[self.blocks[0]].instructions.start;
        for instruction in &self.graph.instructions[start.saturating_sub(MOST_SETUP)..start] {
            let slot = instruction.ip_rel_memory_address();
            let is_import =
                || instruction.is_ip_rel_memory_operand() && program.symbol_in_slot(slot).is_some();
            match instruction.mnemonic() {
                Mnemonic::Call => self.set(&SCRATCH, Value::default()),
                // Part of an early return, which is not on the way to what follows.
                Mnemonic::Pop => {}
                Mnemonic::Mov if is_import() => {
                    self.set(&[instruction.op0_register()], Value::exactly(Import(slot)));
                }
                _ => self.execute(instruction),
            }
        }
        self.given = self.places.drain().collect();
        (self.given)
            .retain(|(_, v)| matches!(v.known, Some(Number(_) | StackPointer(_) | Import(_))));
    }

    /// `cycle` lists the blocks of one path around the loop, in the order in which they run.
    pub fn run(&mut self, cycle: &[usize]) -> Iteration {
        self.shares_stack = cycle.iter().filter(|&&block| self.branches(block)).count() == 1;
        // What the path writes is carried to the next turn, unless it only saves and restores it.
        self.places.clear();
        self.iterate(cycle);
        for (&place, value) in &mut self.places {
            *value = Value::exactly(Known::Initial(place));
        }
        self.iterate(cycle);
        (self.places).retain(|&place, value| value.known != Some(Known::Initial(place)));
        (self.places.values_mut()).for_each(|value| *value = Value::new(CARRIED, None));
        for &(place, mut value) in &self.given {
            value.origins |= self.origins_on_entry(place);
            self.places.entry(place).or_insert(value);
        }
        (0..ITERATIONS).for_each(|_| self.iterate(cycle));
        std::mem::take(&mut self.seen)
    }

    fn branches(&self, block: usize) -> bool {
        (self.graph.block(block).last())
            .is_some_and(|last| last.flow_control() == FlowControl::ConditionalBranch)
    }

    fn iterate(&mut self, cycle: &[usize]) {
        self.seen = Iteration::default();
        for (index, &block) in cycle.iter().enumerate() {
            self.graph.block(block).iter().for_each(|i| self.step(i));
            if self.branches(block) {
                self.branch(block, cycle[(index + 1) % cycle.len()]);
            }
        }
        for value in self.places.values_mut() {
            value.origins = (value.origins & !STALE) | (STALE * u8::from(value.is(POLLED)));
        }
    }

    fn branch(&mut self, block: usize, next: usize) {
        use ConditionCode::{a, ae, b, be, e, g, ge, l, le, ne};
        let successors = &self.graph.blocks[block].successors;
        let flags = self.get(Place::Flags);
        let instructions = self.graph.block(block);
        let condition = instructions[instructions.len() - 1].condition_code();
        let setter = instructions.iter().rfind(|i| i.rflags_modified() != 0);
        let set_by = |mnemonic| setter.filter(|i| i.mnemonic() == mnemonic);
        let needs_zero = condition == if next == block + 1 { ne } else { e };
        let mask = set_by(Mnemonic::Test).and_then(|test| test.try_immediate(1).ok());
        let is_ordered = set_by(Mnemonic::Cmp).is_some()
            && matches!(condition, a | ae | b | be | g | ge | l | le);
        let jumps_by_table = |&successor: &usize| {
            (self.graph.block(successor).last()).is_some_and(|last| last.is_jmp_near_indirect())
        };
        // In `for (;;) switch (state)`, a state with no case leaves a loop that looks like a wait.
        self.seen.works |= is_ordered && successors.iter().any(jumps_by_table);
        self.seen.swapped |= flags.known == Some(Known::Swapped) && needs_zero;
        let staying = successors.iter().filter(|s| self.blocks.contains(s));
        self.seen.conditions.push(Condition {
            flags,
            leaves: staying.count() < 2,
            is_ordered,
            // Every boolean is tested with the mask 1.
            bits: mask.filter(|&mask| mask > 1).map(|mask| (mask, needs_zero)),
        });
    }

    fn step(&mut self, instruction: &Instruction) {
        if !is_call(instruction) {
            return self.execute(instruction);
        }
        let mut wait = self.wait_at(self.graph, instruction);
        if let Some(callee) = small_callee(self.graph, instruction).filter(|_| wait.is_none())
            && let [straight @ .., last] = callee.block(0)
            && straight.iter().all(stays_off_the_stack)
            && (last.mnemonic() == Mnemonic::Ret || self.wait_at(&callee, last).is_some())
        {
            // An accessor or a wrapper runs as if it had been inlined.
            straight.iter().for_each(|inlined| self.step(inlined));
            if last.mnemonic() == Mnemonic::Ret {
                return;
            }
            wait = self.wait_at(&callee, last);
        }
        let origins = match wait {
            Some(Wait::Yield | Wait::Identity) => GIVEN,
            Some(Wait::Clock | Wait::Block) => CARRIED,
            Some(Wait::TryLock) => POLLED,
            None => POLLED | ANSWERED,
        };
        let result = Value::new(origins, None);
        // A test that is given another object on each turn is a search.
        self.seen.works |= result.is(POLLED) && self.register(Register::RDI).is(CARRIED);
        self.seen.yields |= wait == Some(Wait::Yield);
        self.seen.blocks |= wait == Some(Wait::Block);
        self.seen.other_calls += usize::from(wait.is_none());
        match instruction.mnemonic() {
            Mnemonic::Syscall => self.set(&[Register::RAX], result),
            _ => self.set(&SCRATCH, result),
        }
    }

    fn wait_at(&self, graph: &Graph, call: &Instruction) -> Option<Wait> {
        use Register::{RAX, RDI, RDX};
        let holds = |register, n| self.register(register).known == Some(Known::Number(n));
        let yields_if = |is_so| if is_so { Wait::Yield } else { Wait::Block };
        let is_through_slot =
            call.is_ip_rel_memory_operand() && (is_call(call) || call.is_jmp_near_indirect());
        let symbol = match self.register(call.op0_register()).known {
            _ if call.mnemonic() == Mnemonic::Syscall => {
                return Some(yields_if(holds(RAX, SYS_SCHED_YIELD)));
            }
            Some(Known::Import(slot)) => graph.program.symbol_in_slot(slot)?,
            Some(Known::Number(address)) => graph.program.symbol_at(address)?,
            _ if is_through_slot => graph.program.symbol_in_slot(call.ip_rel_memory_address())?,
            _ => graph.callee(call)?.symbol?,
        };
        let has = |parts: &[&str]| parts.iter().any(|part| symbol.contains(part));
        Some(match plain(symbol) {
            "sched_yield" | "pthread_yield" | "thrd_yield" => Wait::Yield,
            "runtime.osyield" | "runtime.osyield.abi0" => Wait::Yield,
            "sleep" | "usleep" => yields_if(holds(RDI, 0)),
            "nanosleep" | "thrd_sleep" => yields_if(self.is_zero_timespec(RDI)),
            "clock_nanosleep" => yields_if(self.is_zero_timespec(RDX)),
            "syscall" => yields_if(holds(RDI, SYS_SCHED_YIELD)),
            "clock_gettime" | "gettimeofday" | "time" => Wait::Clock,
            "tls_get_addr" | "pthread_self" | "gettid" | "getpid" => Wait::Identity,
            "poll" | "ppoll" | "select" | "pselect" | "pause" => Wait::Block,
            _ if has(&["9yield_now", "11this_thread5yield"]) => Wait::Yield,
            _ if has(&["_clock3now"]) => Wait::Clock,
            _ if has(&["trylock", "try_lock", "tryrdlock", "trywrlock", "trywait"]) => {
                Wait::TryLock
            }
            _ if has(&["wait", "futex", "sleep"]) => Wait::Block,
            _ => return None,
        })
    }

    fn is_zero_timespec(&self, register: Register) -> bool {
        let is_zero = |slot| self.get(Place::Stack(slot)).known == Some(Known::Number(0));
        match self.register(register).known {
            Some(Known::StackPointer(slot)) => is_zero(slot) && is_zero(slot.plus(8)),
            Some(Known::Number(address)) => (self.graph.program.image.memory.bytes_from(address))
                .is_some_and(|bytes| bytes.starts_with(&[0; 16])),
            _ => false,
        }
    }

    /// Anything but a call.
    fn execute(&mut self, instruction: &Instruction) {
        let transfer = Transfer::of(instruction, self.stack_slot(instruction));
        let mut inputs: Vec<_> = transfer.reads.iter().map(|&from| self.get(from)).collect();
        let operand = self.register(instruction.op1_register());
        if let Some(access) = transfer.memory {
            inputs.push(self.access(instruction, is_write(access), operand));
        }
        let mixed = Value::new(inputs.iter().fold(0, |all, one| all | one.origins), None);
        if mixed.is(CARRIED) {
            let is_stride = matches!(instruction.try_immediate(1), Ok(8..=4096));
            self.seen.strides |= instruction.mnemonic() == Mnemonic::Add && is_stride;
            self.seen.computes |= !keeps_count(instruction);
            self.seen.counts = true;
        } else if mixed.is(POLLED) {
            self.seen.computes |= !inspects(instruction, operand);
        }
        let result = self.result(instruction, &inputs, mixed);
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
    }

    /// Notes an access to memory that is not on the stack, and gives what it loads.
    fn access(&mut self, instruction: &Instruction, stores: bool, operand: Value) -> Value {
        let address = Address::of(instruction);
        let (base, index) = (self.register(address.base), self.register(address.index));
        let cell = |base, more| (base, address.index, address.offset.wrapping_add(more));
        // Only these are sure to mean the same address wherever they are used.
        let fixed = match base.known {
            Some(Known::Initial(place)) => Some(cell(place, 0)),
            Some(Known::Number(number)) => Some(cell(Place::Register(Register::None), number)),
            _ => None,
        };
        let cell = fixed.unwrap_or(cell(Place::Register(address.base), 0));
        let (expected, seen) = (self.register(Register::RAX), &mut self.seen);
        let takes_bit = instruction.has_lock_prefix() && operand.is_invariant();
        match instruction.mnemonic() {
            Mnemonic::Xchg => seen.lock = Some(cell),
            // A lock has its own bit. Any bit that is free is a slot to claim.
            Mnemonic::Bts | Mnemonic::Btr if takes_bit => seen.lock = Some(cell),
            // A lock expects one fixed value. A lock-free update expects what it last saw.
            Mnemonic::Cmpxchg if expected.is_invariant() => seen.lock = Some(cell),
            Mnemonic::Cmpxchg => seen.update = Some(operand.known == Some(Known::BitsSet)),
            mnemonic => {
                // Adding zero is the atomic load of the __sync built-ins.
                let is_zero = operand.known == Some(Known::Number(0));
                seen.works |= stores && !(mnemonic == Mnemonic::Xadd && is_zero);
                seen.loads.insert(cell);
            }
        }
        let origins = base.origins | index.origins | POLLED;
        seen.works |= origins & CARRIED != 0;
        Value::new(origins, fixed.map(Known::Loaded))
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

    fn get(&self, place: Place) -> Value {
        let unwritten = match place {
            Place::Register(rsp @ Register::RSP) => {
                Value::exactly(Known::StackPointer(Address::at(rsp)))
            }
            _ => Value::new(self.origins_on_entry(place), Some(Known::Initial(place))),
        };
        self.places.get(&place).copied().unwrap_or(unwritten)
    }

    fn origins_on_entry(&self, place: Place) -> u8 {
        match place {
            Place::Stack(_) if self.shares_stack => GIVEN | POLLED,
            _ => GIVEN,
        }
    }

    fn register(&self, register: Register) -> Value {
        self.get(Place::Register(register.full_register()))
    }

    fn set(&mut self, registers: &[Register], value: Value) {
        (self.places).extend(registers.iter().map(|&r| (Place::Register(r), value)));
    }
}

pub(super) fn small_callee<'p>(caller: &Graph<'p>, call: &Instruction) -> Option<Graph<'p>> {
    let address = caller.callee(call)?.address?;
    let callee = caller.program.function_at(address)?;
    (callee.start == address && callee.end - address <= SMALL_BYTES)
        .then(|| Graph::new(caller.program, callee))
}

fn is_call(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Call | Mnemonic::Syscall)
}

fn stays_off_the_stack(instruction: &Instruction) -> bool {
    !instruction.is_stack_instruction()
        && !instruction.is_string_instruction()
        && instruction.memory_base() != Register::RSP
}
