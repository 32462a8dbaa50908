//! What a walk finds in memory that its own function has not written: variables and fields.

use super::cells::{VECTOR_BYTES, VECTORS, span};
use super::context::{CHOOSING_DISTANCE, Context, FEW_USERS};
use super::cpus::ALL;
use super::index::{Field, How, is_within};
use super::interfaces::{Interface, interface};
use super::layout::IMPORT_BYTES;
use super::state::{STRUCTURE_BYTES, State};
use super::value::{Doubt, Operation, Value, mask};

const MOST_COPIED: u64 = 1 << 16;

impl Context<'_> {
    pub fn load(&self, state: &State, address: u64, bytes: usize) -> Value {
        let layout = self.layout;
        if address >= VECTORS {
            let unknown = || match (address - VECTORS) / VECTOR_BYTES {
                // Go keeps xmm15 at zero.
                15 if layout.is_go => Value::exactly(0),
                32.. if state.is_smeared => Value::LIKELY,
                _ => Value::UNKNOWN,
            };
            return state
                .memory
                .load(address, bytes, unknown)
                .unwrap_or_else(unknown);
        }
        let is_doubted = || {
            self.known
                .variables
                .at(address)
                .is_some_and(|cell| cell.value == Value::LIKELY)
        };
        if is_doubted() && self.is_option(address) {
            return Value::LIKELY;
        }
        let initial = || layout.initial(address, bytes);
        let known = || match &state.unset {
            Some(unset) if unset.contains(&address) => Some(initial()),
            _ => self.known.variables.load(address, bytes, initial),
        };
        let stored = (state.memory).load(address, bytes, || known().unwrap_or_else(initial));
        let is_slot = || bytes == 8 && layout.program.image.slots.contains_key(&address);
        stored
            .or_else(known)
            .unwrap_or_else(|| match layout.import_at(address) {
                Some(import) if !is_slot() => self.imported_variable(import, address),
                _ if layout.is_variable(address) => Value::UNKNOWN,
                _ => initial(),
            })
    }

    /// Copy memory to the stack, as `memcpy` does. False if that cannot be done exactly.
    pub fn copy(&self, state: &mut State, [to, from, bytes]: [Option<u64>; 3]) -> bool {
        let (Some(to @ VECTORS..), Some(from), Some(bytes @ ..=MOST_COPIED)) = (to, from, bytes)
        else {
            return false;
        };
        let source = if from < VECTORS {
            &self.known.variables
        } else {
            &state.memory
        };
        let cells = source.starting_in(span(from, bytes as usize)).to_vec();
        state
            .memory
            .retain(|cell| !span(to, bytes as usize).contains(&cell.address));
        for cell in cells.iter().filter(|cell| cell.value.may_be_answer()) {
            state.store(
                to.saturating_add(cell.address - from),
                cell.bytes,
                &cell.value,
            );
        }
        true
    }

    fn imported_variable(&self, import: usize, address: u64) -> Value {
        let (name, offset) = (self.layout.imports[import], address % IMPORT_BYTES);
        match interface(name) {
            Some(Interface::GlibcLeaf) => {
                let word = self.lineup.glibc_word(offset / 4);
                word.with(Operation::ShiftRight, 8 * (offset % 4))
            }
            Some(_) => Value::LIKELY,
            None if self.given.results.contains_key(name) => Value::LIKELY,
            None if self.given.has_unseen_library => Value::Doubtful(Doubt::Faint),
            None => Value::UNKNOWN,
        }
    }

    /// An entry of a table, at an index that is not known.
    pub fn element(&self, table: u64) -> Value {
        let first = self.known.variables.touching(span(table, 16));
        match self.layout.import_at(table) {
            Some(import) => self.imported_variable(import, table).blurred(),
            None if first.iter().any(|cell| cell.value.is_flags()) => Value::LIKELY,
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
        match holding.map(|(_, &doubt)| doubt).max() {
            Some(doubt) => Value::Doubtful(doubt),
            None if self.may_be_moved(function, read) => Value::Doubtful(Doubt::Faint),
            None => Value::UNKNOWN,
        }
    }

    /// A structure may be copied into another, or be a part of one, which changes the offsets of
    /// its fields. So where code chooses between variants, any field of an answer's size may be
    /// one.
    pub fn may_be_moved(&self, function: usize, read: Field) -> bool {
        self.distance(function) <= CHOOSING_DISTANCE
            && read.1 < 8
            && self.known.fields.keys().any(|field| field.1 == read.1)
    }

    /// Whether a variable is a constant in all but its declaration.
    pub fn is_never_set(&self, address: u64) -> bool {
        let mut users = self.index.users(span(address, 1));
        let loads = |function| (self.index.users_of(address, How::Load)).any(|f| f == function);
        self.layout.initial(address, 4).exact() != Some(0)
            && users.all(|(function, how)| how != How::Store && loads(function))
    }

    /// The variables in which a function may cache an answer: it reads them, and it or a close callee
    /// sets them. So on its first call they still have their initial values.
    pub fn cached_by(&self, function: usize) -> Vec<u64> {
        let is_cache = |&at: &u64| {
            let mut setters = self.setters_near(function, at);
            let is_answer = match self.known.variables.at(at) {
                // One that starts as -1 may pass a test before any setter has run.
                Some(cell) => {
                    cell.value.is_by_cpu()
                        && (setters.next().is_some()
                            || self.layout.initial(at, cell.bytes).exact()
                                == Some(mask(cell.bytes)))
                }
                None => setters.any(|setter| self.near_check.contains(&setter)),
            };
            is_answer && self.layout.pointer_at(at).is_none()
        };
        let mentions = self.index.outlines[function].mentions.iter();
        let loaded = mentions.filter(|m| m.1 == How::Load).map(|m| m.0);
        loaded.filter(is_cache).collect()
    }

    /// The functions that set a variable, among a function and those up to two calls from it.
    pub fn setters_near(&self, function: usize, variable: u64) -> impl Iterator<Item = usize> {
        let mentions = &self.index.outlines[function].mentions;
        let calls = move |f| {
            mentions
                .binary_search(&(self.layout.start_of(f), How::Call))
                .is_ok()
        };
        let setters = self.index.users_of(variable, How::Store);
        setters.filter(move |&setter| {
            setter == function || calls(setter) || self.callers(setter).take(FEW_USERS).any(calls)
        })
    }

    /// Whether a table points to a variable, as one of options does, so that any store through a
    /// pointer may change it. Go's options only turn features off.
    pub fn is_option(&self, address: u64) -> bool {
        let mut places = self
            .layout
            .places_of(address)
            .filter(|_| !self.layout.is_go);
        places.any(|place| self.nodes.table_holding(place).is_some())
    }

    /// Whether a variable has no store in the file, and is not near an address that is taken.
    pub fn is_untouched(&self, address: u64) -> bool {
        let near = address.saturating_sub(STRUCTURE_BYTES)..address.saturating_add(1);
        let mut stores = self.index.users(address.saturating_sub(15)..near.end);
        stores.all(|(_, how)| how != How::Store)
            && self.index.taken(near.clone()).next().is_none()
            && near
                .into_iter()
                .all(|at| self.layout.places_of(at).next().is_none())
    }

    /// Whether a value points to a variable with an answer in it.
    pub fn points_to_answer(&self, value: &Value) -> bool {
        let address = value.exact().filter(|&at| self.layout.is_variable(at));
        let cells = |at| {
            self.known
                .variables
                .touching(span(at, STRUCTURE_BYTES as usize))
        };
        address.is_some_and(|at| cells(at).iter().any(|cell| cell.value.is_flags()))
    }

    /// Whether a value may point into one of `Knowledge::structures`.
    pub fn is_in_structure(&self, value: &Value) -> bool {
        value
            .numbers(ALL)
            .any(|(_, at)| self.known.structures.contains(&at))
    }
}
