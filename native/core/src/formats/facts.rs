//! What a file's headers say, with no code read: enough to find libraries and debug files.

use std::ffi::OsString;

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
