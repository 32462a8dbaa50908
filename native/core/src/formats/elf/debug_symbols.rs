//! MiniDebugInfo: a symbol table in an xz-compressed ELF file, in the section `.gnu_debugdata`.

use std::io::Read;

use lzma_rust2::XzReader;

use crate::elf::Image;
use crate::error::{Result, damaged};

const LIMIT_MIB: u32 = 128;

pub(super) fn unpack(image: &Image) -> Result<Option<Vec<u8>>> {
    let Some((_, packed)) = image.section(".gnu_debugdata") else {
        return Ok(None);
    };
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
        Ok(_) if Image::parse(&file).is_err() => Err(damaged("its MiniDebugInfo is invalid")),
        Ok(_) => Ok(Some(file)),
    }
}
