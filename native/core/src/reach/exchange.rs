//! Finds which files can see each other, and hands each the answers that the others give it.

use std::collections::BTreeSet;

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
) -> Vec<Option<Vec<Summary>>> {
    let mut renewed: Vec<Option<Vec<Summary>>> = files.iter().map(|_| None).collect();
    let mut given = vec![Exchange::default(); files.len()];
    for _ in 0..MOST_ROUNDS {
        let current = |file: usize| renewed[file].as_deref().unwrap_or(files[file].0);
        let renew = |(file, given): (usize, &mut Exchange)| {
            let mut new = Exchange {
                has_unseen_library: files[file].1.has_unseen_library,
                ..Exchange::default()
            };
            let gives = |other: usize| current(other).iter().map(|summary| &summary.gives);
            let nodes = current(file).iter().flat_map(|summary| &summary.nodes);
            let imports = nodes
                .filter(|node| node.is_import)
                .filter_map(|node| node.symbol.as_ref());
            let exports = current(file).iter().flat_map(|summary| &summary.exports);
            let names: BTreeSet<_> = imports.chain(exports.map(|(name, _)| name)).collect();
            let results = scopes[file]
                .iter()
                .flat_map(|&library| gives(library))
                .flat_map(|gives| &gives.results);
            new.results = results
                .filter(|(name, _)| names.contains(name))
                .map(|(n, v)| (n.clone(), v.clone()))
                .collect();
            let users = (0..files.len()).filter(|&user| scopes[user].contains(&file));
            let arguments = users.flat_map(gives).flat_map(|gives| &gives.arguments);
            new.arguments = arguments
                .filter(|(name, _)| names.contains(name))
                .cloned()
                .collect();
            if current(file).len() > 1 {
                new.fields = gives(file)
                    .flat_map(|gives| &gives.fields)
                    .copied()
                    .collect();
            }
            let is_changed = std::mem::replace(given, new) != *given;
            Some((file, is_changed.then(|| summarize(file, given))??))
        };
        let changed: Vec<_> = given.par_iter_mut().enumerate().filter_map(renew).collect();
        if changed.is_empty() {
            break;
        }
        for (file, summaries) in changed {
            renewed[file] = Some(summaries);
        }
    }
    renewed
}
