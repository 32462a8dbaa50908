//! Watches the stretches of a file in which the scan could not tell code from a table.
//!
//! A trap would damage a table. A hardware breakpoint changes no memory, so one waits at the start
//! of each stretch. If it is hit, the stretch is code, and gets its traps.

use std::io;

use crate::stop::{Mapping, Stop};
use crate::{signals, traps};

/// A thread has this many hardware breakpoints.
const BREAKPOINTS: usize = 4;

/// Starts to watch the stretches in a new mapping.
pub fn watch(stop: &mut Stop, mapping: &Mapping) {
    let stretches = mapping.file.points.undecided.iter();
    for stretch in stretches.filter(|stretch| mapping.offsets().contains(&stretch.start)) {
        let has_room = stop.process.watched.len() < BREAKPOINTS;
        if has_room {
            let range = mapping.address_of(stretch.start)..mapping.address_of(stretch.end);
            (stop.process.watched).push(Mapping::new(&mapping.file, stretch.start, range));
        }
        // Other threads get the breakpoint only at their next stop.
        if !has_room || stop.has_other_threads() {
            let cause = "it has bytes that may be assembly or a table. Give its functions a \
                         symbol with .type, or unwind data";
            stop.unchecked(&format!("a part of {} in", mapping.file.name()), cause);
        }
    }
}

/// Gives a stopped thread a breakpoint on each stretch that its process watches.
pub fn update(stop: &mut Stop) -> io::Result<()> {
    let starts: Vec<_> = stop.process.watched.iter().map(|m| m.range.start).collect();
    if starts == stop.thread.breakpoints {
        return Ok(());
    }
    stop.thread.breakpoints = starts;
    stop.tracee.set_breakpoints(&stop.thread.breakpoints)
}

/// Handles a hardware breakpoint. Returns whether it is ours.
pub fn hit(stop: &mut Stop) -> io::Result<bool> {
    let address = stop.tracee.registers()?.rip;
    if !stop.thread.breakpoints.contains(&address) {
        return Ok(false);
    }
    for stretch in (stop.process.watched).extract_if(.., |m| m.range.start == address) {
        let points = stretch.points().iter().filter(|_| !stop.run.is_over);
        traps::patch(&stop.process.memory, &stretch, points, true)?;
    }
    signals::restore(stop, libc::SIGTRAP).map(|()| true)
}
