//! The files that processes map as code. Each is scanned once for all of them.

use std::cell::RefCell;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use avxkit_core::{Binary, Checkpoint, Checkpoints, Effect, Error, FeatureSet, Format, Result};
use avxkit_perf::Module;
use memchr::memmem;
use rustc_hash::FxHashMap;

/// Past this many files, those that no process has mapped are closed.
const MOST_KEPT: usize = 500;

pub(crate) struct CodeFile {
    /// Counts the files of a run from 0.
    pub number: usize,
    pub path: PathBuf,
    /// With its device.
    pub inode: (u64, u64),
    pub module: Arc<Module>,
    pub points: Checkpoints,
    /// The features that each function has been seen to use. Those need no more traps.
    pub seen: RefCell<FxHashMap<u64, FeatureSet>>,
    /// The addresses of a FIPS module, which hashes its own code and aborts if that has changed.
    pub hashed: Option<Range<u64>>,
    /// It is Go's module, and is hashed only if the environment turns FIPS on.
    pub is_hashed_on_request: bool,
}

impl CodeFile {
    fn scan(number: usize, readable: &Path, path: PathBuf, inode: (u64, u64)) -> Result<Self> {
        let module = Arc::new(Module::open(readable, None)?);
        let binary = module.binary()?;
        if binary.facts.format != Format::Elf {
            return Err(Error::Io(std::io::ErrorKind::Unsupported.into()));
        }
        let points = binary.checkpoints()?;
        let (hashed, is_hashed_on_request) = fips_module(binary)?;
        Ok(CodeFile {
            number,
            path,
            inode,
            module,
            points,
            seen: RefCell::default(),
            hashed,
            is_hashed_on_request,
        })
    }

    pub fn bytes(&self) -> &[u8] {
        self.module.binary().map_or(&[], Binary::bytes)
    }

    pub fn holds(&self, text: &str) -> bool {
        memmem::find(self.bytes(), text.as_bytes()).is_some()
    }

    pub fn has_code_in(&self, offsets: &Range<u64>) -> bool {
        let mut code = self.points.code.iter();
        code.any(|code| code.start < offsets.end && offsets.start < code.end)
    }

    pub fn points_in(&self, offsets: &Range<u64>) -> &[Checkpoint] {
        let all = &self.points.all;
        let index = |offset| all.partition_point(|point| point.offset.0 < offset);
        &all[index(offsets.start)..index(offsets.end)]
    }

    /// The checkpoints of the function that holds one.
    pub fn points_beside(&self, point: &Checkpoint) -> &[Checkpoint] {
        let start = point.offset.0 - (point.address - point.function);
        let rest = self.points_in(&(start..u64::MAX));
        &rest[..rest.partition_point(|other| other.function == point.function)]
    }

    /// Whether a trap there could still tell something new.
    pub fn is_worth_a_trap(&self, point: &Checkpoint) -> bool {
        match (
            point.effect,
            self.seen.borrow().get(&point.function).copied(),
        ) {
            (Effect::Needs(features), Some(mut seen)) => !seen.add(features).is_empty(),
            _ => true,
        }
    }
}

/// BoringSSL's and AWS-LC's, or Go's. OpenSSL, libgcrypt and NSS hash the file, which is unchanged.
fn fips_module(binary: &Binary) -> Result<(Option<Range<u64>>, bool)> {
    let between = |start, end| -> Result<_> {
        let (start, end) = (binary.label(start)?, binary.label(end)?);
        Ok(start.zip(end).map(|(start, end)| start..end))
    };
    let bytes = binary.bytes();
    if let Some(range) = between("BORINGSSL_bcm_text_start", "BORINGSSL_bcm_text_end")? {
        return Ok((Some(range), false));
    }
    // Spelled in parts, so that this library does not hold the text itself.
    let failure = ["FIPS integrity", "test failed"].join(" ");
    if memmem::find(bytes, failure.as_bytes()).is_some() {
        return Ok((Some(0..u64::MAX), false));
    }
    let range = between("go:textfipsstart", "go:textfipsend")?;
    let defaults = range
        .as_ref()
        .and(memmem::find(bytes, b"build\tDefaultGODEBUG="));
    let line = defaults.and_then(|at| bytes[at..].split(|&byte| byte == b'\n').next());
    Ok((range, !line.is_some_and(turns_fips_on)))
}

pub(crate) fn turns_fips_on(go_settings: &[u8]) -> bool {
    let has = |setting: &&str| memmem::find(go_settings, setting.as_bytes()).is_some();
    ["fips140=on", "fips140=debug"].iter().any(has)
}

/// The device and inode, then the size and the time of the last write.
type Key = (u64, u64, u64, i64, i64);

#[derive(Default)]
pub(crate) struct Files {
    /// None for a file that the core cannot read.
    known: FxHashMap<Key, Option<Rc<CodeFile>>>,
    count: usize,
}

impl Files {
    /// `readable` opens the file even if it has been deleted, and `path` is its name.
    pub fn get(&mut self, readable: &Path, path: PathBuf) -> Option<Rc<CodeFile>> {
        let about = readable.metadata().ok()?;
        let key = (
            about.dev(),
            about.ino(),
            about.len(),
            about.mtime(),
            about.mtime_nsec(),
        );
        if self.known.len() > MOST_KEPT {
            let is_mapped = |file: &Rc<CodeFile>| Rc::strong_count(file) > 1;
            self.known
                .retain(|_, file| file.as_ref().is_some_and(is_mapped));
        }
        let file = self.known.entry(key).or_insert_with(|| {
            let file = CodeFile::scan(self.count, readable, path, (key.0, key.1)).ok()?;
            self.count += 1;
            Some(Rc::new(file))
        });
        file.clone()
    }
}
