//! Which places get the four breakpoints.
//!
//! Trials draw from the *pool*: the places that were hit, or that the timer sampled, lately. The
//! other places take turns in sweeps, and join the pool at their first hit.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::MILLISECOND;
use super::trial::{SLOTS, Trial};
use crate::code::now;
use crate::places::Numbered;

/// If the pool has over four places, one leaves it once it was watched for this long with no hit.
const LONGEST_SILENCE: u64 = 400 * MILLISECOND;
/// A sweep follows every trial until each place has been watched for this long.
const FIRST_SWEEPS: u64 = 10 * MILLISECOND;
const TRIALS_REMEMBERED: usize = 1000;
/// The anchors are chosen anew after so many trials.
const TRIALS_PER_ANCHORING: usize = 32;

#[derive(Default)]
struct Place {
    is_in_pool: bool,
    /// The CPU time for which it was watched: since its last hit, and in all.
    silence: u64,
    watched: u64,
    /// When a sweep last watched it.
    last_sweep: u64,
    /// The CPU time of the processes that were known to have it.
    known_for: u64,
}

#[derive(Clone, Default)]
struct Process {
    /// When its files were last searched for places, or 0.
    searched: u64,
    /// Indexes into the places, by address.
    places: BTreeMap<u64, usize>,
    /// The places that every trial watches, because they are hit most.
    anchors: Vec<usize>,
    trials: usize,
}

/// Forked processes have the same code at the same addresses, so all share one list of places.
#[derive(Default)]
pub(crate) struct Choice {
    /// By address.
    places: Numbered<u64, Place>,
    processes: FxHashMap<i32, Process>,
    /// The places of the latest trials, each with whether it was hit within a millisecond.
    history: VecDeque<Vec<(usize, bool)>>,
}

impl Choice {
    /// These addresses were found in the files that the process had mapped at `time`.
    pub fn add_searched(&mut self, pid: i32, addresses: Vec<u64>, time: u64) {
        self.processes.entry(pid).or_default().searched = time;
        addresses.into_iter().for_each(|at| _ = self.add(pid, at));
    }

    pub fn was_searched(&self, pid: i32) -> bool {
        self.processes.get(&pid).is_some_and(|p| p.searched > 0)
    }

    pub fn fork(&mut self, pid: i32, parent: i32) {
        if !self.was_searched(pid)
            && let Some(process) = self.processes.get(&parent)
        {
            self.processes.insert(pid, process.clone());
        }
    }

    /// Drops the places of a process that made an exec or exited at `time`. perf reports that late.
    /// If the process's files have been searched since, the places are the new program's, and stay.
    pub fn forget(&mut self, pid: i32, time: u64) {
        if self.processes.get(&pid).is_some_and(|p| p.searched < time) {
            self.processes.remove(&pid);
        }
    }

    pub fn all_places(&self) -> Vec<(u64, u64)> {
        (self.places.iter().map(|(&at, p)| (at, p.known_for))).collect()
    }

    fn add(&mut self, pid: i32, address: u64) -> usize {
        let number = self.places.entry(address).index();
        self.places.entry(address).or_default();
        let process = self.processes.entry(pid).or_default();
        process.places.insert(address, number);
        number
    }

    /// The timer caught the process in a basic block, of which `wide` is the part from its first
    /// instruction with a license. One place there joins the pool: a known one, if there is any.
    pub fn add_sampled(&mut self, pid: i32, wide: Range<u64>) {
        let known = (self.processes.get(&pid)).and_then(|p| p.places.range(wide.clone()).next());
        let number = self.add(pid, known.map_or(wide.start, |(&address, _)| address));
        let place = &mut self.places[number];
        (place.is_in_pool, place.silence) = (true, 0);
    }

    pub fn addresses(&self, trial: &Trial) -> Vec<u64> {
        (trial.places.iter().map(|&n| self.places.keys()[n])).collect()
    }

    /// Draws the places of a trial. The process has used `cpu_time` since its last one.
    pub fn for_trial(&mut self, pid: i32, cpu_time: u64) -> Trial {
        for &number in self.processes.entry(pid).or_default().places.values() {
            self.places[number].known_for += cpu_time;
        }
        let (mut trial, mut pool) = (Trial::default(), self.places_of(pid, true));
        if pool.len() > SLOTS {
            for &number in &pool {
                self.places[number].is_in_pool = self.places[number].silence < LONGEST_SILENCE;
            }
            pool.retain(|&number| self.places[number].is_in_pool);
            let process = self.processes.entry(pid).or_default();
            if process.trials.is_multiple_of(TRIALS_PER_ANCHORING) {
                process.anchors = anchors(&self.history, &pool);
            }
            process.trials += 1;
            (trial.places, pool) = pool.iter().partition(|n| process.anchors.contains(n));
        }
        (trial.anchors, trial.drawn_from) = (trial.places.len(), pool.len());
        (trial.places).extend(fastrand::choose_multiple(pool, SLOTS - trial.anchors));
        trial
    }

    /// Takes the places outside the pool that have waited longest for a sweep. If no sweep
    /// `is_due`, it takes only places that have hardly been watched yet.
    pub fn for_sweep(&mut self, pid: i32, is_due: bool) -> Option<Trial> {
        let (mut sweep, mut places) = (Trial::default(), self.places_of(pid, false));
        places.retain(|&number| is_due || self.places[number].watched < FIRST_SWEEPS);
        (sweep.is_sweep, sweep.drawn_from) = (true, places.len());
        places.sort_by_key(|&number| self.places[number].last_sweep);
        for number in places.into_iter().take(SLOTS) {
            self.places[number].last_sweep = now();
            sweep.places.push(number);
        }
        (sweep.drawn_from > 0).then_some(sweep)
    }

    /// Takes in the outcome of a trial that has ended.
    pub fn learn(&mut self, trial: &Trial) {
        let mut row = Vec::new();
        for (&number, hit) in trial.places.iter().zip(&trial.hits) {
            let place = &mut self.places[number];
            place.watched += trial.length;
            place.silence = hit.map_or(place.silence + trial.length, |_| 0);
            place.is_in_pool |= hit.is_some();
            row.push((number, hit.is_some_and(|time| time < MILLISECOND)));
        }
        if !trial.is_sweep {
            self.history.truncate(TRIALS_REMEMBERED);
            self.history.push_front(row);
        }
    }

    fn places_of(&self, pid: i32, is_in_pool: bool) -> Vec<usize> {
        let numbers = self.processes.get(&pid).into_iter();
        (numbers.flat_map(|process| process.places.values().copied()))
            .filter(|&number| self.places[number].is_in_pool == is_in_pool)
            .collect()
    }
}

/// Picks the places that every trial should watch. The first is the one that is hit most. The next
/// is hit most in the trials where the first is not, and so on, so that of places that run together
/// only one is picked. It stops when no place stands out, and leaves a breakpoint for random draws.
fn anchors(history: &VecDeque<Vec<(usize, bool)>>, pool: &[usize]) -> Vec<usize> {
    let mut anchors: Vec<usize> = Vec::new();
    while anchors.len() < SLOTS - 1 {
        let mut counts: FxHashMap<usize, (f64, f64)> = FxHashMap::default();
        let misses_all = |row: &&Vec<_>| anchors.iter().all(|&at| row.contains(&(at, false)));
        for &(number, is_hit) in history.iter().filter(misses_all).flatten() {
            let (hits, turns) = counts.entry(number).or_default();
            (*hits, *turns) = (*hits + f64::from(is_hit), *turns + 1.0);
        }
        let counted = || (pool.iter()).filter_map(|number| Some((*number, *counts.get(number)?)));
        let mean = counted().map(|(_, (h, turns))| h / turns).sum::<f64>() / pool.len() as f64;
        // Take a standard error off the hits, so that a few lucky ones make no anchor.
        let chances = counted().map(|(n, (hits, turns))| (n, (hits - hits.sqrt()) / turns));
        match chances.max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((number, chance)) if chance > (2.0 * mean).min(0.5) => anchors.push(number),
            _ => break,
        }
    }
    anchors
}
