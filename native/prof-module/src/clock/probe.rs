//! Follows the core's frequency by timing a chain of instructions that take a cycle each.

use std::arch::asm;
use std::arch::x86_64::_mm_lfence;
use std::time::{Duration, Instant};

use super::load::Load;

const LINKS_PER_ROUND: u64 = 256;
const ROUNDS: u64 = 4;
const CHAIN_CYCLES: f64 = (LINKS_PER_ROUND * ROUNDS) as f64;

pub struct Probe {
    /// What one reading lasts: the chain, and the look at the clock.
    cycles: f64,
}

impl Probe {
    /// Times chains of two lengths. The clock costs the same in both, so their difference gives it.
    pub fn calibrated() -> Self {
        let (short, long): (Vec<_>, Vec<_>) = (0..4000)
            .map(|_| (time_chain(ROUNDS).1, time_chain(2 * ROUNDS).1))
            .unzip();
        let (short, long) = (middle_mean(short), middle_mean(long));
        Self {
            cycles: CHAIN_CYCLES * short / (long - short),
        }
    }

    /// The frequency now. The first readings after a sleep find the caches cold.
    pub fn ghz(&self) -> f64 {
        let mut nanoseconds: Vec<_> = (0..12).map(|_| time_chain(ROUNDS).1).collect();
        self.cycles / middle_mean(nanoseconds.split_off(4))
    }

    /// Runs each load for its duration, and reads the frequency after every microsecond or so of it.
    /// Returns the readings' microseconds since the start, and their GHz.
    pub fn follow(&self, phases: &[(Load, Duration)]) -> (Vec<f64>, Vec<f64>) {
        let whole: Duration = phases.iter().map(|(_, duration)| *duration).sum();
        // Written once now, so that no page fault falls inside the trace.
        let mut readings = vec![(Instant::now(), 0.0); 2 * whole.as_micros() as usize];
        readings.clear();

        let origin = Instant::now();
        let (mut now, mut end) = (origin, origin);
        for &(load, duration) in phases {
            end += duration;
            while now < end {
                load.run();
                let reading = time_chain(ROUNDS);
                readings.push(reading);
                now = reading.0;
            }
        }
        readings
            .into_iter()
            .map(|(at, nanoseconds)| ((at - origin).as_secs_f64() * 1e6, self.cycles / nanoseconds))
            .unzip()
    }
}

/// When the chain ended, and the nanoseconds that it took.
#[inline(never)]
fn time_chain(rounds: u64) -> (Instant, f64) {
    let start = fenced_now();
    // SAFETY: touches only the registers that it declares.
    // Adds a register, since recent Intel cores fold a chain of constant additions away.
    unsafe {
        asm!(
            "2:",
            ".rept {links}",
            "add {value}, {value}",
            ".endr",
            "dec {rounds}",
            "jnz 2b",
            links = const LINKS_PER_ROUND,
            value = inout(reg) 1u64 => _,
            rounds = inout(reg) rounds => _,
            options(nostack),
        );
    }
    let end = fenced_now();
    (end, (end - start).as_nanos().max(1) as f64)
}

/// The fences keep the load and the chain from running into each other's time.
#[inline(always)]
fn fenced_now() -> Instant {
    // SAFETY: SSE2 is part of x86-64.
    unsafe { _mm_lfence() };
    let now = Instant::now();
    // SAFETY: as above.
    unsafe { _mm_lfence() };
    now
}

/// The mean of the middle half: deaf to interrupts, yet finer than the clock's tick.
fn middle_mean(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let middle = &values[values.len() / 4..values.len() * 3 / 4];
    middle.iter().sum::<f64>() / middle.len() as f64
}
