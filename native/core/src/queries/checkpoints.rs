//! The instructions at which a tracer must stop a program to run it as another CPU.
//!
//! A tracer overwrites them, so a guess will not do. The scan takes bytes for code if they look like
//! code. Here something must also lead to them, and nothing may read them.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic};
use memchr::memmem;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::binary::Binary;
use crate::decode::{FeatureSet, Reference, Use, features, padding, skim};
use crate::error::Result;
use crate::flow::{PointerUse, pointer_use};
use crate::formats::{Extent, FileOffset, Role};
use crate::recover::{Program, holder};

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
            _ => {
                (Some(features(instruction)).filter(|needed| !needed.is_empty())).map(Effect::Needs)
            }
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
        self.with_kept_program(checkpoints)
    }

    /// The address of a symbol in the code, whatever its type.
    pub fn label(&self, name: &str) -> Result<Option<u64>> {
        self.with_kept_program(|program| {
            let mut symbols = program.symbols.all().iter();
            symbols.find(|s| s.name.is(name)).map(|s| s.address)
        })
    }
}

/// Instructions that run into each other, up to a jump or a return.
#[derive(Default)]
struct Piece {
    extent: Extent,
    points: Vec<Checkpoint>,
    targets: Vec<u64>,
    /// The first address in it that control is known to reach.
    entered: Option<u64>,
}

#[derive(Default)]
struct Survey {
    sure: Vec<Checkpoint>,
    /// Code that only other functions could vouch for.
    doubtful: Vec<(Extent, Vec<Checkpoint>)>,
    /// Those that lead to code, each with the index of the function that makes it.
    references: Vec<(usize, Reference)>,
    /// Nothing declares it, and it jumps to an address that it has added up. The cases of that
    /// switch lie after it, and may have been cut off as functions of their own.
    has_loose_cases: bool,
    extent: Extent,
}

fn checkpoints(program: &Program) -> Checkpoints {
    let finders = [CPUID, XGETBV].map(memmem::Finder::new);
    let may_have_effects = |&index: &usize| {
        let Extent { start, end } = program.functions[index];
        let code = program.image.code_between(start, end);
        program.baseline[index].is_none() || finders.iter().any(|f| f.find(code).is_some())
    };
    let indexes = (0..program.functions.len()).into_par_iter();
    let surveys: Vec<_> = (indexes.with_max_len(64).filter(may_have_effects))
        .map(|index| survey(program, index))
        .collect();
    let mut found = Checkpoints::default();
    let (mut doubtful, mut references) = (Vec::new(), Vec::new());
    let mut loose_cases: Vec<Extent> = Vec::new();
    for survey in surveys {
        let Extent { start, end } = survey.extent;
        let is_next = |last: &&mut Extent| {
            !program.has_unwind_data(&survey.extent)
                && padding::is_all_instructions(program.image.code_between(last.end, start))
        };
        match loose_cases.last_mut().filter(is_next) {
            Some(last) => last.end = end,
            None => loose_cases.extend(survey.has_loose_cases.then_some(start..end)),
        }
        found.all.extend(survey.sure);
        doubtful.extend(survey.doubtful);
        references.extend(survey.references);
    }
    let extents: Vec<_> = doubtful.iter().map(|(extent, _)| extent.clone()).collect();
    let evidence = gather_evidence(program, &extents, references);
    let refers: Vec<_> = extents
        .iter()
        .map(|extent| refers_to_the_file(program, extent))
        .collect();
    // Libraries with much assembly store pointers to thousands of kernels, too many to wait for.
    let mut pairs = evidence.iter().zip(&refers);
    let has_dispatch_tables = pairs.any(|(&kind, &refers)| kind == Evidence::PointedTo && refers);
    for (((extent, points), evidence), refers) in doubtful.into_iter().zip(evidence).zip(refers) {
        let is_sure = match evidence {
            Evidence::Read => continue,
            Evidence::Run => true,
            _ if refers || holder(&loose_cases, extent.start).is_some() => true,
            Evidence::None => continue,
            Evidence::PointedTo => has_dispatch_tables,
            Evidence::Passed => false,
        };
        if !is_sure {
            let start = points[0].offset.0 - (points[0].address - extent.start);
            found
                .undecided
                .push(start..start + (extent.end - extent.start));
        }
        found.all.extend(
            points
                .into_iter()
                .map(|point| Checkpoint { is_sure, ..point }),
        );
    }
    found.all.sort_by_key(|point| point.offset.0);
    let regions = program.image.code.iter();
    found.code = (regions.map(|r| r.offset.0..r.offset.0 + r.bytes.len() as u64)).collect();
    found
}

/// Whether an instruction's 32-bit distance leads to another part of the file. In a table that
/// happens to decode, it would lead anywhere.
fn refers_to_the_file(program: &Program, extent: &Extent) -> bool {
    let mut refers = false;
    program.decode(extent, |instruction, _| {
        refers |= Reference::made_by(instruction).is_some_and(|Reference { target, how }| {
            let is_distance =
                how != Use::Label && !instruction.is_jcc_short() && !instruction.is_jmp_short();
            is_distance
                && !extent.contains(&target)
                && program.image.memory.bytes_from(target).is_some()
        });
    });
    refers
}

fn survey(program: &Program, index: usize) -> Survey {
    let function = &program.functions[index];
    let mut survey = Survey {
        extent: function.clone(),
        ..Survey::default()
    };
    let mut sums = FxHashSet::default();
    let mut pieces: Vec<Piece> = Vec::new();
    let (mut has_stopped, mut has_switch, mut has_call) = (true, false, false);
    // Control may join a straight run at any place, but then goes on to its end. So a run's last
    // instruction with an effect is enough, and the first is added to name the one that would crash.
    let mut in_run: Vec<(Effect, Option<usize>)> = Vec::new();
    let region = program.region_of(function);
    program.decode(function, |instruction, _| {
        let address = instruction.ip();
        if has_stopped || pieces.last().is_some_and(|last| last.extent.end != address) {
            pieces.push(Piece::default());
            in_run.clear();
        }
        let piece = pieces.last_mut().expect("one was just added");
        if piece.extent.is_empty() {
            piece.extent.start = address;
        }
        piece.extent.end = instruction.next_ip();
        if let Some(effect) = Effect::of(instruction) {
            let point = Checkpoint {
                offset: FileOffset(region.offset.0 + (address - region.address)),
                address,
                length: instruction.len() as u8,
                function: function.start,
                effect,
                is_sure: true,
            };
            let is_repeat = |seen| seen == effect && matches!(effect, Effect::Needs(_));
            match in_run.iter_mut().find(|(seen, _)| is_repeat(*seen)) {
                Some((_, Some(last))) => piece.points[*last] = point,
                Some((_, last)) => {
                    *last = Some(piece.points.len());
                    piece.points.push(point);
                }
                None => {
                    in_run.push((effect, None));
                    piece.points.push(point);
                }
            }
        }
        if let Some(reference) = Reference::made_by(instruction) {
            if reference.how >= Use::Jump && function.contains(&reference.target) {
                piece.targets.push(reference.target);
            } else if program.image.region_at(reference.target).is_some() {
                survey.references.push((index, reference));
            }
        }
        let flow = instruction.flow_control();
        if flow != FlowControl::Next {
            in_run.clear();
        }
        has_switch |= flow == FlowControl::IndirectBranch;
        let register = Some(instruction.op0_register()).filter(|register| register.is_gpr64());
        match instruction.mnemonic() {
            Mnemonic::Add | Mnemonic::Lea if !instruction.is_ip_rel_memory_operand() => {
                sums.extend(register)
            }
            Mnemonic::Jmp => survey.has_loose_cases |= register.is_some_and(|r| sums.contains(&r)),
            _ => {}
        }
        has_call |= instruction.mnemonic() == Mnemonic::Call;
        // A call to a `pop` does not return. It takes the address of the data that follows it.
        let target = instruction.near_branch_target();
        let skips_data = flow == FlowControl::Call
            && (instruction.next_ip() + 1..function.end).contains(&target)
            && matches!(
                program.image.code_between(target, target + 2),
                [0x58..=0x5f, ..] | [0x41, 0x58..=0x5f]
            );
        if skips_data {
            survey
                .references
                .push((index, Reference::new(instruction.next_ip(), Use::Load)));
        }
        has_stopped = skips_data
            || matches!(
                flow,
                FlowControl::UnconditionalBranch
                    | FlowControl::IndirectBranch
                    | FlowControl::Return
                    | FlowControl::Exception
            );
    });
    enter(&mut pieces, function.start);

    let has_unwind_data = program.has_unwind_data(function);
    let symbols = program
        .symbols
        .within(&(function.start..function.start + 1));
    let is_declared = has_unwind_data || symbols.iter().any(|symbol| symbol.is_function());
    // Nothing that can be followed leads to the cases of a switch, or to exception handlers.
    let has_hidden_entries = has_switch || (has_call && has_unwind_data);
    let mut whole = Vec::new();
    let mut unreached = Vec::new();
    for piece in pieces {
        let entered = piece.entered.unwrap_or(piece.extent.end);
        let (reached, rest): (Vec<_>, Vec<_>) =
            (piece.points.into_iter()).partition(|point| point.address >= entered);
        whole.extend(reached);
        unreached.extend((!rest.is_empty()).then_some((piece.extent.start..entered, rest)));
    }
    if has_hidden_entries || !is_declared {
        let extents: Vec<_> = unreached.iter().map(|(extent, _)| extent.clone()).collect();
        let own = weigh(program, &extents, &survey.references);
        let unread = (unreached.drain(..).zip(own)).filter(|(_, own)| *own != Evidence::Read);
        whole.extend(unread.flat_map(|((_, points), _)| points));
    }
    survey.doubtful = unreached;
    survey.has_loose_cases &= !is_declared;
    match is_declared {
        true => survey.sure = whole,
        false if whole.is_empty() => {}
        false => survey.doubtful.push((function.clone(), whole)),
    }
    survey
}

/// Marks what direct jumps and calls lead to from an address.
fn enter(pieces: &mut [Piece], start: u64) {
    let mut pending = vec![start];
    while let Some(address) = pending.pop() {
        let index = pieces.partition_point(|piece| piece.extent.end <= address);
        if let Some(piece) = pieces.get_mut(index).filter(|p| p.extent.start <= address) {
            piece.entered = Some(piece.entered.map_or(address, |known| known.min(address)));
            pending.append(&mut piece.targets);
        }
    }
}

/// What the rest of a file does with some bytes. A later kind overrules an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    None,
    Passed,
    PointedTo,
    Read,
    Run,
}

fn gather_evidence(
    program: &Program,
    extents: &[Extent],
    mut references: Vec<(usize, Reference)>,
) -> Vec<Evidence> {
    if extents.is_empty() {
        return Vec::new();
    }
    let image = &program.image;
    let baseline = (0..program.functions.len()).filter(|&index| program.baseline[index].is_some());
    let (indexes, functions): (Vec<_>, Vec<_>) =
        (baseline.map(|index| (index, program.functions[index].clone()))).unzip();
    skim(image, &functions, |at, reference| {
        if holder(extents, reference.target).is_some() {
            references.push((indexes[at], reference));
        }
    });
    let mut evidence = weigh(program, extents, &references);
    let mut point_to = |address, kind: Evidence| {
        if let Some(index) = holder(extents, address) {
            evidence[index] = kind.max(evidence[index]);
        }
    };
    image
        .entries
        .iter()
        .for_each(|&entry| point_to(entry, Evidence::Run));
    (image.tables.pointers()).for_each(|(_, pointer)| point_to(pointer, Evidence::PointedTo));
    if image.is_position_dependent() {
        let words = image
            .memory
            .words()
            .filter(|&(at, _)| image.region_at(at).is_none());
        words.for_each(|(_, word)| point_to(word, Evidence::PointedTo));
    }
    // Assembly often leaves out a function's type. Other files may call one that it exports.
    for symbol in program.symbols.all() {
        if symbol.role == Role::Label && symbol.global {
            let is_unused =
                holder(extents, symbol.address).filter(|&i| evidence[i] == Evidence::None);
            is_unused
                .into_iter()
                .for_each(|index| evidence[index] = Evidence::PointedTo);
        }
    }
    evidence
}

/// The evidence that instructions give about each extent.
fn weigh(
    program: &Program,
    extents: &[Extent],
    references: &[(usize, Reference)],
) -> Vec<Evidence> {
    let mut evidence = vec![Evidence::None; extents.len()];
    let mut add = |address, kind: Evidence| {
        if let Some(index) = holder(extents, address) {
            evidence[index] = kind.max(evidence[index]);
        }
    };
    let takes_address = |reference: &Reference| {
        holder(extents, reference.target).is_some()
            && (reference.how == Use::Address
                || (reference.how == Use::Label && program.image.is_position_dependent()))
    };
    let mut takers = Vec::new();
    for (function, reference) in references {
        match reference.how {
            Use::Load => add(reference.target, Evidence::Read),
            Use::Jump | Use::Call => add(reference.target, Evidence::Run),
            _ => takers.extend(takes_address(reference).then_some(*function)),
        }
    }
    takers.sort_unstable();
    takers.dedup();
    for function in takers {
        let mut instructions = Vec::new();
        program.decode(&program.functions[function], |i, _| instructions.push(*i));
        for (at, instruction) in instructions.iter().enumerate() {
            let Some(Reference { target, .. }) =
                Reference::made_by(instruction).filter(takes_address)
            else {
                continue;
            };
            match pointer_use(program, &instructions, at) {
                // Assembly also takes a label in its code as the base for constants elsewhere.
                PointerUse::Read(distance)
                    if program
                        .image
                        .region_at(target.wrapping_add(distance))
                        .is_some() =>
                {
                    add(target, Evidence::Read);
                    add(target.wrapping_add(distance), Evidence::Read);
                }
                PointerUse::Passed => add(target, Evidence::Passed),
                PointerUse::Read(_) | PointerUse::Kept => add(target, Evidence::PointedTo),
            }
        }
    }
    evidence
}
