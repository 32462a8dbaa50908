//! What leads to each function: calls, jumps, code that takes its address, and tables.

use std::collections::{BTreeSet, HashSet};
use std::sync::OnceLock;

use rayon::prelude::*;

use super::algorithm;
use super::text::{is_identifier, short, string_at};
use crate::formats::{Extent, Role, Symbol};
use crate::recover::Program;

/// With more ways to it, a function is shared, and no one of them says what it is.
const MOST_REFERRERS: usize = 64;

/// Functions are given by their index in the program.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed)] // A large program has millions.
struct Edge {
    to: u32,
    from: u32,
    /// A call or a jump. Otherwise the address is taken.
    is_call: bool,
}

pub(super) struct Referrers<'p> {
    program: &'p Program<'p>,
    /// Sorted, in one list for each stretch of the code.
    edges: Vec<Vec<Edge>>,
    /// Each pointer in data: where it is stored, and its value. Sorted.
    pointers: Vec<(u64, u64)>,
    /// Indexes into `pointers`, in the order of their values.
    places: OnceLock<Vec<u32>>,
    /// The variables that the file exports, by address.
    tables: OnceLock<Vec<Symbol<'p>>>,
}

impl<'p> Referrers<'p> {
    pub fn new(program: &'p Program<'p>) -> Self {
        let mut pointers: Vec<_> = program.image.tables.pointers().collect();
        pointers.sort_unstable();
        let (places, tables) = Default::default();
        let mut referrers = Referrers {
            program,
            edges: Vec::new(),
            pointers,
            places,
            tables,
        };
        let indexes = (0..program.functions.len()).into_par_iter();
        let share = program.functions.len().div_ceil(16).max(1);
        let stretches = indexes.fold_chunks(share, Vec::new, |mut edges, from| {
            referrers.add_edges(from, &mut edges);
            edges
        });
        let sorted = stretches.map(|mut edges| {
            edges.sort_unstable();
            edges.dedup();
            edges.shrink_to_fit();
            edges
        });
        referrers.edges = sorted.collect();
        referrers
    }

    /// Searches the bytes, which is several times as fast as decoding them. Other bytes seldom
    /// pass for a distance to the very start of a function.
    fn add_edges(&self, from: usize, edges: &mut Vec<Edge>) {
        let (image, functions) = (&self.program.image, &self.program.functions);
        let function = &functions[from];
        let hull = functions[0].start..functions[functions.len() - 1].end;
        let is_fixed = image.is_position_dependent();
        let code = image.code_between(function.start, function.end);
        for (at, bytes) in code.windows(5).enumerate() {
            let byte = bytes[0];
            if !(byte & 0xfe == 0xe8 || byte & 0xc7 == 5 || (is_fixed && byte & 0xf8 == 0xb8)) {
                continue;
            }
            let field = i32::from_le_bytes([bytes[1], bytes[2], bytes[3], bytes[4]]);
            let relative = (function.start + at as u64 + 5).wrapping_add_signed(field.into());
            let (target, is_call) = match (code[at.saturating_sub(1)], byte) {
                (_, 0xe8 | 0xe9) => (Some(relative), true),
                (_, 0xb8..=0xbf) => (Some(field as u64), false),
                (0x8d, _) => (Some(relative), false),
                (0xff, 0x15 | 0x25) => (self.pointer_at(relative), true),
                // `mov`, `movq` and `movhps` from the GOT.
                (0x8b | 0x7e | 0x16, _) => (self.pointer_at(relative), false),
                _ => continue,
            };
            if let Some(target) = target.filter(|t| hull.contains(t) && !function.contains(t))
                && let Ok(to) = functions.binary_search_by_key(&target, |f| f.start)
            {
                let (to, from) = (to as u32, from as u32);
                edges.push(Edge { to, from, is_call });
            }
        }
    }

    fn pointer_at(&self, place: u64) -> Option<u64> {
        let index = self.pointers.binary_search_by_key(&place, |&(at, _)| at);
        Some(self.pointers[index.ok()?].1)
    }

    /// The name beside its pointer, as in Python's method tables, or the table's own.
    pub fn table(&self, function: &Extent) -> Option<String> {
        let places = self.places.get_or_init(|| {
            let mut indexes: Vec<_> = (0..self.pointers.len() as u32).collect();
            indexes.sort_by_key(|&index| self.pointers[index as usize].1);
            indexes
        });
        let first = places.partition_point(|&i| self.pointers[i as usize].1 < function.start);
        let (at, target) = self.pointers[*places.get(first)? as usize];
        if target != function.start {
            return None;
        }
        let string = |at| string_at(&self.program.image, self.pointer_at(at)?);
        // With a pointer before the string or a string after it, the name may be another entry's.
        if let (Some(name), None) = (string(at.wrapping_sub(8)), string(at.wrapping_add(8)))
            && is_identifier(name)
            && self
                .pointer_at(at.wrapping_sub(16))
                .is_none_or(|p| self.program.function_at(p).is_none())
        {
            return Some(format!("listed as \"{name}\""));
        }
        let tables = self.tables.get_or_init(|| {
            let mut tables = self.program.image.tables.linkage().exports;
            tables.retain(|symbol| symbol.role == Role::Data);
            tables.sort_by_key(|symbol| symbol.address);
            tables
        });
        let table = tables[..tables.partition_point(|s| s.address <= at)].last()?;
        (at - table.address < table.size).then(|| format!("in table {}", short(&table.name.text())))
    }

    /// The nearest function with a name that leads to it, within so many steps.
    pub fn named(&self, function: &Extent, steps: usize) -> Option<String> {
        let mut level = vec![self.index_of(function)];
        let mut seen = HashSet::from([level[0]]);
        for step in 0..steps {
            let edges = level.iter().flat_map(|&to| self.edges_to(to));
            let mut edges: Vec<_> = edges.take(MOST_REFERRERS + 1).collect();
            let is_shared = edges.len() > MOST_REFERRERS;
            edges.retain(|edge| seen.insert(edge.from));
            let named = |edge: &Edge| {
                Some((
                    !edge.is_call,
                    self.program.symbol_at(self.source(edge).start)?,
                ))
            };
            let names: BTreeSet<_> = edges.iter().filter_map(named).collect();
            if let Some(&(is_taken, name)) = names.first() {
                let how = match (step, is_taken) {
                    (0, false) => "called by",
                    (0, true) => "picked by",
                    _ => "reached from",
                };
                let others = if edges.len() > 1 { " and others" } else { "" };
                return Some(format!("{how} {}{others}", short(name)));
            }
            if is_shared {
                break;
            }
            level = edges.iter().map(|edge| edge.from).collect();
        }
        None
    }

    /// The algorithm of its callers, if they all have the same one.
    pub fn algorithm(&self, function: &Extent) -> Option<String> {
        const LARGEST_KERNEL: u64 = 64 << 10;
        let callers = self
            .edges_to(self.index_of(function))
            .filter(|edge| edge.is_call);
        let mut found = callers.take(8).map(|edge| {
            let caller = Some(self.source(&edge)).filter(|f| f.end - f.start < LARGEST_KERNEL)?;
            algorithm::recognize(self.program, caller)
        });
        let first = found.next()??;
        found
            .all(|other| other == Some(first))
            .then(|| format!("part of {first}"))
    }

    fn index_of(&self, function: &Extent) -> u32 {
        self.program
            .functions
            .partition_point(|f| f.start < function.start) as u32
    }

    fn source(&self, edge: &Edge) -> &'p Extent {
        &self.program.functions[edge.from as usize]
    }

    fn edges_to(&self, to: u32) -> impl Iterator<Item = Edge> {
        self.edges.iter().flat_map(move |edges| {
            let rest = &edges[edges.partition_point(|edge| edge.to < to)..];
            rest.iter().copied().take_while(move |edge| edge.to == to)
        })
    }
}
