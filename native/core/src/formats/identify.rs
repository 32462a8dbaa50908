//! Refuses other kinds of file by what they are.

use crate::error::{Result, damaged, foreign};

const MAGIC: &[u8] = b"\x7fELF";
const X86_64: u16 = 62;
const CORE_DUMP: u16 = 4;

const OTHER_FORMATS: &[(&[u8], &str)] = &[
    (b"MZ", "a Windows PE file"),
    (b"\xcf\xfa\xed\xfe", "a Mach-O file"),
    (b"\xce\xfa\xed\xfe", "a Mach-O file"),
    (b"BC\xc0\xde", "LLVM bitcode"),
    (b"#!", "a script"),
];

/// `e_machine` values, from the System V gABI.
const MACHINES: &[(u16, &str)] = &[
    (3, "32-bit x86"),
    (8, "MIPS"),
    (20, "PowerPC"),
    (21, "PowerPC"),
    (22, "s390"),
    (40, "32-bit ARM"),
    (X86_64, "x32, the 32-bit ABI"),
    (183, "64-bit ARM"),
    (243, "RISC-V"),
    (247, "BPF"),
    (258, "LoongArch"),
];

pub(super) fn require_x86_64_elf(data: &[u8]) -> Result<()> {
    if MAGIC.starts_with(data) || (data.starts_with(MAGIC) && data.len() < 52) {
        return Err(damaged("it is shorter than an ELF header"));
    }
    if !data.starts_with(MAGIC) {
        let known = OTHER_FORMATS.iter().find(|(m, _)| data.starts_with(m));
        let what = known.map_or("some other kind of file", |(_, what)| what);
        return Err(foreign(format!("{what}, not x86-64 ELF")));
    }
    let (is_64_bit, is_big_endian) = match (data[4], data[5]) {
        (class @ 1..=2, order @ 1..=2) => (class == 2, order == 2),
        _ => return Err(damaged("its ELF header is invalid")),
    };
    let half = |at: usize| match is_big_endian {
        true => u16::from_be_bytes([data[at], data[at + 1]]),
        false => u16::from_le_bytes([data[at], data[at + 1]]),
    };
    let machine = half(18);
    if machine != X86_64 || !is_64_bit || is_big_endian {
        let known = MACHINES.iter().find(|(number, _)| *number == machine);
        let name = known.map_or(format!("machine {machine}"), |(_, name)| name.to_string());
        return Err(foreign(format!("an ELF file for {name}, not for x86-64")));
    }
    match half(16) {
        1..=3 => Ok(()),
        CORE_DUMP => Err(foreign("a core dump, not a program or library")),
        _ => Err(damaged("its ELF type is invalid")),
    }
}
