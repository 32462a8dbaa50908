//! Follows the core's frequency by timing a chain of instructions that take a cycle each.

use std::arch::asm;
use std::arch::x86_64::_mm_lfence;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::load;

const LINKS_PER_ROUND: u64 = 256;
const ROUNDS: u64 = 4;
const CHAIN_CYCLES: f64 = (LINKS_PER_ROUND * ROUNDS) as f64;

#[pyclass(frozen, module = "avxprof.native")]
pub struct ClockProbe {
    /// What one reading lasts: the chain, and the look at the clock.
    cycles: f64,
}

#[pymethods]
impl ClockProbe {
    /// Times chains of two lengths. The clock costs the same in both, so their difference gives it.
    #[new]
    pub fn calibrated() -> Self {
        let (short, long): (Vec<_>, Vec<_>) = (0..4000)
            .map(|_| (time_chain(ROUNDS).1, time_chain(2 * ROUNDS).1))
            .unzip();
        let (short, long) = (middle_mean(short), middle_mean(long));
        Self {
            cycles: CHAIN_CYCLES * short / (long - short),
        }
    }

    #[staticmethod]
    fn loads() -> Vec<&'static str> {
        load::supported().map(|(name, _)| name).collect()
    }

    /// Runs each load for so many microseconds, and reads the frequency about once in each.
    fn follow(&self, phases: Vec<(String, u64)>) -> PyResult<(Vec<f64>, Vec<f64>)> {
        let (mut loads, mut whole) = (Vec::new(), 0);
        for (name, microseconds) in phases {
            let missing = || PyValueError::new_err(format!("this CPU cannot run {name}"));
            let found = load::supported().find(|load| load.0 == name);
            whole += microseconds;
            loads.push((found.ok_or_else(missing)?.1, Duration::from_micros(whole)));
        }
        // Written once now, so that no page fault falls inside the trace.
        let mut readings = vec![(Instant::now(), 0.0); 2 * whole as usize];
        readings.clear();

        let origin = Instant::now();
        for (load, end) in loads {
            while readings.last().is_none_or(|&(at, _)| at < origin + end) {
                // SAFETY: `supported` gives only loads that this CPU and kernel can run.
                unsafe { load() };
                readings.push(time_chain(ROUNDS));
            }
        }
        let microseconds = |at: Instant| (at - origin).as_secs_f64() * 1e6;
        let converted = |(at, nanoseconds)| (microseconds(at), self.cycles / nanoseconds);
        Ok(readings.into_iter().map(converted).unzip())
    }
}

impl ClockProbe {
    /// The frequency now. The first readings after a sleep find the caches cold.
    pub fn ghz(&self) -> f64 {
        let mut nanoseconds: Vec<_> = (0..12).map(|_| time_chain(ROUNDS).1).collect();
        self.cycles / middle_mean(nanoseconds.split_off(4))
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
    let fence = || unsafe { _mm_lfence() };
    fence();
    let now = Instant::now();
    fence();
    now
}

/// The mean of the middle half: deaf to interrupts, yet finer than the clock's tick.
fn middle_mean(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let middle = &values[values.len() / 4..values.len() * 3 / 4];
    middle.iter().sum::<f64>() / middle.len() as f64
}
