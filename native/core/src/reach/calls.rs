//! What a call does to its caller's state, where the callee is not walked as a part of the caller.

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::branch::Comparison;
use super::cells::{Cell, VECTORS, span};
use super::context::{Context, Exit};
use super::conventions::{CODE_FROM_DATA, MAPPERS, maps_code};
use super::cpus::ALL;
use super::effects::{Call, Effects, Use};
use super::index::{self, How};
use super::interfaces::{Interface, interface};
use super::state::{ARRAY_BYTES, RAX, RCX, RDX, RSI, RSP, STRUCTURE_BYTES, State, is_argument};
use super::usage::{argument_registers, result_registers};
use super::value::{Bits, Doubt, Slot, Value};

/// A getter, a setter, a test of one bit, or a wrapper.
pub(super) const SMALL_BYTES: u64 = 256;

/// One call, or a jump to another function.
pub(super) struct Site<'s> {
    context: &'s Context<'s>,
    /// The function that is being walked.
    caller: usize,
    instruction: &'s Instruction,
    /// What is called, which need not be known.
    pointer: Value,
    /// Its name, or "".
    name: &'s str,
    /// None for an import, and for an IFUNC.
    pub callee: Option<usize>,
    pub never_returns: bool,
    /// How the callee returns, if that has to do with the CPU.
    exit: Option<&'s Exit>,
    /// Numbered as for `State::pass`.
    arguments: Vec<(usize, Value)>,
}

impl<'s> Site<'s> {
    pub fn new(
        context: &'s Context,
        caller: usize,
        call: &'s Instruction,
        state: &mut State,
    ) -> Self {
        let (layout, mut step) = (context.layout, context.step(caller, state, call));
        step.spend();
        let direct = || index::resolve(layout, (call.near_branch64(), How::Call)).0;
        let pointer = match call.op0_kind() {
            OpKind::NearBranch64 => Value::exactly(direct()),
            _ => step.read(0),
        };
        let target = pointer.exact();
        let start = target.filter(|at| !layout.resolvers.contains(at));
        let callee = start.and_then(|at| layout.function_starting(at));
        let mut site = Site {
            context,
            caller,
            instruction: call,
            pointer,
            name: target.map_or("", |at| layout.name_at(at)),
            callee,
            never_returns: target.is_some_and(|at| context.index.never_returns(layout, at)),
            exit: callee.and_then(|callee| context.known.exits.get(&callee)),
            arguments: Vec::new(),
        };
        site.arguments = site.passed(state, call.mnemonic() != Mnemonic::Call);
        site
    }

    /// The registers that the callee reads or, for one that is not known, those just written.
    fn passed(&self, state: &State, is_jump: bool) -> Vec<(usize, Value)> {
        let (context, layout, values) = (self.context, self.context.layout, &state.registers);
        let usual = argument_registers(layout);
        let is_telling = |&n: &usize| {
            values[n].may_be_answer()
                || state.pointees(n).next().is_some()
                || layout.has_address(&values[n])
        };
        // Reading the callee is slow, so that is done only if a register holds something to follow.
        let callee = self.callee.filter(|_| usual.iter().any(is_telling));
        let read = callee.map(|callee| context.registers_read(callee));
        // Assembly need not follow the ABI, so a jump may pass an answer in any register.
        let stays =
            is_jump && (self.pointer).is_exactly(|at| layout.function_holding(at).is_some());
        let registers = (0..16).filter(|&number| match read {
            _ if stays && values[number].is_answer() => read.unwrap_or(!0) >> number & 1 != 0,
            // A compiler that knows the functions in between may set an argument before their calls.
            None if number == usual[0] && context.points_to_answer(&values[number]) => true,
            _ => usual.contains(&number) && read.unwrap_or(state.fresh) >> number & 1 != 0,
        });
        let mut passed = Vec::from_iter(registers.clone().map(|n| (n, values[n].clone())));
        // The stack takes the arguments that registers cannot, and all those of Go's assembly.
        let may_use_stack = self.callee.is_some() || !layout.is_go && state.fresh >> 9 & 1 != 0;
        if let Some(top @ VECTORS..) = values[RSP].exact().filter(|_| may_use_stack) {
            passed.extend(state.words_on_stack(top.saturating_add(8 * u64::from(is_jump))));
        }
        if self.callee.is_some() {
            passed.extend(registers.flat_map(|register| state.pointees(register)));
        }
        passed
    }

    /// One of the arguments, counted from 0. All but the first are taken to be an `int`.
    fn argument(&self, state: &State, number: usize) -> Option<u64> {
        // Only Windows names its functions in capitals.
        let registers = match self.name.starts_with(char::is_uppercase) {
            true => &[RCX, RDX, 8, 9],
            false => argument_registers(self.context.layout),
        };
        let value = &state.registers[registers[number]];
        value.low(if number == 0 { 8 } else { 4 }).exact()
    }

    fn is_given(&self, wanted: impl Fn(&Value) -> bool) -> bool {
        self.arguments.iter().any(|(_, value)| wanted(value))
    }

    fn is_given_callback(&self) -> bool {
        self.is_given(|value| value.is_exactly(|at| self.context.layout.is_function(at)))
    }

    fn is_import(&self) -> bool {
        (self.pointer).is_exactly(|at| self.context.layout.import_at(at).is_some())
    }

    /// The arguments that point to the stack or to a variable.
    fn lent(&self) -> impl Iterator<Item = u64> {
        let numbers = self.arguments.iter().filter_map(|(_, value)| value.exact());
        let layout = self.context.layout;
        numbers.filter(|&at| (VECTORS..1 << 47).contains(&at) || layout.is_variable(at))
    }

    fn lent_on_stack(&self) -> impl Iterator<Item = u64> {
        self.lent().filter(|&at| at >= VECTORS)
    }

    /// Whether what the callee does depends on this call of it, or is needed to read an answer.
    pub fn is_worth_entering(&self, callee: usize, state: &State, depth: usize) -> bool {
        let (context, layout, caller) = (self.context, self.context.layout, self.caller);
        let outline = &context.index.outlines[callee];
        let is_given_answer = self.is_given(|value| value.is_by_cpu() && value.is_answer());
        let may_fill =
            context.near_check.contains(&callee) || self.exit.is_some_and(|e| !e.fills.is_empty());
        if layout.size_of(callee) > SMALL_BYTES {
            return may_fill && self.lent().next().is_some() || outline.asks_cpu && is_given_answer;
        }
        let is_setter = || outline.first_use.is_empty() && outline.named(How::Store).count() > 0;
        let has_variable = || outline.mentions.iter().any(|m| layout.is_variable(m.0));
        let is_supplier =
            context.known.suppliers.contains(&caller) && layout.size_of(caller) <= 16 * SMALL_BYTES;
        may_fill
            || is_given_answer
            || self.exit.is_some_and(|exit| !exit.results.is_empty())
            || self.is_given(|value| context.points_to_answer(value))
            || self.lent().any(|at| state.answers_at(at).next().is_some())
            || outline.has_indirect_call && self.is_given_callback()
            || state.ways.steady != ALL && is_setter()
            || context.near_check.contains(&caller) && has_variable()
            || is_supplier && depth == 0
    }

    pub fn note(&self, effects: &mut Effects, state: &State, is_entered: bool, depth: usize) {
        let (layout, ways) = (self.context.layout, state.ways);
        if !is_entered {
            self.note_arguments(effects, state, depth);
            effects.note_variables(state, |cell| self.may_change(cell));
        }
        if self.never_returns && ways.possible == ALL {
            effects.note_variables(state, |_| true);
        }
        if self.instruction.op0_kind() != OpKind::NearBranch64 {
            effects.use_addresses(layout, &self.pointer, ways, Use::Called);
        }
        effects
            .checked_calls
            .extend(match self.pointer == Value::LIKELY {
                true => Some(Slot::Other),
                false => self.pointer.slot().filter(|_| ways.steady != ALL),
            });
        let is_mapper = depth == 0 && MAPPERS.contains(&self.name);
        if is_mapper && maps_code(self.name, |number| self.argument(state, number)) {
            (effects.needs).push((CODE_FROM_DATA, self.instruction.ip(), ways));
        }
        let mut arguments = self.arguments.clone();
        arguments.retain(|(_, value)| value.may_be_answer() || value.on(ALL).known != 0);
        effects
            .calls
            .extend(self.pointer.exact().map(|target| Call {
                caller: self.caller,
                target,
                ways,
                arguments,
                is_entered,
            }));
    }

    /// Note the addresses and answers that the callee is given.
    fn note_arguments(&self, effects: &mut Effects, state: &State, depth: usize) {
        let layout = self.context.layout;
        let how = match self.is_import() {
            true => Use::Called,
            false => Use::Kept(Slot::Other),
        };
        for (number, value) in self.arguments.iter().filter(|argument| argument.0 < 16) {
            // Arguments fill the registers in order, so one after an unwritten register is a
            // leftover. Windows starts with rcx.
            let before = argument_registers(layout).split(|n| n == number).next();
            let before = before.and_then(|registers| registers.last());
            let follows_gap = *number != RCX && before.is_some_and(|n| state.fresh >> n & 1 == 0);
            let how = match self.callee {
                _ if !state.is_left_over(*number) => how,
                None if follows_gap || self.pointer.is_by_cpu() => Use::Left,
                _ => Use::Lost,
            };
            effects.use_addresses(layout, value, state.ways, how);
        }
        let lowest = self.lent_on_stack().min().unwrap_or(u64::MAX);
        for cell in state.memory.starting_in(lowest..u64::MAX) {
            // A callee that is being walked may just have saved its caller's pointer to a flag.
            if depth == 0 || !self.context.is_plain_variable(&cell.value) {
                effects.use_addresses(layout, &cell.value, state.ways, how);
            }
        }
        // An import may hand them to a callback, as `pthread_create` does.
        if !self.is_import() || self.is_given_callback() {
            let answers = self.lent_on_stack().flat_map(|at| state.answers_at(at));
            effects.add_fields(answers, Doubt::Faint);
        }
        // A small function that passes on its own argument fills the same fields as its callee.
        if layout.size_of(self.caller) <= SMALL_BYTES && self.is_given(is_argument) {
            (effects.fills).extend(self.exit.iter().flat_map(|exit| &exit.fills));
        }
    }

    /// Whether to forget what the caller has stored in a variable. An answer is taken to last,
    /// unless the callee itself sets that variable.
    fn may_change(&self, cell: &Cell) -> bool {
        let sets = |f: usize| self.context.index.outlines[f].has(cell.address, How::Store);
        cell.written == ALL && !cell.value.may_be_answer() || self.callee.is_some_and(sets)
    }

    /// Forget what the callee may change: variables, scratch registers and what it is lent.
    fn clobber(&self, state: &mut State) {
        let (context, layout) = (self.context, self.context.layout);
        // Go copies a structure by calling into the middle of `duffcopy`.
        let is_midway =
            self.pointer.exact().is_some() && self.callee.is_none() && !self.is_import();
        let copies = self.name.ends_with("memcpy") || self.name.ends_with("memmove");
        let operands = [0, 1, 2].map(|n| state.registers[argument_registers(layout)[n]].exact());
        let is_copied = copies && context.copy(state, operands);
        state.is_smeared |= (is_midway || copies && !is_copied)
            && self.is_given(|value| context.is_in_structure(value));
        // A callee that cannot be walked, such as `sscanf`, may overwrite an answer that it is lent.
        let is_read = copies || interface(self.name) == Some(Interface::Sysctl);
        if self.callee.is_none() && !is_read && !is_midway {
            (self.lent_on_stack()).for_each(|at| state.blur(span(at, STRUCTURE_BYTES as usize)));
        }
        let lent = Vec::from_iter(self.lent_on_stack().map(|at| at..state.end_of_frame(at)));
        state.memory.retain(|cell| match cell.address < VECTORS {
            true => !self.may_change(cell),
            false => cell.value.may_be_answer() || !lent.iter().any(|l| l.contains(&cell.address)),
        });
        if let Some(callee) = self.callee {
            let may_set = |&at: &u64| context.setters_near(callee, at).next().is_some();
            state.unset.take_if(|unset| unset.iter().any(may_set));
        }
        // A compiler that knows the callee may keep a value in any register, but Go's keeps none.

        for (number, value) in state.registers.iter_mut().enumerate() {
            let is_kept = value.may_be_answer() || context.is_plain_variable(value);
            let is_scratch = number == RDX || matches!(number, RCX | RSI..=11) && !is_kept;
            if is_scratch || layout.is_go && number != RSP {
                *value = Value::UNKNOWN;
            }
        }
        (result_registers(layout).iter()).for_each(|number| state.spent &= !(1 << number));
        (state.fresh, state.flags) = (0, Comparison::UNKNOWN);
    }

    /// The state after the call.
    pub fn apply(&self, mut state: State) -> State {
        let context = self.context;
        let result = self.foreign_result(&mut state);
        self.clobber(&mut state);
        let mut fills = Vec::from_iter(self.exit.iter().flat_map(|exit| exit.fills.clone()));
        if result == Some(Value::LIKELY) {
            // Such a function may answer in any result register, or through a pointer.
            fills.push((0, ARRAY_BYTES));
            for &number in result_registers(context.layout) {
                state.registers[number] = Value::LIKELY;
            }
        }
        // What a virtual function returns is as good as a field of its object.
        let slot = self.pointer.exact().map_or(Slot::Field(0), |_| Slot::Other);
        let unknown = (context.step(self.caller, &mut state, self.instruction)).new_data(slot, 1);
        state.registers[RAX] = result.unwrap_or(unknown);
        for base in self.lent() {
            for &(offset, bytes) in &fills {
                for at in span(base.saturating_add(offset.into()), bytes.into()).step_by(8) {
                    state.store(at, bytes.min(8).into(), &Value::LIKELY);
                }
            }
        }
        // If the callee's result is an answer only because other callers pass it one, this call
        // gets none back.
        let echoes =
            |f| context.known.arguments.contains_key(&f) && !context.near_check.contains(&f);
        let is_told = |value: &Value| value.may_be_answer() || context.points_to_answer(value);
        if let Some(exit) = self.exit
            && (self.is_given(is_told) || !self.callee.is_some_and(echoes))
        {
            let top = state.registers[RSP].exact().unwrap_or(VECTORS);
            (exit.results.iter()).for_each(|(number, value)| state.pass(*number, value, top));
            state.ways = state.ways.and(exit.ways);
        }
        state
    }

    /// The answer that a callee returns, if that is not in this file or is not known.
    fn foreign_result(&self, state: &mut State) -> Option<Value> {
        let (context, layout, lineup) = (self.context, self.context.layout, self.context.lineup);
        let first = self.argument(state, 0);
        let is_option = |(_, bits): (_, Bits)| {
            bits.most() <= 1 || bits.exact().is_some_and(|at| layout.is_target(at))
        };
        let is_choice = |value: &Value| value.is_by_cpu() && value.parts().all(is_option);
        let may_be_check = context.known.has_loose_oracle && context.may_choose(self.caller);
        Some(match (self.pointer.exact(), interface(self.name)) {
            (_, Some(Interface::AuxiliaryVector)) => lineup.auxiliary_vector(first),
            (_, Some(Interface::WindowsFeature)) => lineup.windows_feature(first),
            (_, Some(Interface::WindowsRegisters)) => lineup.xgetbv(),
            (Some(at), Some(Interface::GlibcLeaf)) if self.is_import() => first
                .map_or(Value::LIKELY, |leaf| {
                    Value::exactly(at + 32 * (leaf & 0xff))
                }),
            (_, Some(Interface::Sysctl)) => {
                let answer = lineup.sysctl(first.and_then(|name| layout.word_at(name)))?;
                let Some(at) = state.registers[RSI]
                    .exact()
                    .filter(|_| answer != Value::LIKELY)
                else {
                    return Some(Value::LIKELY);
                };
                state.store(at, 4, &answer);
                Value::ZERO
            }
            _ if context.cpuinfo_readers.contains(&self.caller) => Value::LIKELY,
            _ if self.is_import() => match context.given.results.get(self.name) {
                Some(result) => result.clone(),
                // As when `strcmp` is given the name of the best instruction set.
                None if self.is_given(is_choice) => Value::LIKELY,
                None if context.given.has_unseen_library => Value::FAINT,
                None if self.is_given(|value| *value == Value::LIKELY) => Value::FAINT,
                None => return None,
            },
            (None, _) if self.pointer == Value::LIKELY => Value::LIKELY,
            (None, _) if may_be_check => Value::FAINT,
            _ => return None,
        })
    }
}
