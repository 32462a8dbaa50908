//! Does what the shown CPU would do at an instruction, and notes the features that it needs.

use std::io;

use avxkit_core::{Checkpoint, Effect, FeatureSet};
use avxkit_perf::backtrace;

use crate::files::CodeFile;
use crate::findings::{Function, Lacking};
use crate::probes;
use crate::stop::{Mapping, Process, Stop};
use crate::tracee::Registers;

const STACK_COPIED: usize = 256 << 10;
/// An older CPU runs `lzcnt` as `bsr`, and raises no SIGILL.
const LZCNT: &str = "abm";

/// For a thread whose rip is at this checkpoint. `file` is None in generated code.
///
/// `cpuid` and `xgetbv` are answered, and rip moves past them. Any other instruction is left to
/// run, even if the CPU lacks it, unless the program expects SIGILL for it.
pub fn meet(stop: &mut Stop, point: &Checkpoint, file: Option<&CodeFile>) -> io::Result<()> {
    let (mut registers, cpu) = (stop.tracee.registers()?, &stop.run.cpu.asked);
    let needed = match point.effect {
        Effect::Needs(features) => features,
        Effect::Xgetbv if !cpu.runs("xsave") => FeatureSet::matching(|f| f == "xsave"),
        _ => FeatureSet::default(),
    };
    let function = (file.map_or(0, |file| file.number), point.function);
    let new = stop.run.unseen(function, needed);
    if !new.is_empty() && !stop.run.is_over {
        let faults = new.names().any(|name| name != LZCNT && !cpu.runs(name));
        let is_probe = faults && probes::signal_if_expected(stop)?;
        if let Some(found) = file.and_then(|file| file.function_at(point.function)) {
            let entry = stop.run.findings.reached.entry(function);
            let reached = entry.or_insert(Function {
                fingerprint: found.tally.fingerprint.to_hex(),
                name: found.name,
                symbol: found.symbol,
                aliases: found.aliases,
                ifunc: found.ifunc,
                features: Default::default(),
            });
            reached.features.extend(new.names());
        }
        for feature in new.names() {
            // A probe keeps its trap, and so comes here each time that it runs.
            let is_same =
                |l: &Lacking| l.is_probe && l.function == function && l.feature == feature;
            let is_repeated = is_probe && stop.run.findings.lacking.iter().any(is_same);
            if !stop.run.cpu.asked.runs(feature) && !is_repeated {
                stop.run.findings.lacking.push(Lacking {
                    function,
                    address: point.address,
                    feature,
                    is_probe,
                    stack: stack(stop.process, &registers),
                });
            } else if !is_probe && !stop.run.cpu.shown.runs(feature) {
                let cause = format!("it ran {feature}, which that CPU has, but this machine lacks");
                stop.unchecked("the rest of", &cause);
            }
        }
        if is_probe {
            return Ok(());
        }
    }
    stop.run.seen.entry(function).or_default().add(new);
    match point.effect {
        Effect::Needs(_) => return Ok(()),
        Effect::Cpuid => {
            let (leaf, subleaf) = (registers.rax as u32, registers.rcx as u32);
            let answer = stop.run.cpu.cpuid(stop.tracee.0, leaf, subleaf);
            [registers.rax, registers.rbx, registers.rcx, registers.rdx] = answer.map(u64::from);
        }
        Effect::Xgetbv => (registers.rax, registers.rdx) = (stop.run.cpu.xgetbv(), 0),
    }
    registers.rip += u64::from(point.length);
    stop.tracee.set_registers(&registers)
}

fn stack(process: &Process, r: &Registers) -> Vec<(usize, u64, Option<String>)> {
    #[rustfmt::skip]
    let by_dwarf_number = [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp,
        r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rip,
    ];
    let mapped = |m: &Mapping| (m.range.clone(), m.offset, m.file.module.clone());
    let bytes = process.memory.read(r.rsp, STACK_COPIED);
    let frames = backtrace(process.mappings.iter().map(mapped), by_dwarf_number, &bytes);
    let named = |(index, address): (usize, u64)| {
        let file = &process.mappings[index].file;
        let name = file.function_at(address).map(|function| function.name);
        (file.number, address, name)
    };
    frames.into_iter().map(named).collect()
}
