//! The pointers that a file's data holds once it is loaded.

use std::sync::OnceLock;

use super::ranges::between;
use crate::formats::{Extent, Image};

#[derive(Default)]
pub(crate) struct Pointers {
    /// Where each is stored, and its value. Sorted.
    pub all: Vec<(u64, u64)>,
    /// Indexes into `all`, in the order of their values.
    by_value: OnceLock<Vec<u32>>,
}

impl Pointers {
    /// Of several in one place, the first counts.
    pub fn new(mut all: Vec<(u64, u64)>) -> Self {
        all.sort_by_key(|&(at, _)| at);
        all.dedup_by_key(|(at, _)| *at);
        let by_value = OnceLock::new();
        Pointers { all, by_value }
    }

    /// Those that point into the file itself.
    pub(super) fn of(image: &Image) -> Self {
        let slots = image.slots.iter().map(|(&at, &binding)| (at, binding));
        let bound = slots.chain(image.tables.linkage().bound_pointers);
        let bound = bound.filter_map(|(at, binding)| Some((at, binding.address?)));
        let words = image.plain_words();
        let plain = words.filter(|&(at, to)| image.is_fixed_address(to) && !image.is_code(at));
        Pointers::new(bound.chain(image.tables.pointers()).chain(plain).collect())
    }

    pub fn at(&self, place: u64) -> Option<u64> {
        let index = self.all.binary_search_by_key(&place, |&(at, _)| at);
        Some(self.all[index.ok()?].1)
    }

    /// Those that are stored in a range.
    pub fn within(&self, places: Extent) -> &[(u64, u64)] {
        between(&self.all, &places, |&(at, _)| at)
    }

    /// Where an address is stored.
    pub fn places_of(&self, target: u64) -> impl Iterator<Item = u64> {
        let indexes = self.by_value.get_or_init(|| {
            let mut indexes = Vec::from_iter(0..self.all.len() as u32);
            indexes.sort_by_key(|&index| self.all[index as usize].1);
            indexes
        });
        let rest = &indexes[indexes.partition_point(|&i| self.all[i as usize].1 < target)..];
        let rest = rest.iter().map(|&index| self.all[index as usize]);
        rest.map_while(move |(place, to)| (to == target).then_some(place))
    }
}
