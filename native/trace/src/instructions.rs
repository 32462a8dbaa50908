//! Does what the CPU that is shown would do at an instruction, and notes what that needs.

use std::io;

use avxkit_core::{Checkpoint, Effect, FeatureSet, FileOffset};
use avxkit_perf::backtrace;

use crate::files::CodeFile;
use crate::findings::{Function, Lacking};
use crate::probes;
use crate::stop::{Mapping, Process, Stop};
use crate::tracee::Registers;

const STACK_COPIED: usize = 256 << 10;
/// An older CPU runs `lzcnt` as `bsr`, and raises no SIGILL.
const LZCNT: &str = "abm";

/// For a thread whose rip is at an instruction with this effect and length. `origin` is None in
/// generated code.
///
/// `cpuid` and `xgetbv` are answered, and rip moves past them. Any other instruction is left to
/// run, even if the CPU lacks it, unless the program expects SIGILL for it.
pub fn meet(
    stop: &mut Stop,
    effect: Effect,
    length: usize,
    origin: Option<(&CodeFile, &Checkpoint)>,
) -> io::Result<()> {
    let mut registers = stop.tracee.registers()?;
    let needed = match effect {
        Effect::Needs(features) => features,
        Effect::Xgetbv if !stop.run.cpu.runs("xsave") => FeatureSet::matching(|f| f == "xsave"),
        _ => FeatureSet::default(),
    };
    let function = origin.map(|(file, point)| (file.number, point.function));
    let new = stop.run.unseen(function, needed);
    if !new.is_empty() && !stop.run.is_over {
        let faults = new.names().any(|f| f != LZCNT && !stop.run.cpu.runs(f));
        let is_probe = faults && probes::signal_if_expected(stop)?;
        note(stop, new, origin, is_probe, &registers);
        if is_probe {
            return Ok(());
        }
    }
    stop.run.seen.entry(function).or_default().add(new);
    match effect {
        Effect::Needs(_) => return Ok(()),
        Effect::Cpuid => {
            let (leaf, subleaf) = (registers.rax as u32, registers.rcx as u32);
            let answer = stop.run.identity.cpuid(stop.tracee.0, leaf, subleaf);
            [registers.rax, registers.rbx, registers.rcx, registers.rdx] = answer.map(u64::from);
        }
        Effect::Xgetbv => (registers.rax, registers.rdx) = (stop.run.identity.xgetbv(), 0),
    }
    registers.rip += length as u64;
    stop.tracee.set_registers(&registers)
}

/// Adds to the findings that a function has come to an instruction with these features.
fn note(
    stop: &mut Stop,
    features: FeatureSet,
    origin: Option<(&CodeFile, &Checkpoint)>,
    is_probe: bool,
    registers: &Registers,
) {
    let function = origin.map(|(file, point)| (file.number, point.function));
    let found = origin.and_then(|(file, point)| file.function_at(point.function));
    if let Some((id, found)) = function.zip(found) {
        let known = stop.run.findings.reached.entry(id).or_insert(Function {
            fingerprint: found.tally.fingerprint.to_hex(),
            name: found.name,
            symbol: found.symbol,
            aliases: found.aliases,
            ifunc: found.ifunc,
            features: Default::default(),
        });
        known.features.extend(features.names());
    }
    for feature in features.names() {
        // A probe keeps its trap, and so comes here each time that it runs.
        let is_same = |l: &Lacking| l.is_probe && (l.function, l.feature) == (function, feature);
        let is_repeated = is_probe && stop.run.findings.lacking.iter().any(is_same);
        if !stop.run.cpu.runs(feature) && !is_repeated {
            stop.run.findings.lacking.push(Lacking {
                function,
                address: origin.map_or(registers.rip, |(_, point)| point.address),
                feature,
                is_probe,
                stack: stack(stop.process, registers),
            });
        } else if !is_probe && !stop.run.identity.shown.runs(feature) {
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
    let bytes = process.memory.read(r.rsp, STACK_COPIED);
    let frames = backtrace(&mappings, by_dwarf_number, &bytes).unwrap_or_default();
    let named = |(index, address): (usize, u64)| {
        let file = &process.mappings[index].file;
        let name = file.function_at(address).map(|function| function.name);
        (file.number, address, name)
    };
    frames.into_iter().map(named).collect()
}
