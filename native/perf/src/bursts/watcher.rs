//! Starts and ends the trials, on a thread of its own.
//!
//! Each thread of the workload gets an alarm that rings after every few milliseconds of its CPU
//! time, and each ring starts a trial. So the trials are spread evenly over CPU time, and their
//! number does not grow with the number of threads or CPUs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use rustc_hash::FxHashMap;

use super::choice::{Choice, Draw};
use super::events;
use super::pace::Pace;
use super::rings::Rings;
use super::sites::SampledBlock;
use super::trial::{LONG_SLEEP, Outcome, RunningTrial, SLOTS, has_debugger, time_of_a_hit};
use crate::live_code::now;
use crate::sample::Words;

const MILLISECOND: u64 = 1_000_000;
const RINGS_PER_PERIOD: u32 = 3;
/// Trials last as long as the usual recovery time needs, and one in four as the longest does.
/// Some Intel cores run a seventh slower while any breakpoint is set, so shorter is better.
const LENGTHS: [u64; 4] = [800_000, 800_000, 800_000, 2_100_000];
const SWEEP_LENGTH: u64 = 4 * MILLISECOND;
const TIME_BETWEEN_SWEEPS: u64 = 40 * MILLISECOND;
/// Sweeps run without a pause for this long after one has found something.
const SWEEP_HARDER_FOR: u64 = 300 * MILLISECOND;
/// Threads can sleep through their trials, and each trial holds locked memory.
const MOST_AT_ONCE: usize = 128;
const LONGEST_PAUSE: u64 = 20 * MILLISECOND;

#[derive(Clone, Default)]
pub struct Trial {
    pub time: u64,
    /// The CPU time that it stands for. 0 for a sweep, an extra trial of a sleeping thread, and
    /// one that began too late to count.
    pub weight: u64,
    pub is_sweep: bool,
    /// The CPU time for which it was meant to last.
    pub planned: u64,
    pub draw: Draw,
    pub outcome: Outcome,
}

#[derive(Default)]
pub struct Watched {
    pub trials: Vec<Trial>,
    /// The address of each place, and the CPU time of the processes that were known to have it.
    pub places: Vec<(u64, u64)>,
    /// The CPU time that no trial stands for, by the error number that prevented one. That is EBUSY
    /// under a debugger, ESRCH before we knew of a thread, and EAGAIN if trials began too late.
    pub missed: BTreeMap<i32, u64>,
}

/// What the watcher learns of the workload, from /proc and from perf's records.
pub enum News {
    /// Addresses in the process that are worth a sweep.
    Places {
        pid: i32,
        addresses: Vec<u64>,
    },
    Thread {
        pid: i32,
        thread: i32,
        parent: i32,
    },
    Exec {
        pid: i32,
        time: u64,
    },
    Exit {
        thread: i32,
    },
    /// A timer sample, with its block if that can lower a license.
    Sample {
        pid: i32,
        thread: i32,
        time: u64,
        weight: u64,
        block: Option<SampledBlock>,
    },
    Stop,
}

/// The samples of hits, by time and number: four times their trial's index, plus their slot.
type Hits = Arc<Mutex<BTreeMap<(u64, u64), Vec<u8>>>>;

#[derive(Clone)]
pub struct Link {
    news: Sender<News>,
    hits: Hits,
}

impl Link {
    pub fn tell(&self, news: News) {
        drop(self.news.send(news));
    }

    /// A hit's number and sample. It waits until the reader knows what was mapped at its time.
    pub(crate) fn next_hit_until(&self, time: u64) -> Option<(u64, Vec<u8>)> {
        let mut hits = lock(&self.hits);
        let first = hits.first_entry().filter(|hit| hit.key().0 <= time)?;
        Some((first.key().1, first.remove()))
    }
}

pub struct Watcher {
    pub link: Link,
    thread: Mutex<Option<JoinHandle<io::Result<Watched>>>>,
}

impl Watcher {
    /// Fails if this machine gives no breakpoints.
    pub fn start(stack_bytes: u32) -> io::Result<Self> {
        let hit_time = time_of_a_hit()?;
        let (news, inbox) = channel();
        let link = Link {
            news,
            hits: Arc::default(),
        };
        let schedule = Schedule {
            hits: Arc::clone(&link.hits),
            stack_bytes,
            hit_time,
            ..Schedule::default()
        };
        let thread = thread::Builder::new().spawn(move || schedule.run(&inbox))?;
        let thread = Mutex::new(Some(thread));
        Ok(Watcher { link, thread })
    }

    pub fn stop(&self) -> io::Result<Watched> {
        self.link.tell(News::Stop);
        match lock(&self.thread).take().map(JoinHandle::join) {
            Some(result) => result.unwrap_or_else(|_| Err(io::Error::other("the watcher failed"))),
            None => Ok(Watched::default()),
        }
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// At random, so that a thread that runs for less than a period still has its fair chance.
fn time_to_first_ring(period: u64, random: &mut fastrand::Rng) -> u64 {
    random.u64(period / 100..period)
}

/// A thread of the workload.
struct Followed {
    pid: i32,
    alarm: io::Result<File>,
    since: u64,
    period: u64,
    /// False while the alarm is set for its first ring, and not yet to the period.
    has_rung: bool,
    /// The weight of trials that did not count, which passes to later ones.
    owed: u64,
}

/// A trial that is under way.
struct Open {
    trial: Trial,
    running: RunningTrial,
    next_look: u64,
    /// It began at its ring, in a thread that had just fallen asleep or given way to ours.
    is_prompt: bool,
}

#[derive(Default)]
struct Schedule {
    hits: Hits,
    stack_bytes: u32,
    hit_time: u64,
    pace: Pace,
    choice: Choice,
    watched: Watched,
    threads: FxHashMap<i32, Followed>,
    thread_of_alarm: FxHashMap<RawFd, i32>,
    /// By thread, which has room for one at a time.
    open: FxHashMap<i32, Open>,
    last_sweep: u64,
    /// When a sweep last had a hit.
    last_find: u64,
}

impl Schedule {
    fn run(mut self, inbox: &Receiver<News>) -> io::Result<Watched> {
        let mut rings = Rings::new()?;
        loop {
            for news in inbox.try_iter() {
                if let News::Stop = news {
                    let threads: Vec<_> = self.threads.keys().copied().collect();
                    (threads.into_iter()).for_each(|thread| _ = self.stop_following(thread));
                    self.watched.places = self.choice.all_places();
                    return Ok(self.watched);
                }
                self.take(news);
            }
            let looks = self.open.values().map(|open| open.next_look);
            let pause = looks.min().map(|next| next.saturating_sub(now()));
            for (alarm, count) in rings.wait(pause.unwrap_or(u64::MAX).min(LONGEST_PAUSE)) {
                if let Some(&thread) = self.thread_of_alarm.get(&alarm) {
                    self.ring(thread, count);
                    if let Some(open) = self.open.get_mut(&thread) {
                        let (is_fresh, running) = (rings.are_fresh(), &open.running);
                        let is_asleep = running.asleep_at_start.is_some();
                        // On the thread's CPU, our work would delay it at each trial.
                        open.is_prompt = (is_asleep || rings.leave(running.cpu)) && is_fresh;
                    }
                }
            }
            let due = self.open.iter().filter(|(_, open)| open.next_look <= now());
            for thread in due.map(|(&thread, _)| thread).collect::<Vec<_>>() {
                self.look_at(thread);
            }
        }
    }

    fn follow(&mut self, pid: i32, thread: i32) -> &Followed {
        self.threads.entry(thread).or_insert_with(|| {
            let first = time_to_first_ring(self.pace.period, &mut self.choice.random);
            let alarm = events::alarm(thread, first, Rings::signal());
            (self.thread_of_alarm).extend(alarm.iter().map(|alarm| (alarm.as_raw_fd(), thread)));
            Followed {
                pid,
                alarm,
                since: now(),
                period: self.pace.period,
                has_rung: false,
                owed: 0,
            }
        })
    }

    /// Returns the thread's process.
    fn stop_following(&mut self, thread: i32) -> Option<i32> {
        self.finish(thread);
        let Followed { pid, owed, .. } = self.threads.remove(&thread)?;
        *self.watched.missed.entry(libc::EAGAIN).or_default() += owed;
        Some(pid)
    }

    fn take(&mut self, news: News) {
        match news {
            News::Places { pid, addresses } => self.choice.add_all(pid, addresses, now()),
            News::Thread {
                pid,
                thread,
                parent,
            } => {
                self.choice.fork(pid, parent);
                self.follow(pid, thread);
            }
            News::Exec { pid, time } => self.choice.forget(pid, time),
            News::Exit { thread } => {
                if let Some(pid) = self.stop_following(thread)
                    && self.threads.values().all(|other| other.pid != pid)
                {
                    self.choice.forget(pid, u64::MAX);
                }
            }
            News::Sample {
                pid,
                thread,
                time,
                weight,
                block,
            } => {
                let cause = match self.follow(pid, thread) {
                    Followed { alarm: Err(e), .. } => e.raw_os_error(),
                    Followed { since, .. } => (time < *since).then_some(libc::ESRCH),
                };
                if let Some(cause) = cause {
                    *self.watched.missed.entry(cause).or_default() += weight;
                }
                if let Some(SampledBlock { extent, site }) = block {
                    self.choice.add_sampled(pid, extent, site);
                }
            }
            News::Stop => {}
        }
    }

    /// The alarm rang `count` times since we last heard it.
    fn ring(&mut self, thread: i32, count: u64) {
        self.finish(thread);
        let Some(followed) = self.threads.get_mut(&thread) else {
            return;
        };
        let weight = followed.period * if followed.has_rung { count } else { 1 };
        if let Ok(alarm) = &followed.alarm {
            let (wanted, random) = (self.pace.period, &mut self.choice.random);
            if wanted > 2 * followed.period {
                drop(events::set_period(
                    alarm,
                    time_to_first_ring(wanted, random),
                ));
                (followed.period, followed.has_rung) = (wanted, false);
            } else if !followed.has_rung || random.u32(..RINGS_PER_PERIOD) == 0 {
                // A fixed period could keep step with the workload. But setting one interrupts the
                // thread, so each lasts for a few rings.
                followed.period = random.u64(wanted * 3 / 4..wanted * 5 / 4);
                followed.has_rung = true;
                drop(events::set_period(alarm, followed.period));
            }
        }
        self.pace.note_ring(weight);
        let draw = self.choice.for_trial(followed.pid, weight);
        // Even weights give a narrower range, so what is owed is paid in parts.
        let part = followed.owed / 4;
        followed.owed -= part;
        let weight = weight + part;
        let is_empty = draw.places.is_empty();
        if let Err(error) = self.start(thread, draw, weight, None) {
            let cause = error.raw_os_error().unwrap_or(0);
            *self.watched.missed.entry(cause).or_default() += weight;
        } else if is_empty {
            self.sweep(thread);
        }
    }

    /// Starts a sweep in the thread, if one is due.
    fn sweep(&mut self, thread: i32) {
        let is_due = now() < self.last_find + SWEEP_HARDER_FOR
            || now() > self.last_sweep + TIME_BETWEEN_SWEEPS;
        if let Some(draw) = self.choice.for_sweep(self.threads[&thread].pid, is_due) {
            self.last_sweep = now();
            drop(self.start(thread, draw, 0, None));
        }
    }

    /// With neither a weight nor a sleep, the trial is a sweep.
    fn start(
        &mut self,
        thread: i32,
        draw: Draw,
        weight: u64,
        asleep_since: Option<u64>,
    ) -> io::Result<()> {
        if has_debugger(thread) {
            return Err(io::Error::from_raw_os_error(libc::EBUSY));
        }
        if draw.places.is_empty() && !self.choice.knows(self.threads[&thread].pid) {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        let is_sweep = weight == 0 && asleep_since.is_none();
        let length = match is_sweep {
            true => SWEEP_LENGTH,
            false => LENGTHS[self.choice.random.usize(..LENGTHS.len())],
        };
        let addresses = self.choice.addresses(&draw);
        let mut trial = Trial {
            time: now(),
            weight,
            is_sweep,
            planned: length,
            draw,
            ..Trial::default()
        };
        // With no place to watch, the outcome is known.
        if addresses.is_empty() {
            trial.outcome.length = length;
            self.pace.note_trial(false, false, true);
            self.watched.trials.push(trial);
            return Ok(());
        }
        if self.open.len() >= MOST_AT_ONCE {
            let oldest = self.open.iter().min_by_key(|(_, open)| open.trial.time);
            self.finish(oldest.map_or(0, |(&thread, _)| thread));
        }
        let running = RunningTrial::start(thread, addresses, self.stack_bytes, asleep_since)?;
        let open = Open {
            next_look: now() + length,
            is_prompt: false,
            trial,
            running,
        };
        self.open.insert(thread, open);
        Ok(())
    }

    /// Ends the thread's trial if it has lasted long enough, and starts what follows it.
    fn look_at(&mut self, thread: i32) {
        let Some(open) = self.open.get_mut(&thread) else {
            return;
        };
        let (outcome, asleep_since) = open.running.look(!open.trial.is_sweep);
        let is_done = outcome.length >= open.trial.planned || outcome.fell_asleep;
        if !is_done && !has_debugger(thread) {
            let asleep_for = asleep_since.map(|since| now().saturating_sub(since));
            let pause = match asleep_for {
                Some(time) if time < LONG_SLEEP => LONG_SLEEP - time,
                Some(_) => LONGEST_PAUSE,
                None => (open.trial.planned - outcome.length).max(open.trial.planned / 4),
            };
            open.next_look = now() + pause;
            return;
        }
        let Trial {
            weight, is_sweep, ..
        } = open.trial;
        let fell_asleep = outcome.fell_asleep && weight > 0;
        self.save(thread, outcome);
        // Nothing is exposed just after a long sleep, so that time needs trials of its own.
        if fell_asleep && asleep_since.is_some() {
            let draw = self.choice.for_trial(self.threads[&thread].pid, 0);
            drop(self.start(thread, draw, 0, asleep_since));
        } else if !is_sweep {
            self.sweep(thread);
        }
    }

    fn finish(&mut self, thread: i32) {
        if let Some(open) = self.open.get(&thread) {
            self.save(thread, open.running.look(!open.trial.is_sweep).0);
        }
    }

    fn save(&mut self, thread: i32, mut outcome: Outcome) {
        let Some(Open {
            mut trial,
            running,
            is_prompt,
            ..
        }) = self.open.remove(&thread)
        else {
            return;
        };
        outcome.leave_out_hits(self.hit_time);
        let first = (self.watched.trials.len() * SLOTS) as u64;
        lock(&self.hits).extend(running.hits().map(|(slot, sample)| {
            // A sample begins with its address, its thread and its time.
            let time = Words(sample).nth(2).unwrap_or(0);
            ((time, first + slot as u64), sample.to_vec())
        }));
        self.choice.learn(&trial.draw, &outcome, trial.is_sweep);
        let hits_in = |count: usize| outcome.hits.iter().take(count).flatten();
        if trial.is_sweep && hits_in(SLOTS).next().is_some() {
            self.last_find = now();
        } else if trial.weight > 0 {
            let Draw {
                anchors,
                drawn_from,
                ..
            } = trial.draw;
            let is_hit = |count| hits_in(count).any(|&time| time < LENGTHS[0]);
            // On a busy machine the thread may have lost its CPU while we waited for ours. That
            // happens at some points more than others, such as system calls, and would bias trials.
            // A thread that only ever runs for a moment is always near a sleep, so no bias is there.
            let is_brief =
                outcome.began_asleep && outcome.fell_asleep && outcome.length < LONG_SLEEP;
            let is_useful = outcome.began_running || is_prompt || is_brief;
            let is_partial = anchors + drawn_from > SLOTS && !is_hit(anchors);
            self.pace.note_trial(is_hit(SLOTS), is_partial, is_useful);
            if !is_useful && let Some(followed) = self.threads.get_mut(&thread) {
                followed.owed += std::mem::take(&mut trial.weight);
            }
        }
        self.watched.trials.push(Trial { outcome, ..trial });
    }
}
