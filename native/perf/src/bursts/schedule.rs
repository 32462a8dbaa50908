//! Starts and ends the trials.
//!
//! Each ring of a thread's alarm starts a trial in that thread, and a sweep may follow it. So the
//! trials are spread evenly over CPU time, and more threads or CPUs do not make more trials.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::MILLISECOND;
use super::alarms::{Alarm, Listener};
use super::choice::Choice;
use super::pace::Pace;
use super::trial::{LONG_SLEEP, RunningTrial, SLOTS, Trial, has_debugger, time_of_a_hit};
use crate::code::now;

/// Three trials in four last just over a core's usual recovery time, and one over the longest.
/// Some Intel cores run a seventh slower while any breakpoint is set, so shorter is better.
const LENGTHS: [u64; 4] = [800_000, 800_000, 800_000, 2_100_000];
const SWEEP_LENGTH: u64 = 4 * MILLISECOND;
const TIME_BETWEEN_SWEEPS: u64 = 40 * MILLISECOND;
/// For this long after a sweep has had a hit, a sweep follows every trial.
const SWEEP_HARDER_FOR: u64 = 300 * MILLISECOND;
/// Threads can sleep through their trials, and each trial holds locked memory.
const MOST_AT_ONCE: usize = 128;
const LONGEST_PAUSE: u64 = 20 * MILLISECOND;

pub(super) type Task = Box<dyn FnOnce(&mut Schedule) + Send>;
/// Each hit's sample, by its time and its number: four times its trial's index, plus its slot.
pub(super) type Hits = Arc<Mutex<BTreeMap<(u64, u64), Vec<u8>>>>;
/// The first fields of `Watched` in avxprof/recording/burst_watch.py.
pub(super) type Watched = (Vec<Trial>, Vec<(u64, u64)>, FxHashMap<i32, u64>);

/// A thread of the workload.
struct Followed {
    pid: i32,
    alarm: nix::Result<Alarm>,
    since: u64,
    /// The weight of its trials that began too late to count. Its later trials take that on.
    owed: u64,
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub choice: Choice,
    pace: Pace,
    stack_bytes: u32,
    /// The CPU time that a hit itself takes.
    hit_time: u64,
    hits: Hits,
    trials: Vec<Trial>,
    /// The CPU time that no trial stands for, by the error number that prevented one. That is EBUSY
    /// under a debugger, ESRCH before we knew of a thread, and EAGAIN if trials began too late.
    missed: FxHashMap<i32, u64>,
    threads: FxHashMap<i32, Followed>,
    thread_of_alarm: FxHashMap<RawFd, i32>,
    /// By thread. A thread has breakpoints for only one trial at a time.
    running: FxHashMap<i32, RunningTrial>,
    last_sweep: u64,
    last_hit_in_sweep: u64,
    has_stopped: bool,
}

impl Schedule {
    /// Fails if this machine gives no breakpoints.
    pub(super) fn new(hits: Hits, stack_bytes: u32) -> nix::Result<Self> {
        let mut new = Schedule::default();
        (new.hits, new.stack_bytes, new.hit_time) = (hits, stack_bytes, time_of_a_hit()?);
        Ok(new)
    }

    pub(super) fn run(mut self, tasks: &Receiver<Task>) {
        let mut listener = Listener::new();
        while !self.has_stopped {
            let pauses = (self.running.values()).map(|trial| trial.next_look.saturating_sub(now()));
            for (alarm, rings) in listener.wait(pauses.fold(LONGEST_PAUSE, u64::min)) {
                if let Some(&thread) = self.thread_of_alarm.get(&alarm) {
                    self.start_trial(thread, rings, &listener);
                }
            }
            let due = (self.running.iter()).filter(|(_, trial)| trial.next_look <= now());
            for thread in Vec::from_iter(due.map(|(&thread, _)| thread)) {
                self.look_at(thread);
            }
            tasks.try_iter().for_each(|task| task(&mut self));
        }
    }

    pub(super) fn stop(&mut self) -> Watched {
        for thread in Vec::from_iter(self.threads.keys().copied()) {
            self.stop_following(thread);
        }
        self.has_stopped = true;
        let trials = std::mem::take(&mut self.trials);
        (trials, self.choice.all_places(), self.missed.clone())
    }

    /// `parent` is the process that made the thread.
    pub fn note_thread(&mut self, pid: i32, thread: i32, parent: i32) {
        self.choice.fork(pid, parent);
        self.follow(pid, thread);
    }

    pub fn note_exit(&mut self, thread: i32) {
        if let Some(pid) = self.stop_following(thread)
            && self.threads.values().all(|other| other.pid != pid)
        {
            self.choice.forget(pid, u64::MAX);
        }
    }

    /// The timer's samples measure the CPU time that threads used while they had no alarm.
    pub fn note_sample(&mut self, pid: i32, thread: i32, time: u64, weight: u64) {
        match *self.follow(pid, thread) {
            Followed { alarm: Err(e), .. } => self.miss(e, weight),
            Followed { since, .. } if time < since => self.miss(Errno::ESRCH, weight),
            _ => {}
        }
    }

    fn miss(&mut self, cause: Errno, cpu_time: u64) {
        *self.missed.entry(cause as i32).or_default() += cpu_time;
    }

    fn follow(&mut self, pid: i32, thread: i32) -> &Followed {
        self.threads.entry(thread).or_insert_with(|| {
            let alarm = Alarm::new(thread, self.pace.period);
            (self.thread_of_alarm).extend(alarm.iter().map(|it| (it.event.as_raw_fd(), thread)));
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
        self.miss(Errno::EAGAIN, owed);
        Some(pid)
    }

    /// The thread's alarm has rung so many times since we last heard it.
    fn start_trial(&mut self, thread: i32, rings: u64, listener: &Listener) -> Option<()> {
        self.finish(thread);
        let followed = self.threads.get_mut(&thread)?;
        let cpu_time = followed.alarm.as_mut().ok()?.rang(rings, self.pace.period);
        self.pace.note_ring(cpu_time);
        let trial = self.choice.for_trial(followed.pid, cpu_time);
        // A heavy trial makes the result less sure, so spread the owed weight over several.
        let weight = cpu_time + followed.owed / 4;
        followed.owed -= followed.owed / 4;
        match self.start(thread, Trial { weight, ..trial }) {
            Err(cause) => self.miss(cause, weight),
            // It had no place to watch, and is over already.
            Ok(()) if !self.running.contains_key(&thread) => self.sweep(thread),
            Ok(()) => {}
        }
        let running = self.running.get_mut(&thread)?;
        let is_on_time = listener.is_on_time();
        // If this thread has preempted that one, it moves away, or it would do so at each trial.
        let is_stopped = running.asleep_at_start.is_some() || listener.leave(running.cpu);
        running.has_just_stopped = is_stopped && is_on_time;
        Some(())
    }

    /// Starts a sweep in the thread, if one is due.
    fn sweep(&mut self, thread: i32) {
        let is_due = now() < self.last_hit_in_sweep + SWEEP_HARDER_FOR
            || now() > self.last_sweep + TIME_BETWEEN_SWEEPS;
        if let Some(sweep) = self.choice.for_sweep(self.threads[&thread].pid, is_due) {
            self.last_sweep = now();
            _ = self.start(thread, sweep);
        }
    }

    fn start(&mut self, thread: i32, mut trial: Trial) -> nix::Result<()> {
        if has_debugger(thread) {
            return Err(Errno::EBUSY);
        }
        trial.planned = match trial.is_sweep {
            true => SWEEP_LENGTH,
            false => LENGTHS[fastrand::usize(..LENGTHS.len())],
        };
        if trial.places.is_empty() {
            if !self.choice.was_searched(self.threads[&thread].pid) {
                return Err(Errno::ESRCH);
            }
            // A trial with no place to watch cannot be hit, so it need not run.
            (trial.time, trial.length) = (now(), trial.planned);
            self.pace.note_trial(false, false, true);
            self.trials.push(trial);
            return Ok(());
        }
        if self.running.len() >= MOST_AT_ONCE {
            let oldest = self.running.iter().min_by_key(|(_, old)| old.trial.time);
            self.finish(oldest.map_or(0, |(&thread, _)| thread));
        }
        let addresses = self.choice.addresses(&trial);
        let running = RunningTrial::start(trial, thread, addresses, self.stack_bytes)?;
        self.running.insert(thread, running);
        Ok(())
    }

    /// Ends the thread's trial if it has lasted long enough, and starts what follows it.
    fn look_at(&mut self, thread: i32) -> Option<()> {
        let running = self.running.get_mut(&thread)?;
        let (asleep_since, trial) = (running.look(), &running.trial);
        if trial.length < trial.planned && !trial.fell_asleep && !has_debugger(thread) {
            let pause = match asleep_since.map(|since| now().saturating_sub(since)) {
                Some(slept) if slept < LONG_SLEEP => LONG_SLEEP - slept,
                Some(_) => LONGEST_PAUSE,
                None => (trial.planned - trial.length).max(trial.planned / 4),
            };
            running.next_look = now() + pause;
            return None;
        }
        let (is_sweep, was_cut_short) = (trial.is_sweep, trial.fell_asleep && trial.weight > 0);
        self.save(thread);
        // A thread wakes from a long sleep on a core that has recovered, and runs at full speed
        // until its first burst. An extra trial, set while it sleeps, measures how long that is.
        if was_cut_short && asleep_since.is_some() {
            let extra = self.choice.for_trial(self.threads[&thread].pid, 0);
            self.start(thread, extra).ok()?;
            let running = self.running.get_mut(&thread)?;
            running.asleep_at_start = running.asleep_at_start.and(asleep_since);
        } else if !is_sweep {
            self.sweep(thread);
        }
        Some(())
    }

    /// Ends the thread's trial now, if it has one.
    fn finish(&mut self, thread: i32) -> Option<()> {
        self.running.get_mut(&thread)?.look();
        self.save(thread)
    }

    fn save(&mut self, thread: i32) -> Option<()> {
        let running = self.running.remove(&thread)?;
        for (slot, time, sample) in running.hits() {
            let number = (self.trials.len() * SLOTS + slot) as u64;
            (self.hits.lock().ok()?).insert((time, number), sample.to_vec());
        }
        let mut trial = running.trial;
        // The kernel counts the time that a hit takes into that hit's time, and into later ones'.
        let noted = Vec::from_iter(trial.hits.iter().flatten().copied());
        for time in trial.hits.iter_mut().flatten() {
            let so_far = noted.iter().filter(|&other| other <= time).count();
            *time = time.saturating_sub(so_far as u64 * self.hit_time);
        }
        self.choice.learn(&trial);
        if trial.is_sweep && !noted.is_empty() {
            self.last_hit_in_sweep = now();
        } else if trial.weight > 0 {
            // A trial must begin at a random point of the thread's work. While we wait for a CPU,
            // the thread may run on until it sleeps or is preempted. Such a point, a system call
            // for one, is not random, so a trial that began there does not count. The exception is
            // a thread that runs only for moments between sleeps: all of its work is near one.
            let is_brief = trial.began_asleep && trial.fell_asleep && trial.length < LONG_SLEEP;
            let is_on_time = running.began_running || running.has_just_stopped || is_brief;
            let is_hit =
                |slots| (trial.hits.iter().take(slots).flatten()).any(|&at| at < LENGTHS[0]);
            let is_partial = trial.anchors + trial.drawn_from > SLOTS && !is_hit(trial.anchors);
            self.pace.note_trial(is_hit(SLOTS), is_partial, is_on_time);
            if !is_on_time && let Some(followed) = self.threads.get_mut(&thread) {
                followed.owed += std::mem::take(&mut trial.weight);
            }
        }
        self.trials.push(trial);
        Some(())
    }
}
