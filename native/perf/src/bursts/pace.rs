//! How often trials run. Each costs its thread about 100 us, so no more run than the answer needs.

use crate::live_code::now;

const SECOND: f64 = 1e9;
/// If the share p of the trials is hit, it takes 640 p (1 - p) trials a second to know p within 3.5
/// points after eight seconds. That rate is then kept between the two limits.
const PER_VARIANCE: f64 = 640.0;
const FEWEST: f64 = 42.0;
const MOST: f64 = 130.0;
/// A partial trial tells less, so this many more trials a second run if all are partial.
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
    /// The share of the trials that were hit.
    hit: f64,
    /// The share that were partial: a busy place that they had no breakpoint for may have run.
    partial: f64,
    /// The share that began on time. The others do not count.
    on_time: f64,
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
            on_time: 1.0,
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
        let needed = (PER_VARIANCE * self.hit * (1.0 - self.hit)).clamp(FEWEST, MOST)
            + MORE_IF_PARTIAL * self.partial;
        let age = (now() - self.began) as f64 / SECOND;
        let rate = needed / self.on_time * (SECONDS_AT_FULL_RATE / age).clamp(0.25, 1.0);
        self.period = ((self.cpu_time as f64 / seconds / rate) as u64).max(SHORTEST_PERIOD);
        (self.set_at, self.cpu_time, self.rings) = (now(), 0, 0);
    }

    pub fn note_trial(&mut self, is_hit: bool, is_partial: bool, is_on_time: bool) {
        let means = [&mut self.hit, &mut self.partial, &mut self.on_time];
        for (mean, value) in means.into_iter().zip([is_hit, is_partial, is_on_time]) {
            *mean += (f64::from(value) - *mean) / MEMORY;
        }
    }
}
