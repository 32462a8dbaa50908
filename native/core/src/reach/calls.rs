//! What a call does to its caller's state, where the callee is not walked as a part of the caller.

use iced_x86::{Instruction, Mnemonic};

use super::branch::Comparison;
use super::cells::{Cell, VECTORS, span};
use super::context::{Context, Exit};
use super::cpus::ALL;
use super::effects::{Effects, Use};
use super::index::How;
use super::interfaces::{Interface, interface};
use super::state::{ARRAY_BYTES, RAX, RCX, RDX, RSI, RSP, STRUCTURE_BYTES, State, is_argument};
use super::usage::{argument_registers, result_registers};
use super::value::{Bits, Doubt, Slot, Value};

/// A getter, a setter, a test of one bit, or a wrapper.
pub(super) const SMALL_BYTES: u64 = 256;

/// One call, or a jump to another function.
pub(super) struct Site<'s> {
    context: &'s Context<'s>,
    /// What is called, which need not be known.
    pub pointer: Value,
    /// Its name, or "".
    pub name: &'s str,
    /// None for an import, and for an IFUNC.
    pub callee: Option<usize>,
    /// How the callee returns, if that has to do with the CPU.
    exit: Option<&'s Exit>,
    /// By register, and from 16 on by word of the stack.
    pub arguments: Vec<(usize, Value)>,
}

impl<'s> Site<'s> {
    pub fn new(
        context: &'s Context<'s>,
        instruction: &Instruction,
        pointer: Value,
        state: &State,
    ) -> Self {
        let (layout, target) = (context.layout, pointer.exact());
        let start = target.filter(|&at| !layout.is_resolver(at));
        let callee = start.and_then(|at| layout.function_starting(at));
        let mut site = Site {
            context,
            name: target.map_or("", |at| layout.name_at(at)),
            callee,
            exit: callee.and_then(|callee| context.known.exits.get(&callee)),
            pointer,
            arguments: Vec::new(),
        };
        site.arguments = site.passed(state, instruction.mnemonic() != Mnemonic::Call);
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

        let read = self
            .callee
            .filter(|_| usual.iter().any(is_telling))
            .map(|callee| context.registers_read(callee));
        // Assembly need not follow the ABI, so a jump may pass an answer in any register.
        let stays = is_jump
            && self
                .pointer
                .is_exactly(|at| layout.function_holding(at).is_some());
        let is_passed = |&number: &usize| match read {
            _ if stays && values[number].is_answer() => read.unwrap_or(!0) >> number & 1 != 0,
            _ => usual.contains(&number) && read.unwrap_or(state.fresh) >> number & 1 != 0,
        };
        let mut passed: Vec<_> = (0..16)
            .filter(is_passed)
            .map(|n| (n, values[n].clone()))
            .collect();
        // The stack takes the arguments that registers cannot, and all those of Go's assembly.
        let is_read = |(number, _): &(usize, Value)| match self.callee {
            Some(callee) => context.words_read(callee) >> (number - 16) & 1 != 0,
            None => !layout.is_go && state.fresh >> 9 & 1 != 0,
        };
        if let Some(top) = values[RSP].exact().filter(|&top| top >= VECTORS) {
            let words = state.words_on_stack(top.saturating_add(8 * u64::from(is_jump)));
            passed.extend(words.filter(is_read));
        }
        if self.callee.is_some() {
            let registers: Vec<_> = passed
                .iter()
                .map(|passed| passed.0)
                .filter(|&n| n < 16)
                .collect();
            passed.extend(
                registers
                    .into_iter()
                    .flat_map(|register| state.pointees(register)),
            );
        }
        passed
    }

    /// One of the arguments, counted from 0. All but the first are taken to be an `int`.
    pub fn argument(&self, state: &State, number: usize) -> Option<u64> {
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

    fn is_callback(&self, value: &Value) -> bool {
        value.is_exactly(|at| self.context.layout.function_starting(at).is_some())
    }

    fn is_import(&self) -> bool {
        (self.pointer.exact()).is_some_and(|at| self.context.layout.import_at(at).is_some())
    }

    /// The arguments that point to the stack or to a variable.
    fn lent(&self) -> impl Iterator<Item = u64> + Clone {
        let numbers = self.arguments.iter().filter_map(|(_, value)| value.exact());
        numbers
            .filter(|&at| (VECTORS..1 << 47).contains(&at) || self.context.layout.is_variable(at))
    }

    /// Whether what the callee does depends on this call of it, or is needed to read an answer.
    pub fn is_worth_entering(
        &self,
        callee: usize,
        state: &State,
        caller: usize,
        depth: usize,
    ) -> bool {
        let (context, layout) = (self.context, self.context.layout);
        let outline = &context.index.outlines[callee];
        let is_given_answer = self.is_given(|value| value.is_by_cpu() && value.is_answer());
        let may_fill =
            context.near_check.contains(&callee) || self.exit.is_some_and(|e| !e.fills.is_empty());
        if layout.size_of(callee) > SMALL_BYTES {
            return may_fill && self.lent().next().is_some() || outline.asks_cpu && is_given_answer;
        }
        let mentions = || outline.mentions.iter();
        let is_supplier =
            context.known.suppliers.contains(&caller) && layout.size_of(caller) <= 16 * SMALL_BYTES;
        may_fill
            || is_given_answer
            || self.exit.is_some_and(|exit| !exit.results.is_empty())
            || self.is_given(|value| context.points_to_answer(value))
            || self.lent().any(|at| state.answers_at(at).next().is_some())
            || outline.has_indirect_call && self.is_given(|value| self.is_callback(value))
            || state.ways.steady != ALL
                && outline.first_use.is_empty()
                && mentions().any(|&(_, how)| how == How::Store)
            || context.near_check.contains(&caller) && mentions().any(|m| layout.is_variable(m.0))
            || is_supplier && depth == 0
    }

    /// Note the addresses and answers that the callee is given.
    pub fn note(&self, effects: &mut Effects, state: &State, caller: usize) {
        let layout = self.context.layout;
        let how = if self.is_import() {
            Use::Called
        } else {
            Use::Kept(Slot::Other)
        };
        let registers = argument_registers(layout);
        for &(number, _) in self.arguments.iter().filter(|argument| argument.0 < 16) {
            // Arguments fill the registers in order, so one after an unwritten register is a
            // leftover. Windows starts with rcx.
            let before = registers
                .iter()
                .take_while(|&&other| other != number)
                .last();
            let follows_gap = number != RCX && before.is_some_and(|n| state.fresh >> n & 1 == 0);
            let is_left = self.callee.is_none() && (follows_gap || self.pointer.is_by_cpu());
            effects.use_register(
                layout,
                state,
                number,
                how,
                if is_left { Use::Left } else { Use::Lost },
            );
        }
        let on_stack = self.lent().filter(|&at| at >= VECTORS);
        if let Some(lowest) = on_stack.clone().min() {
            for cell in state.memory.starting_in(lowest..u64::MAX) {
                effects.use_addresses(layout, &cell.value, state.ways, how);
            }
        }
        // An import may hand them to a callback, as `pthread_create` does.
        if !self.is_import() || self.is_given(|value| self.is_callback(value)) {
            effects.add_fields(on_stack.flat_map(|at| state.answers_at(at)), Doubt::Faint);
        }
        // A small function that passes on its own argument fills the same fields as its callee.
        if layout.size_of(caller) <= SMALL_BYTES && self.is_given(is_argument) {
            effects
                .fills
                .extend(self.exit.iter().flat_map(|exit| &exit.fills));
        }
        effects.note_variables(state, |cell| self.may_change(cell));
    }

    /// Whether to forget what the caller has stored in a variable. An answer is taken to last,
    /// unless the callee itself sets that variable.
    fn may_change(&self, cell: &Cell) -> bool {
        let mut setters = self.context.index.users_of(cell.address, How::Store);
        cell.written == ALL && !cell.value.may_be_answer()
            || setters.any(|f| Some(f) == self.callee)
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
        for at in self
            .lent()
            .filter(|&at| at >= VECTORS && self.callee.is_none() && !copies && !is_midway)
        {
            state.blur(span(at, STRUCTURE_BYTES as usize));
        }
        let lent: Vec<_> = (self.lent().filter(|&at| at >= VECTORS))
            .map(|at| at..state.end_of_frame(at))
            .collect();
        state.memory.retain(|cell| match cell.address < VECTORS {
            true => !self.may_change(cell),
            false => cell.value.may_be_answer() || !lent.iter().any(|l| l.contains(&cell.address)),
        });
        let may_set = |&at: &u64| {
            self.callee
                .is_some_and(|callee| context.setters_near(callee, at).next().is_some())
        };
        state.unset.take_if(|unset| unset.iter().any(may_set));
        // A compiler that knows the callee may keep a value in any register, but Go's keeps none.
        let is_plain_variable = |at| layout.is_variable(at) && layout.pointer_at(at).is_none();
        for (number, value) in state.registers.iter_mut().enumerate() {
            let is_kept = value.may_be_answer() || value.is_exactly(is_plain_variable);
            let is_scratch = number == RDX || matches!(number, RCX | RSI..=11) && !is_kept;
            if is_scratch || layout.is_go && number != RSP {
                *value = Value::UNKNOWN;
            }
        }
        (state.fresh, state.spent, state.flags) = (0, 0, Comparison::UNKNOWN);
    }

    /// `unknown` is the result if that is no answer.
    pub fn apply(&self, state: &mut State, caller: usize, unknown: Value) {
        let context = self.context;
        let (result, filled) = self.foreign_result(state, caller);
        self.clobber(state);
        let mut fills = Vec::from_iter(self.exit.iter().flat_map(|exit| exit.fills.clone()));
        if result == Some(Value::LIKELY) {
            // Such a function may answer in any result register, or through a pointer.
            fills.push((0, ARRAY_BYTES));
            for &number in result_registers(context.layout) {
                state.registers[number] = Value::LIKELY;
            }
        }
        state.registers[RAX] = result.unwrap_or(unknown);
        for base in self.lent() {
            for &(offset, bytes) in &fills {
                for word in (0..bytes).step_by(8) {
                    let at = base.saturating_add(u64::from(offset) + u64::from(word));
                    state.store(at, bytes.min(8).into(), &Value::LIKELY);
                }
            }
        }
        if let Some((at, value)) = filled {
            state.store(at, 4, &value);
        }
        // If the callee's result is an answer only because other callers pass it one, this call
        // gets none back.
        let echoes =
            |f| context.known.arguments.contains_key(&f) && !context.near_check.contains(&f);
        let is_told =
            self.is_given(|value| value.may_be_answer() || context.points_to_answer(value));
        if let Some(exit) = self
            .exit
            .filter(|_| is_told || !self.callee.is_some_and(echoes))
        {
            let top = state.registers[RSP].exact().unwrap_or(VECTORS);
            (exit.results.iter()).for_each(|(number, value)| state.pass(*number, value, top));
            state.ways = state.ways.and(exit.ways);
        }
    }

    /// For a callee that is not in this file or not known: the answer that it returns, and the one
    /// that it stores, with its address.
    fn foreign_result(
        &self,
        state: &State,
        caller: usize,
    ) -> (Option<Value>, Option<(u64, Value)>) {
        let (context, layout, lineup) = (self.context, self.context.layout, self.context.lineup);
        let first = self.argument(state, 0);
        let faint = Value::Doubtful(Doubt::Faint);
        let is_choice = |(_, value): &(usize, Value)| {
            let is_option = |(_, bits): (_, Bits)| {
                bits.most() <= 1 || bits.exact().is_some_and(|at| layout.is_target(at))
            };
            value.varying() != 0 && value.parts().all(is_option)
        };
        let result = match (self.pointer.exact(), interface(self.name)) {
            (_, Some(Interface::AuxiliaryVector)) => lineup.auxiliary_vector(first),
            (_, Some(Interface::WindowsFeature)) => lineup.windows_feature(first),
            (_, Some(Interface::WindowsRegisters)) => lineup.xgetbv(),
            (Some(at), Some(Interface::GlibcLeaf)) if self.is_import() => first
                .map_or(Value::LIKELY, |leaf| {
                    Value::exactly(at + 32 * (leaf & 0xff))
                }),
            (_, Some(Interface::Sysctl)) => {
                let answer = lineup.sysctl(first.and_then(|name| layout.word_at(name)));
                return match (state.registers[RSI].exact(), answer) {
                    (Some(at), Some(answer)) if answer != Value::LIKELY => {
                        (Some(Value::exactly(0)), Some((at, answer)))
                    }
                    (_, answer) => (answer.map(|_| Value::LIKELY), None),
                };
            }
            _ if context.cpuinfo_readers.contains(&caller) => Value::LIKELY,
            _ if self.is_import() => match context.given.results.get(self.name) {
                Some(result) => result.clone(),
                // As when `strcmp` is given the name of the best instruction set.
                None if self.arguments.iter().any(is_choice) => Value::LIKELY,
                None if context.given.has_unseen_library
                    || self.is_given(|value| *value == Value::LIKELY) =>
                {
                    faint
                }
                None => return (None, None),
            },
            (None, _) if self.pointer == Value::LIKELY => Value::LIKELY,
            (None, _) if context.may_ask_oracle(caller) => faint,
            _ => return (None, None),
        };
        (Some(result), None)
    }
}
