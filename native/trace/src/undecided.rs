//! Waits for bytes to run that the scan could not tell from a table.
//!
//! A hardware breakpoint changes no memory, so it can stand at their start. Once it is hit, they are
//! code, and get their traps.

use std::io;

use crate::procfs::Status;
use crate::stop::{Mapping, Stop};
use crate::{signals, traps};

/// As many as a thread has.
const BREAKPOINTS: usize = 4;

/// For a new mapping.
pub(crate) fn watch(stop: &mut Stop, mapping: &Mapping) {
    let offsets = mapping.offsets();
    for stretch in &mapping.file.points.undecided {
        if !offsets.contains(&stretch.start) {
            continue;
        }
        let has_room = stop.process.watched.len() < BREAKPOINTS;
        if has_room {
            let start = mapping.range.start + (stretch.start - mapping.offset);
            stop.process.watched.push(Mapping {
                range: start..start + (stretch.end - stretch.start),
                offset: stretch.start,
                file: mapping.file.clone(),
            });
        }
        // Other threads get the breakpoint only at their next stop.
        if !has_room || !Status::of(stop.tracee.0).is_ok_and(|s| s.field("Threads") == "1") {
            let name = mapping.file.path.file_name().unwrap_or_default().display();
            let cause = "it has bytes that may be assembly or a table. Give its functions a \
                         symbol with .type, or unwind data";
            stop.unchecked(&format!("a part of {name} in"), cause);
        }
    }
}

/// Gives a stopped thread its process's breakpoints.
pub(crate) fn update(stop: &mut Stop) -> io::Result<()> {
    let starts = stop
        .process
        .watched
        .iter()
        .map(|stretch| stretch.range.start);
    if starts.clone().eq(stop.thread.breakpoints.iter().copied()) {
        return Ok(());
    }
    stop.thread.breakpoints = starts.collect();
    stop.tracee.set_breakpoints(&stop.thread.breakpoints)
}

/// Handles a hardware breakpoint. Returns whether it is ours.
pub(crate) fn hit(stop: &mut Stop) -> io::Result<bool> {
    let address = stop.tracee.registers()?.rip;
    if !stop.thread.breakpoints.contains(&address) {
        return Ok(false);
    }
    let watched = &mut stop.process.watched;
    if let Some(index) = watched
        .iter()
        .position(|stretch| stretch.range.start == address)
    {
        let stretch = watched.remove(index);
        let points = stretch.file.points_in(&stretch.offsets()).iter();
        traps::patch(
            &stop.process.memory,
            &stretch,
            points.filter(|_| !stop.run.is_over),
            true,
        )?;
    }
    signals::restore(stop, libc::SIGTRAP).map(|()| true)
}
