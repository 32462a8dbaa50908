//! What a walk finds in memory that its own function has not written: variables and fields.

use super::cells::{VECTOR_BYTES, VECTORS, span};
use super::context::{Context, FEW_USERS};
use super::cpus::ALL;
use super::index::{Field, How, is_within};
use super::interfaces::{Interface, interface};
use super::layout::IMPORT_BYTES;
use super::state::{STRUCTURE_BYTES, State};
use super::value::{Operation, Slot, Value, mask};

const MOST_COPIED: u64 = 1 << 16;

impl Context<'_> {
    pub fn load(&self, state: &State, address: u64, bytes: usize) -> Value {
        let (layout, variables) = (self.layout, &self.known.variables);
        if address >= VECTORS {
            let unknown = || match (address - VECTORS) / VECTOR_BYTES {
                // Go keeps xmm15 at zero.
                15 if layout.is_go => Value::ZERO,
                32.. if state.is_smeared => Value::LIKELY,
                _ => Value::UNKNOWN,
            };
            return (state.memory.load(address, bytes, unknown)).unwrap_or_else(unknown);
        }
        if self.known.exposed.contains(&address) && variables.at(address).is_some() {
            return Value::LIKELY;
        }
        let initial = || layout.initial(address, bytes);
        let known = || match &state.unset {
            Some(unset) if unset.contains(&address) => Some(initial()),
            _ => variables.load(address, bytes, initial),
        };
        let stored = (state.memory).load(address, bytes, || known().unwrap_or_else(initial));
        let never_stored = || match layout.import_at(address) {
            Some(import) if bytes < 8 || !layout.is_slot(address) => self.imported(import, address),
            _ if layout.is_variable(address) => Value::UNKNOWN,
            _ => initial(),
        };
        stored.or_else(known).unwrap_or_else(never_stored)
    }

    /// Copy memory to the stack, as `memcpy` does. False if that cannot be done exactly.
    pub fn copy(&self, state: &mut State, [to, from, bytes]: [Option<u64>; 3]) -> bool {
        let (Some(to @ VECTORS..), Some(from), Some(bytes @ ..=MOST_COPIED)) = (to, from, bytes)
        else {
            return false;
        };
        let source = match from {
            VECTORS.. => &state.memory,
            _ => &self.known.variables,
        };
        let cells = source.starting_in(span(from, bytes as usize)).to_vec();
        (state.memory).retain(|cell| !span(to, bytes as usize).contains(&cell.address));
        for cell in cells.iter().filter(|cell| cell.value.may_be_answer()) {
            let address = to.saturating_add(cell.address - from);
            state.store(address, cell.bytes, &cell.value);
        }
        true
    }

    /// What a variable of another file holds.
    fn imported(&self, import: usize, address: u64) -> Value {
        let (name, offset) = (self.layout.imports[import], address % IMPORT_BYTES);
        match interface(name) {
            Some(Interface::GlibcLeaf) => {
                let word = self.lineup.glibc_word(offset / 4);
                word.with(Operation::ShiftRight, 8 * (offset % 4))
            }
            Some(_) => Value::LIKELY,
            None if self.given.results.contains_key(name) => Value::LIKELY,
            None if self.given.has_unseen_library => Value::FAINT,
            None => Value::UNKNOWN,
        }
    }

    /// An entry of a table, at an index that is not known.
    pub fn element(&self, table: u64) -> Value {
        match self.layout.import_at(table) {
            Some(import) => self.imported(import, table).blurred(),
            None if self.known.variables.has_flags(table, 16) => Value::LIKELY,
            None => Value::UNKNOWN,
        }
    }

    /// What a function reads through a pointer that is not known.
    pub fn field(&self, function: usize, read: Option<Field>) -> Value {
        let (Some(read), fields) = (read, &self.known.fields) else {
            return Value::UNKNOWN;
        };
        let before = fields.range((read.0.saturating_sub(u8::MAX.into()), 0)..=(read.0, u8::MAX));
        let holding = before.filter(|(field, _)| is_within(read, **field));
        // A structure may be copied into another, or be a part of one, which moves its fields. So
        // where code chooses between variants, any field of an answer's size may be one.
        let may_be_moved = || read.1 < 8 && fields.keys().any(|field| field.1 == read.1);
        match holding.map(|(_, &doubt)| doubt).max() {
            Some(doubt) => Value::Doubtful(doubt),
            None if self.may_choose(function) && may_be_moved() => Value::FAINT,
            None => Value::UNKNOWN,
        }
    }

    /// The address of the variable that a value came from, if no code sets that and it is not zero.
    /// It is then a constant in all but its declaration, as masks often are.
    pub fn constant_behind(&self, value: &Value) -> Option<u64> {
        let Slot::Variable(address) = value.slot()? else {
            return None;
        };
        let loads = |function: usize| self.index.outlines[function].has(address, How::Load);
        let mut users = self.index.users(span(address, 1));
        let is_set = users.any(|(function, how)| how == How::Store || !loads(function));
        (!is_set && self.layout.initial(address, 4) != Value::ZERO).then_some(address)
    }

    /// The variables in which a function may cache an answer: it reads them, and it or a close
    /// callee sets them. So on its first call they still have their initial values.
    pub fn cached_by(&self, function: usize) -> Vec<u64> {
        let is_cache = |&at: &u64| {
            let mut setters = self.setters_near(function, at);
            // One that starts as -1 may pass a test before any setter has run.
            let is_full = |bytes| self.layout.initial(at, bytes).exact() == Some(mask(bytes));
            match self.known.variables.at(at) {
                Some(cell) if !cell.value.is_by_cpu() => false,
                Some(cell) => setters.next().is_some() || is_full(cell.bytes),
                None => setters.any(|setter| self.near_check.contains(&setter)),
            }
        };
        let caches = self.index.outlines[function]
            .named(How::Load)
            .filter(is_cache);
        (caches.filter(|&at| self.layout.pointer_at(at).is_none())).collect()
    }

    /// The functions that set a variable, among a function and those up to two calls from it.
    pub fn setters_near(&self, function: usize, variable: u64) -> impl Iterator<Item = usize> {
        let calls = move |f| self.index.outlines[function].has(self.layout.start_of(f), How::Call);
        let setters = self.index.users_of(variable, How::Store);
        setters.filter(move |&setter| {
            setter == function || calls(setter) || self.callers(setter).take(FEW_USERS).any(calls)
        })
    }

    /// Whether Go's initializer reads a flag that nothing sets. Its packages copy the flags of every
    /// architecture, of which only this one's are ever set.
    pub fn is_unset_flag(&self, function: usize, address: u64, bytes: usize) -> bool {
        let near = address.saturating_sub(STRUCTURE_BYTES)..address.saturating_add(1);
        let mut users = self.index.users(address.saturating_sub(15)..near.end);
        bytes == 1
            && self.is_go_initializer(function)
            && users.all(|(_, how)| how != How::Store)
            && self.index.taken(near.clone()).next().is_none()
            && !near.into_iter().any(|at| self.layout.is_pointed_to(at))
    }

    /// Whether a value points to a variable that does not start out as a pointer.
    pub fn is_plain_variable(&self, value: &Value) -> bool {
        value.is_exactly(|at| self.layout.is_variable(at) && self.layout.pointer_at(at).is_none())
    }

    /// Whether a value points to a variable with an answer in it.
    pub fn points_to_answer(&self, value: &Value) -> bool {
        let holds_answer = |at| self.known.variables.has_flags(at, STRUCTURE_BYTES);
        value.is_exactly(|at| self.layout.is_variable(at) && holds_answer(at))
    }

    /// Whether a value may point into one of `Knowledge::structures`.
    pub fn is_in_structure(&self, value: &Value) -> bool {
        (value.numbers(ALL)).any(|(_, at)| self.known.structures.contains(&at))
    }
}
