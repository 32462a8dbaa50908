//! All that the walk of a function can ask about the rest of its file, and about other files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use rayon::prelude::*;

use super::cells::{Cells, VECTOR_BYTES, VECTORS, span};
use super::conventions::{Entry, entry_of_go_function};
use super::cpus::{ALL, Lineup, Ways};
use super::index::{Field, How, Index, is_within};
use super::interfaces::{Interface, interface};
use super::layout::{IMPORT_BYTES, Layout};
use super::nodes::Nodes;
use super::state::{RAX, STRUCTURE_BYTES, State};
use super::usage::{registers_read, results_read, words_read};
use super::value::{Doubt, Operation, Value, mask};

/// A function that chooses between variants is at most this many calls from one.
pub(super) const CHOOSING_DISTANCE: u8 = 2;

/// An answer in a field that more functions read, or in an argument of a function that more call,
/// is outnumbered there by other data. See `Doubt::Faint`.
pub(super) const FEW_USERS: usize = 16;

/// Which answers are being followed. A function that is walked before all of its input is known
/// may blur an answer, and a blur that got into `Knowledge` would keep itself alive. So the
/// readable answers settle first.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Readable,
    Doubtful,
}

const MOST_COPIED: u64 = 1 << 16;

/// The answers that pass between files, by the names of their imports and exports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exchange {
    /// What a function returns, or a variable holds.
    pub(super) results: BTreeMap<Box<str>, Value>,
    /// The functions that are passed an answer, and in which register.
    pub(super) arguments: BTreeSet<(Box<str>, usize)>,
    /// The fields that hold an answer, which the members of an archive share.
    pub(super) fields: BTreeSet<Field>,
    /// One of the file's libraries was not scanned, so any import may be a check.
    pub(super) has_unseen_library: bool,
}

/// How a function returns.
#[derive(Clone, PartialEq)]
pub(super) struct Exit {
    pub ways: Ways,
    /// Each register in which it leaves an answer or a pointer to one, and from 16 on each word
    /// of its caller's stack.
    pub results: Vec<(usize, Value)>,
    /// The fields in which it stores an answer through a pointer.
    pub fills: BTreeSet<Field>,
}

impl Exit {
    /// Whether it has anything to do with the CPU.
    pub fn tells(&self) -> bool {
        self.ways != Ways::ALL || !self.results.is_empty() || !self.fills.is_empty()
    }
}

/// Where the walks so far have found answers.
#[derive(Default)]
pub(super) struct Knowledge {
    pub variables: Cells,
    /// The variables that look like those of a newer CPU until the check has run.
    pub early: BTreeSet<u64>,
    pub fields: BTreeMap<Field, Doubt>,
    /// The variables that are structures which a callee fills with answers.
    pub structures: BTreeSet<u64>,
    pub exits: BTreeMap<usize, Exit>,
    /// By function, each register that is passed an answer, and its value.
    pub arguments: BTreeMap<usize, Vec<(usize, Value)>>,
    /// The callers of a function that is passed an answer. What each passes must be known before
    /// that argument can be read.
    pub suppliers: BTreeSet<usize>,
    /// The functions that give an answer, and the tables that point to one of those, by address.
    pub oracles: BTreeSet<u64>,
    /// One of the `oracles` may be called through a pointer that was not followed.
    pub has_loose_oracle: bool,
}

impl Knowledge {
    /// What decides which other data is faintly doubted: a bit for each size of field that holds
    /// an answer, and `has_loose_oracle`.
    pub fn faint_hints(&self) -> (u16, bool) {
        let sizes = self
            .fields
            .keys()
            .fold(0, |sizes, field| sizes | 1 << field.1.min(8));
        (sizes, self.has_loose_oracle)
    }
}

pub(super) struct Context<'c> {
    pub lineup: &'c Lineup,
    pub layout: &'c Layout<'c>,
    pub index: &'c Index,
    pub nodes: &'c Nodes<'c>,
    pub given: &'c Exchange,
    pub exported: BTreeSet<usize>,
    /// By function: its `registers_read`, its `words_read`, and the results that its callers read.
    usage: Vec<[OnceLock<u16>; 3]>,
    pub stage: Stage,
    /// The functions that ask the CPU, and their callers.
    pub near_check: BTreeSet<usize>,
    /// The functions that name /proc/cpuinfo. Any call in them may give an answer.
    pub cpuinfo_readers: BTreeSet<usize>,
    /// By function, how many calls lie between it and code that needs a feature, with no check
    /// known to be in between. Empty until the answers that can be read have been followed.
    pub distances: Vec<u8>,
    pub known: Knowledge,
}

impl<'c> Context<'c> {
    pub fn new(
        lineup: &'c Lineup,
        layout: &'c Layout,
        index: &'c Index,
        nodes: &'c Nodes,
        given: &'c Exchange,
    ) -> Self {
        let functions = 0..index.outlines.len();
        let asking = functions.clone().filter(|&f| index.outlines[f].asks_cpu);
        let with_callers = |f| index.users_of(layout.start_of(f), How::Call).chain([f]);
        let names_cpuinfo = |&f: &usize| {
            let taken = index.outlines[f]
                .mentions
                .iter()
                .filter(|m| m.1 == How::Address);
            let mut texts = taken.filter_map(|m| layout.program.image.memory.bytes_from(m.0));
            texts.any(|text| text.starts_with(b"/proc/cpuinfo"))
        };
        let exports = layout.linkage.exports.iter();
        Context {
            lineup,
            layout,
            index,
            nodes,
            given,
            exported: exports
                .filter_map(|export| layout.function_starting(export.address))
                .collect(),
            usage: vec![Default::default(); functions.len()],
            stage: Stage::Readable,
            near_check: asking.flat_map(with_callers).collect(),
            cpuinfo_readers: functions.into_par_iter().filter(names_cpuinfo).collect(),
            distances: Vec::new(),
            known: Knowledge::default(),
        }
    }

    pub fn registers_read(&self, function: usize) -> u16 {
        *self.usage[function][0].get_or_init(|| registers_read(self.layout, function))
    }

    pub fn words_read(&self, function: usize) -> u16 {
        *self.usage[function][1].get_or_init(|| words_read(self.layout, function))
    }

    /// A bit for each register in which some caller may expect a function's result.
    pub fn results_read(&self, function: usize) -> u16 {
        *self.usage[function][2].get_or_init(|| {
            let (start, callers) = (self.layout.start_of(function), self.callers(function));
            let has_others = self.exported.contains(&function)
                || self.index.is_used(start, How::Address)
                || self.is_in_table(function)
                || callers.clone().nth(FEW_USERS).is_some();
            let has_others = has_others && !self.is_go_initializer(function);
            let read = callers
                .take(FEW_USERS)
                .map(|caller| results_read(self.layout, caller, function));
            read.fold(u16::from(has_others) << RAX, |all, own| all | own)
        })
    }

    pub fn distance(&self, function: usize) -> u8 {
        self.distances.get(function).copied().unwrap_or(u8::MAX)
    }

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

    /// Whether a function's calls through pointers may be checks.
    pub fn may_ask_oracle(&self, function: usize) -> bool {
        self.known.has_loose_oracle && self.distance(function) <= CHOOSING_DISTANCE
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

    pub fn is_go_initializer(&self, function: usize) -> bool {
        let name = || self.layout.name_at(self.layout.start_of(function));
        self.layout.is_go && entry_of_go_function(name()) == Some(Entry::Initializer)
    }

    /// Whether data holds a function's address, other than in a word that code only names itself,
    /// as it does those of the GOT.
    pub fn is_in_table(&self, function: usize) -> bool {
        let is_used =
            |at| self.index.is_used(at, How::Address) || self.layout.places_of(at).next().is_some();
        let is_export = |at| {
            self.layout
                .linkage
                .exports
                .iter()
                .any(|export| export.address == at)
        };
        self.layout
            .places_of(self.layout.start_of(function))
            .any(|place| {
                let table = self
                    .nodes
                    .table_holding(place)
                    .map(|table| self.nodes.extent(table).start);
                self.layout.is_variable(place)
                    || table.is_some_and(|at| is_used(at) || is_export(at))
            })
    }

    pub fn callers(&self, function: usize) -> impl Iterator<Item = usize> + Clone {
        (self.index).users_of(self.layout.start_of(function), How::Call)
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
