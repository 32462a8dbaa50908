//! Code that is in no file, read from a running process or from the kernel.

use std::fs::File;
use std::os::unix::fs::FileExt;

use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache};
use rustc_hash::FxHashMap;

use crate::address::RuntimeAddress;

pub(crate) const PAGE: u64 = 4096;

/// Nanoseconds on the monotonic clock, which `record` has perf use too.
pub fn now() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it writes one timespec.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Keeps the pages that it has read, for the last samples of a process that has since exited.
pub(crate) struct LiveCode {
    file: File,
    /// The address, size and file offset of each part.
    parts: Vec<(u64, u64, u64)>,
    /// By address: when each was last tried, and its bytes.
    pages: FxHashMap<u64, (u64, Option<Vec<u8>>)>,
    changes: bool,
}

impl LiveCode {
    pub fn of_process(pid: i32) -> Option<Self> {
        // The first thread may have ended, and then has no memory.
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).ok()?;
        let mut folders = threads.flatten().map(|thread| thread.path());
        let living = folders.find(|folder| folder.join("exe").read_link().is_ok())?;
        Some(LiveCode {
            file: File::open(living.join("mem")).ok()?,
            parts: vec![(0, 1 << 63, 0)],
            pages: FxHashMap::default(),
            changes: true,
        })
    }

    pub fn of_kernel() -> Option<Self> {
        let core = ReadCache::new(File::open("/proc/kcore").ok()?);
        let header = FileHeader64::<LE>::parse(&core).ok()?;
        let parts = (header.program_headers(LE, &core).ok()?.iter())
            .filter(|part| part.p_type(LE) == PT_LOAD)
            .map(|part| (part.p_vaddr(LE), part.p_filesz(LE), part.p_offset(LE)))
            .collect();
        Some(LiveCode {
            file: core.into_inner(),
            parts,
            pages: FxHashMap::default(),
            changes: false,
        })
    }

    /// Fills `bytes` as far as it can, from copies made after `time`. Returns how far.
    pub fn read(&mut self, start: RuntimeAddress, time: u64, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        while done < bytes.len() {
            let address = start.0.wrapping_add(done as u64);
            let Some(page) = self.page(address & !(PAGE - 1), time) else {
                break;
            };
            let rest = &page[(address % PAGE) as usize..];
            let count = rest.len().min(bytes.len() - done);
            bytes[done..done + count].copy_from_slice(&rest[..count]);
            done += count;
        }
        done
    }

    fn page(&mut self, start: u64, time: u64) -> Option<&[u8]> {
        let (read_at, page) = self.pages.entry(start).or_default();
        if *read_at == 0 || (self.changes && *read_at < time) {
            *read_at = now();
            let holds = |part: &&(u64, u64, u64)| start.wrapping_sub(part.0) < part.1;
            let (address, _, offset) = self.parts.iter().find(holds)?;
            let (mut bytes, offset) = (vec![0; PAGE as usize], offset + (start - address));
            if self.file.read_exact_at(&mut bytes, offset).is_ok() {
                *page = Some(bytes);
            }
        }
        page.as_deref()
    }
}
