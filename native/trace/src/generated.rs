//! Follows *generated* code: what JIT compilers write, and data that a program makes executable.
//!
//! Such code can be rewritten or moved at any time, so it gets no traps. Instead PROT_EXEC is
//! *withheld* from its memory. When a thread faults there, that page is *granted* PROT_EXEC for as
//! long as the tracer single-steps the thread through it. Stepping is slow, but code that asks the
//! CPU is short and runs first. So after an allowance of steps, the memory gets PROT_EXEC for good,
//! and is reported as unchecked.

use std::io;
use std::ops::Range;

use avxkit_core::{Checkpoint, Effect, FileOffset};
use avxkit_perf::{LONGEST_INSTRUCTION, decoder};
use iced_x86::{Instruction, Mnemonic};
use libc::{PROT_EXEC, SIGSEGV};
use memchr::memmem;

use crate::procfs::{self, PAGE};
use crate::stop::Stop;
use crate::tracee::Registers;
use crate::{instructions, signals};

/// The steps that a process gets, and gets again after each `cpuid`. They are enough for HotSpot.
const ALLOWANCE: usize = 3000;
/// Granting a page and taking it back costs as much as this many steps.
const VISIT: usize = 10;
/// The steps that a page with a `cpuid` in it still gets, once the allowance is spent.
const LATE_ALLOWANCE: usize = 100;
const CPUID: &[u8] = &[0x0f, 0xa2];
/// The bit of rflags that makes the CPU single-step.
const TRAP_FLAG: u64 = 1 << 8;

/// Whether to withhold PROT_EXEC from new memory of this size. If not, it is noted as unchecked.
pub fn is_followed(stop: &mut Stop, size: u64) -> bool {
    // A single page is always followed, since libraries put a `cpuid` stub in one at any time.
    let is_affordable = stop.process.steps < ALLOWANCE || size <= PAGE;
    let is_followed = is_affordable && !stop.process.is_sandboxed;
    if !is_followed {
        note_unchecked(stop);
    }
    is_followed
}

/// At the entry of `mmap` or `mprotect`, takes PROT_EXEC out, so that the code faults when it runs.
pub fn withhold(stop: &mut Stop, call: Registers) -> io::Result<()> {
    if !is_followed(stop, call.rsi) {
        return Ok(());
    }
    note_at_exit(stop, call, call.rsi, call.rdx as i32);
    let rdx = call.rdx & !(PROT_EXEC as u64);
    stop.tracee.set_registers(&Registers { rdx, ..call })
}

/// At the entry of `mremap`, which may move memory from which PROT_EXEC is withheld.
pub fn follow_move(stop: &mut Stop, call: Registers) {
    if let Some((_, protection)) = withheld_at(stop, call.rdi) {
        note_at_exit(stop, call, call.rdx, protection);
    }
}

fn note_at_exit(stop: &mut Stop, call: Registers, size: u64, protection: i32) {
    stop.at_exit(call, move |stop, result| {
        // `mprotect` returns 0, and the others return the address.
        let start = if result == 0 { call.rdi } else { result };
        let end = start + size.next_multiple_of(PAGE);
        (stop.process.withheld).retain(|(old, _)| old.start < start || end < old.end);
        stop.process.withheld.push((start..end, protection));
        Ok(())
    });
}

/// The withheld memory that holds an address, and the protection that the program asked for.
fn withheld_at(stop: &Stop, address: u64) -> Option<(Range<u64>, i32)> {
    let mut all = stop.process.withheld.iter();
    all.rfind(|(range, _)| range.contains(&address)).cloned()
}

/// Handles a SIGSEGV for a forbidden access to `address`. Returns whether the tracer caused it.
pub fn fault(stop: &mut Stop, address: u64) -> io::Result<bool> {
    let is_fetch = address.wrapping_sub(stop.tracee.registers()?.rip) < LONGEST_INSTRUCTION as u64;
    let Some((range, protection)) = withheld_at(stop, address).filter(|_| is_fetch) else {
        return Ok(false);
    };
    let page = address & !(PAGE - 1);
    // The program may have unmapped parts of the range since, or changed their protection. Find
    // the part around `address` that is still as we left it.
    let areas = procfs::areas(stop.tracee.0);
    let intact = match areas.iter().find(|area| area.range.contains(&address)) {
        Some(area) if area.protection == protection & !PROT_EXEC => {
            area.range.start.max(range.start)..area.range.end.min(range.end)
        }
        // Another thread may have been granted the page since this one faulted. Try once more.
        Some(area) if area.protection & PROT_EXEC != 0 && stop.thread.retried != Some(address) => {
            stop.thread.retried = Some(address);
            return signals::restore(stop, SIGSEGV).map(|()| true);
        }
        Some(_) => return Ok(false),
        None => page..page + PAGE,
    };
    stop.thread.retried = None;
    signals::restore(stop, SIGSEGV)?;
    let has_cpuid = || memmem::find(&stop.process.memory.read(page, PAGE as usize), CPUID);
    if stop.process.steps >= ALLOWANCE && range == (page..page + PAGE) && has_cpuid().is_some() {
        stop.process.steps = ALLOWANCE - LATE_ALLOWANCE;
    }
    if stop.process.steps >= ALLOWANCE || stop.run.is_over {
        give_up(stop);
        return Ok(protect(stop, intact, protection).is_ok());
    }
    if let Err(error) = protect(stop, page..page + PAGE, protection) {
        let cause = format!("its generated code could not be made executable ({error})");
        stop.unchecked("the rest of", &cause);
        return Ok(false);
    }
    // Another thread could run the page unseen while it is granted.
    if stop.has_other_threads() {
        note_unchecked(stop);
    }
    stop.process.steps += VISIT;
    stop.thread.granted.push((page, protection));
    prepare_step(stop).map(|()| true)
}

/// Handles the SIGTRAP after a single step, and hides the trap flag from the program.
pub fn stepped(stop: &mut Stop) -> io::Result<()> {
    signals::restore(stop, libc::SIGTRAP)?;
    stop.process.steps += 1;
    let (mut registers, memory) = (stop.tracee.registers()?, &stop.process.memory);
    match (stop.thread.step.take(), memory.words(registers.rsp)) {
        (Some(Mnemonic::Pushfq), Ok([flags])) => {
            memory.write_words(registers.rsp, &[flags & !TRAP_FLAG])?
        }
        // After `popf`, the kernel takes the flag for the program's own and never clears it. Clear
        // it and stop stepping. The next instruction faults, and stepping starts anew.
        (Some(Mnemonic::Popfq), _) => {
            registers.eflags &= !TRAP_FLAG;
            stop.tracee.set_registers(&registers)?;
            return withhold_again(stop);
        }
        _ => {}
    }
    prepare_step(stop)
}

fn withhold_again(stop: &mut Stop) -> io::Result<()> {
    for (page, protection) in std::mem::take(&mut stop.thread.granted) {
        protect(stop, page..page + PAGE, protection & !PROT_EXEC)?;
    }
    Ok(())
}

/// Checks the thread's next instruction, or stops stepping if that lies outside its granted pages.
fn prepare_step(stop: &mut Stop) -> io::Result<()> {
    let rip = stop.tracee.registers()?.rip;
    if !(stop.thread.granted.iter()).any(|&(page, _)| page == rip & !(PAGE - 1)) {
        return withhold_again(stop);
    }
    let instruction = instruction_at(stop, rip);
    let mnemonic = instruction.mnemonic();
    // A system call could start a thread or a program that inherits the trap flag.
    if matches!(mnemonic, Mnemonic::Syscall | Mnemonic::INVALID) || stop.process.steps >= ALLOWANCE
    {
        give_up(stop);
        return Ok(());
    }
    stop.thread.step = Some(mnemonic);
    check(stop, &instruction)?;
    if mnemonic == Mnemonic::Cpuid {
        stop.process.steps = 0;
    }
    // If we answered a `cpuid` or `xgetbv`, rip has moved on to an instruction that is unchecked.
    match stop.tracee.registers()?.rip == rip {
        true => Ok(()),
        false => prepare_step(stop),
    }
}

/// Does what the shown CPU would do at an instruction that has no trap.
pub fn check(stop: &mut Stop, instruction: &Instruction) -> io::Result<()> {
    let as_point = |effect| Checkpoint {
        offset: FileOffset(0),
        address: instruction.ip(),
        length: instruction.len() as u8,
        function: 0,
        effect,
        is_sure: true,
    };
    Effect::of(instruction).map_or(Ok(()), |e| instructions::meet(stop, &as_point(e), None))
}

pub fn instruction_at(stop: &Stop, address: u64) -> Instruction {
    let bytes = stop.process.memory.read(address, LONGEST_INSTRUCTION);
    decoder(&bytes, address).decode()
}

/// Stops stepping, and leaves the granted pages executable.
fn give_up(stop: &mut Stop) {
    stop.thread.granted.clear();
    note_unchecked(stop);
}

pub fn note_unchecked(stop: &mut Stop) {
    let cause = "only the first instructions of such code are checked, where runtimes ask the CPU";
    stop.unchecked("generated code in", cause);
}

fn protect(stop: &mut Stop, range: Range<u64>, protection: i32) -> io::Result<()> {
    let arguments = [range.start, range.end - range.start, protection as u64, 0];
    stop.call(libc::SYS_mprotect, arguments).map(drop)
}
