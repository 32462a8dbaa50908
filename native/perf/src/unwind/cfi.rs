//! Steps to the caller by `.eh_frame`, with all registers: OpenSSL keeps its frames in r9 or r11.

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameOffset, EndianSlice, EvaluationResult,
    LittleEndian, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
};

use super::state::{IP, Registers, SP, StackCopy};
use crate::address::ImageAddress;

/// Far more than any real expression takes. A damaged one may loop.
const MOST_OPERATIONS: u32 = 100;

/// The first address that each entry covers, and where it is in the table. Sorted.
pub(crate) type Index = Vec<(u64, usize)>;

pub(crate) struct Table<'a>(EhFrame<EndianSlice<'a, LittleEndian>>, BaseAddresses);

enum Formula {
    Register(usize, i64),
    /// From the canonical frame address: the caller's stack pointer.
    Frame(i64),
    Expression(Box<[u8]>),
}

pub(crate) struct Rule {
    frame: Formula,
    /// Each register that the function has put away, and whether the formula gives its address.
    saved: Vec<(usize, Formula, bool)>,
    pub is_root: bool,
    /// The next frame was interrupted by a signal, and made no call.
    pub is_signal: bool,
}

impl<'a> Table<'a> {
    pub fn new(start: ImageAddress, bytes: &'a [u8]) -> Self {
        let bases = BaseAddresses::default().set_eh_frame(start.0);
        Table(EhFrame::new(bytes, LittleEndian), bases)
    }

    pub fn index(&self) -> Index {
        let (mut entries, mut index) = (self.0.entries(&self.1), Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
            {
                index.push((entry.initial_address(), entry.offset()));
            }
        }
        index.sort_unstable();
        index
    }

    pub fn rule(&self, index: &Index, ImageAddress(address): ImageAddress) -> Option<Rule> {
        let Table(table, bases) = self;
        let (_, offset) = index[..index.partition_point(|entry| entry.0 <= address)].last()?;
        let entry = table.fde_from_offset(bases, EhFrameOffset(*offset), EhFrame::cie_from_offset);
        let entry = entry.ok().filter(|entry| entry.contains(address))?;
        let mut context = UnwindContext::new();
        let row = (entry.unwind_info_for_address(table, bases, &mut context, address)).ok()?;
        let expression = |found: &UnwindExpression<usize>| {
            Some(Formula::Expression(found.get(table).ok()?.0.slice().into()))
        };
        let saved = row.registers().filter_map(|(register, rule)| {
            let (formula, is_address) = match rule {
                RegisterRule::Offset(offset) => (Formula::Frame(*offset), true),
                RegisterRule::ValOffset(offset) => (Formula::Frame(*offset), false),
                RegisterRule::Register(other) => (Formula::Register(other.0.into(), 0), false),
                RegisterRule::Expression(found) => (expression(found)?, true),
                RegisterRule::ValExpression(found) => (expression(found)?, false),
                _ => return None,
            };
            (usize::from(register.0) <= IP).then_some((register.0.into(), formula, is_address))
        });
        let saved: Vec<_> = saved.collect();
        Some(Rule {
            frame: match row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => {
                    Formula::Register(register.0.into(), *offset)
                }
                CfaRule::Expression(found) => expression(found)?,
            },
            is_root: saved.iter().all(|&(register, ..)| register != IP),
            is_signal: entry.is_signal_trampoline(),
            saved,
        })
    }
}

impl Rule {
    /// None if the return address lies beyond the copy of the stack.
    #[inline(always)]
    pub fn caller(&self, registers: &Registers, stack: &StackCopy) -> Option<Registers> {
        let frame = self.frame.value(None, registers, stack)?;
        let mut caller = *registers;
        caller[SP] = frame;
        for (register, formula, is_address) in &self.saved {
            let value = formula.value(Some(frame), registers, stack);
            match value.and_then(|at| is_address.then(|| stack.word(at)).unwrap_or(value)) {
                Some(value) => caller[*register] = value,
                None if *register == IP => return None,
                // It lies below the stack pointer, because the function has popped it already.
                None => {}
            }
        }
        Some(caller)
    }
}

impl Formula {
    #[inline(always)]
    fn value(&self, frame: Option<u64>, registers: &Registers, stack: &StackCopy) -> Option<u64> {
        match self {
            Formula::Register(number, by) => Some(registers.get(*number)?.wrapping_add_signed(*by)),
            Formula::Frame(by) => Some(frame?.wrapping_add_signed(*by)),
            Formula::Expression(bytes) => evaluate(bytes, frame, registers, stack),
        }
    }
}

#[cold]
fn evaluate(
    bytes: &[u8],
    frame: Option<u64>,
    registers: &Registers,
    stack: &StackCopy,
) -> Option<u64> {
    let encoding = gimli::Encoding {
        address_size: 8,
        format: gimli::Format::Dwarf32,
        version: 1,
    };
    let mut evaluation = gimli::Evaluation::new(EndianSlice::new(bytes, LittleEndian), encoding);
    evaluation.set_max_iterations(MOST_OPERATIONS);
    if let Some(frame) = frame {
        evaluation.set_initial_value(frame);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => return evaluation.value_result()?.to_u64(!0).ok(),
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = *registers.get(usize::from(register.0))?;
                evaluation.resume_with_register(Value::Generic(value))
            }
            EvaluationResult::RequiresMemory {
                address, size: 8, ..
            } => evaluation.resume_with_memory(Value::Generic(stack.word(address)?)),
            _ => return None,
        };
    }
}
