//! The instructions at which a tracer must stop a program to run it as another CPU.
//!
//! A tracer overwrites them, so a guess will not do. The scan takes bytes for code if they look like
//! code. Here something must also lead to them, and nothing may read them.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic};
use memchr::memmem;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::binary::Binary;
use crate::decode::{FeatureSet, Reference, Use, features, padding};
use crate::error::Result;
use crate::flow::{Mention, Mentions, PointerUse, Reading, falls_through, index_at, pointer_use};
use crate::formats::{Extent, FileOffset, Region, Role};
use crate::recover::{Program, holder};
use Evidence::{Exported, Passed, PointedTo, Read, Run};

const CPUID: &[u8] = &[0x0f, 0xa2];
const XGETBV: &[u8] = &[0x0f, 0x01, 0xd0];

/// Why an instruction can behave otherwise on another CPU.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Cpuid,
    Xgetbv,
    Needs(FeatureSet),
}

impl Effect {
    pub fn of(instruction: &Instruction) -> Option<Self> {
        match instruction.mnemonic() {
            Mnemonic::Cpuid => Some(Effect::Cpuid),
            Mnemonic::Xgetbv => Some(Effect::Xgetbv),
            _ if features(instruction).is_empty() => None,
            _ => Some(Effect::Needs(features(instruction))),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Checkpoint {
    pub offset: FileOffset,
    pub address: u64,
    pub length: u8,
    /// The address of the function that holds it.
    pub function: u64,
    pub effect: Effect,
    /// If not, it lies in one of the `undecided` stretches.
    pub is_sure: bool,
}

#[derive(Default)]
pub struct Checkpoints {
    /// In file order. No instruction with an effect runs without one with that effect being reached.
    pub all: Vec<Checkpoint>,
    /// Where the file has bytes that may be a function or a table. Only running them would tell.
    pub undecided: Vec<Range<u64>>,
    /// Where the file holds code.
    pub code: Vec<Range<u64>>,
}

impl Binary {
    pub fn checkpoints(&self) -> Result<Checkpoints> {
        self.program().map(checkpoints)
    }
}

/// What a file does with some of its bytes. A later kind overrules an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// A global symbol with no type, which assembly often leaves out. Other files may call it.
    Exported,
    Passed,
    PointedTo,
    Read,
    Run,
}

type Facts = BTreeSet<(u64, Evidence)>;

fn strongest(facts: &Facts, extent: &Extent) -> Option<Evidence> {
    let inside = facts.range((extent.start, Exported)..(extent.end, Exported));
    inside.map(|&(_, evidence)| evidence).max()
}

/// Of one function.
#[derive(Default)]
struct Survey {
    sure: Vec<Checkpoint>,
    /// Code that only other functions could vouch for.
    doubtful: Vec<(Extent, Vec<Checkpoint>)>,
    /// Nothing declares it, and it jumps to an address that it has added up. The cases of that
    /// switch lie after it, and may have been cut off as functions of their own.
    has_loose_cases: bool,
}

fn checkpoints(program: &Program) -> Checkpoints {
    let (image, finders) = (&program.image, [CPUID, XGETBV].map(memmem::Finder::new));
    let may_have_effects = |(function, baseline): &(&Extent, &Option<u32>)| {
        baseline.is_none() || (finders.iter()).any(|f| f.find(image.code_of(function)).is_some())
    };
    let functions = program.functions.par_iter().zip(&program.baseline);
    let surveys: Vec<_> = (functions.with_max_len(64).filter(may_have_effects))
        .map(|(function, _)| (function, survey(program, function)))
        .collect();
    let mut found = Checkpoints::default();
    let (mut doubtful, mut loose_cases) = (Vec::new(), Vec::new());
    for (function, survey) in surveys {
        let is_next = |last: &&mut Extent| {
            !program.has_unwind_data(function)
                && padding::is_all_instructions(image.code_between(last.end, function.start))
        };
        match loose_cases.last_mut().filter(is_next) {
            Some(last) => last.end = function.end,
            None => loose_cases.extend(survey.has_loose_cases.then(|| function.clone())),
        }
        found.all.extend(survey.sure);
        doubtful.extend(survey.doubtful);
    }
    let extents: Vec<_> = doubtful.iter().map(|(extent, _)| extent.clone()).collect();
    let facts = LazyCell::new(|| gather_facts(program, &extents));
    let refers = |extent: &Extent| refers_to_the_file(program, extent);
    // Libraries with much assembly store pointers to thousands of kernels, too many to wait for.
    let is_kernel = |at| matches!(strongest(&facts, at), Some(Exported | PointedTo)) && refers(at);
    let has_dispatch_tables = extents.iter().any(is_kernel);
    for (extent, points) in doubtful {
        let is_sure = match strongest(&facts, &extent) {
            Some(Read) => continue,
            Some(Run) => true,
            _ if refers(&extent) || holder(&loose_cases, extent.start).is_some() => true,
            None => continue,
            Some(Exported | PointedTo) => has_dispatch_tables,
            Some(Passed) => false,
        };
        let offset = |address| program.region_of(&extent).offset_of(address).0;
        (found.undecided).extend((!is_sure).then(|| offset(extent.start)..offset(extent.end)));
        (found.all).extend(points.into_iter().map(|p| Checkpoint { is_sure, ..p }));
    }
    found.all.sort_by_key(|point| point.offset.0);
    let stored = |region: &Region| region.offset.0..region.offset_of(region.end()).0;
    found.code = image.code.iter().map(stored).collect();
    found
}

/// Whether an instruction's 32-bit distance leads to another part of the file. In a table that
/// happens to decode, it would lead anywhere.
fn refers_to_the_file(program: &Program, extent: &Extent) -> bool {
    let mut code = program.instructions(extent);
    code.retain(|instruction| !instruction.is_jcc_short() && !instruction.is_jmp_short());
    (code.iter().filter_map(Reference::made_by)).any(|Reference { target, how }| {
        let is_loaded = program.image.memory.bytes_from(target).is_some();
        how != Use::Label && !extent.contains(&target) && is_loaded
    })
}

fn survey(program: &Program, function: &Extent) -> Survey {
    let (code, mut survey) = (program.instructions(function), Survey::default());
    // A call to a `pop` does not return. It takes the address of the data that follows it.
    let skips_data = |call: &Instruction| {
        let target = call.near_branch_target();
        let callee = || program.image.code_between(target, function.end);
        call.is_call_near()
            && target > call.next_ip()
            && matches!(callee(), [0x58..=0x5f, ..] | [0x41, 0x58..=0x5f, ..])
    };
    // A debugger can resume a program after `int3`.
    let runs_into = |first: &Instruction, next: &Instruction| {
        let goes_on = falls_through(first) || first.mnemonic() == Mnemonic::Int3;
        goes_on && first.next_ip() == next.ip() && !skips_data(first)
    };
    let mut reached = vec![false; code.len()];
    let mut pending = Vec::from_iter(index_at(&code, function.start));
    while let Some(at) = pending.pop() {
        if !std::mem::replace(&mut reached[at], true) {
            let (this, next) = (&code[at], code.get(at + 1));
            pending.extend(index_at(&code, this.near_branch_target()));
            pending.extend(next.filter(|next| runs_into(this, next)).map(|_| at + 1));
        }
    }

    let has_unwind_data = program.has_unwind_data(function);
    let symbols = (program.symbols).within(&(function.start..function.start + 1));
    let is_declared = has_unwind_data || symbols.iter().any(|symbol| symbol.is_function());
    // Nothing that can be followed leads to the cases of a switch, or to exception handlers.
    let hides_entries = |instruction: &Instruction| {
        instruction.flow_control() == FlowControl::IndirectBranch
            || has_unwind_data && instruction.mnemonic() == Mnemonic::Call
    };
    let has_hidden_entries = !is_declared || code.iter().any(hides_entries);
    let own_facts = LazyCell::new(|| uses_by(program, &code, |at| function.contains(&at)));
    let mut first = 0;
    for piece in code.chunk_by(runs_into) {
        let skipped = reached[first..][..piece.len()].partition_point(|&is_reached| !is_reached);
        let is_data = first > 0 && skips_data(&code[first - 1]);
        first += piece.len();
        let entered = piece.get(skipped).map(Instruction::ip);
        let unreached = piece[0].ip()..entered.unwrap_or(piece[piece.len() - 1].next_ip());
        let mut points = points_in(program, function, piece);
        let count = points.partition_point(|point| point.address < unreached.end);
        survey.sure.extend(points.drain(count..));
        match has_hidden_entries {
            _ if points.is_empty() || is_data => {}
            true if strongest(&own_facts, &unreached) == Some(Read) => {}
            true => survey.sure.extend(points),
            false => survey.doubtful.push((unreached, points)),
        }
    }
    if !is_declared {
        survey.has_loose_cases = jumps_to_a_sum(&code);
        let points = std::mem::take(&mut survey.sure);
        (survey.doubtful).extend((!points.is_empty()).then(|| (function.clone(), points)));
    }
    survey
}

/// Control may join a straight run at any place, but then goes on to its end. So a run's last
/// instruction with some needs is enough, and the first is added to name the one that would crash.
fn points_in(program: &Program, function: &Extent, code: &[Instruction]) -> Vec<Checkpoint> {
    let mut points = Vec::new();
    for run in code.split_inclusive(|last| last.flow_control() != FlowControl::Next) {
        let mut ends: Vec<(Effect, [&Instruction; 2])> = Vec::new();
        for (effect, instruction) in run.iter().filter_map(|i| Some((Effect::of(i)?, i))) {
            match ends.iter_mut().find(|(seen, _)| *seen == effect) {
                Some((Effect::Needs(_), [_, last])) => *last = instruction,
                _ => ends.push((effect, [instruction; 2])),
            }
        }
        for (effect, instructions) in ends {
            points.extend(instructions.map(|instruction| Checkpoint {
                offset: program.region_of(function).offset_of(instruction.ip()),
                address: instruction.ip(),
                length: instruction.len() as u8,
                function: function.start,
                effect,
                is_sure: true,
            }));
        }
    }
    points.sort_unstable_by_key(|point| point.address);
    points.dedup_by_key(|point| point.address);
    points
}

fn jumps_to_a_sum(code: &[Instruction]) -> bool {
    let mut sums = FxHashSet::default();
    (code.iter().filter(|i| i.op0_register().is_gpr64())).any(|i| {
        if matches!(i.mnemonic(), Mnemonic::Add | Mnemonic::Lea) && !i.is_ip_rel_memory_operand() {
            sums.insert(i.op0_register());
        }
        i.mnemonic() == Mnemonic::Jmp && sums.contains(&i.op0_register())
    })
}

/// From the whole file, about these sorted ranges.
fn gather_facts(program: &Program, extents: &[Extent]) -> Facts {
    let is_wanted = |at| holder(extents, at).is_some();
    let mentions = Mentions::new(program, Reading::Quick, |at| is_wanted(at).then_some(at));
    let (jumps, others): (Vec<&Mention>, Vec<_>) =
        (mentions.within(0..u64::MAX).iter()).partition(|mention| mention.how >= Use::Jump);
    let users: BTreeSet<_> = others.into_iter().map(Mention::function).collect();
    let code = (users.into_iter()).map(|user| program.instructions(&program.functions[user]));
    let labels = (program.symbols.all().iter()).filter(|s| s.role == Role::Label && s.global);
    (program.image.entries.iter().map(|&entry| (entry, Run)))
        .chain(jumps.iter().map(|jump| (jump.address, Run)))
        .chain(code.flat_map(|code| uses_by(program, &code, is_wanted)))
        .chain((program.pointers().all.iter()).map(|&(_, target)| (target, PointedTo)))
        .chain(labels.map(|label| (label.address, Exported)))
        .filter(|&(at, _)| is_wanted(at))
        .collect()
}

/// What a function does with the wanted addresses that it reads or takes.
fn uses_by(program: &Program, code: &[Instruction], is_wanted: impl Fn(u64) -> bool) -> Facts {
    let (image, mut facts) = (&program.image, Facts::new());
    for (index, instruction) in code.iter().enumerate() {
        let made = Reference::made_by(instruction).filter(|made| is_wanted(made.target));
        let read = made.filter(|made| made.how <= Use::Through);
        facts.extend(read.map(|made| (made.target, Read)));
        if let Some(target) = made.and_then(|made| made.taken_address(image)) {
            match pointer_use(program, code, index) {
                // Assembly also takes a label in its code as the base for constants elsewhere.
                PointerUse::Read(distance) if image.is_code(target.wrapping_add(distance)) => {
                    facts.extend([(target, Read), (target.wrapping_add(distance), Read)]);
                }
                PointerUse::Passed => facts.extend([(target, Passed)]),
                PointerUse::Read(_) | PointerUse::Kept => facts.extend([(target, PointedTo)]),
            }
        }
    }
    facts
}
