//! Symbols that were stripped into a second ELF file, kept apart or embedded.

use std::io::Read;

use lzma_rust2::XzReader;

use super::Elf;
use crate::error::{Result, damaged};
use crate::formats::contents::DebugFile;
use crate::formats::image::Symbol;

const LIMIT_MIB: u32 = 128;

pub(super) fn read<'a>(file: &Elf, debug: &'a DebugFile) -> Result<Vec<Symbol<'a>>> {
    let second: &[u8] = match (&debug.separate, file.section(".gnu_debugdata")) {
        // The addresses made up for a relocatable file's sections would not agree.
        _ if file.is_relocatable() => return Ok(Vec::new()),
        (Some(separate), _) => separate,
        (None, Some((_, packed))) => {
            let unpacked = unpack(packed)?;
            debug.embedded.get_or_init(|| unpacked)
        }
        (None, None) => return Ok(Vec::new()),
    };
    Ok(Elf::parse(second)?.symtab()?.defined().collect())
}

/// MiniDebugInfo is an ELF file that holds a symbol table, compressed with xz.
fn unpack(packed: &[u8]) -> Result<Vec<u8>> {
    let limit = u64::from(LIMIT_MIB) << 20;
    let mut file = Vec::new();
    let mut reader = XzReader::new_mem_limit(packed, false, LIMIT_MIB << 10).take(limit + 1);
    match reader.read_to_end(&mut file) {
        Err(error) => Err(damaged(format!(
            "its MiniDebugInfo does not unpack: {error}"
        ))),
        Ok(size) if size as u64 > limit => Err(damaged(format!(
            "its MiniDebugInfo unpacks to more than the limit of {LIMIT_MIB} MiB"
        ))),
        Ok(_) if Elf::parse(&file).is_err() => Err(damaged("its MiniDebugInfo is invalid")),
        Ok(_) => Ok(file),
    }
}
