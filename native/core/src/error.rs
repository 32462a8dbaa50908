//! Why a file could not be scanned.

use std::{fmt, io};

/// What callers branch on. The stub of the Python module lists these by name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Damaged,
    /// ELF with code for another CPU.
    OtherCpu,
    /// PE or Mach-O with code for another CPU.
    OtherPlatform,
    /// A compiler's bytecode for link-time optimization.
    Lto,
    CoreDump,
    Script,
    Other,
}

#[derive(Debug)]
pub enum Error {
    Io(io::Error),
    /// The text says what the file is, and reads after "it is".
    Refused(Cause, String),
}

pub type Result<T> = std::result::Result<T, Error>;

pub(crate) fn damaged(how: impl fmt::Display) -> Error {
    Error::Refused(Cause::Damaged, format!("truncated or damaged ({how})"))
}

pub(crate) fn sound_if(is_sound: bool, damage: &str) -> Result<()> {
    is_sound.then_some(()).ok_or_else(|| damaged(damage))
}

/// A sound file that cannot be used, for a reason that no caller tells from others.
pub(crate) fn foreign(what: &str) -> Error {
    Error::Refused(Cause::Other, what.into())
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Io(error) => error.fmt(f),
            Error::Refused(_, what) => write!(f, "it is {what}"),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Error::Io(error)
    }
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        damaged(error)
    }
}

impl From<gimli::Error> for Error {
    fn from(error: gimli::Error) -> Self {
        damaged(error)
    }
}
