//! Moves the breakpoints from address to address, on a thread of its own.
//!
//! A burst does harm only if it is frequent, so a short *sweep* finds it. Addresses that were hit
//! are then *counted* in windows of their own, as often as the cost of their hits allows.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::breakpoints::{
    Breakpoints, HITS_IN_A_BUFFER, SLOTS, WITH_STACK, layout, measure_hit_cost,
};
use super::traffic::Traffic;
use crate::address::RuntimeAddress;
use crate::live_code::{clock, now};
use crate::sample::Sample;

const MILLISECOND: u64 = 1_000_000;
/// Twice the longest recovery time, so that half of a window has a known past.
const SHORTEST_WINDOW: u64 = 6 * MILLISECOND;
const LONGEST_WINDOW: u64 = 40 * MILLISECOND;
const HITS_IN_A_WINDOW: f64 = 100.0;
/// Hits may take one part in so many of the workload's time, and moves as much of one CPU's.
const TIME_PER_COST: u64 = 100;
/// Some Intel cores run a seventh slower while any breakpoint is set, even if it is never hit. So
/// once every address has had its turn, they are off for so many times as long as they were on.
const REST_PER_WATCH: u64 = 7;

#[derive(Clone, Default)]
pub struct Target {
    pub address: u64,
    /// The nanoseconds for which it was watched in sweeps, and its hits in those.
    pub swept: (u64, u64),
    /// The nanoseconds of the sweeps that met no hit, and when the last of them ended.
    pub quiet: (u64, u64),
    /// Nanoseconds and hits in counting windows.
    counted: (u64, u64),
    is_mapped: bool,
    callers_asked_at: u64,
    counted_at: u64,
    /// It is counted at this address, which is hit just as often and slows no loop.
    stand_in: Option<u64>,
    stand_in_trials: u8,
}

#[derive(Default)]
pub struct Watched {
    pub targets: Vec<Target>,
    /// The start and end of each counting window, and its targets.
    pub windows: Vec<(u64, u64, Vec<usize>)>,
    /// A breakpoint slowed the workload while it counted, so the rates are too low.
    pub was_slowed: bool,
}

pub(crate) struct Hit {
    pub time: u64,
    pub target: usize,
    pub with_stack: bool,
    pub record: Vec<u8>,
}

/// Hits wait here until the collector has followed their processes' mappings that far.
#[derive(Clone, Default)]
pub struct Hits {
    waiting: Arc<Mutex<VecDeque<Hit>>>,
    /// None on a CPU where it does not matter.
    traffic: Option<Arc<Mutex<Traffic>>>,
}

impl Hits {
    pub(crate) fn next_until(&self, time: u64) -> Option<Hit> {
        let mut hits = lock(&self.waiting);
        (hits.front()?.time <= time).then(|| hits.pop_front())?
    }

    pub(crate) fn traffic(&self) -> Option<MutexGuard<'_, Traffic>> {
        self.traffic.as_deref().map(lock)
    }
}

#[derive(Default)]
struct Orders {
    addresses: Mutex<Option<Vec<u64>>>,
    stop: AtomicBool,
}

pub struct Watcher {
    pub hits: Hits,
    /// The nanoseconds that a hit takes from the workload.
    pub hit_cost: u64,
    orders: Arc<Orders>,
    thread: Mutex<Option<JoinHandle<Watched>>>,
}

impl Watcher {
    pub fn start(
        threads: &[i32],
        cpus: &[i32],
        stack_bytes: u32,
        slows_cache_lines: bool,
    ) -> io::Result<Self> {
        let hit_cost = measure_hit_cost()?;
        let breakpoints = Breakpoints::open(threads, cpus, stack_bytes)?;
        let orders = Arc::<Orders>::default();
        let hits = Hits {
            waiting: Arc::default(),
            traffic: slows_cache_lines.then(Arc::default),
        };
        let (watched, numbers) = Default::default();
        let rotation = Rotation {
            breakpoints,
            hits: hits.clone(),
            hit_cost,
            watched,
            numbers,
        };
        let its_orders = Arc::clone(&orders);
        let thread = thread::Builder::new().spawn(move || rotation.run(&its_orders))?;
        Ok(Watcher {
            hits,
            hit_cost,
            orders,
            thread: Mutex::new(Some(thread)),
        })
    }

    /// All that is worth watching from now on.
    pub fn watch(&self, addresses: Vec<u64>) {
        *lock(&self.orders.addresses) = Some(addresses);
    }

    pub fn stop(&self) -> Watched {
        self.orders.stop.store(true, Ordering::Relaxed);
        let thread = lock(&self.thread).take();
        thread
            .and_then(|thread| thread.join().ok())
            .unwrap_or_default()
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Target {
    /// Hits a nanosecond.
    fn rate(&self) -> f64 {
        (self.swept.1 + self.counted.1) as f64 / (self.swept.0 + self.counted.0).max(1) as f64
    }
}

struct Rotation {
    breakpoints: Breakpoints,
    hits: Hits,
    hit_cost: u64,
    watched: Watched,
    numbers: FxHashMap<u64, usize>,
}

impl Rotation {
    fn run(mut self, orders: &Orders) -> Watched {
        let (mut next_count, mut counts, mut sweep_length) = (0, 0_u64, SHORTEST_WINDOW);
        let mut rest_until = 0;
        while !orders.stop.load(Ordering::Relaxed) {
            if let Some(addresses) = lock(&orders.addresses).take() {
                self.take_addresses(addresses);
            }
            let is_new = |t: &Target| t.is_mapped && t.swept.0 == 0;
            if now() < rest_until && !self.watched.targets.iter().any(is_new) {
                self.arm([None; SLOTS]);
                let rest = rest_until.saturating_sub(now()).min(LONGEST_WINDOW);
                thread::sleep(Duration::from_nanos(rest));
                continue;
            }
            let (began, cpu_before) = (now(), clock(libc::CLOCK_THREAD_CPUTIME_ID));
            let found = self.ranked(|t| t.swept.1 > 0, |t| u64::MAX - t.rate().to_bits());
            if !found.is_empty() && now() >= next_count {
                // Exposure needs the most frequent together. The others take turns in between.
                counts += 1;
                found.iter().for_each(|&number| self.seek_stand_in(number));
                let mut chosen = found.clone();
                if counts % 2 == 0 && found.len() >= SLOTS {
                    chosen.drain(..SLOTS - 1);
                    chosen.sort_by_key(|&number| self.watched.targets[number].counted_at);
                }
                chosen.truncate(SLOTS - 1);
                let start = now();
                next_count = start + TIME_PER_COST * self.count(chosen, &found);
            }
            let unseen = self.ranked(|t| t.swept.1 == 0, |t| t.swept.0 / SHORTEST_WINDOW);
            self.sweep(&unseen[..unseen.len().min(SLOTS)], sweep_length);
            let cost = clock(libc::CLOCK_THREAD_CPUTIME_ID) - cpu_before;
            // The rest pays for the moves too. Longer sweeps would mean rests that hide a whole phase.
            let turns = if self.watched.targets.iter().any(is_new) {
                1
            } else {
                1 + REST_PER_WATCH
            };
            let affordable = (3 * sweep_length + cost * TIME_PER_COST / turns) / 4;
            sweep_length = affordable.clamp(SHORTEST_WINDOW, 5 * LONGEST_WINDOW);
            rest_until = now() + REST_PER_WATCH * (now() - began);
        }
        if let Some(traffic) = self.hits.traffic() {
            let slows =
                |t: &Target| t.counted.1 > 1 && traffic.is_busy(t.stand_in.unwrap_or(t.address));
            self.watched.was_slowed |= self.watched.targets.iter().any(slows);
        }
        self.watched
    }

    /// For a target in a busy cache line, tries whether its function's return is hit as often.
    fn seek_stand_in(&mut self, number: usize) {
        let target = &mut self.watched.targets[number];
        let busy = self.hits.traffic().filter(|t| t.is_busy(target.address));
        let offered = busy.and_then(|traffic| traffic.quiet_return(number));
        if target.stand_in.is_some() {
            // Another caller has turned up, whose calls the stand-in missed.
            if offered.is_none() {
                (target.stand_in, self.watched.was_slowed) = (None, true);
            }
            return;
        }
        let is_free = |at: &u64| target.stand_in_trials < 2 && !self.numbers.contains_key(at);
        let Some(offered) = offered.filter(is_free) else {
            return;
        };
        target.stand_in_trials += 1;
        let (both, mut hits) = ([target.address, offered], [0_u64; 2]);
        let length = (HITS_IN_A_WINDOW / 4.0 / target.rate()) as u64;
        self.arm([None; SLOTS]);
        self.collect(0);
        for (index, address) in both.into_iter().enumerate() {
            self.breakpoints
                .set(WITH_STACK + 1 + index, Some(RuntimeAddress(address)));
        }
        thread::sleep(Duration::from_nanos(
            length.clamp(SHORTEST_WINDOW, 4 * LONGEST_WINDOW),
        ));
        self.arm([None; SLOTS]);
        self.breakpoints.drain(|record, with_stack| {
            let ip = Sample::parse(&record, &layout(with_stack)).map(|sample| sample.ip.0);
            (0..2).for_each(|index| hits[index] += u64::from(ip == Some(both[index])));
        });
        if hits[0] >= 4 && hits[0].abs_diff(hits[1]) <= 1 + hits[0] / 20 {
            let target = &mut self.watched.targets[number];
            (target.stand_in, target.counted) = (Some(offered), (0, 0));
            self.numbers.insert(offered, number);
            (self.watched.windows).retain(|(.., counted)| !counted.contains(&number));
        }
    }

    fn take_addresses(&mut self, addresses: Vec<u64>) {
        let targets = &mut self.watched.targets;
        targets
            .iter_mut()
            .for_each(|target| target.is_mapped = false);
        for address in addresses {
            let number = *self.numbers.entry(address).or_insert_with(|| {
                targets.push(Target {
                    address,
                    ..Target::default()
                });
                targets.len() - 1
            });
            targets[number].is_mapped = true;
        }
    }

    fn ranked(&self, wanted: impl Fn(&Target) -> bool, key: impl Fn(&Target) -> u64) -> Vec<usize> {
        let targets = &self.watched.targets;
        let mut numbers: Vec<_> = (0..targets.len())
            .filter(|&n| targets[n].is_mapped && wanted(&targets[n]))
            .collect();
        numbers.sort_by_key(|&number| key(&targets[number]));
        numbers
    }

    fn arm(&mut self, slots: [Option<usize>; SLOTS]) -> u64 {
        for (slot, number) in slots.into_iter().enumerate() {
            let target = number.map(|number| &self.watched.targets[number]);
            let address = target.map(|t| {
                t.stand_in
                    .filter(|_| slot != WITH_STACK)
                    .unwrap_or(t.address)
            });
            self.breakpoints.set(slot, address.map(RuntimeAddress));
        }
        now()
    }

    /// Ends at the first few hits, because a hot address would slow the workload many times over.
    fn sweep(&mut self, numbers: &[usize], length: u64) {
        let start = self.arm(std::array::from_fn(|slot| numbers.get(slot).copied()));
        self.breakpoints.wait(Duration::from_nanos(length), true);
        let end = now();
        let (hits, _) = self.collect(start);
        for &number in numbers {
            let Target { swept, quiet, .. } = &mut self.watched.targets[number];
            swept.0 += end - start;
            swept.1 += hits.iter().filter(|&&(target, _)| target == number).count() as u64;
            if swept.1 == 0 {
                *quiet = (swept.0, end);
            }
        }
    }

    /// Meanwhile the slot with stacks learns the callers of one. Returns the cost for each CPU.
    fn count(&mut self, numbers: Vec<usize>, found: &[usize]) -> u64 {
        let targets = &mut self.watched.targets;
        let rate: f64 = numbers.iter().map(|&number| targets[number].rate()).sum();
        let length = ((HITS_IN_A_WINDOW / rate) as u64).clamp(SHORTEST_WINDOW, LONGEST_WINDOW);
        let asked = found
            .iter()
            .copied()
            .min_by_key(|&n| targets[n].callers_asked_at);
        if let Some(number) = asked {
            targets[number].callers_asked_at = now();
        }
        let asking_slows = asked.is_some_and(|number| targets[number].stand_in.is_some());
        let armed = self.arm(std::array::from_fn(|slot| match slot {
            WITH_STACK => asked,
            _ => numbers.get(slot - 1).copied(),
        }));
        self.breakpoints.wait(Duration::from_nanos(length), false);
        self.breakpoints.set(WITH_STACK, None);
        let start = if asking_slows { now() } else { armed };
        thread::sleep(Duration::from_nanos((start + length).saturating_sub(now())));
        let mut end = now();
        self.arm([None; SLOTS]);
        // Clears the wake-up, which would end the next sweep at once.
        self.breakpoints.wait(Duration::ZERO, true);
        let (hits, cpus) = self.collect(start);
        // If this thread woke late, a buffer has filled up, and the rest of the time only seems quiet.
        if hits.len() >= HITS_IN_A_BUFFER {
            end = lock(&self.hits.waiting)
                .back()
                .map_or(end, |hit| hit.time.clamp(start + 1, end));
        }
        for &number in &numbers {
            let target = &mut self.watched.targets[number];
            target.counted.0 += end - start;
            target.counted.1 += hits.iter().filter(|&&hit| hit == (number, false)).count() as u64;
            target.counted_at = end;
        }
        self.watched.windows.push((start, end, numbers));
        hits.len() as u64 * self.hit_cost / cpus.max(1)
    }

    /// Passes all hits on. Returns those since `start`, and on how many CPUs they were.
    fn collect(&mut self, start: u64) -> (Vec<(usize, bool)>, u64) {
        let (mut hits, mut cpus) = (Vec::new(), FxHashSet::default());
        self.breakpoints.drain(|mut record, with_stack| {
            if let Some(Sample { ip, time, cpu, .. }) = Sample::parse(&record, &layout(with_stack))
                && let Some(&target) = self.numbers.get(&ip.0)
            {
                cpus.insert(cpu);
                // A stand-in's hit passes for the target's own.
                record[..8].copy_from_slice(&self.watched.targets[target].address.to_le_bytes());
                hits.push(Hit {
                    time,
                    target,
                    with_stack,
                    record,
                });
            }
        });
        hits.sort_by_key(|hit| hit.time);
        let recent = hits.iter().filter(|hit| hit.time >= start);
        let recent = recent.map(|hit| (hit.target, hit.with_stack)).collect();
        lock(&self.hits.waiting).extend(hits);
        (recent, cpus.len() as u64)
    }
}
