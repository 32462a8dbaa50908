//! Interprets one path around a loop, and notes what it does.

use iced_x86::{ConditionCode, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::calls::{SYS_SCHED_YIELD, Wait, small_callee, wait_of};
use super::iteration::{Condition, Iteration, inspects, keeps_count};
use super::values::{ANSWERED, CARRIED, GIVEN, Known, Machine, POLLED, Places, STALE, Value};
use crate::flow::{ARGUMENTS, Graph, Place};

/// How often a path is run, so that the values which one iteration hands to the next settle.
const ITERATIONS: usize = 3;
/// How far back to look for the constants that a loop is given.
const MOST_SETUP: usize = 200;

pub(super) struct LoopRunner<'r> {
    graph: &'r Graph<'r>,
    blocks: &'r [usize],
    machine: Machine,
    /// The constants in place when the loop is entered.
    given: Places,
}

impl<'r> LoopRunner<'r> {
    /// `blocks` are those of one loop.
    pub fn new(graph: &'r Graph<'r>, blocks: &'r [usize]) -> Self {
        let sets_frame_pointer = |i: &Instruction| {
            (i.mnemonic(), i.op0_register(), i.op1_register())
                == (Mnemonic::Mov, Register::RBP, Register::RSP)
        };
        let mut machine = Machine::new(graph.instructions.iter().take(8).any(sets_frame_pointer));
        let mut given = Places::default();
        // Constants matter only as the arguments of calls.
        if graph.blocks_of(blocks).any(is_call) {
            let start = graph.blocks[blocks[0]].instructions.start;
            let setup = &graph.instructions[start.saturating_sub(MOST_SETUP)..start];
            given = machine.constants(graph.program, setup);
        }
        LoopRunner {
            graph,
            blocks,
            machine,
            given,
        }
    }

    /// `cycle` lists the blocks of one path around the loop, in the order in which they run.
    pub fn run(&mut self, cycle: &[usize]) -> Iteration {
        let branches = cycle.iter().filter(|&&block| self.branches(block));
        self.machine.shares_stack = branches.count() == 1;
        let changed = self.changed_storage(cycle);
        for (&place, &Value { origins, known }) in &self.given {
            let origins = origins | self.machine.origins_on_entry(place);
            self.machine.places.insert(place, Value { origins, known });
        }
        let carried = Value::new(CARRIED, None);
        (self.machine.places).extend(changed.into_iter().map(|place| (place, carried)));
        for _ in 1..ITERATIONS {
            self.iteration(cycle);
        }
        self.iteration(cycle)
    }

    pub fn polls(&self, iteration: &Iteration) -> bool {
        let has_delay = self.blocks.iter().any(|&block| self.is_delay(block));
        iteration.polls(self.graph.blocks_of(self.blocks).any(is_atomic), has_delay)
    }

    /// Those that an iteration writes, but for registers that it only saves and restores.
    fn changed_storage(&mut self, cycle: &[usize]) -> Vec<Place> {
        self.machine.places.clear();
        self.iteration(cycle);
        let written = self.machine.places.iter_mut();
        written.for_each(|(&place, value)| *value = Value::exactly(Known::Initial(place)));
        self.iteration(cycle);
        let mut places = std::mem::take(&mut self.machine.places);
        places.retain(|&place, value| value.known != Some(Known::Initial(place)));
        places.into_keys().collect()
    }

    /// A loop of one block that touches nothing but its counter.
    fn is_delay(&self, block: usize) -> bool {
        let stays_local = |i: &Instruction| {
            matches!(i.memory_base(), Register::None | Register::RSP)
                || i.mnemonic() == Mnemonic::Nop
        };
        self.graph.blocks[block].successors.contains(&block)
            && self.graph.block(block).iter().all(stays_local)
    }

    fn branches(&self, block: usize) -> bool {
        (self.graph.block(block).last())
            .is_some_and(|last| last.flow_control() == FlowControl::ConditionalBranch)
    }

    fn iteration(&mut self, cycle: &[usize]) -> Iteration {
        let mut seen = Iteration::default();
        for (index, &block) in cycle.iter().enumerate() {
            for instruction in self.graph.block(block) {
                match is_call(instruction) {
                    true => self.call(instruction, &mut seen),
                    false => self.execute(instruction, &mut seen),
                }
            }
            if self.branches(block) {
                self.branch(block, cycle[(index + 1) % cycle.len()], &mut seen);
            }
        }
        for value in self.machine.places.values_mut() {
            value.origins = (value.origins & !STALE) | (STALE * u8::from(value.is(POLLED)));
        }
        seen
    }

    fn branch(&self, block: usize, next: usize, seen: &mut Iteration) {
        use ConditionCode::{a, ae, b, be, e, g, ge, l, le, ne};
        let successors = &self.graph.blocks[block].successors;
        let flags = self.machine.get(Place::Flags);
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
        seen.works |= is_ordered && successors.iter().any(jumps_by_table);
        seen.swapped |= flags.known == Some(Known::Swapped) && needs_zero;
        let staying = successors.iter().filter(|s| self.blocks.contains(s));
        seen.conditions.push(Condition {
            flags,
            leaves: staying.count() < 2,
            is_ordered,
            // Every boolean is tested with the mask 1.
            bits: mask.filter(|&mask| mask > 1).map(|mask| (mask, needs_zero)),
        });
    }

    fn execute(&mut self, instruction: &Instruction, seen: &mut Iteration) {
        let expected = self.machine.register(Register::RAX);
        let operand = self.machine.register(instruction.op1_register());
        let step = self.machine.step(instruction);
        let takes_bit = instruction.has_lock_prefix() && operand.is_invariant();
        match (instruction.mnemonic(), step.cell) {
            (_, None) => {}
            (Mnemonic::Xchg, cell) => seen.lock = cell,
            // A lock has its own bit. Any bit that is free is a slot to claim.
            (Mnemonic::Bts | Mnemonic::Btr, cell) if takes_bit => seen.lock = cell,
            // A lock expects one fixed value. A lock-free update expects what it last saw.
            (Mnemonic::Cmpxchg, cell) if expected.is_invariant() => seen.lock = cell,
            (Mnemonic::Cmpxchg, _) => seen.update = Some(operand.known == Some(Known::BitsSet)),
            (mnemonic, Some(cell)) => {
                // Adding zero is the atomic load of the __sync built-ins.
                let is_zero = operand.known == Some(Known::Number(0));
                seen.works |= step.stores && !(mnemonic == Mnemonic::Xadd && is_zero);
                seen.loads.insert(cell);
            }
        }
        let is_carried = step.input.is(CARRIED);
        seen.computes |= match is_carried {
            true => !keeps_count(instruction),
            false => step.input.is(POLLED) && !inspects(instruction, operand),
        };
        let is_stride = matches!(instruction.try_immediate(1), Ok(8..=4096));
        seen.strides |= is_carried && instruction.mnemonic() == Mnemonic::Add && is_stride;
        seen.counts |= is_carried;
        seen.works |= step.walks;
    }

    fn call(&mut self, call: &Instruction, seen: &mut Iteration) {
        let mut wait = self.wait_at(self.graph, call);
        if let Some(callee) = small_callee(self.graph, call).filter(|_| wait.is_none())
            && let [straight @ .., last] = callee.block(0)
            && straight.iter().all(stays_off_the_stack)
        {
            // An accessor or a wrapper runs as if it had been inlined.
            wait = self.wait_at(&callee, last);
            if wait.is_some() || last.mnemonic() == Mnemonic::Ret {
                for instruction in straight {
                    match is_call(instruction) {
                        true => self.wait(instruction, Some(Wait::Block), seen),
                        false => self.execute(instruction, seen),
                    }
                }
                if wait.is_none() {
                    return;
                }
            }
        }
        self.wait(call, wait, seen);
    }

    fn wait_at(&self, graph: &Graph, call: &Instruction) -> Option<Wait> {
        let is_through_slot =
            call.is_ip_rel_memory_operand() && (is_call(call) || call.is_jmp_near_indirect());
        wait_of(match self.machine.register(call.op0_register()).known {
            _ if call.mnemonic() == Mnemonic::Syscall => return Some(Wait::Block),
            Some(Known::Import(slot)) => graph.program.symbol_in_slot(slot)?,
            Some(Known::Number(address)) => graph.program.symbol_at(address)?,
            _ if is_through_slot => graph.program.symbol_in_slot(call.ip_rel_memory_address())?,
            _ => graph.callee(call)?.symbol?,
        })
    }

    /// The effect of a call that is not followed.
    fn wait(&mut self, call: &Instruction, wait: Option<Wait>, iteration: &mut Iteration) {
        let holds = |register, n| self.machine.register(register).known == Some(Known::Number(n));
        let yields = match wait {
            _ if call.mnemonic() == Mnemonic::Syscall => holds(Register::RAX, SYS_SCHED_YIELD),
            Some(Wait::Syscall) => holds(Register::RDI, SYS_SCHED_YIELD),
            Some(Wait::SleepFor) => holds(Register::RDI, 0),
            Some(Wait::SleepSpec(argument)) => self.is_zero_timespec(ARGUMENTS[argument]),
            _ => false,
        };
        let wait = if yields { Some(Wait::Yield) } else { wait };
        let origins = match wait {
            Some(Wait::Yield | Wait::Identity) => GIVEN,
            Some(Wait::TryLock) => POLLED,
            None => POLLED | ANSWERED,
            Some(_) => CARRIED,
        };
        let result = Value::new(origins, None);
        let moves_on = self.machine.register(Register::RDI).is(CARRIED);
        iteration.yields |= wait == Some(Wait::Yield);
        iteration.other_calls += usize::from(wait.is_none());
        match wait {
            Some(Wait::Yield | Wait::Clock | Wait::Identity) => {}
            Some(Wait::TryLock) | None => iteration.works |= moves_on,
            Some(_) => iteration.blocks = true,
        }
        if call.mnemonic() == Mnemonic::Syscall {
            (self.machine.places).insert(Place::Register(Register::RAX), result);
        } else {
            self.machine.finish_call(result);
        }
    }

    fn is_zero_timespec(&self, register: Register) -> bool {
        let is_zero = |slot| self.machine.get(Place::Stack(slot)).known == Some(Known::Number(0));
        match self.machine.register(register).known {
            Some(Known::StackPointer(slot)) => is_zero(slot) && is_zero(slot.plus(8)),
            Some(Known::Number(address)) => (self.graph.program.image.memory.bytes_from(address))
                .is_some_and(|bytes| bytes.starts_with(&[0; 16])),
            _ => false,
        }
    }
}

fn is_call(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Call | Mnemonic::Syscall)
}

fn is_atomic(instruction: &Instruction) -> bool {
    let in_memory = instruction.op0_kind() == OpKind::Memory;
    instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg && in_memory
}

fn stays_off_the_stack(instruction: &Instruction) -> bool {
    !instruction.is_stack_instruction()
        && !instruction.is_string_instruction()
        && instruction.memory_base() != Register::RSP
}
