//! The length of instructions that are newer than the decoder.
//!
//! Even where `newer` does not know the operation, their shape follows the encoding rules in Intel's SDM and APX
//! specification. Stepping over them whole keeps the instructions after them in step.

use iced_x86::{Decoder, DecoderOptions};

pub(super) fn prefix_count(bytes: &[u8]) -> usize {
    let is_prefix = |byte: &&u8| matches!(byte, 0x64..=0x67 | 0x2e | 0x3e | 0xf0 | 0xf2 | 0xf3);
    bytes.iter().take(4).take_while(is_prefix).count()
}

pub(crate) fn length(bytes: &[u8]) -> Option<usize> {
    let prefixes = prefix_count(bytes);
    let length = match bytes[prefixes..] {
        [0xd5, payload, ref rest @ ..] => 2 + rex2(&bytes[..prefixes], payload, rest)?,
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
    (prefixes + length <= bytes.len()).then_some(prefixes + length)
}

/// What follows a REX2 prefix is a legacy instruction, which the decoder can measure under REX.
pub(super) fn under_rex(prefixes: &[u8], payload: u8, rest: &[u8]) -> Vec<u8> {
    let escape: &[u8] = if payload & 0x80 == 0 { &[] } else { &[0x0f] };
    [prefixes, &[0x40 | payload & 15], escape, rest].concat()
}

fn rex2(prefixes: &[u8], payload: u8, rest: &[u8]) -> Option<usize> {
    // These rows of the opcode maps take no REX2, but for `jmpabs`.
    match (payload >> 7, *rest.first()?) {
        (0, 0xa1) => {}
        (0, 0x0f | 0x40..=0x4f | 0x70..=0x7f | 0xa0..=0xaf | 0xe0..=0xef) => return None,
        (1, 0x30..=0x3f | 0x80..=0x8f) => return None,
        _ => {}
    }
    let rest = &rest[..rest.len().min(13)];
    let legacy = under_rex(prefixes, payload, rest);
    let instruction = Decoder::new(64, &legacy, DecoderOptions::NONE).decode();
    let lead = legacy.len() - rest.len();
    (!instruction.is_invalid()).then(|| instruction.len() - lead)
}

/// The length of a ModRM byte with its SIB byte and displacement.
fn operand(bytes: &[u8]) -> Option<usize> {
    let modrm = *bytes.first()?;
    let has_sib = modrm < 0xc0 && modrm & 7 == 4;
    let base = if has_sib { *bytes.get(1)? } else { modrm } & 7;
    let displacement = match modrm >> 6 {
        0 if base == 5 => 4,
        1 => 1,
        2 => 4,
        _ => 0,
    };
    Some(1 + usize::from(has_sib) + displacement)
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
