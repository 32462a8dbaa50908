//! Oddities: instructions that programs seldom hold, but that data often decodes to.

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};

use crate::decode::padding;

/// Whether an offset follows zeros, or opens with an oddity.
pub(super) fn may_start_in_data(bytes: &[u8], offset: usize) -> bool {
    let (before, after) = bytes.split_at(offset);
    let mut decoder = Decoder::new(64, after, DecoderOptions::NONE);
    (before.ends_with(&[0]) && !padding::ends(before))
        || decoder.iter().take(3).any(|first| is_odd(&first))
}

/// Valid, but far more likely in data than in a program.
pub(crate) fn is_odd(instruction: &Instruction) -> bool {
    use Code::{Add_rm8_r8, Mov_AL_moffs8, Mov_EAX_moffs32, Mov_moffs8_AL, Mov_moffs32_EAX};
    use Mnemonic::*;
    let has_odd_form = match instruction.code() {
        // Zeros.
        Add_rm8_r8 => instruction.op0_kind() == OpKind::Memory,
        Mov_AL_moffs8 | Mov_moffs8_AL | Mov_EAX_moffs32 | Mov_moffs32_EAX => true,
        code => matches!(code, Code::Retnq_imm16 | Code::Xchg_r32_EAX),
    };
    has_odd_form
        || instruction.is_privileged()
        || instruction.op0_register().is_segment_register()
        || instruction.op1_register().is_segment_register()
        || instruction.is_jmp_far_indirect()
        || instruction.is_call_far_indirect()
        || instruction.is_loopcc()
        || matches!(
            instruction.mnemonic(),
            Retf | Iret | Iretd | Int | Int1 | Enter | Xlatb | Sahf | Lahf | Cmc | Std | Wait
        )
}
