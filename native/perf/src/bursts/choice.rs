//! Which places get the four breakpoints.
//!
//! Places that were hit or sampled lately form the *pool*, from which trials draw. All others take
//! turns in sweeps, and join the pool at their first hit.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::MILLISECOND;
use super::sites::SampledBlock;
use super::trial::{Outcome, SLOTS};

/// If the pool has over four places, one leaves it once it was watched for this long with no hit.
const LONGEST_SILENCE: u64 = 400 * MILLISECOND;
/// A sweep follows every trial until each place has been watched for this long.
const FIRST_SWEEPS: u64 = 10 * MILLISECOND;
const TRIALS_REMEMBERED: usize = 1000;
const TRIALS_PER_ANCHORING: usize = 32;

#[derive(Default)]
struct Place {
    address: u64,
    is_in_pool: bool,
    /// The CPU time for which it was watched: since its last hit, and in all.
    silence: u64,
    watched: u64,
    /// The number of the last sweep that watched it.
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
    anchors: Vec<usize>,
    trials: usize,
}

/// The places of one trial.
#[derive(Default)]
pub struct Draw {
    pub places: Vec<usize>,
    /// The first so many places are *anchors*: every trial watches them, as they are hit most.
    pub anchors: usize,
    /// The rest were drawn at random from so many places.
    pub drawn_from: usize,
}

/// Forked processes have the same code at the same addresses, so all share one list of places.
#[derive(Default)]
pub(super) struct Choice {
    places: Vec<Place>,
    numbers: FxHashMap<u64, usize>,
    processes: FxHashMap<i32, Process>,
    /// The places of the latest trials, each with whether it was hit.
    history: VecDeque<Vec<(usize, bool)>>,
    sweeps: u64,
}

impl Choice {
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

    /// Drops the places of a process that made an exec or exited at `time`. We hear of that late,
    /// so if its files were searched since, the places are those of the new program, and stay.
    pub fn forget(&mut self, pid: i32, time: u64) {
        if self.processes.get(&pid).is_some_and(|p| p.searched < time) {
            self.processes.remove(&pid);
        }
    }

    pub fn all_places(&self) -> Vec<(u64, u64)> {
        (self.places.iter().map(|p| (p.address, p.known_for))).collect()
    }

    fn add(&mut self, pid: i32, address: u64) -> usize {
        let number = *self.numbers.entry(address).or_insert_with(|| {
            self.places.push(Place {
                address,
                ..Place::default()
            });
            self.places.len() - 1
        });
        let process = self.processes.entry(pid).or_default();
        process.places.insert(address, number);
        number
    }

    /// Puts one place of a block that the timer sampled into the pool: a known one, if it has any.
    pub fn add_sampled(&mut self, pid: i32, block: SampledBlock) {
        let known = (self.processes.get(&pid)).and_then(|p| p.places.range(block.extent).next());
        let number = known.map(|(_, &number)| number);
        let number = number.unwrap_or_else(|| self.add(pid, block.site));
        let place = &mut self.places[number];
        (place.is_in_pool, place.silence) = (true, 0);
    }

    pub fn addresses(&self, draw: &Draw) -> Vec<u64> {
        (draw.places.iter().map(|&n| self.places[n].address)).collect()
    }

    /// `weight` is the CPU time that the trial stands for.
    pub fn for_trial(&mut self, pid: i32, weight: u64) -> Draw {
        for &number in self.processes.entry(pid).or_default().places.values() {
            self.places[number].known_for += weight;
        }
        let mut pool = self.places_of(pid, true);
        let mut places = Vec::new();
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
            (places, pool) = pool.iter().partition(|n| process.anchors.contains(n));
        }
        let (anchors, drawn_from) = (places.len(), pool.len());
        places.extend(fastrand::choose_multiple(pool, SLOTS - anchors));
        Draw {
            places,
            anchors,
            drawn_from,
        }
    }

    /// The places outside the pool that have waited longest for a sweep. Unless one `is_due`, it
    /// takes only those that have hardly been watched yet.
    pub fn for_sweep(&mut self, pid: i32, is_due: bool) -> Option<Draw> {
        let mut places = self.places_of(pid, false);
        if !is_due {
            places.retain(|&number| self.places[number].watched < FIRST_SWEEPS);
        }
        let drawn_from = places.len();
        places.sort_by_key(|&number| self.places[number].last_sweep);
        places.truncate(SLOTS);
        self.sweeps += 1;
        (places.iter()).for_each(|&number| self.places[number].last_sweep = self.sweeps);
        (drawn_from > 0).then_some(Draw {
            places,
            anchors: 0,
            drawn_from,
        })
    }

    pub fn learn(&mut self, draw: &Draw, outcome: &Outcome, is_sweep: bool) {
        let mut row = Vec::new();
        for (&number, hit) in draw.places.iter().zip(&outcome.hits) {
            let place = &mut self.places[number];
            place.watched += outcome.length;
            place.silence = hit.map_or(place.silence + outcome.length, |_| 0);
            place.is_in_pool |= hit.is_some();
            row.push((number, hit.is_some_and(|time| time < MILLISECOND)));
        }
        if !is_sweep {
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

/// Picks the places that every trial should watch: the one that is hit most, then the one that is
/// hit most in the trials where the first is not, and so on. So of places that fire together, only
/// one is picked. It stops when no place stands out, since random draws then tell more, and it
/// always leaves one breakpoint for those.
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
