//! What /proc says of a thread.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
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
}

/// Empty where the kernel keeps us out.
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
    })
}

/// /proc/PID/status.
pub struct Status(String);

impl Status {
    pub fn of(tid: i32) -> io::Result<Self> {
        let text = fs::read(path(tid, "status"))?;
        Ok(Status(String::from_utf8_lossy(&text).into()))
    }

    pub fn field(&self, name: &str) -> &str {
        let mut lines = self.0.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    /// Whether the signal is in the set that the field `name` gives, such as SigIgn or SigCgt.
    pub fn lists(&self, name: &str, signal: i32) -> bool {
        u64::from_str_radix(self.field(name), 16).is_ok_and(|set| set >> (signal - 1) & 1 != 0)
    }
}
