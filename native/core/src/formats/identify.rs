//! What kind of file this is, told from its first bytes.

use crate::error::Cause::{self, *};

const ELF: &[u8] = b"\x7fELF";
const X86_64: u16 = 62;
const ET_CORE: u16 = 4;
const HEAD_BYTES: usize = 512;

/// `e_machine` values, from the System V gABI.
const MACHINES: &[(u16, &str)] = &[
    (3, "x86"),
    (8, "MIPS"),
    (20, "PowerPC"),
    (21, "PowerPC"),
    (22, "s390"),
    (40, "ARM"),
    (43, "SPARC"),
    (X86_64, "x32"),
    (183, "ARM (AArch64)"),
    (190, "CUDA"),
    (224, "AMD GPU"),
    (243, "RISC-V"),
    (247, "BPF"),
    (258, "LoongArch"),
];

/// Why the core cannot read a file that starts like this, and what it is, to read after "is".
/// None for a file that it reads, even a damaged one: that must fail, and not be passed over.
pub fn identify(data: &[u8]) -> Option<(Cause, String)> {
    let head = &data[..data.len().min(HEAD_BYTES)];
    let starts = |magics: &[&[u8]]| magics.iter().any(|magic| head.starts_with(magic));
    let (cause, what) = match head {
        _ if head.starts_with(ELF) || ELF.starts_with(head) => return identify_elf(head),
        _ if starts(&[b"!<arch>\ndebian-binary"]) => (Container, "a Debian package"),
        _ if super::archive::is_archive(head) => return None,
        [b'M', b'Z', ..] => (OtherPlatform, "a Windows PE file"),
        // Java classes share the last magic, but follow it with a version of 45 or more.
        [0xce | 0xcf, 0xfa, 0xed, 0xfe, ..]
        | [0xfe, 0xed, 0xfa, 0xce | 0xcf, ..]
        | [0xca, 0xfe, 0xba, 0xbe | 0xbf, 0, 0, 0, 0..32, ..] => (OtherPlatform, "a Mach-O file"),
        [b'B', b'C', 0xc0, 0xde, ..] => (Lto, "LLVM bitcode"),
        _ if starts(&[b"#!", b"\xef\xbb\xbf#!"]) => (Script, "a script"),
        _ if is_linker_script(head) => (LinkerScript, "a linker script"),
        [b'P', b'K', 3, 4, ..] => (Container, "a zip archive"),
        _ if starts(&[b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh"]) => {
            (Container, "a compressed file")
        }
        _ if head.get(257..262) == Some(b"ustar") => (Container, "a tar archive"),
        _ => (Other, "not an ELF file"),
    };
    Some((cause, what.into()))
}

fn identify_elf(head: &[u8]) -> Option<(Cause, String)> {
    let head: &[u8; 20] = head.first_chunk()?;
    let (class @ 1..=2, order @ 1..=2) = (head[4], head[5]) else {
        return None;
    };
    let half = |at: usize| match order {
        1 => u16::from_le_bytes([head[at], head[at + 1]]),
        _ => u16::from_be_bytes([head[at], head[at + 1]]),
    };
    let (bits, machine) = (32 * class, half(18));
    if (machine, bits) == (X86_64, 64) {
        return (half(16) == ET_CORE).then(|| (CoreDump, "a core dump".into()));
    }
    let known = MACHINES.iter().find(|(number, _)| *number == machine);
    let cpu = known.map_or(format!("machine {machine}"), |(_, name)| name.to_string());
    Some((OtherPlatform, format!("a {bits}-bit ELF file for {cpu}")))
}

fn is_linker_script(head: &[u8]) -> bool {
    let text = String::from_utf8_lossy(head);
    let opens_with_command = |code: &str| {
        let word = code.split_once('(').map(|(word, _)| word.trim());
        matches!(word, Some("GROUP" | "INPUT" | "OUTPUT_FORMAT"))
    };
    text.starts_with("/* GNU ld script")
        || opens_with_command(&text)
        || text.trim_start().starts_with("/*") && text.split("*/").any(opens_with_command)
}
