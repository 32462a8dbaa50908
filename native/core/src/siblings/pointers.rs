//! Finds the addresses that a program can use in place of a function's own.

use super::Evidence;
use super::body::{Base, Branch, Pointer, Source, Store};
use super::checks::{Checks, MOST_USERS};
use crate::decode::Use;
use crate::flow::Mention;

/// How far into a table of functions a pointer may lie. OpenBLAS's have about 1,000 entries.
const LARGEST_TABLE: u64 = 16 << 10;
/// In words: how far apart two rows of a list of variants can be, and two fields of a row.
const LIST_WORDS: i64 = 16;
const ROW_WORDS: i64 = 3;

type Alternatives = Vec<(u64, Evidence)>;

impl Checks<'_> {
    pub fn alternatives(&self, function: u64) -> Alternatives {
        let mut found = self.in_code(function);
        for place in self.program.pointers().places_of(function).take(MOST_USERS) {
            found.extend(self.replacements(self.users_of(place), (Base::Image, place)));
            found.extend(self.in_table(place, function));
            // A pointer that code replaces or calls through by its address is no row of a list.
            let is_single = |mention: &Mention| matches!(mention.how, Use::Store | Use::Through);
            if !self.mentions.of(place).iter().any(is_single) {
                found.extend(self.in_list(place));
            }
        }
        found
    }

    /// Code picks the table that holds `place` or another like it, or picks an entry by its index.
    fn in_table(&self, place: u64, function: u64) -> Alternatives {
        let before = (self.mentions).within(place.saturating_sub(LARGEST_TABLE)..place + 1);
        let Some(table) = before.iter().rfind(|m| m.how == Use::Address) else {
            return Vec::new();
        };
        let (table, pointers) = (table.address, self.program.pointers());
        let entry = |(other, _): (u64, _)| pointers.at(other.wrapping_add(place - table));
        let parallel = self.in_code(table).into_iter().filter_map(entry);
        let indexed = (self.users_of(table)).flat_map(|user| self.picked_in(user, function));
        (parallel.map(|at| (at, Evidence::Table)).chain(indexed)).collect()
    }

    /// Each row of a list has a variant, and a function that says whether the CPU can run it.
    fn in_list(&self, place: u64) -> Alternatives {
        let code_at = |words: i64| {
            let target = (self.program.pointers()).at(place.wrapping_add_signed(8 * words));
            target.filter(|&target| self.function_at(target).is_some())
        };
        let is_check = |target| self.is_check(0, &[Source::Call(target)]);
        let has_own_check = |row: i64, field: i64| {
            field.abs() < row.abs()
                && code_at(field).is_some()
                && code_at(row + field).is_some_and(is_check)
        };
        let is_wide = |f: usize| self.program.baseline[f].is_none() && self.body(f).bits > 128;
        let variant = |row| {
            let variant = code_at(row).filter(|&at| self.function_at(at).is_some_and(is_wide))?;
            let mut fields = (-ROW_WORDS..=ROW_WORDS).filter(|&field| field != 0);
            (fields.any(|field| has_own_check(row, field))).then_some((variant, Evidence::Table))
        };
        (-LIST_WORDS..=LIST_WORDS).filter_map(variant).collect()
    }

    /// The addresses that code can store, return or call in place of this one.
    fn in_code(&self, address: u64) -> Alternatives {
        let picked = |user| self.picked_in(user, address);
        self.users_of(address).flat_map(picked).collect()
    }

    fn picked_in(&self, function: usize, address: u64) -> Alternatives {
        let (body, mut found) = (self.body(function), Vec::new());
        let stores = &body.stores;
        let holds_it = |store: &&Store| store.value.addresses().any(|at| at == address);
        for store in stores.iter().filter(holds_it) {
            let (base, offset) = store.slot;
            for other in stores.iter().filter(|other| other.slot.1 == offset) {
                // Two objects that are made on two sides of a branch count as one.
                let are_new = matches!((base, other.slot.0), (Base::Made(_), Base::Made(_)));
                let are_one = || are_new && body.are_exclusive(store.block, other.block);
                if other.slot.0 != base && !are_one() {
                    continue;
                }
                let decides = |branch: &Branch| {
                    let other_side =
                        body.side(branch, store.block) & !body.side(branch, other.block);
                    body.is_guarded(branch, other.block)
                        && (other_side != 0 || body.leads(store.block, branch.block))
                };
                found.extend(self.decided(function, other, std::ptr::eq(store, other), decides));
            }
            // Portable code fills a table, and then has a function for x86 replace some entries.
            for call in (body.calls.iter()).filter(|call| body.leads(store.block, call.block)) {
                for (register, (_, start)) in call.arguments().filter(|(_, at)| at.0 == base) {
                    let callees = call.targets.iter().filter_map(|&at| self.function_at(at));
                    let slot = (Base::Entry(register), offset.wrapping_sub(start));
                    found.extend(self.replacements(callees, slot));
                }
            }
            if base == Base::Image {
                let others = self.users_of(offset).filter(|&other| other != function);
                found.extend(self.replacements(others, store.slot));
            }
            if base == Base::Result && self.resolvers.contains(&body.graph.extent.start) {
                let results = stores.iter().filter(|other| other.slot == store.slot);
                let variants = results.flat_map(|result| result.value.addresses());
                found.extend(variants.map(|at| (at, Evidence::Pointer)));
            }
        }
        found.retain(|&(other, _)| other != address);
        found
    }

    /// The addresses that these functions store in a slot, if a check allows it.
    fn replacements(&self, functions: impl Iterator<Item = usize>, slot: Pointer) -> Alternatives {
        let mut found = Vec::new();
        for function in functions {
            let body = self.body(function);
            for store in body.stores.iter().filter(|s| s.slot == slot) {
                let guards = |branch: &Branch| body.is_guarded(branch, store.block);
                found.extend(self.decided(function, store, true, guards));
            }
        }
        found
    }

    /// The addresses in a store, if a check is among the branches that decide on it or, with
    /// `by_value`, among the sources of its value.
    fn decided(
        &self,
        function: usize,
        store: &Store,
        by_value: bool,
        decides: impl Fn(&Branch) -> bool,
    ) -> Alternatives {
        let body = self.body(function);
        let branches = body.branches.iter().filter(|&branch| decides(branch));
        let mut sources: Vec<_> = branches.flat_map(|branch| branch.sources.clone()).collect();
        if by_value && store.value.held.len() > 1 {
            sources.extend(&store.value.sources);
        }
        let evidence = match (store.slot.0, self.is_check(function, &sources)) {
            (_, false) if !sources.contains(&Source::Bits) => return Vec::new(),
            // Which of a structure's entries are filled also depends on more, such as a video's depth.
            (Base::Entry(_), _) => Evidence::Table,
            (_, true) => Evidence::Pointer,
            (_, false) => Evidence::Flag,
        };
        store.value.addresses().map(|at| (at, evidence)).collect()
    }
}
