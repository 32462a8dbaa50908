//! APX and AVX10.2, which the decoder does not know.
//!
//! Each such instruction gets a stand-in that the decoder does know, with the same length, vector
//! width, control flow and reference. The encodings are those of Intel's APX and AVX10.2
//! specifications. A stand-in takes r16 to r31 for the first 16 registers.
//!
//! Even where the operation is not known, the encoding rules give the length. Stepping over such an
//! instruction whole keeps those after it in step.

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, OpKind, Register};

/// A stand-in keeps these bits in the field that gives the length of a `db`.
pub(super) const APX: usize = 1;
pub(super) const AVX10_2: usize = 2;
/// The stand-in is a different operation, so its own features do not count.
pub(super) const IS_SUBSTITUTE: usize = 4;

pub(super) fn marks(instruction: &Instruction) -> usize {
    instruction.declare_data_len() - 1
}

pub(crate) fn is_stand_in(instruction: &Instruction) -> bool {
    marks(instruction) != 0
}

/// For the bytes at `address`, which the decoder has refused.
#[cold]
pub(crate) fn stand_in(bytes: &[u8], address: u64) -> Option<Instruction> {
    let length = length(bytes).filter(|&length| length <= 15)?;
    let (bytes, end) = (&bytes[..length], address + length as u64);
    let (prefixes, rest) = split_prefixes(bytes);
    let (mut instruction, marks) = match *rest {
        // `jmpabs` stands as `jmp rax`.
        [0xd5, 0..0x80, 0xa1, ..] => (decode_ending_at(&[0xff, 0xe0], end)?, APX),
        [0xd5, ref rest @ ..] => (decode_ending_at(&under_rex(prefixes, rest)?, end)?, APX),
        [0x62, ..] => evex(prefixes, rest, end)?,
        _ => return None,
    };
    instruction.set_len(length);
    instruction.set_next_ip(end);
    instruction.set_declare_data_len(marks + 1);
    Some(instruction)
}

fn decode(bytes: &[u8], address: u64) -> Option<Instruction> {
    let instruction = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
    (!instruction.is_invalid()).then_some(instruction)
}

fn decode_ending_at(bytes: &[u8], end: u64) -> Option<Instruction> {
    decode(bytes, end.wrapping_sub(bytes.len() as u64)).filter(|found| found.len() == bytes.len())
}

fn evex(prefixes: &[u8], bytes: &[u8], end: u64) -> Option<(Instruction, usize)> {
    let &[_, first, second, third, opcode, modrm, ..] = bytes else {
        return None;
    };
    let (map, has_memory) = (first & 7, modrm < 0xc0);
    let register = u32::from(modrm >> 3 & 7 | !first >> 4 & 8);
    let substitute = |code, register| {
        let mut instruction = Instruction::default();
        instruction.set_code(code);
        (0..3).for_each(|operand| instruction.set_op_register(operand, register));
        if let Some(&field) = bytes[6..].first_chunk().filter(|_| modrm & 0xc7 == 5) {
            instruction.set_op_kind(instruction.op_count() - 1, OpKind::Memory);
            instruction.set_memory_base(Register::RIP);
            let target = end.wrapping_add_signed(i32::from_le_bytes(field).into());
            instruction.set_memory_displacement64(target);
        }
        instruction
    };
    if third & 0xe0 == 0 && is_promoted(map, opcode) {
        let add = substitute(Code::Add_r64_rm64, Register::RAX + register);
        return Some((add, APX | IS_SUBSTITUTE));
    }
    // Two bits that AVX-512 reserves make r16 to r31 the base or the index.
    let (high_base, high_index) = (first & 8 != 0, second & 4 == 0);
    if high_index && !has_memory {
        return None;
    }
    let apx = if high_base || high_index { APX } else { 0 };
    let low = [prefixes, &[0x62, first & !8, second | 4], &bytes[3..]].concat();
    if let Some(instruction) = decode_ending_at(&low, end) {
        return Some((instruction, apx));
    }
    // With rounding, the length field holds the rounding mode.
    let rounds = third & 0x10 != 0 && !has_memory;
    let length = if rounds { 2 } else { third >> 5 & 3 };
    let form = avx10_2(map, second & 3, opcode, second >= 0x80)?;
    let widest = match form {
        _ if length == 3 => return None,
        Form::Scalar => 0,
        Form::Narrowing if has_memory => length.saturating_sub(1),
        Form::ToMask if has_memory => 0,
        _ => length,
    };
    let register = [Register::XMM0, Register::YMM0, Register::ZMM0][usize::from(widest)] + register;
    let code = match form {
        Form::Heavy => Code::EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er,
        _ => Code::EVEX_Vpord_zmm_k1z_zmm_zmmm512b32,
    };
    Some((substitute(code, register), apx | AVX10_2 | IS_SUBSTITUTE))
}

/// APX gives EVEX forms to the integer instructions, and to `kmov`, BMI, `cmpccxadd` and tile moves.
#[rustfmt::skip]
fn is_promoted(map: u8, opcode: u8) -> bool {
    matches!(
        (map, opcode),
        (4, 0x00..=0x4f | 0x60..=0x6b | 0x80..=0x8f | 0xa5 | 0xad | 0xaf | 0xc0 | 0xc1 | 0xd0..=0xd3 | 0xf0..)
            | (1, 0x90..=0x93)
            | (2, 0x49 | 0x4b | 0xe0..=0xef | 0xf2 | 0xf3 | 0xf5..=0xf7)
            | (3, 0xf0)
    )
}

enum Form {
    Scalar,
    Light,
    Heavy,
    /// Its result is half as wide as its source.
    Narrowing,
    /// Its only vector is its source.
    ToMask,
}

fn avx10_2(map: u8, prefix: u8, opcode: u8, w: bool) -> Option<Form> {
    const NONE: u8 = 0;
    const P66: u8 = 1;
    const F3: u8 = 2;
    const F2: u8 = 3;
    Some(match (map, prefix, opcode) {
        // Arithmetic on bfloat16.
        (5, P66, 0x51 | 0x58 | 0x59 | 0x5c..=0x5f) | (3, F2, 0x08 | 0x26 | 0x56) => Form::Heavy,
        (6, NONE, 0x2c | 0x42 | 0x4c | 0x4e) => Form::Heavy,
        (6, NONE, 0x98..=0xbe) if opcode & 9 == 8 => Form::Heavy,
        (3, F2, 0xc2) => Form::Light,
        (3, F2, 0x66) => Form::ToMask,
        // Dot products, and `vminmax`.
        (2, NONE, 0x52) | (2, NONE | F3 | F2, 0x50 | 0x51) => Form::Heavy,
        (2, NONE | P66 | F3, 0xd2 | 0xd3) | (3, NONE | P66 | F2, 0x52) => Form::Heavy,
        // Conversions to and from 8-bit floats, and those that saturate.
        (2, F3, 0x74) | (5, F3, 0x18 | 0x1b | 0x74) => Form::Narrowing,
        (2, NONE | F2, 0x74) | (5, NONE | F2, 0x18 | 0x1b | 0x74) => Form::Light,
        (5, NONE, 0x6c | 0x6d) if w => Form::Narrowing,
        (5, NONE | P66, 0x68..=0x6d) | (5, F2, 0x68..=0x6b | 0x1e) | (2, P66, 0x67) => Form::Light,
        // `vmpsadbw`, SM4 and `vmovrs`.
        (3, F3, 0x42) | (2, F3 | F2, 0xda) | (5, F3 | F2, 0x6f) => Form::Light,
        // Comparisons, `vminmax`, conversions and moves of one element.
        (1, F3 | F2, 0x2e | 0x2f) | (5, F3, 0x2e | 0x2f) | (5, P66, 0x2f) => Form::Scalar,
        (3, NONE | P66, 0x53) | (5, F3 | F2, 0x6c | 0x6d) => Form::Scalar,
        (1, F3, 0x7e) | (1, P66, 0xd6) | (5, F3, 0x6e | 0x7e) => Form::Scalar,
        _ => return None,
    })
}

fn split_prefixes(bytes: &[u8]) -> (&[u8], &[u8]) {
    let is_prefix = |byte: &&u8| matches!(byte, 0x64..=0x67 | 0x2e | 0x3e | 0xf0 | 0xf2 | 0xf3);
    bytes.split_at(bytes.iter().take(4).take_while(is_prefix).count())
}

/// Of an instruction with a REX2, VEX or EVEX prefix.
pub(crate) fn length(bytes: &[u8]) -> Option<usize> {
    let (prefixes, rest) = split_prefixes(bytes);
    let length = match *rest {
        [0xd5, payload, ..] => {
            let legacy = under_rex(prefixes, &rest[1..rest.len().min(15)])?;
            // REX2 is a byte longer than REX, and has a bit in place of the escape.
            decode(&legacy, 0)?.len() - prefixes.len() + 1 - usize::from(payload >> 7)
        }
        [0x62, first, second, third, opcode, ref rest @ ..] => {
            let immediate = match first & 7 {
                // Integer instructions have no vector length and no zeroing.
                4 if third & 0xe0 != 0 => return None,
                4 => promoted_immediate(opcode, *rest.first()?, second & 3 == 1),
                map => vector_immediate(map, opcode)?,
            };
            5 + operand(rest)? + immediate
        }
        [0xc4, first, _, opcode, ref rest @ ..] => {
            4 + operand(rest)? + vector_immediate(first & 31, opcode)?
        }
        _ => return None,
    };
    (length <= rest.len()).then_some(prefixes.len() + length)
}

/// What follows REX2's payload is a legacy instruction, which the decoder can read under REX.
fn under_rex(prefixes: &[u8], from_payload: &[u8]) -> Option<Vec<u8>> {
    let (payload, rest) = from_payload.split_first()?;
    // These rows of the opcode maps take no REX2, but for `jmpabs`.
    let escape: &[u8] = match (payload >> 7, *rest.first()?) {
        (0, 0xa1) => &[],
        (0, 0x0f | 0x40..=0x4f | 0x70..=0x7f | 0xa0..=0xaf | 0xe0..=0xef) => return None,
        (1, 0x30..=0x3f | 0x80..=0x8f) => return None,
        (0, _) => &[],
        _ => &[0x0f],
    };
    Some([prefixes, &[0x40 | payload & 15], escape, rest].concat())
}

/// The length of a ModRM byte with its SIB byte and displacement, which is the same after `mov`.
fn operand(bytes: &[u8]) -> Option<usize> {
    let mov = [&[0x8b], &bytes[..bytes.len().min(6)]].concat();
    Some(decode(&mov, 0)?.len() - 1)
}

fn vector_immediate(map: u8, opcode: u8) -> Option<usize> {
    match (map, opcode) {
        (1, 0x70..=0x73 | 0xc2 | 0xc4..=0xc6) | (3, _) => Some(1),
        (1 | 2 | 5 | 6, _) => Some(0),
        _ => None,
    }
}

/// EVEX map 4 holds APX's forms of the legacy integer instructions.
fn promoted_immediate(opcode: u8, modrm: u8, is_16_bit: bool) -> usize {
    let full = if is_16_bit { 2 } else { 4 };
    let is_test = modrm & 0x30 == 0;
    match opcode {
        0x24 | 0x2c | 0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 => 1,
        0x69 | 0x81 => full,
        0xf6 if is_test => 1,
        0xf7 if is_test => full,
        _ => 0,
    }
}
