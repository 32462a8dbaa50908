//! One quick pass over all the code: what each function refers to, and which features it uses.

use std::sync::OnceLock;

use iced_x86::{EncodingKind, FlowControl, Instruction, Mnemonic, OpKind, Register};
use rayon::prelude::*;

use super::layout::Layout;
use crate::decode::{self, FeatureSet, Width};
use crate::flow::{falls_through, is_jump, never_returns};
use crate::formats::Extent;
use crate::recover::between;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum How {
    /// A call or a jump. With a variable as the target, one through that variable.
    Call,
    Address,
    Load,
    Store,
}

#[derive(Default)]
pub(super) struct Outline {
    /// Sorted.
    pub mentions: Vec<(u64, How)>,
    /// The mentions that it compares a pointer with, which need not call them.
    pub compared: Vec<u64>,
    /// The fields that it reads through a pointer. Sorted.
    pub fields: Vec<Field>,
    /// Those that it writes. Sorted.
    pub written_fields: Vec<Field>,
    /// The first instruction with each feature, and of each wide width.
    pub first_use: Vec<(&'static str, u64)>,
    /// It holds `cpuid`, `xgetbv` or `rdssp`.
    pub asks_cpu: bool,
    pub may_return: bool,
    /// It has no last jump or return, and so runs on into this function, as assembly may.
    pub runs_into: Option<u64>,
    /// It is assembly that uses a feature, and holds code that none of its jumps leads to.
    pub may_have_dead_code: bool,
    /// It loads a small negative number as 64 bits, which is how `-mcmodel=large` finds a function.
    pub has_far_offset: bool,
    pub has_branch: bool,
    pub has_indirect_call: bool,
    pub has_vex: bool,
    pub has_legacy_sse: bool,
}

impl Outline {
    pub fn has(&self, address: u64, how: How) -> bool {
        self.mentions.binary_search(&(address, how)).is_ok()
    }

    /// The addresses that it mentions in one way.
    pub fn named(&self, wanted: How) -> impl Iterator<Item = u64> {
        (self.mentions.iter()).filter_map(move |&(at, how)| (how == wanted).then_some(at))
    }
}

/// An offset from a pointer and a size, which is all that identifies a field of a structure.
pub(super) type Field = (u32, u8);
/// Stands for every flag that is a thread's own.
pub(super) const THREAD_LOCAL: Field = (0, 0);

pub(super) fn field_of(instruction: &Instruction) -> Option<Field> {
    // A thread's own variables lie just below its `fs`.
    let is_below = (instruction.memory_displacement64() as i64) < 0;
    if instruction.segment_prefix() == Register::FS && is_below {
        return (instruction.memory_size().size() <= 4).then_some(THREAD_LOCAL);
    }
    let is_through_pointer = instruction.memory_base().is_gpr64()
        && instruction.memory_base() != Register::RSP
        && instruction.memory_index() == Register::None;
    let offset = u32::try_from(instruction.memory_displacement64()).ok()?;
    let size = is_through_pointer.then(|| instruction.memory_size().size())?;
    (1..=8).contains(&size).then_some((offset, size as u8))
}

pub(super) fn is_within(part: Field, whole: Field) -> bool {
    let end = |field: Field| u64::from(field.0) + u64::from(field.1);
    whole.0 <= part.0 && end(part) <= end(whole) && (part.1 == 0) == (whole.1 == 0)
}

pub(super) struct Index {
    pub outlines: Vec<Outline>,
    /// Each address that a function mentions, with that function and how. Sorted.
    users: Vec<(u64, u32, How)>,
    /// Each field that a function reads, with that function. Sorted.
    readers: OnceLock<Vec<(Field, u32)>>,
}

impl Index {
    pub fn new(layout: &Layout) -> Self {
        let functions = 0..layout.program.functions.len();
        let outlines: Vec<_> = (functions.into_par_iter().map(|f| outline(layout, f))).collect();
        let mut users = Vec::new();
        for (function, outline) in outlines.iter().enumerate() {
            users.extend((outline.mentions.iter()).map(|&(to, how)| (to, function as u32, how)));
        }
        users.par_sort_unstable_by_key(|user| user.0);
        Index {
            outlines,
            users,
            readers: OnceLock::new(),
        }
    }

    pub fn users(&self, extent: Extent) -> impl Iterator<Item = (usize, How)> + Clone {
        let rest = &self.users[self.users.partition_point(|user| user.0 < extent.start)..];
        let inside = rest.iter().take_while(move |user| user.0 < extent.end);
        inside.map(|&(_, function, how)| (function as usize, how))
    }

    /// The addresses in an extent that some function takes.
    pub fn taken(&self, extent: Extent) -> impl DoubleEndedIterator<Item = u64> {
        let by_address = between(&self.users, &extent, |user| user.0).chunk_by(|a, b| a.0 == b.0);
        by_address.filter_map(|users| Some(users.iter().find(|user| user.2 == How::Address)?.0))
    }

    pub fn is_used(&self, address: u64, how: How) -> bool {
        self.users_of(address, how).next().is_some()
    }

    pub fn users_of(&self, address: u64, wanted: How) -> impl Iterator<Item = usize> + Clone {
        let users = self.users(address..address.saturating_add(1));
        users.filter_map(move |(function, how)| (how == wanted).then_some(function))
    }

    /// The functions that read a field, or a part of it.
    pub fn readers_of(&self, field: Field) -> impl Iterator<Item = usize> + Clone {
        let readers = self.readers.get_or_init(|| {
            let all = (0..).zip(&self.outlines);
            let pairs = all.flat_map(|(f, outline)| outline.fields.iter().map(move |&at| (at, f)));
            let mut readers: Vec<_> = pairs.collect();
            readers.par_sort_unstable();
            readers
        });
        let rest = readers[readers.partition_point(|(read, _)| read.0 < field.0)..].iter();
        let near = rest.take_while(move |(read, _)| read.0 - field.0 < field.1.max(1).into());
        near.filter_map(move |&(read, f)| is_within(read, field).then_some(f as usize))
    }

    pub fn never_returns(&self, layout: &Layout, address: u64) -> bool {
        let function = layout.function_starting(address);
        let name = layout.name_at(address);
        function.is_some_and(|f| !self.outlines[f].may_return)
            || never_returns(name)
            || grows_go_stack(name)
    }
}

/// Such a function starts its caller again, with the same arguments.
pub(super) fn grows_go_stack(name: &str) -> bool {
    name.starts_with("runtime.morestack")
}

/// The features and the width that an instruction needs, but for those in `seen`.
pub(super) fn new_needs(
    instruction: &Instruction,
    seen: &mut (FeatureSet, [bool; 3]),
) -> impl Iterator<Item = &'static str> + use<> {
    let width = decode::width(instruction);
    let is_new = !std::mem::replace(&mut seen.1[width as usize], true) && width != Width::Scalar;
    let features = seen.0.add(decode::features(instruction));
    features.names().chain(is_new.then(|| width.name()))
}

/// What an instruction does with its memory operand.
fn how_of(instruction: &Instruction) -> How {
    match (instruction.mnemonic(), instruction.op0_kind()) {
        (Mnemonic::Lea, _) => How::Address,
        (Mnemonic::Call | Mnemonic::Jmp, _) => How::Call,
        (Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push | Mnemonic::Bt, _) => How::Load,
        (_, OpKind::Memory) => How::Store,
        _ => How::Load,
    }
}

pub(super) fn number_of(register: Register) -> Option<usize> {
    (register.is_gpr()).then(|| register.full_register().number() % 16)
}

/// The addresses in an instruction, as it spells them.
pub(super) fn mentions(layout: &Layout, instruction: &Instruction, mut add: impl FnMut(u64, How)) {
    let image = &layout.program.image;
    let mnemonic = instruction.mnemonic();
    if instruction.op0_kind() == OpKind::NearBranch64 {
        return add(instruction.near_branch64(), How::Call);
    }
    if instruction.memory_base() == Register::RIP {
        add(instruction.memory_displacement64(), how_of(instruction));
        // A vector load copies two pointers at once.
        let second = instruction.memory_displacement64().wrapping_add(8);
        let is_wide = instruction.memory_size().size() >= 16 && how_of(instruction) == How::Load;
        if is_wide && layout.pointer_at(second).is_some() {
            add(second, How::Load);
        }
    }
    // Go's code names addresses only relative to rip, so its other numbers are just numbers.
    if image.is_position_dependent() && !layout.is_go || image.first_undefined.is_some() {
        let number = instruction.memory_displacement64();
        if instruction.memory_base() != Register::RIP && number > 0xffff {
            add(number, How::Address);
        }
        let operand = instruction.op_count().saturating_sub(1);
        if matches!(mnemonic, Mnemonic::Mov | Mnemonic::Push | Mnemonic::Add)
            && let Ok(number @ 0x1_0000..) = instruction.try_immediate(operand)
            && layout.is_target(layout.past_stub(number))
        {
            add(number, How::Address);
        }
    }
}

/// What a mention comes to, past any stub and any pointer that cannot change.
pub(super) fn resolve(layout: &Layout, (address, how): (u64, How)) -> (u64, How) {
    let image = &layout.program.image;
    let is_stub = image.is_undefined(address) && address % 16 == 0;
    if matches!(how, How::Call | How::Address) && (is_stub || image.is_code(address)) {
        return (layout.past_stub(address), how);
    }
    let fixed = || (layout.pointer_at(address)).filter(|_| !layout.is_variable(address));
    match how {
        How::Call => fixed().map_or((address, how), |target| (target, How::Call)),
        How::Load if !is_stub => fixed().map_or((address, how), |target| (target, How::Address)),
        _ => (address, how),
    }
}

fn outline(layout: &Layout, function: usize) -> Outline {
    use Mnemonic::*;
    let extent = &layout.program.functions[function];
    let is_baseline = layout.program.baseline[function].is_some();
    let mut outline = Outline::default();
    // Calls are resolved past the PLT, which itself would seem to call every import.
    let section = layout.program.region_of(extent).section;
    let is_plt = section.is_some_and(|name| name.bytes().starts_with(b".plt"))
        || (layout.program.image.code_of(extent)).starts_with(&[0xff, 0x35]);
    if is_plt && is_baseline {
        outline.may_return = true;
        return outline;
    }
    let mut seen = Default::default();

    // What the instruction that last set each register mentions.
    let mut pointing = [None; 16];
    let mut runs_on = false;
    let is_assembly = !is_baseline && !layout.program.has_unwind_data(extent);
    // The instructions that the one before does not lead to, and the targets of jumps.
    let (mut cut_off, mut targets, mut is_cut_off) = (Vec::new(), Vec::new(), false);
    layout.program.decode(extent, |instruction, _| {
        let mnemonic = instruction.mnemonic();
        if mnemonic == Mnemonic::Nop {
            return;
        }
        if is_assembly && mnemonic != Mnemonic::Int3 {
            cut_off.extend(is_cut_off.then_some(instruction.ip()));
            targets.extend(is_jump(instruction).then(|| instruction.near_branch64()));
            is_cut_off = !falls_through(instruction);
        }
        let mut named = None;
        mentions(layout, instruction, |address, how| {
            let is_call = mnemonic == Mnemonic::Call;
            outline.may_return |= how == How::Call && !is_call && !extent.contains(&address);
            if how != How::Call || !extent.contains(&address) {
                outline.mentions.push((address, how));
            }
            named = Some((address, how));
        });
        // Position-independent code first puts a variable's address in a register.
        if let Some(base) = number_of(instruction.memory_base()).and_then(|base| pointing[base])
            && let (base, How::Address) = resolve(layout, base)
            && let at = base.wrapping_add(instruction.memory_displacement64())
            && how_of(instruction) != How::Address
            && layout.is_variable(at)
        {
            outline.mentions.push((at, how_of(instruction)));
        }
        let register = instruction.op0_register();
        let held = [register, instruction.op1_register()].map(|r| pointing[number_of(r)?]);
        if mnemonic == Cmp {
            for mention in held.into_iter().chain([named]).flatten() {
                let (at, how) = resolve(layout, mention);
                outline.compared.extend((how == How::Address).then_some(at));
            }
        }
        if let Some(number) = number_of(register).filter(|_| !matches!(mnemonic, Test | Cmp)) {
            pointing[number] = named.filter(|_| matches!(mnemonic, Mnemonic::Lea | Mnemonic::Mov));
        } else if mnemonic == Mnemonic::Call || !falls_through(instruction) {
            pointing[..3].fill(None);
            pointing[6..12].fill(None);
        }

        runs_on = false;
        match instruction.flow_control() {
            FlowControl::Return => outline.may_return = true,
            FlowControl::ConditionalBranch => outline.has_branch = true,
            flow @ (FlowControl::IndirectCall | FlowControl::IndirectBranch) => {
                outline.has_indirect_call |= !instruction.is_ip_rel_memory_operand();
                outline.may_return |= flow == FlowControl::IndirectBranch;
                if let Some((variable, How::Load)) = held[0] {
                    outline.mentions.push((variable, How::Call));
                }
            }
            FlowControl::Next => runs_on = falls_through(instruction),
            _ => {}
        }

        if how_of(instruction) == How::Store {
            outline.written_fields.extend(field_of(instruction));
        }
        match mnemonic {
            Cpuid | Xgetbv | Rdsspd | Rdsspq => outline.asks_cpu = true,
            Mov if instruction.op1_kind() == OpKind::Immediate64 => {
                outline.has_far_offset |=
                    (-1 << 31..0).contains(&(instruction.immediate64() as i64))
            }
            Mov if instruction.op1_kind() != OpKind::Memory => {}
            Mov | Movzx | Movsx | Movsxd | And | Cmp | Test | Bt => {
                outline.fields.extend(field_of(instruction))
            }
            _ if register.is_vector_register() || instruction.op1_register().is_xmm() => {
                match instruction.encoding() {
                    EncodingKind::Legacy => outline.has_legacy_sse = true,
                    _ => outline.has_vex = true,
                }
            }
            _ => {}
        }
        if !is_baseline {
            let needs = new_needs(instruction, &mut seen);
            (outline.first_use).extend(needs.map(|need| (need, instruction.ip())));
        }
    });
    outline.may_return |= runs_on;
    tidy(&mut targets);
    let has_stray = cut_off.iter().any(|at| targets.binary_search(at).is_err());
    let has_feature = !outline.first_use.is_empty();
    outline.may_have_dead_code = has_stray && has_feature && !outline.has_indirect_call;
    tidy(&mut outline.mentions);
    for mention in &mut outline.mentions {
        *mention = resolve(layout, *mention);
    }
    let next = layout.program.functions.get(function + 1);
    let next = next.filter(|next| runs_on && next.start - extent.end < 64);
    outline.runs_into = next.map(|next| next.start);
    tidy(&mut outline.mentions);
    tidy(&mut outline.fields);
    tidy(&mut outline.written_fields);
    outline
}

fn tidy<T: Ord>(list: &mut Vec<T>) {
    list.sort_unstable();
    list.dedup();
    list.shrink_to_fit();
}
