//! The padding that assemblers and linkers put between functions.

/// The length of the `nop` or `int3` that the bytes start with.
fn instruction_length(bytes: &[u8]) -> Option<usize> {
    let is_prefix = |byte: &&u8| matches!(byte, 0x66 | 0x2e);
    let prefixes = bytes.iter().take(14).take_while(is_prefix).count();
    let length = match bytes[prefixes..] {
        [0x90 | 0xcc, ..] => 1,
        [0x0f, 0x1f, 0x00, ..] => 3,
        [0x0f, 0x1f, 0x40, 0, ..] => 4,
        [0x0f, 0x1f, 0x44, 0, 0, ..] => 5,
        [0x0f, 0x1f, 0x80, 0, 0, 0, 0, ..] => 7,
        [0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0, ..] => 8,
        _ => return None,
    };
    Some(prefixes + length)
}

fn leading(bytes: &[u8], step: impl Fn(&[u8]) -> Option<usize>) -> usize {
    let mut length = 0;
    while let Some(more) = step(&bytes[length..]) {
        length += more;
    }
    length
}

/// How many of the leading bytes are padding instructions or zeros.
pub(crate) fn length(bytes: &[u8]) -> usize {
    leading(bytes, |rest| match rest {
        [0, ..] => Some(1),
        _ => instruction_length(rest),
    })
}

/// The length without trailing `int3`, whose byte can also be the distance of a last short jump.
pub(crate) fn length_before_int3(code: &[u8]) -> usize {
    let trailing = |bytes: &[u8], byte| bytes.iter().rev().take_while(|&&b| b == byte).count();
    let length = code.len() - trailing(code, 0xcc);
    code.len().min(length + trailing(&code[..length], 0xeb) % 2)
}

pub(crate) fn is_all(bytes: &[u8]) -> bool {
    length(bytes) == bytes.len()
}

pub(crate) fn is_all_instructions(bytes: &[u8]) -> bool {
    leading(bytes, instruction_length) == bytes.len()
}

/// Whether the bytes end in two or more bytes of padding instructions.
pub(crate) fn ends(bytes: &[u8]) -> bool {
    (2..=bytes.len().min(8)).any(|length| is_all_instructions(&bytes[bytes.len() - length..]))
}
