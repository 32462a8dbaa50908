//! What kind of file it is, told from its first bytes, and the facts that its headers give.

use std::ffi::OsString;

use super::archive::is_archive;
use crate::error::{Cause, Cause::*, Error, foreign};

const ELF: &[u8] = b"\x7fELF";
const X86_64: u16 = 62;
const ET_CORE: u16 = 4;
const HEAD_BYTES: usize = 2048;
const PE_X86_64: u16 = 0x8664;
/// When .NET compiles ahead of time, it XORs a PE file's machine with a value for the system:
/// Windows, macOS, FreeBSD, Linux, NetBSD or Solaris. From its runtime's pedecoder.h.
const PE_SYSTEM_MASKS: [u16; 6] = [0, 0x4644, 0xadc4, 0x7b79, 0x1993, 0x1992];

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

/// An archive has the format of its members. COFF objects count as PE.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Format {
    #[default]
    Elf,
    Pe,
    Macho,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    Executable,
    Shared,
    Relocatable,
    #[default]
    Archive,
    Debug,
}

/// Enough to find libraries and debug files, with no code read.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub format: Format,
    /// In a PE file, the offset of what follows its sections, such as an installer's archive.
    pub appended_at: Option<u64>,
    pub kind: Kind,
    pub build_id: Option<String>,
    /// The debug file's name and CRC-32.
    pub debuglink: Option<(OsString, u32)>,
    pub has_symtab: bool,
    pub interpreter: Option<OsString>,
    pub soname: Option<OsString>,
    pub needed: Vec<OsString>,
    /// `DT_FILTER`: libraries whose definitions take the place of this one's.
    pub filters: Vec<OsString>,
    /// `DT_AUXILIARY`: the same, but they may be absent.
    pub auxiliaries: Vec<OsString>,
    /// `DT_AUDIT` and `DT_DEPAUDIT`, each a list with colons.
    pub auditors: Vec<OsString>,
    pub rpath: Option<OsString>,
    pub runpath: Option<OsString>,
    pub nodeflib: bool,
    /// The x86-64 level (1 to 4) below which ld.so refuses the file, by its ISA-needed note.
    pub needed_level: Option<u32>,
}

impl Facts {
    pub(super) fn new(format: Format, kind: Kind) -> Self {
        Facts {
            format,
            kind,
            ..Facts::default()
        }
    }
}

/// Why the core cannot read a file that starts like this, and what it is, to read after "is".
/// None for a file that it reads, even a damaged one: that must fail, and not be passed over.
pub fn identify(data: &[u8]) -> Option<(Cause, String)> {
    let head = &data[..data.len().min(HEAD_BYTES)];
    let (cause, what) = match head {
        _ if head.starts_with(ELF) || ELF.starts_with(head) => return identify_elf(head),
        _ if is_archive(head) || format_of(head) != Format::Elf => return None,
        [0, 0, 0xff, 0xff, 1, 0, 0x64, 0x86, ..] => {
            (Lto, "Microsoft's bytecode for link-time optimization")
        }
        [b'M', b'Z', ..] => (
            OtherPlatform,
            "a Windows PE file for a CPU other than x86-64",
        ),
        // Java classes share the last magic, but follow it with a version of 45 or more.
        [0xce | 0xcf, 0xfa, 0xed, 0xfe, ..]
        | [0xfe, 0xed, 0xfa, 0xce | 0xcf, ..]
        | [0xca, 0xfe, 0xba, 0xbe | 0xbf, 0, 0, 0, 0..32, ..] => {
            (OtherPlatform, "a Mach-O file for a CPU other than x86-64")
        }
        [b'B', b'C', 0xc0, 0xde, ..] => (Lto, "LLVM bitcode"),
        [b'#', b'!', ..] | [0xef, 0xbb, 0xbf, b'#', b'!', ..] => (Script, "a script"),
        _ => (Other, "not an ELF file"),
    };
    Some((cause, what.into()))
}

pub(super) fn packed_with_upx() -> Error {
    foreign("packed with UPX; unpack it with `upx -d`")
}

/// ELF, unless it is PE or Mach-O for x86-64.
pub(super) fn format_of(data: &[u8]) -> Format {
    match &data[..data.len().min(HEAD_BYTES)] {
        head if is_x86_64_pe(head) => Format::Pe,
        head if is_x86_64_mach_o(head) => Format::Macho,
        _ => Format::Elf,
    }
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
    Some((OtherCpu, format!("a {bits}-bit ELF file for {cpu}")))
}

fn is_x86_64_pe(head: &[u8]) -> bool {
    let is_header = |bytes: &[u8]| match *bytes {
        [b'P', b'E', 0, 0, low, high] => {
            PE_SYSTEM_MASKS.contains(&(u16::from_le_bytes([low, high]) ^ PE_X86_64))
        }
        _ => false,
    };
    match (head, head.get(16..22), head.get(60..64)) {
        ([b'M', b'Z', ..], _, Some(&[low, high, 0, 0])) => {
            let at = usize::from(u16::from_le_bytes([low, high]));
            let is_cut_short = head.len() < HEAD_BYTES && at < 1024;
            head.get(at..at + 6).map_or(is_cut_short, is_header)
        }
        // A member of an import library, or an object with more than 65,535 sections.
        ([0, 0, 0xff, 0xff, 0 | 2, 0, 0x64, 0x86, ..], ..) => true,
        // A COFF object has no magic: only its machine, no optional header, and a section's name.
        ([0x64, 0x86, ..], Some([0, 0, _, _, b'.' | b'/', b'!'..=b'~']), _) => true,
        _ => false,
    }
}

fn is_x86_64_mach_o(head: &[u8]) -> bool {
    let size = match head {
        // A universal file has an entry of this size for each CPU.
        [0xca, 0xfe, 0xba, 0xbe, 0, 0, 0, 0..32, ..] => 20,
        [0xca, 0xfe, 0xba, 0xbf, 0, 0, 0, 0..32, ..] => 32,
        _ => return head.starts_with(b"\xcf\xfa\xed\xfe\x07\0\0\x01"),
    };
    (head[8..].chunks(size).take(9)).any(|cpu| cpu.starts_with(b"\x01\0\0\x07"))
}
