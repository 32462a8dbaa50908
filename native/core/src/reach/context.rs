//! All that the walk of a function can ask about the rest of its file, and about other files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use rayon::prelude::*;

use super::cells::Cells;
use super::conventions::{Entry, entry_of_go_function};
use super::cpus::{Lineup, Ways};
use super::index::{Field, How, Index};
use super::layout::Layout;
use super::nodes::Nodes;
use super::state::RAX;
use super::usage::{registers_read, results_read};
use super::value::{Doubt, Value};

/// A function that chooses between variants is at most this many calls from one.
const CHOOSING_DISTANCE: u8 = 2;

/// If more functions than this read a field, or call a function, most of what they get or pass has
/// nothing to do with the CPU. An answer that goes there is then only a `Doubt::Faint`.
pub(super) const FEW_USERS: usize = 16;

/// Which answers are being followed. A function that is walked before all of its input is known
/// may make an answer unreadable, which later rounds could not undo. So the readable ones go first.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Readable,
    Doubtful,
}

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
#[derive(Default, PartialEq)]
pub(super) struct Exit {
    pub ways: Ways,
    /// Each register in which it leaves an answer or a pointer to one, and from 16 on each word
    /// of its caller's stack.
    pub results: Vec<(usize, Value)>,
    /// The fields in which it stores an answer through a pointer.
    pub fills: BTreeSet<Field>,
}

impl Exit {
    /// The answer in rax, or the pointer to one.
    pub fn result(&self) -> Option<&Value> {
        Some(&self.results.iter().find(|result| result.0 == RAX)?.1)
    }

    /// Whether it has anything to do with the CPU.
    pub fn tells(&self) -> bool {
        self.ways != Ways::ALL || !self.results.is_empty() || !self.fills.is_empty()
    }
}

/// Where the walks so far have found answers.
#[derive(Default)]
pub(super) struct Knowledge {
    pub variables: Cells,
    /// The address and size of each variable that held an answer in any earlier round.
    pub flags: BTreeSet<(u64, usize)>,
    /// The variables that start out saying that the CPU has a feature, until a check corrects them.
    pub early: BTreeSet<u64>,
    /// The variables whose answers a store through a pointer may overwrite at any time.
    pub exposed: BTreeSet<u64>,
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
    /// By function: its `registers_read`, and the results that its callers read.
    usage: Vec<[OnceLock<u16>; 2]>,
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
            let taken = index.outlines[f].named(How::Address);
            let mut texts = taken.filter_map(|at| layout.program.image.memory.bytes_from(at));
            texts.any(|text| text.starts_with(b"/proc/cpuinfo"))
        };
        let exports = layout.linkage.exports.iter().map(|export| export.address);
        Context {
            lineup,
            layout,
            index,
            nodes,
            given,
            exported: exports
                .flat_map(|at| layout.function_starting(at))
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

    /// A bit for each register in which some caller may expect a function's result.
    pub fn results_read(&self, function: usize) -> u16 {
        *self.usage[function][1].get_or_init(|| {
            let (start, callers) = (self.layout.start_of(function), self.callers(function));
            let has_others = self.exported.contains(&function)
                || self.index.is_used(start, How::Address)
                || self.is_in_table(function)
                || callers.clone().nth(FEW_USERS).is_some();
            let has_others = has_others && !self.is_go_initializer(function);
            let add = |all, caller| all | results_read(self.layout, caller, function);
            (callers.take(FEW_USERS)).fold(u16::from(has_others) << RAX, add)
        })
    }

    pub fn distance(&self, function: usize) -> u8 {
        self.distances.get(function).copied().unwrap_or(u8::MAX)
    }

    /// Whether a function is so close to unguarded code that it may choose between variants.
    pub fn may_choose(&self, function: usize) -> bool {
        self.distance(function) <= CHOOSING_DISTANCE
    }

    /// Whether a faint answer in a function could decide whether a feature is used.
    pub fn is_near_feature(&self, function: usize) -> bool {
        self.distance(function) != u8::MAX
    }

    pub fn is_go_initializer(&self, function: usize) -> bool {
        let name = || self.layout.name_at(self.layout.start_of(function));
        self.layout.is_go && entry_of_go_function(name()) == Some(Entry::Initializer)
    }

    /// Whether a function may be called through a table or a variable. A word of the GOT does not
    /// count, since each call through one shows its target.
    pub fn is_in_table(&self, function: usize) -> bool {
        let (layout, start) = (self.layout, self.layout.start_of(function));
        let is_used = |at| {
            self.index.is_used(at, How::Address)
                || layout.is_pointed_to(at)
                || (layout.linkage.exports.iter()).any(|export| export.address == at)
        };
        layout.places_of(start).any(|at| layout.is_variable(at))
            || (self.nodes.tables_with(start)).any(|table| is_used(table.start))
    }

    pub fn callers(&self, function: usize) -> impl Iterator<Item = usize> + Clone {
        (self.index).users_of(self.layout.start_of(function), How::Call)
    }
}
