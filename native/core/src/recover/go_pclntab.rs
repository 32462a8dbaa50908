//! Bounds and names from the table that Go's runtime keeps for tracebacks.
//!
//! The layout is that of `pcHeader` and `moduledata` in Go's runtime/symtab.go, from Go 1.18 on.

use std::collections::HashMap;

use crate::decode::padding;
use crate::formats::{Image, Role, Symbol};
use crate::names::tail;

/// The first word of the table in Go 1.18 and 1.20: a magic, the instruction and pointer sizes.
const SIGNATURES: [u64; 2] = [0x0801_0000_ffff_fff0, 0x0801_0000_ffff_fff1];

/// In PE and Mach-O, the linker puts this text first in the code, and lists it as a function.
const BUILD_ID: &[u8] = b"\xff Go build ID: ";

// Offsets in `pcHeader`.
const FUNCTION_COUNT: u64 = 8;
const NAMES_OFFSET: u64 = 32;
const FUNCTIONS_OFFSET: u64 = 64;
// Offsets in `moduledata`, which starts with a pointer to the table.
const MODULE_NAMES: u64 = 8;
const MODULE_TEXT: u64 = 176;

pub(super) fn symbols<'a>(image: &Image<'a>) -> Option<Vec<Symbol<'a>>> {
    // An external linker merges the table's section into another, so look for its signature.
    let words = image.may_be_go.then(|| image.memory.words())?;
    let tables = words.filter(|(_, word)| SIGNATURES.contains(word));
    tables.take(8).find_map(|(table, _)| read(image, table))
}

fn read<'a>(image: &Image<'a>, table: u64) -> Option<Vec<Symbol<'a>>> {
    let field = |offset| image.memory.word_at(table.checked_add(offset)?);
    let names = table.checked_add(field(NAMES_OFFSET)?)?;
    let text = text_start(image, table, names)?;
    let names = image.memory.bytes_from(names)?;
    let functions = (image.memory).bytes_from(table.checked_add(field(FUNCTIONS_OFFSET)?)?)?;
    let number = |at: usize| {
        let bytes = functions.get(at..)?.first_chunk()?;
        Some(u64::from(u32::from_le_bytes(*bytes)))
    };
    // Each entry is the function's offset in the text, then that of its record in the table.
    let (mut symbols, mut previous_end) = (Vec::new(), 0);
    for index in 0..field(FUNCTION_COUNT)? as usize {
        let start = text.checked_add(number(8 * index)?)?;
        let end = text.checked_add(number(8 * index + 8)?)?;
        if start < previous_end || end < start {
            return None;
        }
        previous_end = end;
        let code = image.code_between(start, end);
        let name = tail(names, number(number(8 * index + 4)? as usize + 4)?);
        let role = match code.starts_with(BUILD_ID) {
            true => Role::Data,
            false => Role::Function,
        };
        let size = padding::length_before_int3(code) as u64;
        symbols.push(Symbol::new(name, start, size, role, true));
    }
    Some(symbols)
}

/// The table's own copy of this is 0 since Go 1.26, so ask the module that points to the table.
fn text_start(image: &Image, table: u64, names: u64) -> Option<u64> {
    let relocated: HashMap<_, _> = image.tables.pointers().collect();
    let field = |module: u64, offset| {
        let place = module.checked_add(offset)?;
        (relocated.get(&place).copied()).or_else(|| image.memory.word_at(place))
    };
    let pointers = relocated.iter().map(|(&place, &value)| (place, value));
    let (module, _) = (pointers.chain(image.memory.words()))
        .find(|&(place, value)| value == table && field(place, MODULE_NAMES) == Some(names))?;
    field(module, MODULE_TEXT)
}
