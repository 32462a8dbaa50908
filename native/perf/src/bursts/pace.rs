//! How often trials run. Each costs its thread about 100 us, so no more run than the answer needs.

use crate::live_code::now;

const SECOND: f64 = 1e9;
/// Trials a second. The error of a share p grows with p(1 - p), and so does the number that it takes
/// to keep that error within 3.5 points in eight seconds.
const PER_VARIANCE: f64 = 640.0;
const FEWEST: f64 = 42.0;
const MOST: f64 = 130.0;
/// A trial that leaves places out and hits no anchor says less, so up to this many more are run.
const MORE_IF_PARTIAL: f64 = 320.0;
/// A long recording has trials enough, so after this long they get rarer, down to a quarter.
const SECONDS_AT_FULL_RATE: f64 = 10.0;
const SHORTEST_PERIOD: u64 = 2_500_000;
/// The shares below are running means over about so many trials.
const MEMORY: f64 = 50.0;

pub(super) struct Pace {
    /// The CPU time between a thread's trials.
    pub period: u64,
    began: u64,
    /// When the period was set, and the CPU time and the rings since then.
    set_at: u64,
    cpu_time: u64,
    rings: u32,
    /// Of the trials: those that were hit, those that were partial, and those that counted.
    hit: f64,
    partial: f64,
    useful: f64,
}

impl Default for Pace {
    fn default() -> Self {
        Pace {
            period: 2 * SHORTEST_PERIOD,
            began: now(),
            set_at: now(),
            cpu_time: 0,
            rings: 0,
            hit: 0.5,
            partial: 0.0,
            useful: 1.0,
        }
    }
}

impl Pace {
    /// Spaces the trials so that all threads together get as many as are wanted.
    pub fn note_ring(&mut self, cpu_time: u64) {
        (self.cpu_time, self.rings) = (self.cpu_time + cpu_time, self.rings + 1);
        let seconds = (now() - self.set_at) as f64 / SECOND;
        if seconds < 0.2 && self.rings < 100 {
            return;
        }
        let needed = (PER_VARIANCE * self.hit * (1.0 - self.hit)).clamp(FEWEST, MOST)
            + MORE_IF_PARTIAL * self.partial;
        let age = (now() - self.began) as f64 / SECOND;
        let rate = needed / self.useful * (SECONDS_AT_FULL_RATE / age).clamp(0.25, 1.0);
        self.period = ((self.cpu_time as f64 / seconds / rate) as u64).max(SHORTEST_PERIOD);
        (self.set_at, self.cpu_time, self.rings) = (now(), 0, 0);
    }

    pub fn note_trial(&mut self, is_hit: bool, is_partial: bool, is_useful: bool) {
        let means = [&mut self.hit, &mut self.partial, &mut self.useful];
        for (mean, value) in means.into_iter().zip([is_hit, is_partial, is_useful]) {
            *mean += (f64::from(u8::from(value)) - *mean) / MEMORY;
        }
    }
}
