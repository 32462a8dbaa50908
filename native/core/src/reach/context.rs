//! All that the walk of a function can ask about the rest of its file, and about other files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use rayon::prelude::*;

use super::cells::{Cells, VECTOR_BYTES, VECTORS, span};
use super::cpus::{ALL, Lineup, Ways};
use super::index::{Field, How, Index, is_within};
use super::interfaces::{Interface, interface};
use super::layout::{IMPORT_BYTES, Layout};
use super::nodes::Nodes;
use super::state::{STRUCTURE_BYTES, State};
use super::value::{Doubt, Operation, Value};

/// A function that chooses between variants is at most this many calls from one.
pub(super) const CHOOSING_DISTANCE: u8 = 2;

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

pub(super) struct Context<'c> {
    pub lineup: &'c Lineup,
    pub layout: &'c Layout<'c>,
    pub index: &'c Index,
    pub nodes: &'c Nodes<'c>,
    pub given: &'c Exchange,
    pub exported: BTreeSet<usize>,
    /// By function: see `registers_read`.
    pub registers_read: Vec<OnceLock<u16>>,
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
            registers_read: vec![OnceLock::new(); functions.len()],
            near_check: asking.flat_map(with_callers).collect(),
            cpuinfo_readers: functions.into_par_iter().filter(names_cpuinfo).collect(),
            distances: Vec::new(),
            known: Knowledge::default(),
        }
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
        let initial = || layout.initial(address, bytes);
        let known = || self.known.variables.load(address, bytes, initial);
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
        self.layout.initial(address, 4).exact() != Some(0) && users.all(|(_, how)| how == How::Load)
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
