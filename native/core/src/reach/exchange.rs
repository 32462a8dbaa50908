//! Finds which files can see each other, and hands each the answers that the others give it.

use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;

use super::context::Exchange;
use super::summary::Summary;

/// An answer is followed through this many files in a row.
const MOST_ROUNDS: usize = 3;

/// A file's place among the others.
pub struct Links {
    /// The files that it needs, by their index.
    pub libraries: Vec<usize>,
    /// It needs a library that was not scanned, and is no system runtime.
    pub has_unseen_library: bool,
    /// It was scanned for its own sake, so callers that were not scanned may use its exports.
    pub is_target: bool,
    /// The loader picks it only on CPUs of this level or more.
    pub lowest_level: u8,
}

/// By file, those in which its imports are looked up: its libraries, with theirs. The members of an
/// archive see each other.
pub(super) fn scopes(files: &[(&[Summary], &Links)]) -> Vec<BTreeSet<usize>> {
    let scope = |(file, (summaries, links)): (usize, &(&[Summary], &Links))| {
        let (mut scope, mut pending) = (BTreeSet::new(), links.libraries.clone());
        while let Some(library) = pending.pop() {
            if scope.insert(library) {
                pending.extend(&files[library].1.libraries);
            }
        }
        scope.extend(summaries.iter().any(|s| s.is_unlinked).then_some(file));
        scope
    };
    files.iter().enumerate().map(scope).collect()
}

/// By file, new summaries if other files tell it of the CPU. `summarize` makes those of one file.
pub(super) fn exchange(
    files: &[(&[Summary], &Links)],
    scopes: &[BTreeSet<usize>],
    summarize: impl Fn(usize, &Exchange) -> Option<Vec<Summary>> + Sync,
) -> BTreeMap<usize, Vec<Summary>> {
    let mut renewed: BTreeMap<usize, Vec<Summary>> = BTreeMap::new();
    let mut given = vec![Exchange::default(); files.len()];
    for _ in 0..MOST_ROUNDS {
        let current = |file: usize| renewed.get(&file).map_or(files[file].0, |new| new);
        let gives = |file: usize| current(file).iter().map(|summary| &summary.gives);
        let renew = |(file, given): (usize, &mut Exchange)| {
            let names = BTreeSet::from_iter(current(file).iter().flat_map(Summary::names));
            let libraries = scopes[file].iter().flat_map(|&library| gives(library));
            let results = libraries.flat_map(|gives| &gives.results);
            let results = results.filter(|(name, _)| names.contains(name));
            let users = (0..files.len()).filter(|&user| scopes[user].contains(&file));
            let arguments = users.flat_map(gives).flat_map(|gives| &gives.arguments);
            let arguments = arguments.filter(|(name, _)| names.contains(name));
            let members = gives(file).filter(|_| current(file).len() > 1);
            let new = Exchange {
                results: results.map(|(n, v)| (n.clone(), v.clone())).collect(),
                arguments: arguments.cloned().collect(),
                fields: members.flat_map(|gives| &gives.fields).copied().collect(),
                has_unseen_library: files[file].1.has_unseen_library,
            };
            let is_changed = std::mem::replace(given, new) != *given;
            Some((file, is_changed.then(|| summarize(file, given))??))
        };
        let changed: Vec<_> = given.par_iter_mut().enumerate().filter_map(renew).collect();
        if changed.is_empty() {
            break;
        }
        renewed.extend(changed);
    }
    renewed
}
