//! Follows code that is in no file's code: that of JIT compilers, and code mapped from data.
//!
//! Such code can be rewritten or moved at any time, so it gets no traps. Its memory is mapped
//! without the right to run. When a thread faults there, the page may run for as long as the tracer
//! steps through it. Stepping is slow, but code that asks the CPU is short and runs first: after an
//! allowance of steps the memory gets its right for good, and is reported as unchecked.

use std::io;
use std::ops::Range;

use avxkit_core::Effect;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use libc::PROT_EXEC;
use memchr::memmem;

use crate::procfs::{self, PAGE, Status};
use crate::stop::Stop;
use crate::tracee::Registers;
use crate::{signals, traps};

/// For a process, renewed at each `cpuid`. It is enough for HotSpot to get to its first.
const ALLOWANCE: usize = 3000;
/// Granting a page and taking it back costs as much as this many steps.
const VISIT: usize = 10;
/// What a page that holds a `cpuid` still gets, once the allowance is spent.
const LATE_ALLOWANCE: usize = 100;
const LONGEST_INSTRUCTION: u64 = 15;
const TRAP_FLAG: u64 = 1 << 8;

/// Whether new executable memory of this size is to be withheld. If not, it is unchecked.
pub(crate) fn is_followed(stop: &mut Stop, size: u64) -> bool {
    // Libraries that ask the CPU from a buffer do so in a page of their own, at any time.
    let is_followed =
        !stop.process.is_sandboxed && (stop.process.steps < ALLOWANCE || size <= PAGE);
    if !is_followed {
        note_unchecked(stop);
    }
    is_followed
}

pub(crate) fn note_withheld(stop: &mut Stop, range: Range<u64>, protection: i32) {
    let withheld = &mut stop.process.withheld;
    withheld.retain(|(old, _)| old.start < range.start || range.end < old.end);
    withheld.push((range, protection));
}

/// Handles a fault on the rights of an address. Returns whether the tracer caused it.
pub(crate) fn fault(stop: &mut Stop, address: u64) -> io::Result<bool> {
    let registers = stop.tracee.registers()?;
    let is_fetch = address.wrapping_sub(registers.rip) < LONGEST_INSTRUCTION;
    let mut withheld = stop.process.withheld.iter().rev();
    let Some((range, protection)) = withheld
        .find(|(r, _)| is_fetch && r.contains(&address))
        .cloned()
    else {
        return Ok(false);
    };
    let page = address & !(PAGE - 1);
    // The program may have unmapped parts of the range since, or changed their rights.
    let areas = procfs::areas(stop.tracee.0).unwrap_or_default();
    let intact = match areas.iter().find(|area| area.range.contains(&address)) {
        Some(area) if area.protection == protection & !PROT_EXEC => {
            area.range.start.max(range.start)..area.range.end.min(range.end)
        }
        Some(area) => {
            // Another thread may have been granted the page since this one faulted.
            let may_run = area.protection & PROT_EXEC != 0;
            let is_ours = may_run && stop.thread.retried.replace(address) != Some(address);
            return if is_ours {
                signals::restore(stop, libc::SIGSEGV).map(|()| true)
            } else {
                Ok(false)
            };
        }
        None => page..page + PAGE,
    };
    stop.thread.retried = None;
    signals::restore(stop, libc::SIGSEGV)?;
    let is_single_page = range.end - range.start == PAGE;
    if stop.process.steps >= ALLOWANCE && is_single_page && asks_cpu(stop, page) {
        stop.process.steps = ALLOWANCE - LATE_ALLOWANCE;
    }
    if stop.process.steps >= ALLOWANCE || stop.run.is_over {
        give_up(stop);
        return Ok(protect(stop, intact, protection).is_ok());
    }
    if let Err(error) = protect(stop, page..page + PAGE, protection) {
        stop.unchecked(
            "the rest of",
            &format!("its code could not be made to run: {error}"),
        );
        return Ok(false);
    }
    // Another thread could run the page unseen while it is granted.
    if Status::of(stop.tracee.0)?.field("Threads") != "1" {
        note_unchecked(stop);
    }
    stop.process.steps += VISIT;
    stop.thread.granted.push((page, protection));
    prepare_step(stop, registers).map(|()| true)
}

fn asks_cpu(stop: &Stop, page: u64) -> bool {
    memmem::find(
        &stop.process.memory.read(page, PAGE as usize),
        &[0x0f, 0xa2],
    )
    .is_some()
}

/// After a single step. The flag that makes the CPU step must stay hidden from the program.
pub(crate) fn stepped(stop: &mut Stop) -> io::Result<()> {
    signals::restore(stop, libc::SIGTRAP)?;
    stop.process.steps += 1;
    let mut registers = stop.tracee.registers()?;
    match (
        stop.thread.step.take(),
        stop.process.memory.word(registers.rsp),
    ) {
        (Some(Mnemonic::Pushfq), Some(flags)) => {
            (stop.process.memory).write(registers.rsp, &(flags & !TRAP_FLAG).to_le_bytes())?;
        }
        // From here on the kernel would take the flag for the program's own, so start anew.
        (Some(Mnemonic::Popfq), _) => {
            registers.eflags &= !TRAP_FLAG;
            stop.tracee.set_registers(&registers)?;
            return end_visit(stop);
        }
        _ => {}
    }
    prepare_step(stop, registers)
}

fn end_visit(stop: &mut Stop) -> io::Result<()> {
    for (page, protection) in std::mem::take(&mut stop.thread.granted) {
        protect(stop, page..page + PAGE, protection & !PROT_EXEC)?;
    }
    Ok(())
}

/// Checks the next instruction, or ends the visit.
fn prepare_step(stop: &mut Stop, mut registers: Registers) -> io::Result<()> {
    loop {
        let page = registers.rip & !(PAGE - 1);
        if !stop.thread.granted.iter().any(|granted| granted.0 == page) {
            return end_visit(stop);
        }
        let instruction = instruction_at(stop, registers.rip);
        // A system call could start a thread or a program that goes on stepping.
        let is_hard = matches!(
            instruction.mnemonic(),
            Mnemonic::Syscall | Mnemonic::INVALID
        );
        if is_hard || stop.process.steps >= ALLOWANCE {
            give_up(stop);
            return Ok(());
        }
        stop.thread.step = Some(instruction.mnemonic());
        if !check(stop, &instruction, &mut registers)? {
            return Ok(());
        }
    }
}

/// Notes what an instruction with no trap needs. Returns whether it was answered, and passed.
pub(crate) fn check(
    stop: &mut Stop,
    instruction: &Instruction,
    registers: &mut Registers,
) -> io::Result<bool> {
    let (Some(effect), before) = (Effect::of(instruction), *registers) else {
        return Ok(false);
    };
    let needed = traps::act(stop, effect, registers, instruction.len() as u64);
    let new = stop.run.seen_in_generated.add(needed);
    traps::note_lacking(stop, None, before.rip, new, &before);
    if effect == Effect::Cpuid && !stop.thread.granted.is_empty() {
        stop.process.steps = 0;
    }
    stop.tracee.set_registers(registers)?;
    Ok(registers.rip != before.rip)
}

pub(crate) fn instruction_at(stop: &Stop, address: u64) -> Instruction {
    let bytes = stop
        .process
        .memory
        .read(address, LONGEST_INSTRUCTION as usize);
    Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).decode()
}

fn give_up(stop: &mut Stop) {
    stop.thread.granted.clear();
    note_unchecked(stop);
}

pub(crate) fn note_unchecked(stop: &mut Stop) {
    let cause = "it is followed only for its first steps, which is where runtimes ask the CPU";
    stop.unchecked("generated code in", cause);
}

fn protect(stop: &mut Stop, range: Range<u64>, protection: i32) -> io::Result<()> {
    stop.call(
        libc::SYS_mprotect,
        [range.start, range.end - range.start, protection as u64, 0],
    )
}
