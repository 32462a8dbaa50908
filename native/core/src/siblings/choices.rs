//! Which addresses a function stores, returns and calls, and what its branches depend on.
//!
//! One pass in control-flow order follows both through registers and the stack. Loops are not
//! repeated, since code that picks a variant seldom has any.

use std::rc::Rc;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

use super::mentions::{Mentions, addresses_in, past_stub};
use crate::decode::operand::{is_read, is_write, written_registers};
use crate::flow::Graph;

/// Of the pointers and of the sources that one value keeps.
const MOST_KEPT: usize = 32;
const ARGUMENTS: [Register; 6] = {
    use Register::{R8, R9, RCX, RDI, RDX, RSI};
    [RDI, RSI, RDX, RCX, R8, R9]
};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Base {
    /// The offset is an address in the file.
    Image,
    /// What a register held on entry.
    Entry(Register),
    /// What the instruction at this address computed.
    Made(u64),
    /// Stands for the function's return value.
    Result,
}

/// A base and an offset from it.
pub(super) type Pointer = (Base, u64);

/// What a value was computed from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Cpuid,
    /// A test of a word's bits against a constant, which is how CPU flags are checked.
    Bits,
    Variable(u64),
    /// The result of a function of this file.
    Call(u64),
    /// The result of any other call.
    Outside,
    Entry(Register),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Held {
    pub pointer: Pointer,
    /// Its offset in a vector register. Compilers fill tables two pointers at a time.
    lane: u64,
}

#[derive(Clone, Default)]
pub(super) struct Value {
    pub held: Vec<Held>,
    pub sources: Vec<Source>,
}

impl Value {
    fn add(&mut self, other: &Value) {
        add_new(&mut self.held, &other.held);
        add_new(&mut self.sources, &other.sources);
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        let in_image = self
            .held
            .iter()
            .filter(|held| held.pointer.0 == Base::Image);
        in_image.map(|held| held.pointer.1)
    }
}

fn add_new<T: Copy + PartialEq>(kept: &mut Vec<T>, more: &[T]) {
    for item in more {
        if kept.len() < MOST_KEPT && !kept.contains(item) {
            kept.push(*item);
        }
    }
}

/// A value that is written to memory, returned, called, or passed to a call.
pub(super) struct Store {
    pub block: usize,
    pub slot: Pointer,
    pub value: Value,
}

impl Store {
    pub fn holds(&self, address: u64) -> bool {
        self.value.addresses().any(|held| held == address)
    }
}

/// A call, or a jump out of the function.
pub(super) struct Call {
    pub block: usize,
    pub instruction: Instruction,
    pub targets: Vec<u64>,
    state: State,
}

impl Call {
    pub fn passes(&self, register: Register) -> Rc<Value> {
        self.state.get(Place::Register(register))
    }

    pub fn arguments(&self) -> impl Iterator<Item = (Register, Pointer)> {
        let pointer = |register| Some((register, self.passes(register).held.first()?.pointer));
        ARGUMENTS.into_iter().filter_map(pointer)
    }
}

pub(super) struct Branch {
    pub block: usize,
    pub sources: Vec<Source>,
}

#[derive(Default)]
pub(super) struct Choices {
    pub stores: Vec<Store>,
    pub calls: Vec<Call>,
    pub branches: Vec<Branch>,
    pub runs_cpuid: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Register(Register),
    Flags,
    /// The flags as the last conditional branch saw them.
    LastBranch,
    Stack(u64),
}

#[derive(Clone, Default)]
struct State(FxHashMap<Place, Rc<Value>>);

impl State {
    fn get(&self, place: Place) -> Rc<Value> {
        self.0.get(&place).cloned().unwrap_or_default()
    }

    fn on_entry() -> Self {
        let entry = |register| {
            let mut value = pointing_to((Base::Entry(register), 0));
            value
                .sources
                .extend((register != Register::RSP).then_some(Source::Entry(register)));
            (Place::Register(register), Rc::new(value))
        };
        State(
            Register::values()
                .filter(|r| r.is_gpr64())
                .map(entry)
                .collect(),
        )
    }

    /// A value that differs between two ways to a block depends on the branches that led there.
    fn merge(&mut self, other: &State) {
        let mut control = Value::clone(&self.get(Place::LastBranch));
        control.add(&other.get(Place::LastBranch));
        for (place, value) in &other.0 {
            let own = self.0.entry(*place).or_insert_with(|| Rc::clone(value));
            if !Rc::ptr_eq(own, value) {
                let own = Rc::make_mut(own);
                own.add(value);
                add_new(&mut own.sources, &control.sources);
            }
        }
    }
}

fn pointing_to(pointer: Pointer) -> Value {
    let (held, sources) = (vec![Held { pointer, lane: 0 }], Vec::new());
    Value { held, sources }
}

impl Choices {
    pub fn new(graph: &Graph, mentions: &Mentions) -> Self {
        let mut pass = Pass {
            graph,
            mentions,
            factory: InstructionInfoFactory::new(),
            block: 0,
            state: State::default(),
            found: Choices::default(),
        };
        let mut arriving: Vec<Option<State>> = vec![None; graph.blocks.len()];
        for block in graph.forward_order().0 {
            pass.state = arriving[block].take().unwrap_or_else(State::on_entry);
            pass.block = block;
            graph
                .block(block)
                .iter()
                .for_each(|instruction| pass.step(instruction));
            for &next in &graph.blocks[block].successors {
                arriving[next].get_or_insert_default().merge(&pass.state);
            }
        }
        pass.found
    }
}

struct Pass<'a> {
    graph: &'a Graph<'a>,
    mentions: &'a Mentions,
    factory: InstructionInfoFactory,
    block: usize,
    state: State,
    found: Choices,
}

impl Pass<'_> {
    fn step(&mut self, instruction: &Instruction) {
        if instruction.is_jcc_short_or_near() {
            let flags = self.state.get(Place::Flags);
            let (block, sources) = (self.block, flags.sources.clone());
            self.found.branches.push(Branch { block, sources });
            self.state.0.insert(Place::LastBranch, flags);
        }
        match instruction.flow_control() {
            FlowControl::Next if instruction.is_stack_instruction() => {}
            FlowControl::Next => self.compute(instruction),
            FlowControl::Return => {
                let value = self.register(Register::RAX);
                self.store((Base::Result, 0), &value);
            }
            FlowControl::IndirectCall | FlowControl::IndirectBranch => self.call(instruction),
            _ if self.graph.callee(instruction).is_some() => self.call(instruction),
            _ => {}
        }
    }

    fn call(&mut self, instruction: &Instruction) {
        let (block, here) = (self.block, Base::Made(instruction.ip()));
        let mut target = self.operand(instruction, 0);
        if let Some(callee) = self.graph.callee(instruction) {
            let known = callee
                .address
                .map(|address| pointing_to((Base::Image, address)));
            target = known.unwrap_or_default();
        } else {
            self.store((here, 0), &target);
        }
        for register in ARGUMENTS {
            self.store(
                (here, 8 + 8 * register.number() as u64),
                &self.register(register),
            );
        }
        let targets: Vec<_> = target.addresses().collect();
        let mut result = pointing_to((here, 0));
        result.sources = vec![
            targets
                .first()
                .map_or(Source::Outside, |&at| Source::Call(at)),
        ];
        let (instruction, state) = (*instruction, self.state.clone());
        self.found.calls.push(Call {
            block,
            instruction,
            targets,
            state,
        });
        if instruction.mnemonic() == Mnemonic::Call {
            for register in ARGUMENTS {
                self.state.0.remove(&Place::Register(register));
            }
            self.state
                .0
                .insert(Place::Register(Register::RAX), Rc::new(result));
        }
    }

    fn compute(&mut self, instruction: &Instruction) {
        let info = self.factory.info(instruction).clone();
        let inputs = (0..instruction.op_count()).filter(|&n| is_read(info.op_access(n)));
        let inputs: Vec<_> = inputs.map(|n| self.operand(instruction, n)).collect();
        let mut value = Value {
            held: self.pointers_after(instruction, &inputs),
            ..Value::default()
        };
        if value.held.is_empty() {
            value = pointing_to((Base::Made(instruction.ip()), 0));
        }
        inputs
            .iter()
            .for_each(|input| add_new(&mut value.sources, &input.sources));
        for used in info
            .used_registers()
            .iter()
            .filter(|used| is_read(used.access()))
        {
            add_new(&mut value.sources, &self.register(used.register()).sources);
        }
        if instruction.rflags_read() != 0 {
            add_new(&mut value.sources, &self.state.get(Place::Flags).sources);
        }
        if matches!(instruction.mnemonic(), Mnemonic::Cpuid | Mnemonic::Xgetbv) {
            (value.sources, self.found.runs_cpuid) = (vec![Source::Cpuid], true);
        }
        let has_immediate = instruction.try_immediate(1).is_ok();
        match instruction.mnemonic() {
            Mnemonic::Test | Mnemonic::And | Mnemonic::Bt if has_immediate => {
                value.sources.insert(0, Source::Bits)
            }
            Mnemonic::Test | Mnemonic::Cmp => {}
            _ if instruction.rflags_modified() != 0 => value.sources.retain(|&s| s != Source::Bits),
            _ => {}
        }
        // `xor eax, eax` makes a constant, whatever eax held.
        if instruction.mnemonic() == Mnemonic::Xor
            && instruction.op0_register() == instruction.op1_register()
        {
            value.sources.clear();
        }
        let value = Rc::new(value);
        if instruction.op0_kind() == OpKind::Memory && is_write(info.op0_access()) {
            match self.address(instruction) {
                (Base::Entry(Register::RSP), offset) => {
                    self.state.0.insert(Place::Stack(offset), Rc::clone(&value));
                }
                slot => self.store(slot, &value),
            }
        }
        // rsp keeps its value on entry. Between prologue and epilogue only offsets from it matter.
        let registers = written_registers(&info).map(Register::full_register);
        let places = registers
            .filter(|&r| r != Register::RSP)
            .map(Place::Register);
        for place in places.chain((instruction.rflags_modified() != 0).then_some(Place::Flags)) {
            self.state.0.insert(place, Rc::clone(&value));
        }
    }

    fn pointers_after(&self, instruction: &Instruction, inputs: &[Value]) -> Vec<Held> {
        use Mnemonic::*;
        let high_lane = match instruction.mnemonic() {
            Lea => return pointing_to(self.address(instruction)).held,
            Punpcklqdq | Vpunpcklqdq | Movhps | Vmovhps | Movlhps | Pinsrq | Vpinsrq => 8,
            Mov | Movq | Vmovq | Movups | Vmovups | Movaps | Vmovaps | Movdqa | Vmovdqa => 0,
            _ if instruction.rflags_read() != 0 => 0,
            _ => return Vec::new(),
        };
        let mut held = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            let kept = input
                .held
                .iter()
                .filter(|held| high_lane == 0 || held.lane == 0);
            let shift = if index == 0 { 0 } else { high_lane };
            held.extend(kept.map(|&held| Held {
                lane: held.lane + shift,
                ..held
            }));
        }
        held.truncate(MOST_KEPT);
        held
    }

    fn store(&mut self, (base, offset): Pointer, value: &Value) {
        for lane in [0, 8] {
            let mut value = value.clone();
            value
                .held
                .retain(|held| held.lane == lane && held.pointer.0 == Base::Image);
            let is_data = lane == 0 && matches!(base, Base::Image | Base::Result);
            if is_data || !value.held.is_empty() {
                let (block, slot) = (self.block, (base, offset.wrapping_add(lane)));
                self.found.stores.push(Store { block, slot, value });
            }
        }
    }

    fn register(&self, register: Register) -> Value {
        Value::clone(&self.state.get(Place::Register(register.full_register())))
    }

    /// Of a memory operand. With an index, that of the array's start.
    fn address(&self, instruction: &Instruction) -> Pointer {
        let offset = instruction.memory_displacement64();
        if addresses_in(&self.graph.program.image, instruction)[0].is_some() {
            return (Base::Image, past_stub(self.graph.program, offset));
        }
        let first = |register| Some(self.register(register).held.first()?.pointer);
        let array = first(instruction.memory_index()).filter(|(base, _)| *base == Base::Image);
        let start = array.or_else(|| first(instruction.memory_base()));
        let (base, start) = start.unwrap_or((Base::Made(instruction.ip()), 0));
        (base, start.wrapping_add(offset))
    }

    fn operand(&self, instruction: &Instruction, operand: u32) -> Value {
        let of = |address| pointing_to((Base::Image, address));
        match instruction.op_kind(operand) {
            OpKind::Register => self.register(instruction.op_register(operand)),
            OpKind::Memory => self.loaded(instruction),
            _ => (addresses_in(&self.graph.program.image, instruction)[1])
                .map(of)
                .unwrap_or_default(),
        }
    }

    fn loaded(&self, instruction: &Instruction) -> Value {
        let mut value = Value::default();
        match self.address(instruction) {
            (Base::Entry(Register::RSP), at) => {
                return Value::clone(&self.state.get(Place::Stack(at)));
            }
            (Base::Image, at) => {
                let is_table = instruction.memory_index() != Register::None;
                for address in self
                    .mentions
                    .pointers_from(at, if is_table { MOST_KEPT } else { 1 })
                {
                    value.add(&pointing_to((Base::Image, address)));
                }
                value.sources.push(Source::Variable(at));
            }
            _ => {}
        }
        if value.held.is_empty() {
            value.add(&pointing_to((Base::Made(instruction.ip()), 0)));
        }
        for register in [instruction.memory_base(), instruction.memory_index()] {
            add_new(&mut value.sources, &self.register(register).sources);
        }
        value
    }
}
