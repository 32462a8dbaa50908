//! Steps to the caller by `.eh_frame`, with all registers: OpenSSL keeps its frames in r9 or r11.

use std::sync::Arc;

use gimli::EvaluationResult::{Complete, RequiresMemory, RequiresRegister};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameOffset, Encoding, LittleEndian, Register,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
};

use crate::module::{ImageAddress, Module};
use crate::sample::{IP, Registers, SP, StackCopy};

/// Far more than any real expression takes. A damaged one may loop.
const MOST_OPERATIONS: u32 = 100;

pub(crate) struct Rule {
    module: Arc<Module>,
    encoding: Encoding,
    /// For the canonical frame address, which is the caller's stack pointer.
    frame: CfaRule<usize>,
    /// For each register that the function has put away.
    saved: Vec<(Register, RegisterRule<usize>)>,
    pub is_root: bool,
    /// The next frame was interrupted by a signal, and made no call.
    pub is_signal: bool,
}

impl Rule {
    pub fn find(module: &Arc<Module>, ImageAddress(address): ImageAddress) -> Option<Self> {
        let (start, bytes) = module.eh_frame()?;
        let table = EhFrame::new(bytes, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(start);
        let index = module.unwind_index.get_or_init(|| {
            let (mut entries, mut index) = (table.entries(&bases), Vec::new());
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(partial) = entry
                    && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
                {
                    index.push((entry.initial_address(), entry.offset()));
                }
            }
            index.sort_unstable();
            index
        });
        let &(_, offset) = index[..index.partition_point(|entry| entry.0 <= address)].last()?;
        let entry = table.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset);
        let entry = entry.ok().filter(|entry| entry.contains(address))?;
        let mut context = UnwindContext::new();
        let row = (entry.unwind_info_for_address(&table, &bases, &mut context, address)).ok()?;
        let general = (row.registers()).filter(|(register, _)| usize::from(register.0) <= IP);
        let returns_to = row.register(Register(IP as u16));
        Some(Rule {
            module: module.clone(),
            encoding: entry.cie().encoding(),
            frame: row.cfa().clone(),
            saved: general.cloned().collect(),
            is_root: matches!(returns_to, None | Some(RegisterRule::Undefined)),
            is_signal: entry.is_signal_trampoline(),
        })
    }

    /// None if the return address lies beyond the copy of the stack.
    #[inline(always)]
    pub fn caller(&self, registers: &Registers, stack: &StackCopy) -> Option<Registers> {
        let read = |register: &Register| registers.get(usize::from(register.0)).copied();
        let evaluate = |formula, frame| self.evaluate(formula, frame, registers, stack);
        let frame = match &self.frame {
            CfaRule::RegisterAndOffset { register, offset } => {
                read(register)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(formula) => evaluate(formula, None)?,
        };
        let mut caller = *registers;
        caller[SP] = frame;
        for (register, rule) in &self.saved {
            let value = match rule {
                RegisterRule::Offset(by) => stack.word(frame.wrapping_add_signed(*by)),
                RegisterRule::ValOffset(by) => Some(frame.wrapping_add_signed(*by)),
                RegisterRule::Register(other) => read(other),
                RegisterRule::Expression(at) => {
                    evaluate(at, Some(frame)).and_then(|a| stack.word(a))
                }
                RegisterRule::ValExpression(formula) => evaluate(formula, Some(frame)),
                _ => None,
            };
            match (usize::from(register.0), value) {
                (number, Some(value)) => caller[number] = value,
                (IP, None) => return None,
                // It lies below the stack pointer, because the function has popped it already.
                _ => {}
            }
        }
        Some(caller)
    }

    #[cold]
    fn evaluate(
        &self,
        formula: &UnwindExpression<usize>,
        frame: Option<u64>,
        registers: &Registers,
        stack: &StackCopy,
    ) -> Option<u64> {
        let table = EhFrame::new(self.module.eh_frame()?.1, LittleEndian);
        let mut evaluation = formula.get(&table).ok()?.evaluation(self.encoding);
        evaluation.set_max_iterations(MOST_OPERATIONS);
        frame.inspect(|&frame| evaluation.set_initial_value(frame));
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                Complete => return evaluation.value_result()?.to_u64(!0).ok(),
                RequiresRegister { register, .. } => {
                    let value = *registers.get(usize::from(register.0))?;
                    evaluation.resume_with_register(Value::Generic(value))
                }
                RequiresMemory {
                    address, size: 8, ..
                } => evaluation.resume_with_memory(Value::Generic(stack.word(address)?)),
                _ => return None,
            };
        }
    }
}
