//! The tables of `switch` statements, which compilers for Windows and macOS put among the code.

use super::image::{Extent, Image, Region, Role, Symbol};

/// Declares each table as data, and takes it out of the bounds of the function before it.
/// `base` is the address from which Microsoft's tables count. The file itself lists `tables`.
pub(super) fn set_apart(image: &mut Image, base: u64, mut tables: Vec<Extent>) {
    tables.extend((image.code.iter()).flat_map(|region| from_microsoft(image, region, base)));
    tables.extend(image.code.iter().flat_map(from_llvm));
    tables.sort_by_key(|table| table.start);
    cut_off(&mut image.unwind_ranges, &tables);
    cut_off(&mut image.likely_functions, &tables);
    let data = |t: &Extent| Symbol::new(b"", t.start, t.end - t.start, Role::Data, false);
    image.symbols.extend(tables.iter().map(data));
}

fn cut_off(functions: &mut [Extent], sorted_tables: &[Extent]) {
    // Shorter stretches are padding. If one is code after all, recovery finds it in the gap.
    const ALIGNMENT: u64 = 16;
    for function in functions {
        let before = sorted_tables.partition_point(|table| table.start < function.end);
        for table in sorted_tables[..before].iter().rev() {
            if table.start <= function.start || table.end + ALIGNMENT <= function.end {
                break;
            }
            function.end = table.start;
        }
    }
}

/// A `lea` takes the table's address, and each entry is the distance back to a case.
fn from_llvm(region: &Region) -> Vec<Extent> {
    const FARTHEST: i32 = 1 << 20;
    let mut starts = Vec::new();
    for (at, code) in region.bytes.windows(7).enumerate() {
        if let [0x48 | 0x4c, 0x8d, modrm, a, b, c, d] = *code
            && let distance @ 0..FARTHEST = i32::from_le_bytes([a, b, c, d])
            && modrm & 0xc7 == 5
        {
            starts.push(at + 7 + distance as usize);
        }
    }
    starts.retain(|&start| start < region.bytes.len() && start % 4 == 0);
    starts.sort_unstable();
    starts.dedup();
    let ends = starts.iter().skip(1).copied().chain([region.bytes.len()]);
    let tables = starts.iter().zip(ends).filter_map(|(&start, end)| {
        let entries = region.bytes[start..end].as_chunks().0.iter();
        // A case that cannot happen points to the function's end, which is the table itself.
        let is_case = |&distance: &i32| {
            (-FARTHEST..=0).contains(&distance) && distance.unsigned_abs() as usize <= start
        };
        let distances = entries.map(|&entry| i32::from_le_bytes(entry));
        let cases: Vec<_> = distances.take_while(is_case).collect();
        let address = region.address + start as u64;
        (cases.iter().filter(|&&case| case < -1).count() >= 2)
            .then(|| address..address + 4 * cases.len() as u64)
    });
    tables.collect()
}

/// The cases' distances from `base`, and for a sparse one a byte for each value, which picks a case.
/// Each is found by the load from it. A jump follows that, unlike a load from a large structure.
fn from_microsoft(image: &Image, region: &Region, base: u64) -> Vec<Extent> {
    const MOST_BYTES_TO_JUMP: usize = 96;
    let mut tables: Vec<Extent> = Vec::new();
    // By their offset in the region, with the size of an entry.
    let mut starts: Vec<(usize, usize)> = Vec::new();
    for (at, code) in region.bytes.windows(7).enumerate() {
        // `mov r32, [base + index * 4 + table]` or `movzx r32, byte [base + index + table]`.
        let &[opcode @ (0x8b | 0xb6), modrm, sib, a, b, c, d] = code else {
            continue;
        };
        let size = 1 << (sib >> 6);
        let table = base + u64::from(u32::from_le_bytes([a, b, c, d]));
        if modrm & 0xc7 == 0x84
            && matches!((opcode, size), (0x8b, 4) | (0xb6, 1))
            && (region.address..region.end()).contains(&table)
            && (region.bytes[at + 7..].windows(2).take(MOST_BYTES_TO_JUMP))
                .any(|code| matches!(code, [0xff, 0xe0..=0xe7]))
        {
            starts.push(((table - region.address) as usize, size));
        }
    }
    starts.sort_unstable();
    starts.dedup();
    let mut cases = 0;
    for (index, &(start, size)) in starts.iter().enumerate() {
        let address = region.address + start as u64;
        let follows_cases = tables.last().is_some_and(|last| last.end == address);
        let next = starts.get(index + 1).filter(|next| next.0 % 4 == start % 4);
        let rest = &region.bytes[start..next.map_or(region.bytes.len(), |next| next.0)];
        let floor = tables.last().map_or(0, |last| last.end).max(region.address);
        if size == 4 && floor <= address {
            let before = &region.bytes[(floor - region.address) as usize..start];
            let table = cases_around(image, base, address, before, rest);
            let count = (table.end - table.start) as usize / 4;
            // All the values of a sparse one may share a case.
            if count >= 2 || count == 1 && starts.get(index + 1) == Some(&(start + 4, 1)) {
                cases = count;
                tables.push(table);
            }
        } else if size == 1 && follows_cases {
            let picks = rest.iter().take_while(|&&case| usize::from(case) < cases);
            let picks = picks.count();
            tables.extend((picks > 0).then_some(address..address + picks as u64));
        }
    }
    tables
}

/// The entries at an address that a load names. The lowest index may be below or above 0, and a
/// case that cannot happen has the entry 0.
fn cases_around(image: &Image, base: u64, address: u64, before: &[u8], rest: &[u8]) -> Extent {
    const MOST_BIAS: usize = 64;
    const NEAR: u64 = 1 << 16;
    let target = |entry: &[u8; 4]| base + u64::from(u32::from_le_bytes(*entry));
    let is_near = |entry: &[u8; 4]| address.wrapping_sub(target(entry)) < NEAR;
    let is_case = |entry: &[u8; 4]| image.is_code(target(entry));
    let entries = rest.as_chunks().0;
    let first = match entries.first() {
        Some(entry) if is_case(entry) => Some(0),
        _ => entries.iter().take(MOST_BIAS).position(is_near),
    };
    let Some(first) = first else {
        return address..address;
    };
    let is_entry = |entry: &&[u8; 4]| is_case(entry) || target(entry) == base;
    let run = &entries[first..][..entries[first..].iter().take_while(is_entry).count()];
    let count = run.iter().rposition(is_case).map_or(0, |last| last + 1);
    let earlier = before.as_rchunks().1.iter().rev();
    let earlier = earlier.take_while(|entry| first == 0 && is_near(entry));
    let start = address + 4 * first as u64;
    start - 4 * earlier.count() as u64..start + 4 * count as u64
}
