//! Bounds from `.eh_frame`, which survives stripping because exceptions need it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};

use super::Elf;
use super::link::Linker;
use crate::formats::image::Extent;

/// The range of each entry that can be read. Gap recovery covers the code of any other.
pub(super) fn ranges(file: &Elf) -> Vec<Extent> {
    let Some((address, bytes)) = through_section(file).or_else(|| through_index(file)) else {
        return Vec::new();
    };
    let mut table = EhFrame::new(&bytes, LittleEndian);
    table.set_address_size(8);
    let bases = BaseAddresses::default().set_eh_frame(address);
    let (mut cies, mut ranges) = (BTreeMap::new(), Vec::new());
    let mut entries = table.entries(&bases);
    while let Ok(Some(entry)) = entries.next() {
        match entry {
            CieOrFde::Cie(cie) => drop(cies.insert(cie.offset(), cie)),
            CieOrFde::Fde(partial) => {
                let Some(cie) = cies.get(&partial.cie_offset().0) else {
                    continue;
                };
                let Ok(fde) = partial.parse(|_, _, _| Ok(cie.clone())) else {
                    continue;
                };
                // glibc starts its signal trampoline's entry one byte before the code.
                let early = fde.is_signal_trampoline() && fde.initial_address() % 2 == 1;
                ranges.push(fde.initial_address().saturating_add(early.into())..fde.end_address());
            }
        }
    }
    ranges
}

fn through_section<'a>(file: &Elf<'a>) -> Option<(u64, Cow<'a, [u8]>)> {
    let index = file.section_index(".eh_frame")?;
    let bytes = Linker::new(file).ok()?.contents(index);
    Some((file.addresses[index], bytes))
}

fn through_index<'a>(file: &Elf<'a>) -> Option<(u64, Cow<'a, [u8]>)> {
    let index = file.unwind_index()?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index);
    let header = EhFrameHdr::new(file.memory.bytes_from(index)?, LittleEndian);
    let address = header.parse(&bases, 8).ok()?.eh_frame_ptr().direct().ok()?;
    Some((address, file.memory.bytes_from(address)?.into()))
}
