//! Which addresses get the four breakpoints.
//!
//! A *place* is the address of an instruction that can lower a license. Places that were hit or
//! sampled lately form the *pool*, from which trials draw. All others take turns in *sweeps*,
//! which only look for places that belong in the pool.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::trial::{Outcome, SLOTS};

const MILLISECOND: u64 = 1_000_000;
/// A place leaves a crowded pool after this much watched CPU time with no hit.
const LONGEST_SILENCE: u64 = 400 * MILLISECOND;
/// Sweeps run without a pause until each place has been watched for this long.
const FIRST_SWEEPS: u64 = 10 * MILLISECOND;
const TRIALS_REMEMBERED: usize = 1000;
const TRIALS_PER_ANCHORING: usize = 32;

#[derive(Default)]
struct Place {
    address: u64,
    is_in_pool: bool,
    /// The watched CPU time since its last hit.
    silence: u64,
    swept: u64,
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
#[derive(Clone, Default)]
pub struct Draw {
    pub places: Vec<usize>,
    /// The first so many are *anchors*, which every trial watches because they are hit most.
    pub anchors: usize,
    /// The others were drawn at random from so many.
    pub drawn_from: usize,
}

/// Forked processes have the same code at the same addresses, so they share what is learned.
#[derive(Default)]
pub(super) struct Choice {
    places: Vec<Place>,
    numbers: FxHashMap<u64, usize>,
    processes: FxHashMap<i32, Process>,
    /// The places of the latest trials, each with whether it was hit.
    history: VecDeque<Vec<(usize, bool)>>,
    sweeps: u64,
    pub random: fastrand::Rng,
}

impl Choice {
    pub fn add_all(&mut self, pid: i32, addresses: Vec<u64>, time: u64) {
        self.processes.entry(pid).or_default().searched = time;
        addresses.into_iter().for_each(|at| _ = self.add(pid, at));
    }

    pub fn knows(&self, pid: i32) -> bool {
        self.processes.get(&pid).is_some_and(|p| p.searched > 0)
    }

    pub fn fork(&mut self, pid: i32, parent: i32) {
        if !self.knows(pid)
            && let Some(process) = self.processes.get(&parent)
        {
            self.processes.insert(pid, process.clone());
        }
    }

    /// For an exec or an exit. That news comes late, so a new program may have been searched since.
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

    /// The timer caught the process in this block, so the pool needs one place in it.
    pub fn add_sampled(&mut self, pid: i32, block: Range<u64>, address: u64) {
        let known = (self.processes.get(&pid)).and_then(|p| p.places.range(block).next());
        let number = known.map(|(_, &number)| number);
        let number = number.unwrap_or_else(|| self.add(pid, address));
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
        places.extend(self.random.choose_multiple(pool, SLOTS - anchors));
        Draw {
            places,
            anchors,
            drawn_from,
        }
    }

    /// The places outside the pool that have waited longest. None if no sweep is due.
    pub fn for_sweep(&mut self, pid: i32, is_due: bool) -> Option<Draw> {
        let mut places = self.places_of(pid, false);
        if !is_due {
            places.retain(|&number| self.places[number].swept < FIRST_SWEEPS);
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
            place.swept += outcome.length;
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

/// Picks the place that is hit most, then the one that is hit most in the trials that the first
/// misses, and so on. Places that fire together thus get one anchor between them. It stops when no
/// place stands out, since random draws then tell more, and always leaves a slot for those.
fn anchors(history: &VecDeque<Vec<(usize, bool)>>, pool: &[usize]) -> Vec<usize> {
    let mut anchors: Vec<usize> = Vec::new();
    while anchors.len() < SLOTS - 1 {
        let mut counts: FxHashMap<usize, (f64, f64)> = FxHashMap::default();
        let misses_all = |row: &&Vec<_>| anchors.iter().all(|&at| row.contains(&(at, false)));
        for &(number, is_hit) in history.iter().filter(misses_all).flatten() {
            let (hits, turns) = counts.entry(number).or_default();
            (*hits, *turns) = (*hits + f64::from(u8::from(is_hit)), *turns + 1.0);
        }
        let counted = || (pool.iter()).filter_map(|number| Some((*number, *counts.get(number)?)));
        let mean = counted().map(|(_, (h, turns))| h / turns).sum::<f64>() / pool.len() as f64;
        // One standard error less, so that a few lucky hits make no anchor.
        let chances = counted().map(|(n, (hits, turns))| (n, (hits - hits.sqrt()) / turns));
        match chances.max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((number, chance)) if chance > (2.0 * mean).min(0.5) => anchors.push(number),
            _ => break,
        }
    }
    anchors
}
