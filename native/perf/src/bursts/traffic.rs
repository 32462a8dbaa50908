//! Where the workload runs, as far as that decides where a breakpoint may go.
//!
//! A Zen 4 runs a loop up to four times slower while a breakpoint lies in the same cache line.
//! Bursts would then be counted at the slowed rate.

use rustc_hash::FxHashMap;

const CACHE_LINE: u64 = 64;
/// A line is busy if it has over one sample in so many.
const SAMPLES_PER_BUSY: u64 = 50;
const FEWEST_SAMPLES: u64 = 3;

#[derive(Default)]
pub(crate) struct Traffic {
    samples: u64,
    by_line: FxHashMap<u64, u64>,
    /// By target: where its function returns to, or None if that varies.
    returns: FxHashMap<usize, Option<u64>>,
}

impl Traffic {
    pub fn add_sample(&mut self, address: u64) {
        self.samples += 1;
        *self.by_line.entry(address / CACHE_LINE).or_default() += 1;
    }

    pub fn add_return(&mut self, target: usize, address: u64) {
        let known = self.returns.entry(target).or_insert(Some(address));
        *known = known.filter(|&known| known == address);
    }

    pub fn is_busy(&self, address: u64) -> bool {
        let samples = self.by_line.get(&(address / CACHE_LINE));
        samples.is_some_and(|&n| n >= FEWEST_SAMPLES && n * SAMPLES_PER_BUSY > self.samples)
    }

    /// The one place to which the target's function returns, if a breakpoint there slows nothing.
    pub fn quiet_return(&self, target: usize) -> Option<u64> {
        (*self.returns.get(&target)?).filter(|&address| !self.is_busy(address))
    }
}
