//! Starts and ends the trials.
//!
//! Each ring of a thread's alarm starts a trial in that thread. So the trials are spread evenly over
//! CPU time, and their number does not grow with the number of threads or CPUs. A *sweep* may
//! follow: a longer trial that counts for nothing, and looks for bursts in places that had none.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::mpsc::Receiver;

use rustc_hash::FxHashMap;

use super::MILLISECOND;
use super::alarms::{Alarm, Listener};
use super::choice::{Choice, Draw};
use super::pace::Pace;
use super::trial::{LONG_SLEEP, Outcome, RunningTrial, SLOTS, has_debugger};
use super::watcher::{Link, News};
use crate::live_code::now;

/// Three trials in four last just over the usual recovery time, and the fourth over the longest.
/// Some Intel cores run a seventh slower while any breakpoint is set, so shorter is better.
const LENGTHS: [u64; 4] = [800_000, 800_000, 800_000, 2_100_000];
const SWEEP_LENGTH: u64 = 4 * MILLISECOND;
const TIME_BETWEEN_SWEEPS: u64 = 40 * MILLISECOND;
/// For this long after a sweep has had a hit, a sweep follows every trial.
const SWEEP_HARDER_FOR: u64 = 300 * MILLISECOND;
/// Threads can sleep through their trials, and each trial holds locked memory.
const MOST_AT_ONCE: usize = 128;
const LONGEST_PAUSE: u64 = 20 * MILLISECOND;

#[derive(Default)]
pub struct Trial {
    pub time: u64,
    /// The CPU time that it stands for. It is 0 for a sweep, for the extra trial that a sleeping
    /// thread gets, and for a trial that began too late to count.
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

impl Watched {
    fn miss(&mut self, cause: i32, cpu_time: u64) {
        *self.missed.entry(cause).or_default() += cpu_time;
    }
}

/// A thread of the workload.
struct Followed {
    pid: i32,
    /// Or the error number that prevented one.
    alarm: Result<Alarm, i32>,
    since: u64,
    /// The weight of its trials that began too late. Its later trials take that weight on.
    owed: u64,
}

/// A trial that is under way.
struct Open {
    trial: Trial,
    running: RunningTrial,
    next_look: u64,
    /// The thread was off its CPU at the start, but had left it only after its alarm rang.
    has_just_stopped: bool,
}

pub(super) struct Schedule {
    link: Link,
    stack_bytes: u32,
    hit_time: u64,
    pace: Pace,
    choice: Choice,
    watched: Watched,
    threads: FxHashMap<i32, Followed>,
    thread_of_alarm: FxHashMap<RawFd, i32>,
    /// By thread. A thread has breakpoints for only one trial at a time.
    open: FxHashMap<i32, Open>,
    last_sweep: u64,
    last_hit_in_sweep: u64,
}

impl Schedule {
    pub fn new(link: Link, stack_bytes: u32, hit_time: u64) -> Self {
        Schedule {
            link,
            stack_bytes,
            hit_time,
            pace: Pace::default(),
            choice: Choice::default(),
            watched: Watched::default(),
            threads: FxHashMap::default(),
            thread_of_alarm: FxHashMap::default(),
            open: FxHashMap::default(),
            last_sweep: 0,
            last_hit_in_sweep: 0,
        }
    }

    pub fn run(mut self, inbox: &Receiver<News>) -> io::Result<Watched> {
        let mut listener = Listener::new()?;
        while inbox.try_iter().all(|news| self.take(news)) {
            let looks = self.open.values().map(|open| open.next_look);
            let pause = looks.map(|next| next.saturating_sub(now()));
            for (alarm, rings) in listener.wait(pause.fold(LONGEST_PAUSE, u64::min)) {
                if let Some(&thread) = self.thread_of_alarm.get(&alarm) {
                    self.start_trial(thread, rings, &listener);
                }
            }
            let due = self.open.iter().filter(|(_, open)| open.next_look <= now());
            for thread in Vec::from_iter(due.map(|(&thread, _)| thread)) {
                self.look_at(thread);
            }
        }
        for thread in Vec::from_iter(self.threads.keys().copied()) {
            self.stop_following(thread);
        }
        self.watched.places = self.choice.all_places();
        Ok(self.watched)
    }

    /// Returns whether to go on.
    fn take(&mut self, news: News) -> bool {
        match news {
            News::Places { pid, addresses } => self.choice.add_searched(pid, addresses, now()),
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
                match *self.follow(pid, thread) {
                    Followed { alarm: Err(e), .. } => self.watched.miss(e, weight),
                    Followed { since, .. } if time < since => {
                        self.watched.miss(libc::ESRCH, weight)
                    }
                    _ => {}
                }
                if let Some(block) = block {
                    self.choice.add_sampled(pid, block);
                }
            }
            News::Stop => return false,
        }
        true
    }

    fn follow(&mut self, pid: i32, thread: i32) -> &Followed {
        self.threads.entry(thread).or_insert_with(|| {
            let alarm = Alarm::new(thread, self.pace.period).map_err(error_number);
            if let Ok(alarm) = &alarm {
                self.thread_of_alarm.insert(alarm.event.as_raw_fd(), thread);
            }
            Followed {
                pid,
                alarm,
                since: now(),
                owed: 0,
            }
        })
    }

    /// Returns the thread's process.
    fn stop_following(&mut self, thread: i32) -> Option<i32> {
        self.finish(thread);
        let Followed { pid, owed, .. } = self.threads.remove(&thread)?;
        self.watched.miss(libc::EAGAIN, owed);
        Some(pid)
    }

    /// The thread's alarm has rung so many times since we last heard it.
    fn start_trial(&mut self, thread: i32, rings: u64, listener: &Listener) -> Option<()> {
        self.finish(thread);
        let followed = self.threads.get_mut(&thread)?;
        let cpu_time = followed.alarm.as_mut().ok()?.rang(rings, self.pace.period);
        self.pace.note_ring(cpu_time);
        let draw = self.choice.for_trial(followed.pid, cpu_time);
        // One heavy trial would widen the range, so spread the owed weight over several.
        let weight = cpu_time + followed.owed / 4;
        followed.owed -= followed.owed / 4;
        match self.start(thread, draw, weight, None) {
            Err(cause) => self.watched.miss(cause, weight),
            Ok(()) if !self.open.contains_key(&thread) => self.sweep(thread),
            Ok(()) => {}
        }
        let open = self.open.get_mut(&thread)?;
        let is_on_time = listener.is_on_time();
        // If we took the thread's CPU, move away, or our work would delay it at each trial.
        let is_stopped = open.running.asleep_at_start.is_some() || listener.leave(open.running.cpu);
        open.has_just_stopped = is_stopped && is_on_time;
        Some(())
    }

    /// Starts a sweep in the thread, if one is due.
    fn sweep(&mut self, thread: i32) {
        let is_due = now() < self.last_hit_in_sweep + SWEEP_HARDER_FOR
            || now() > self.last_sweep + TIME_BETWEEN_SWEEPS;
        if let Some(draw) = self.choice.for_sweep(self.threads[&thread].pid, is_due) {
            self.last_sweep = now();
            _ = self.start(thread, draw, 0, None);
        }
    }

    /// With neither a weight nor a sleep, it starts a sweep. Fails with an error number.
    fn start(
        &mut self,
        thread: i32,
        draw: Draw,
        weight: u64,
        asleep_since: Option<u64>,
    ) -> Result<(), i32> {
        if has_debugger(thread) {
            return Err(libc::EBUSY);
        }
        if draw.places.is_empty() && !self.choice.was_searched(self.threads[&thread].pid) {
            return Err(libc::ESRCH);
        }
        let is_sweep = weight == 0 && asleep_since.is_none();
        let planned = match is_sweep {
            true => SWEEP_LENGTH,
            false => LENGTHS[fastrand::usize(..LENGTHS.len())],
        };
        let addresses = self.choice.addresses(&draw);
        let mut trial = Trial {
            time: now(),
            weight,
            is_sweep,
            planned,
            draw,
            ..Trial::default()
        };
        // A trial with no place to watch cannot be hit, so it need not run.
        if addresses.is_empty() {
            trial.outcome.length = planned;
            self.pace.note_trial(false, false, true);
            self.watched.trials.push(trial);
            return Ok(());
        }
        if self.open.len() >= MOST_AT_ONCE {
            let oldest = self.open.iter().min_by_key(|(_, open)| open.trial.time);
            self.finish(oldest.map_or(0, |(&thread, _)| thread));
        }
        let running = RunningTrial::start(thread, addresses, self.stack_bytes, asleep_since);
        let open = Open {
            trial,
            running: running.map_err(error_number)?,
            next_look: now() + planned,
            has_just_stopped: false,
        };
        self.open.insert(thread, open);
        Ok(())
    }

    /// Ends the thread's trial if it has lasted long enough, and starts what follows it.
    fn look_at(&mut self, thread: i32) -> Option<()> {
        let open = self.open.get_mut(&thread)?;
        let (is_sweep, planned) = (open.trial.is_sweep, open.trial.planned);
        let (outcome, asleep_since) = open.running.look(!is_sweep);
        if outcome.length < planned && !outcome.fell_asleep && !has_debugger(thread) {
            let pause = match asleep_since.map(|since| now().saturating_sub(since)) {
                Some(slept) if slept < LONG_SLEEP => LONG_SLEEP - slept,
                Some(_) => LONGEST_PAUSE,
                None => (planned - outcome.length).max(planned / 4),
            };
            open.next_look = now() + pause;
            return None;
        }
        let was_cut_short = outcome.fell_asleep && open.trial.weight > 0;
        self.save(thread, outcome);
        // A thread wakes from a long sleep on a core that has recovered, and is not exposed until
        // its first burst. An extra trial, set while it sleeps, measures how long that takes.
        if was_cut_short && asleep_since.is_some() {
            let draw = self.choice.for_trial(self.threads[&thread].pid, 0);
            _ = self.start(thread, draw, 0, asleep_since);
        } else if !is_sweep {
            self.sweep(thread);
        }
        Some(())
    }

    /// Ends the thread's trial now, if it has one.
    fn finish(&mut self, thread: i32) {
        if let Some(open) = self.open.get(&thread) {
            self.save(thread, open.running.look(!open.trial.is_sweep).0);
        }
    }

    fn save(&mut self, thread: i32, mut outcome: Outcome) -> Option<()> {
        let open = self.open.remove(&thread)?;
        let mut trial = open.trial;
        for (slot, time, sample) in open.running.hits() {
            let number = self.watched.trials.len() * SLOTS + slot;
            self.link.add_hit(time, number as u64, sample);
        }
        outcome.leave_out_hits(self.hit_time);
        self.choice.learn(&trial.draw, &outcome, trial.is_sweep);
        let hits_in = |slots: usize| outcome.hits.iter().take(slots).flatten();
        if trial.is_sweep && hits_in(SLOTS).next().is_some() {
            self.last_hit_in_sweep = now();
        } else if trial.weight > 0 {
            // On a busy machine, the thread may run on while we wait for a CPU, until it sleeps or
            // is preempted. Those points, such as system calls, are not random, so a trial that
            // began there does not count. The exception is a thread that only runs for a moment
            // between sleeps: all of its time is near such a point.
            let is_brief =
                outcome.began_asleep && outcome.fell_asleep && outcome.length < LONG_SLEEP;
            let is_on_time = outcome.began_running || open.has_just_stopped || is_brief;
            let is_hit = |slots| hits_in(slots).any(|&time| time < LENGTHS[0]);
            let anchors = trial.draw.anchors;
            let is_partial = anchors + trial.draw.drawn_from > SLOTS && !is_hit(anchors);
            self.pace.note_trial(is_hit(SLOTS), is_partial, is_on_time);
            if !is_on_time && let Some(followed) = self.threads.get_mut(&thread) {
                followed.owed += std::mem::take(&mut trial.weight);
            }
        }
        self.watched.trials.push(Trial { outcome, ..trial });
        Some(())
    }
}

fn error_number(error: io::Error) -> i32 {
    error.raw_os_error().unwrap_or(0)
}
