//! Sets traps in the code of files, and acts for the instruction under one that is hit.
//!
//! No list of set traps is kept, since `fork`, `munmap` and copies would outdate it. An `int3` is
//! ours if the rest of a checkpoint's instruction follows it.

use std::fs;
use std::io;
use std::rc::Rc;
use std::time::Instant;

use avxkit_core::{Checkpoint, Effect, FeatureSet, FileOffset};
use avxkit_perf::backtrace;

use crate::files::{CodeFile, turns_fips_on};
use crate::findings::{Lacking, Reached};
use crate::procfs::PAGE;
use crate::signals;
use crate::stop::{Mapping, Memory, Process, Stop};
use crate::tracee::Registers;

const INT3: u8 = 0xcc;
/// So many bytes after its first tell an instruction. Later ones may have been relocated.
const OPCODE_BYTES: usize = 3;
const STACK_COPIED: usize = 256 << 10;

/// Sets the traps of a new mapping.
pub(crate) fn arm(stop: &mut Stop, mapping: Mapping) {
    let (file, started) = (Rc::clone(&mapping.file), Instant::now());
    let is_asked = || fs::read(stop.proc("environ")).is_ok_and(|all| turns_fips_on(&all));
    let hashed = (file.hashed.clone()).filter(|_| !file.is_hashed_on_request || is_asked());
    let name = file.path.file_name().unwrap_or_default().to_string_lossy();
    if hashed.is_some() {
        let cause =
            "it hashes its own code, so no trap can be set there. Test a build without FIPS";
        stop.unchecked(&format!("the FIPS module of {name} in"), cause);
    }
    let hashed = hashed.unwrap_or_default();
    let points = file.points_in(&mapping.offsets()).iter();
    let wanted =
        points.filter(|p| p.is_sure && file.is_worth_a_trap(p) && !hashed.contains(&p.address));
    if let Err(error) = patch(&stop.process.memory, &mapping, wanted, true) {
        let cause = format!("its code could not be changed in memory ({error})");
        stop.unchecked(&format!("{name} in"), &cause);
    }
    // If the file was rewritten in place after `dlclose`, its old bytes can no longer be read.
    let is_outdated =
        |old: &Mapping| old.file.inode == file.inode && old.file.number != file.number;
    (stop.process.mappings).retain(|old| old.range != mapping.range && !is_outdated(old));
    stop.process.mappings.push(mapping);
    stop.run.findings.setup += started.elapsed();
}

/// Takes all traps out of a process, which need not be stopped.
pub(crate) fn disarm_all(process: &Process) {
    for mapping in &process.mappings {
        for point in mapping.file.points_in(&mapping.offsets()) {
            // Byte by byte, since another file may be mapped here by now, and be in use.
            let address = mapping.range.start + (point.offset.0 - mapping.offset);
            let (found, original) = (
                process.memory.read(address, 16),
                original(&mapping.file, point),
            );
            if found.first() == Some(&INT3) && is_rest_of(&found[1..], original) {
                let _ = process.memory.write(address, &original[..1]);
            }
        }
    }
}

/// Sets or removes traps, with one write for each run of pages that has any.
pub(crate) fn patch<'a>(
    memory: &Memory,
    mapping: &Mapping,
    points: impl Iterator<Item = &'a Checkpoint>,
    is_set: bool,
) -> io::Result<()> {
    let points: Vec<_> = points.collect();
    for run in points.chunk_by(|a, b| b.offset.0 / PAGE <= a.offset.0 / PAGE + 1) {
        let (first, last) = (run[0].offset.0, run[run.len() - 1].offset.0);
        let (address, length) = (
            mapping.range.start + (first - mapping.offset),
            (last - first) as usize + 1,
        );
        let mut bytes = memory.read(address, length + OPCODE_BYTES);
        if bytes.len() < length {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        for point in run {
            let (at, original) = (
                (point.offset.0 - first) as usize,
                original(&mapping.file, point),
            );
            let (from, to) = if is_set {
                (original[0], INT3)
            } else {
                (INT3, original[0])
            };
            if bytes[at] == from && is_rest_of(&bytes[at + 1..], original) {
                bytes[at] = to;
            }
        }
        memory.write(address, &bytes[..length])?;
    }
    Ok(())
}

fn original<'a>(file: &'a CodeFile, point: &Checkpoint) -> &'a [u8] {
    &file.bytes()[point.offset.0 as usize..][..point.length.into()]
}

fn is_rest_of(found: &[u8], instruction: &[u8]) -> bool {
    let pairs = found.iter().zip(&instruction[1..]);
    pairs
        .take(OPCODE_BYTES)
        .all(|(found, wanted)| found == wanted)
}

/// Handles a SIGTRAP. Returns whether a trap of ours caused it.
pub(crate) fn hit(stop: &mut Stop, is_from_int3: bool) -> io::Result<bool> {
    let mut registers = stop.tracee.registers()?;
    let address = registers.rip.wrapping_sub(1);
    let found = trap_at(stop.process, address);
    let Some((mapping, point)) =
        found.or_else(|| is_from_int3.then(|| copied(stop.process, address))?)
    else {
        return Ok(false);
    };
    registers.rip = address;
    let file = &mapping.file;
    let needed = act(stop, point.effect, &mut registers, point.length.into());
    let new = (file.seen.borrow_mut().entry(point.function).or_default()).add(needed);
    if !new.is_empty() && !stop.run.is_over {
        note_reached(stop, file, &point, new);
        let at = Registers {
            rip: address,
            ..registers
        };
        note_lacking(
            stop,
            Some((file.number, point.function)),
            point.address,
            new,
            &at,
        );
    }
    stop.tracee.set_registers(&registers)?;
    if matches!(point.effect, Effect::Needs(_)) {
        let offsets = mapping.offsets();
        let beside = file.points_beside(&point).iter();
        let done = beside.filter(|p| offsets.contains(&p.offset.0) && !file.is_worth_a_trap(p));
        if patch(&stop.process.memory, &mapping, done, false).is_err() {
            // Dropping the process's copy of the page brings back the file's bytes.
            let page = [address & !(PAGE - 1), PAGE, libc::MADV_DONTNEED as u64, 0];
            stop.call(libc::SYS_madvise, page)?;
            stop.unchecked("a part of", "the kernel keeps tracers out of its memory, as after setuid or PR_SET_DUMPABLE. Run it with CAP_SYS_PTRACE");
        }
    }
    signals::restore(stop, libc::SIGTRAP)?;
    if !is_from_int3 {
        // The program's own SIGTRAP was blocked and pending, and the kernel merged ours with it.
        stop.tracee.send(stop.thread.pid, libc::SIGTRAP)?;
    }
    Ok(true)
}

fn trap_at(process: &Process, address: u64) -> Option<(Mapping, Checkpoint)> {
    let mut around = process
        .mappings
        .iter()
        .rev()
        .filter(|m| m.range.contains(&address));
    around.find_map(|mapping| {
        let offset = mapping.offset + (address - mapping.range.start);
        let point = mapping.file.points_in(&(offset..offset + 1)).first()?;
        let rest = process.memory.read(address + 1, OPCODE_BYTES);
        is_rest_of(&rest, original(&mapping.file, point)).then(|| (mapping.clone(), *point))
    })
}

/// A trap in a copy of a file's code, such as V8 makes of its built-in functions: the checkpoint
/// whose bytes match for longest, with a mapping of just that one.
fn copied(process: &Process, address: u64) -> Option<(Mapping, Checkpoint)> {
    let in_file = |mapping: &Mapping| {
        let offset = mapping.offset + address.checked_sub(mapping.range.start)?;
        mapping
            .offsets()
            .contains(&offset)
            .then(|| mapping.file.bytes().get(offset as usize).copied())?
    };
    if process.mappings.iter().rev().find_map(in_file) == Some(INT3) {
        return None;
    }
    let found = process.memory.read(address + 1, 64);
    let mut best = (0, None);
    for mapping in &process.mappings {
        let bytes = mapping.file.bytes();
        for point in mapping.file.points_in(&mapping.offsets()) {
            let pairs = found.iter().zip(&bytes[point.offset.0 as usize + 1..]);
            let alike = pairs.take_while(|(found, wanted)| found == wanted || **found == INT3);
            let count = alike.filter(|(found, _)| **found != INT3).count();
            if count > best.0 && count >= OPCODE_BYTES.max(usize::from(point.length) - 1) {
                best = (count, Some((&mapping.file, *point)));
            }
        }
    }
    let (file, point) = best.1?;
    let (range, offset, file) = (address..address + 1, point.offset.0, Rc::clone(file));
    Some((
        Mapping {
            range,
            offset,
            file,
        },
        point,
    ))
}

/// Answers `cpuid` or `xgetbv` and moves past it. Returns the features that the instruction needs.
pub(crate) fn act(
    stop: &mut Stop,
    effect: Effect,
    registers: &mut Registers,
    length: u64,
) -> FeatureSet {
    match effect {
        Effect::Needs(features) => return features,
        Effect::Cpuid => {
            let (leaf, subleaf) = (registers.rax as u32, registers.rcx as u32);
            let answer = stop.run.identity.cpuid(stop.tracee.0, leaf, subleaf);
            [registers.rax, registers.rbx, registers.rcx, registers.rdx] = answer.map(u64::from);
        }
        Effect::Xgetbv => (registers.rax, registers.rdx) = (stop.run.identity.xgetbv(), 0),
    }
    registers.rip += length;
    let is_missing = effect == Effect::Xgetbv && !stop.run.cpu.runs("xsave");
    FeatureSet::matching(|name| is_missing && name == "xsave")
}

fn note_reached(stop: &mut Stop, file: &CodeFile, point: &Checkpoint, features: FeatureSet) {
    let (reached, key) = (
        &mut stop.run.findings.reached,
        (file.number, point.function),
    );
    if let Some(known) = reached.get_mut(&key) {
        known.features.add(features);
    } else if let Ok(Some(function)) = file.module.binary().and_then(|b| b.function_at(key.1)) {
        reached.insert(key, Reached { function, features });
    }
}

/// Notes those of an instruction's features that the CPU lacks.
pub(crate) fn note_lacking(
    stop: &mut Stop,
    function: Option<(usize, u64)>,
    address: u64,
    features: FeatureSet,
    registers: &Registers,
) {
    for feature in features.names() {
        if !stop.run.cpu.runs(feature) {
            let stack = stack(stop.process, registers);
            let lacking = Lacking {
                function,
                address,
                feature,
                stack,
            };
            stop.run.findings.lacking.push(lacking);
        } else if !stop.run.identity.shown.runs(feature) {
            let cause = format!("it ran {feature}, which that CPU has, but this machine lacks");
            stop.unchecked("the rest of", &cause);
        }
    }
}

fn stack(process: &Process, r: &Registers) -> Vec<(usize, u64, Option<String>)> {
    #[rustfmt::skip]
    let by_dwarf_number = [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp,
        r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rip,
    ];
    let mapped = |m: &Mapping| (m.range.clone(), FileOffset(m.offset), m.file.module.clone());
    let mappings: Vec<_> = process.mappings.iter().map(mapped).collect();
    let frames = backtrace(
        &mappings,
        by_dwarf_number,
        &process.memory.read(r.rsp, STACK_COPIED),
    );
    let named = |(index, address): (usize, u64)| {
        let file = &process.mappings[index].file;
        let function = file
            .module
            .binary()
            .and_then(|binary| binary.function_at(address));
        (
            file.number,
            address,
            function.ok().flatten().map(|function| function.name),
        )
    };
    frames.unwrap_or_default().into_iter().map(named).collect()
}
