//! Sets traps in the code of files, and handles one that is hit.
//!
//! No list of set traps is kept, since `fork`, `munmap` and copies would outdate it. An `int3` is
//! ours if the rest of a checkpoint's instruction follows it.
//!
//! In some stretches of a file, the scan cannot tell code from a table, which a trap would damage. A
//! hardware breakpoint changes no memory, so one *watches* the start of each such stretch. If it is
//! hit, the stretch is code, and gets its traps.

use std::path::Path;
use std::time::Instant;
use std::{fs, io};

use avxkit_core::{Checkpoint, Effect};

use crate::files::{CodeFile, turns_fips_on};
use crate::procfs::{Memory, PAGE};
use crate::stop::{Mapping, Process, Run, Stop};
use crate::{instructions, signals};

const INT3: u8 = 0xcc;
/// An instruction is recognized by this many bytes after its first. Later ones may be relocated.
const OPCODE_BYTES: usize = 3;
/// A thread has this many hardware breakpoints.
const BREAKPOINTS: usize = 4;

/// Sets the traps of a new mapping, and adds it to the process.
pub fn arm(stop: &mut Stop, mapping: Mapping) {
    if stop.run.is_over {
        return;
    }
    let (file, started) = (&mapping.file, Instant::now());
    let name = Path::new(&file.object.path).file_name();
    let name = name.unwrap_or_default().to_string_lossy();
    let is_asked = || fs::read(stop.proc("environ")).is_ok_and(|all| turns_fips_on(&all));
    let is_hashed = !file.hashed.is_empty() && (!file.is_hashed_on_request || is_asked());
    if is_hashed {
        let cause = "it hashes its own code, which traps would change. Test a build without FIPS";
        stop.unchecked(&format!("the FIPS module of {name} in"), cause);
    }
    watch(stop, &mapping, &name);
    let hashed = if is_hashed { &file.hashed } else { &(0..0) };
    let points = mapping.points().iter().filter(|point| {
        point.is_sure && !hashed.contains(&point.address) && is_wanted(stop.run, file, point)
    });
    if let Err(error) = patch(&stop.process.memory, &mapping, points.collect(), true) {
        let cause = format!("its code could not be changed in memory ({error})");
        stop.unchecked(&format!("{name} in"), &cause);
    }
    // Forget earlier versions of a file that was overwritten in place: reading them could fault.
    let is_outdated = |old: &CodeFile| old.inode == file.inode && old.number != file.number;
    (stop.process.mappings).retain(|old| old.range != mapping.range && !is_outdated(&old.file));
    stop.process.mappings.push(mapping);
    stop.run.findings.seconds -= started.elapsed().as_secs_f64();
}

/// A checkpoint needs no trap once its function has been seen to use all of its features.
fn is_wanted(run: &Run, file: &CodeFile, point: &Checkpoint) -> bool {
    let function = (file.number, point.function);
    !matches!(point.effect, Effect::Needs(features) if run.unseen(function, features).is_empty())
}

/// Takes all traps out of a process, which need not be stopped.
pub fn disarm_all(process: &Process) {
    for mapping in &process.mappings {
        // One at a time, since the process may be writing to what it has mapped here by now.
        for point in mapping.points() {
            let _ = patch(&process.memory, mapping, vec![point], false);
        }
    }
}

/// Sets or removes the traps on these checkpoints, with one write for each run of adjacent pages.
fn patch(
    memory: &Memory,
    mapping: &Mapping,
    points: Vec<&Checkpoint>,
    is_set: bool,
) -> io::Result<()> {
    for run in points.chunk_by(|a, b| b.offset.0 / PAGE <= a.offset.0 / PAGE + 1) {
        let (first, last) = (run[0].offset.0, run[run.len() - 1].offset.0);
        let (address, length) = (mapping.address_of(first), (last - first) as usize + 1);
        let (mut bytes, mut is_changed) = (memory.read(address, length + OPCODE_BYTES), false);
        if bytes.len() < length {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        for point in run {
            let at = (point.offset.0 - first) as usize;
            let own = mapping.file.instruction(point);
            let expected = if is_set { own[0] } else { INT3 };
            if bytes[at] == expected && is_rest_of(&bytes[at + 1..], own) {
                (bytes[at], is_changed) = (if is_set { INT3 } else { own[0] }, true);
            }
        }
        if is_changed {
            memory.write(address, &bytes[..length])?;
        }
    }
    Ok(())
}

/// Whether `found` matches the instruction from its second byte on.
fn is_rest_of(found: &[u8], instruction: &[u8]) -> bool {
    let mut pairs = found.iter().zip(&instruction[1..]).take(OPCODE_BYTES);
    pairs.all(|(found, wanted)| found == wanted)
}

/// Handles a SIGTRAP. Returns whether the thread has hit a trap of ours.
pub fn hit(stop: &mut Stop, is_from_int3: bool) -> io::Result<bool> {
    let mut registers = stop.tracee.registers()?;
    let address = registers.rip.wrapping_sub(1);
    let in_copy = || is_from_int3.then(|| copied(stop.process, address))?;
    let Some((mapping, point)) = trap_at(stop.process, address).or_else(in_copy) else {
        return Ok(false);
    };
    registers.rip = address;
    stop.tracee.set_registers(&registers)?;
    signals::restore(stop, libc::SIGTRAP)?;
    let file = &*mapping.file;
    instructions::meet(stop, &point, Some(file))?;
    if !is_wanted(stop.run, file, &point) {
        // Take out this trap, and the function's others that can show nothing new.
        let start = (point.offset.0 - (point.address - point.function)).max(mapping.offset);
        let following = file.points_in(start..mapping.offsets().end).iter();
        let in_function = following.take_while(|other| other.function == point.function);
        let done = in_function.filter(|other| !is_wanted(stop.run, file, other));
        if patch(&stop.process.memory, &mapping, done.collect(), false).is_err() {
            // Dropping the process's copy of the page brings back the file's bytes.
            let page = [address & !(PAGE - 1), PAGE, libc::MADV_DONTNEED as u64, 0];
            stop.call(libc::SYS_madvise, page)?;
            let cause = "the kernel keeps tracers out of its memory, as after setuid or \
                         PR_SET_DUMPABLE. Run it with CAP_SYS_PTRACE";
            stop.unchecked("a part of", cause);
        }
    }
    if !is_from_int3 {
        // The program had a SIGTRAP of its own pending, and the kernel merged ours into that one.
        stop.tracee.send(stop.thread.pid, libc::SIGTRAP)?;
    }
    Ok(true)
}

fn trap_at(process: &Process, address: u64) -> Option<(Mapping, Checkpoint)> {
    process.mappings.iter().rev().find_map(|mapping| {
        let offset = mapping.offset_of(address)?;
        let point = mapping.file.points_in(offset..offset + 1).first()?;
        let rest = process.memory.read(address + 1, OPCODE_BYTES);
        is_rest_of(&rest, mapping.file.instruction(point)).then(|| (mapping.clone(), *point))
    })
}

/// Finds a trap that was copied along with a file's code, as V8 copies its built-in functions.
/// Returns the checkpoint whose next bytes match those after `address` for longest, with a mapping
/// that puts just its first byte at `address`.
fn copied(process: &Process, address: u64) -> Option<(Mapping, Checkpoint)> {
    if process.byte_in_file(address) == Some(INT3) {
        return None;
    }
    let found = process.memory.read(address + 1, 64);
    let mut best = (0, None);
    for mapping in &process.mappings {
        let bytes = mapping.file.bytes();
        for point in mapping.points() {
            let pairs = found.iter().zip(&bytes[point.offset.0 as usize + 1..]);
            let alike = pairs.take_while(|(found, wanted)| found == wanted || **found == INT3);
            let count = alike.filter(|(found, _)| **found != INT3).count();
            if count > best.0 && count >= OPCODE_BYTES.max(usize::from(point.length) - 1) {
                best = (count, Some((&mapping.file, *point)));
            }
        }
    }
    let (file, point) = best.1?;
    let mapping = Mapping::new(file.clone(), point.offset.0, address..address + 1);
    Some((mapping, point))
}

/// Starts to watch the stretches in a new mapping of the file `name`.
fn watch(stop: &mut Stop, mapping: &Mapping, name: &str) {
    let file = &mapping.file;
    let stretches = file.points.undecided.iter();
    for stretch in stretches.filter(|stretch| mapping.offsets().contains(&stretch.start)) {
        let has_room = stop.process.watched.len() < BREAKPOINTS;
        if has_room {
            let range = mapping.address_of(stretch.start)..mapping.address_of(stretch.end);
            (stop.process.watched).push(Mapping::new(file.clone(), stretch.start, range));
        }
        // Other threads get the breakpoint only at their next stop, and may run the code before.
        if !has_room || stop.has_other_threads() {
            let cause = "it has bytes that may be assembly or a table. Give its functions a \
                         symbol with .type, or unwind data";
            stop.unchecked(&format!("a part of {name} in"), cause);
        }
    }
}

/// Gives a stopped thread a breakpoint on each stretch that its process watches.
pub fn update_breakpoints(stop: &mut Stop) -> io::Result<()> {
    let starts: Vec<_> = stop.process.watched.iter().map(|m| m.range.start).collect();
    if starts == stop.thread.breakpoints {
        return Ok(());
    }
    stop.thread.breakpoints = starts;
    stop.tracee.set_breakpoints(&stop.thread.breakpoints)
}

/// Handles a hardware breakpoint. Returns whether it is ours.
pub fn hit_breakpoint(stop: &mut Stop) -> io::Result<bool> {
    let address = stop.tracee.registers()?.rip;
    if !stop.thread.breakpoints.contains(&address) {
        return Ok(false);
    }
    for stretch in (stop.process.watched).extract_if(.., |m| m.range.start == address) {
        let points = stretch.points().iter().filter(|_| !stop.run.is_over);
        patch(&stop.process.memory, &stretch, points.collect(), true)?;
    }
    signals::restore(stop, libc::SIGTRAP).map(|()| true)
}
