//! The bytes of a file, and of the debug file that goes with it.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::Path;
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use memmap2::{Mmap, UncheckedAdvice};

use crate::error::Result;

/// A second file with the symbols that were stripped from the first: a separate one, or else one
/// that the first carries, once it is unpacked.
pub(crate) type DebugFile = OnceLock<Contents>;

#[derive(Debug)]
pub(crate) enum Contents {
    Mapped(Mmap),
    Copied(Vec<u8>),
}

impl Contents {
    pub fn map(path: &Path) -> Result<Self> {
        // Opening a FIFO would block.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file").into());
        }
        // SAFETY: as with ld.so, the file must not be rewritten in place while it is mapped.
        Ok(Contents::Mapped(unsafe { Mmap::map(&File::open(path)?)? }))
    }

    /// Give back the pages, so that memory does not grow with the number of open files.
    pub fn release(&self) {
        if let Contents::Mapped(map) = self {
            // SAFETY: the mapping is read-only, so its pages come back from the file unchanged.
            let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }

    /// Each pass over a large file would leave all of it in memory. So while `work` runs, a thread
    /// gives the pages back whenever enough of them have come in.
    pub fn read_in_passing<T>(&self, work: impl FnOnce() -> T) -> T {
        const MOST_BYTES: usize = 12 << 20;
        const PERIOD: Duration = Duration::from_millis(3);
        if self.len() < 5 * MOST_BYTES {
            return work();
        }
        self.release();
        thread::scope(|scope| {
            let (_while_working, done) = mpsc::channel::<()>();
            // Without the thread, the work only takes more memory.
            let _ = thread::Builder::new().spawn_scoped(scope, move || {
                let mut least = mapped_bytes()?;
                while done.recv_timeout(PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
                    if mapped_bytes()? > least + MOST_BYTES {
                        self.release();
                        least = least.min(mapped_bytes()?);
                    }
                }
                Some(())
            });
            work()
        })
    }
}

/// How much of all its mapped files this process has in memory.
fn mapped_bytes() -> Option<usize> {
    let pages = std::fs::read_to_string("/proc/self/statm").ok()?;
    Some(4096 * pages.split(' ').nth(2)?.parse::<usize>().ok()?)
}

/// glibc would keep what the analysis of a large file has freed, in one arena for each thread.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
impl Drop for Contents {
    fn drop(&mut self) {
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> i32;
        }
        if self.len() > 16 << 20 {
            malloc_trim(0);
        }
    }
}

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Contents::Mapped(map) => map,
            Contents::Copied(bytes) => bytes,
        }
    }
}
