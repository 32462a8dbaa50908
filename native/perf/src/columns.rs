//! One event's samples, and their weights.

use rustc_hash::FxHashMap;

/// The kernel counts interrupts for each tick, and lets the event go on at the next.
const LONGEST_TICK: u64 = 10_000_000;

#[derive(Clone, Default)]
pub struct Columns {
    pub stacks: Vec<u32>,
    pub threads: Vec<u32>,
    pub cpus: Vec<i16>,
    pub times: Vec<u64>,
    pub weights: Vec<u64>,
    /// The part of the weights that stands for throttled time.
    pub made_up: u64,
    /// For how long the counter ran, in the threads that reported that as they ended.
    pub running: u64,
}

impl Columns {
    pub(crate) fn push(&mut self, stack: u32, thread: u32, cpu: i16, time: u64, weight: u64) {
        self.stacks.push(stack);
        self.threads.push(thread);
        self.cpus.push(cpu);
        self.times.push(time);
        self.weights.push(weight);
    }
}

#[derive(Default)]
struct Counter {
    resumed_at: u64,
    /// When it was stopped, and its samples from the run that led to that.
    stopped: Option<(u64, Vec<usize>)>,
}

/// Makes up for the times when the kernel throttled a counter, and so took no samples. Counters
/// are known by the id of their stream.
#[derive(Default)]
pub(crate) struct Throttling(FxHashMap<u64, Counter>);

impl Throttling {
    pub fn stop(
        &mut self,
        stream: u64,
        time: u64,
        columns: &Columns,
        is_its: impl Fn(usize) -> bool,
    ) {
        let counter = self.0.entry(stream).or_default();
        let since = counter.resumed_at.max(time.saturating_sub(LONGEST_TICK));
        let recent = (0..columns.times.len())
            .rev()
            .take_while(|&row| columns.times[row] > since);
        counter.stopped = Some((time, recent.filter(|&row| is_its(row)).collect()));
    }

    /// The samples before the gap stand for it too, at the rate at which they came.
    pub fn resume(&mut self, stream: u64, time: u64, columns: &mut Columns) {
        let counter = self.0.entry(stream).or_default();
        counter.resumed_at = time;
        let Some((stopped_at, rows)) = counter.stopped.take() else {
            return;
        };
        let mut intervals: Vec<_> = (rows.windows(2))
            .map(|pair| columns.times[pair[0]].abs_diff(columns.times[pair[1]]))
            .collect();
        intervals.sort_unstable();
        let Some(&usual @ 1..) = intervals.get(intervals.len() / 2) else {
            return;
        };
        // A thread that leaves its CPU meanwhile resumes only when it is back.
        let gap = time.saturating_sub(stopped_at).min(LONGEST_TICK);
        let share = gap as f64 / usual as f64 / rows.len() as f64;
        for row in rows {
            let more = (columns.weights[row] as f64 * share) as u64;
            columns.weights[row] = columns.weights[row].saturating_add(more);
            columns.made_up = columns.made_up.saturating_add(more);
        }
    }
}
