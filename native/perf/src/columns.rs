//! One event's samples, and their weights.

use rustc_hash::FxHashMap;

/// The kernel counts interrupts for each tick, and lets the event go on at the next.
const LONGEST_TICK: u64 = 10_000_000;

#[derive(Default)]
pub(crate) struct Columns {
    pub stacks: Vec<u32>,
    pub threads: Vec<u32>,
    pub cpus: Vec<i16>,
    pub times: Vec<u64>,
    pub weights: Vec<u64>,
    /// The part of the weights that stands for throttled time.
    pub made_up: u64,
    /// For how long the counter ran, in the threads that reported that as they ended.
    pub running: u64,
    /// By the id of a counter's stream: when the kernel last stopped or resumed it and, while it
    /// is stopped, the samples that led to that.
    throttled: FxHashMap<u64, (u64, Vec<usize>)>,
}

impl Columns {
    /// The kernel has stopped a counter for firing too often. `is_its` tells its samples' rows.
    pub fn throttle(&mut self, stream: u64, time: u64, is_its: impl Fn(&Self, usize) -> bool) {
        let resumed_at = self.throttled.get(&stream).map_or(0, |(time, _)| *time);
        let since = resumed_at.max(time.saturating_sub(LONGEST_TICK));
        let rows = (0..self.times.len()).rev();
        let recent = rows.take_while(|&row| self.times[row] > since);
        let its = recent.filter(|&row| is_its(self, row)).collect();
        self.throttled.insert(stream, (time, its));
    }

    /// The samples before the gap stand for it too, at the rate at which they came.
    pub fn resume(&mut self, stream: u64, time: u64) {
        let stopped = self.throttled.insert(stream, (time, Vec::new()));
        let (stopped_at, rows) = stopped.unwrap_or_default();
        let interval = |pair: &[usize]| self.times[pair[0]].abs_diff(self.times[pair[1]]);
        let mut intervals = Vec::from_iter(rows.windows(2).map(interval));
        intervals.sort_unstable();
        let Some(&usual @ 1..) = intervals.get(intervals.len() / 2) else {
            return;
        };
        // A thread that leaves its CPU meanwhile resumes only when it is back.
        let gap = time.saturating_sub(stopped_at).min(LONGEST_TICK);
        let share = gap as f64 / usual as f64 / rows.len() as f64;
        for row in rows {
            let more = (self.weights[row] as f64 * share) as u64;
            self.weights[row] = self.weights[row].saturating_add(more);
            self.made_up = self.made_up.saturating_add(more);
        }
    }
}
