//! Which addresses a function stores, returns and calls, and what its branches depend on.
//!
//! One pass in control-flow order follows both through registers and the stack. Loops are not
//! repeated, since code that picks a variant seldom has any.

use std::rc::Rc;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::body::{Base, Body, Branch, Call, MOST_KEPT, Pointer, Source, State, Store, Value};
use crate::decode::operand::{Address, is_read, is_write};
use crate::flow::{ARGUMENTS, Graph, Mentions, Place, Transfer, addresses_in};

/// Holds the flags as the last conditional branch saw them. No program uses this register.
const LAST_BRANCH: Place = Place::Register(Register::CR0);

pub(super) fn read<'p>(graph: Graph<'p>, mentions: &Mentions) -> Body<'p> {
    let (order, ranks) = graph.forward_order();
    let mut arriving: Vec<Option<State>> = vec![None; order.len()];
    let mut pass = Pass {
        body: Body::new(graph, ranks),
        mentions,
        block: 0,
        state: State::default(),
    };
    for block in order {
        (pass.block, pass.state) = (block, arriving[block].take().unwrap_or_else(on_entry));
        for instruction in pass.body.graph.block(block).to_vec() {
            pass.step(&instruction);
        }
        for &next in &pass.body.graph.blocks[block].successors {
            merge(arriving[next].get_or_insert_default(), &pass.state);
        }
    }
    pass.body
}

fn on_entry() -> State {
    let entry = |register| {
        let source = (register != Register::RSP).then_some(Source::Entry(register));
        let value = Value::new((Base::Entry(register), 0), source);
        (Place::Register(register), Rc::new(value))
    };
    (Register::values().filter(|r| r.is_gpr64()).map(entry)).collect()
}

/// A value that differs between two ways to a block depends on the branches that led there.
fn merge(state: &mut State, other: &State) {
    let branches = [state.get(&LAST_BRANCH), other.get(&LAST_BRANCH)].map(Option::<&_>::cloned);
    for (place, value) in other {
        let own = state.entry(*place).or_insert_with(|| Rc::clone(value));
        if !Rc::ptr_eq(own, value) {
            let own = Rc::make_mut(own);
            add_new(&mut own.held, value.held.iter().copied());
            let inputs = [value].into_iter().chain(branches.iter().flatten());
            inputs.for_each(|input| add_new(&mut own.sources, input.sources.iter().copied()));
        }
    }
}

fn add_new<T: PartialEq>(kept: &mut Vec<T>, more: impl IntoIterator<Item = T>) {
    for item in more {
        if kept.len() < MOST_KEPT && !kept.contains(&item) {
            kept.push(item);
        }
    }
}

struct Pass<'a, 'p> {
    body: Body<'p>,
    mentions: &'a Mentions,
    block: usize,
    state: State,
}

impl Pass<'_, '_> {
    fn step(&mut self, instruction: &Instruction) {
        if instruction.is_jcc_short_or_near() {
            let flags = self.state.get(&Place::Flags).cloned().unwrap_or_default();
            let (block, sources) = (self.block, flags.sources.clone());
            self.body.branches.push(Branch { block, sources });
            self.state.insert(LAST_BRANCH, flags);
        }
        match instruction.flow_control() {
            FlowControl::Next if instruction.is_stack_instruction() => {}
            FlowControl::Next => self.compute(instruction),
            FlowControl::Return => self.store((Base::Result, 0), self.register(Register::RAX)),
            FlowControl::IndirectCall | FlowControl::IndirectBranch => self.call(*instruction),
            _ if self.body.graph.callee(instruction).is_some() => self.call(*instruction),
            _ => {}
        }
    }

    fn call(&mut self, instruction: Instruction) {
        let (block, here) = (self.block, Base::Made(instruction.ip()));
        let pointer = self.operand(&instruction, 0);
        let mut targets: Vec<_> = pointer.addresses().collect();
        match self.body.graph.callee(&instruction) {
            Some(callee) => targets = Vec::from_iter(callee.address),
            None => self.store((here, 0), pointer),
        }
        for register in ARGUMENTS {
            let slot = (here, 8 + 8 * register.number() as u64);
            self.store(slot, self.register(register));
        }
        let state = self.state.clone();
        if instruction.mnemonic() == Mnemonic::Call {
            let source = (targets.first()).map_or(Source::Outside, |&at| Source::Call(at));
            let result = Rc::new(Value::new((here, 0), Some(source)));
            (self.state).retain(|place, _| !ARGUMENTS.map(Place::Register).contains(place));
            self.state.insert(Place::Register(Register::RAX), result);
        }
        self.body.calls.push(Call {
            block,
            instruction,
            targets,
            state,
        });
    }

    fn compute(&mut self, instruction: &Instruction) {
        use Mnemonic::{And, Bt, Cmp, Cpuid, Test, Xgetbv};
        let address = self.address(instruction);
        let transfer = Transfer::of(instruction, stack_slot(address));
        let (held, mut sources) = (self.pointers_after(instruction), Vec::new());
        let loads = transfer.memory.is_some_and(is_read) && address.0 == Base::Image;
        sources.extend(loads.then_some(Source::Variable(address.1)));
        let pointers = [instruction.memory_base(), instruction.memory_index()].map(Place::Register);
        let places = transfer.reads.iter().chain(&pointers);
        for input in places.filter_map(|place| self.state.get(place)) {
            add_new(&mut sources, input.sources.iter().copied());
        }
        match instruction.mnemonic() {
            Cpuid | Xgetbv => (sources, self.body.runs_cpuid) = (vec![Source::Cpuid], true),
            Test | And | Bt if instruction.try_immediate(1).is_ok() => {
                sources.insert(0, Source::Bits)
            }
            Test | Cmp => {}
            _ if instruction.rflags_modified() != 0 => sources.retain(|&s| s != Source::Bits),
            _ => {}
        }
        let value = Rc::new(Value { held, sources });
        if transfer.memory.is_some_and(is_write) {
            self.store(address, Value::clone(&value));
        }
        let is_followed = |place: &Place| *place != Place::Register(Register::RSP);
        let written = transfer.writes.into_iter().filter(is_followed);
        (self.state).extend(written.map(|place| (place, Rc::clone(&value))));
    }

    fn pointers_after(&self, instruction: &Instruction) -> Vec<(Pointer, u64)> {
        use Mnemonic::*;
        let input = |from_last: u32| match instruction.op_count().checked_sub(from_last + 1) {
            Some(operand) => self.operand(instruction, operand).held,
            None => Vec::new(),
        };
        let joined = |mut low: Vec<(Pointer, u64)>, high: Vec<(Pointer, u64)>| {
            low.retain(|&(_, lane)| lane == 0);
            low.extend(high.iter().filter(|h| h.1 == 0).map(|h| (h.0, 8)));
            low
        };
        let is_conditional_move = instruction.rflags_read() != 0 && instruction.op_count() == 2;
        let mut held = Vec::new();
        let found = match instruction.mnemonic() {
            Lea => vec![(self.address(instruction), 0)],
            Movhps | Vmovhps if instruction.op0_kind() == OpKind::Memory => Vec::new(),
            Pinsrq | Vpinsrq => joined(input(2), input(1)),
            Punpcklqdq | Vpunpcklqdq | Movhps | Vmovhps | Movlhps => joined(input(1), input(0)),
            Mov | Movq | Vmovq | Movups | Vmovups | Movaps | Vmovaps | Movdqa | Vmovdqa => input(0),
            _ if is_conditional_move => [input(1), input(0)].concat(),
            _ => Vec::new(),
        };
        add_new(&mut held, found);
        held.extend((held.is_empty()).then_some(((Base::Made(instruction.ip()), 0), 0)));
        held
    }

    fn store(&mut self, (base, offset): Pointer, value: Value) {
        for lane in [0, 8] {
            let mut value = value.clone();
            (value.held).retain(|&((base, _), at)| at == lane && base == Base::Image);
            let is_data = lane == 0 && matches!(base, Base::Image | Base::Result);
            if is_data || !value.held.is_empty() {
                let (block, slot) = (self.block, (base, offset.wrapping_add(lane)));
                self.body.stores.push(Store { block, slot, value });
            }
        }
    }

    fn get(&self, place: Place) -> Value {
        (self.state.get(&place)).map_or_else(Value::default, |value| Value::clone(value))
    }

    fn register(&self, register: Register) -> Value {
        self.get(Place::Register(register.full_register()))
    }

    /// Of a memory operand. With an index, that of the array's start.
    fn address(&self, instruction: &Instruction) -> Pointer {
        let (program, offset) = (self.body.graph.program, instruction.memory_displacement64());
        if addresses_in(&program.image, instruction)[0].is_some() {
            return (Base::Image, program.past_stub(offset));
        }
        let first = |register| self.register(register).pointer();
        let array = first(instruction.memory_index()).filter(|(base, _)| *base == Base::Image);
        let start = array.or_else(|| first(instruction.memory_base()));
        let (base, start) = start.unwrap_or((Base::Made(instruction.ip()), 0));
        (base, start.wrapping_add(offset))
    }

    fn operand(&self, instruction: &Instruction, operand: u32) -> Value {
        let (program, mut value) = (self.body.graph.program, Value::default());
        let address = match instruction.op_kind(operand) {
            OpKind::Register => return self.register(instruction.op_register(operand)),
            OpKind::Memory => self.address(instruction),
            _ => match addresses_in(&program.image, instruction) {
                [_, Some(address)] => return Value::new((Base::Image, address), None),
                _ => return value,
            },
        };
        if let Some(slot) = stack_slot(address) {
            return self.get(Place::Stack(slot));
        }
        if let (Base::Image, start) = address {
            // A table ends where code mentions another variable.
            let is_table = instruction.memory_index() != Register::None;
            let end = start.saturating_add(if is_table { 8 * MOST_KEPT as u64 } else { 8 });
            let next = self.mentions.within(start.saturating_add(1)..end).first();
            let stored = (program.pointers()).within(start..next.map_or(end, |next| next.address));
            let held = stored.iter().map(|&(_, to)| ((Base::Image, to), 0));
            add_new(&mut value.held, held);
            value.sources.push(Source::Variable(start));
        }
        for register in [instruction.memory_base(), instruction.memory_index()] {
            add_new(&mut value.sources, self.register(register).sources);
        }
        value
    }
}

fn stack_slot((base, offset): Pointer) -> Option<Address> {
    (base == Base::Entry(Register::RSP)).then(|| Address::at(Register::RSP).plus(offset))
}
