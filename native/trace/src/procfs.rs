//! A thread's memory, mappings and status, through /proc.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::{ffi::OsStrExt, fs::FileExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::{fs, io};

pub const PAGE: u64 = 4096;

pub fn path(tid: i32, entry: impl std::fmt::Display) -> PathBuf {
    format!("/proc/{tid}/{entry}").into()
}

/// A line of /proc/PID/maps.
pub struct Area {
    pub range: Range<u64>,
    pub protection: i32,
    pub offset: u64,
    /// Only for a private mapping of a file. Writing to a shared one would change the file.
    pub file: Option<PathBuf>,
    pub is_vdso: bool,
}

/// Empty if the kernel denies us access to the process.
pub fn areas(tid: i32) -> Vec<Area> {
    let text = fs::read(path(tid, "maps")).unwrap_or_default();
    text.split(|&byte| byte == b'\n').filter_map(area).collect()
}

fn area(line: &[u8]) -> Option<Area> {
    let fields: Vec<_> = line.splitn(6, |&byte| byte == b' ').collect();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let (start, end) = str::from_utf8(fields[0]).ok()?.split_once('-')?;
    let permissions = *fields.get(1)?;
    let bits = [libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC].into_iter();
    let granted = bits.zip(permissions).filter(|(_, letter)| **letter != b'-');
    let name = fields.get(5).map(|name| name.trim_ascii_start());
    let file = name.filter(|name| name.starts_with(b"/") && permissions.ends_with(b"p"));
    Some(Area {
        range: hex(start)?..hex(end)?,
        protection: granted.map(|(bit, _)| bit).sum(),
        offset: hex(str::from_utf8(fields.get(2)?).ok()?)?,
        file: file.map(|name| OsStr::from_bytes(name).into()),
        is_vdso: name == Some(b"[vdso]"),
    })
}

/// /proc/PID/status. Empty if the thread is gone.
pub struct Status(String);

impl Status {
    pub fn of(tid: i32) -> Self {
        let text = fs::read(path(tid, "status")).unwrap_or_default();
        Status(String::from_utf8_lossy(&text).into())
    }

    pub fn field(&self, name: &str) -> &str {
        let mut lines = self.0.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    pub fn number(&self, name: &str) -> i32 {
        self.field(name).parse().unwrap_or(0)
    }

    /// Whether the signal is in the set that the field `name` gives, such as SigIgn or SigCgt.
    pub fn lists(&self, name: &str, signal: i32) -> bool {
        u64::from_str_radix(self.field(name), 16).is_ok_and(|set| set >> (signal - 1) & 1 != 0)
    }
}

/// A process's memory. None if the kernel denies us access, as after PR_SET_DUMPABLE.
#[derive(Clone, Default)]
pub struct Memory(Option<Rc<fs::File>>);

impl Memory {
    pub fn of(tid: i32) -> Self {
        let (mut options, path) = (fs::File::options(), path(tid, "mem"));
        Memory(options.read(true).write(true).open(path).ok().map(Rc::new))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// As many of the bytes as are mapped.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let count = (self.0.as_ref()).and_then(|file| file.read_at(&mut bytes, address).ok());
        bytes.truncate(count.unwrap_or(0));
        bytes
    }

    pub fn words<const N: usize>(&self, address: u64) -> io::Result<[u64; N]> {
        let bytes = self.read(address, 8 * N);
        let words = bytes.as_chunks().0.first_chunk();
        Ok((words.ok_or(io::ErrorKind::PermissionDenied)?).map(u64::from_le_bytes))
    }

    /// Writing to a private mapping of a file changes only the process's copy of the page.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let file = self.0.as_ref().ok_or(io::ErrorKind::PermissionDenied)?;
        file.write_all_at(bytes, address)
    }

    pub fn write_words<const N: usize>(&self, address: u64, words: &[u64; N]) -> io::Result<()> {
        self.write(address, words.map(u64::to_le_bytes).as_flattened())
    }
}
