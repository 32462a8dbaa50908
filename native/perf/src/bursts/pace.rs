//! How often trials run. Each costs its thread about 100 us, so no more run than the answer needs.

use crate::code::now;

const SECOND: f64 = 1e9;
/// The trials that are hit give a share p. To know it within 3.5 points after eight seconds takes
/// 640 p (1 - p) trials a second. That rate is then kept between the two limits below.
const PER_VARIANCE: f64 = 640.0;
const FEWEST: f64 = 42.0;
const MOST: f64 = 130.0;
/// A trial is *partial* if it had no breakpoint for a place that may have run. It tells less, so
/// this many more trials a second run if all are partial.
const MORE_IF_PARTIAL: f64 = 320.0;
/// A long recording has trials enough, so after this long they get rarer, down to a quarter.
const SECONDS_AT_FULL_RATE: f64 = 10.0;
const SHORTEST_PERIOD: u64 = 2_500_000;
/// The shares in `Pace` are running means over about so many trials.
const MEMORY: f64 = 50.0;

pub(super) struct Pace {
    /// The CPU time between a thread's trials.
    pub period: u64,
    began: u64,
    /// When the period was set, and the workload's CPU time and the alarms' rings since then.
    set_at: u64,
    cpu_time: u64,
    rings: u32,
    /// The shares of the trials that were hit, that were partial, and that began on time.
    shares: [f64; 3],
}

impl Default for Pace {
    fn default() -> Self {
        Pace {
            period: 2 * SHORTEST_PERIOD,
            began: now(),
            set_at: now(),
            cpu_time: 0,
            rings: 0,
            shares: [0.5, 0.0, 1.0],
        }
    }
}

impl Pace {
    /// Now and then, sets the period so that all threads together get the trials that are needed.
    pub fn note_ring(&mut self, cpu_time: u64) {
        (self.cpu_time, self.rings) = (self.cpu_time + cpu_time, self.rings + 1);
        let seconds = (now() - self.set_at) as f64 / SECOND;
        if seconds < 0.2 && self.rings < 100 {
            return;
        }
        let [hit, partial, on_time] = self.shares;
        let needed = (PER_VARIANCE * hit * (1.0 - hit)).clamp(FEWEST, MOST);
        // Trials that begin late do not count, so more must be started.
        let needed = (needed + MORE_IF_PARTIAL * partial) / on_time;
        let age = (now() - self.began) as f64 / SECOND;
        let rate = needed * (SECONDS_AT_FULL_RATE / age).clamp(0.25, 1.0);
        self.period = ((self.cpu_time as f64 / seconds / rate) as u64).max(SHORTEST_PERIOD);
        (self.set_at, self.cpu_time, self.rings) = (now(), 0, 0);
    }

    pub fn note_trial(&mut self, is_hit: bool, is_partial: bool, is_on_time: bool) {
        for (mean, value) in self.shares.iter_mut().zip([is_hit, is_partial, is_on_time]) {
            *mean += (f64::from(value) - *mean) / MEMORY;
        }
    }
}
