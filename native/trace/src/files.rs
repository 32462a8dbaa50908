//! The files that processes map as code. Each is scanned once, for all processes and all CPUs.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use avxkit_core::{Binary, Checkpoint, Checkpoints, Effect, Format, Function};
use avxkit_perf::Module;
use memchr::memmem;
use rustc_hash::{FxHashMap, FxHashSet};
use sha2::{Digest, Sha256};

use crate::findings::Object;

/// Past this many files, those that no process has mapped are closed.
const MOST_KEPT: usize = 500;

pub struct CodeFile {
    /// Files are numbered from 1, in the order in which they are first seen.
    pub number: usize,
    pub object: Object,
    /// Its device and inode.
    pub inode: (u64, u64),
    pub module: Arc<Module>,
    pub points: Checkpoints,
    /// The addresses of a FIPS module, which hashes its own code and aborts if that has changed.
    pub hashed: Range<u64>,
    /// The module is Go's, which hashes itself only if GODEBUG turns FIPS on.
    pub is_hashed_on_request: bool,
}

impl CodeFile {
    pub fn bytes(&self) -> &[u8] {
        self.module.binary().map_or(&[], Binary::bytes)
    }

    pub fn function_at(&self, address: u64) -> Option<Function> {
        self.module.binary().ok()?.function_at(address).ok()?
    }

    pub fn points_in(&self, offsets: Range<u64>) -> &[Checkpoint] {
        let all = &self.points.all;
        let index = |offset| all.partition_point(|point| point.offset.0 < offset);
        &all[index(offsets.start)..index(offsets.end)]
    }

    /// The bytes of a checkpoint's instruction.
    pub fn instruction(&self, point: &Checkpoint) -> &[u8] {
        &self.bytes()[point.offset.0 as usize..][..point.length.into()]
    }
}

/// Finds `hashed` and `is_hashed_on_request` for the FIPS modules of BoringSSL, AWS-LC and Go.
/// OpenSSL, libgcrypt and NSS hash their file on disk, which traps do not change.
fn fips_module(binary: &Binary) -> (Range<u64>, bool) {
    let between = |start, end| Some(binary.label(start).ok()??..binary.label(end).ok()??);
    if let Some(range) = between("BORINGSSL_bcm_text_start", "BORINGSSL_bcm_text_end") {
        return (range, false);
    }
    // A stripped BoringSSL has only this message. It is joined here, or avxprof would match too.
    let (bytes, failure) = (binary.bytes(), ["FIPS integrity", "test failed"].join(" "));
    if memmem::find(bytes, failure.as_bytes()).is_some() {
        return (0..u64::MAX, false);
    }
    let Some(range) = between("go:textfipsstart", "go:textfipsend") else {
        return (0..0, false);
    };
    let defaults = memmem::find(bytes, b"build\tDefaultGODEBUG=");
    let line = defaults.and_then(|at| bytes[at..].split(|&byte| byte == b'\n').next());
    (range, !line.is_some_and(turns_fips_on))
}

pub fn turns_fips_on(go_settings: &[u8]) -> bool {
    let has = |setting: &str| memmem::find(go_settings, setting.as_bytes()).is_some();
    has("fips140=on") || has("fips140=debug")
}

/// The device and inode, the size, and the time of the last write.
type Key = ((u64, u64), u64, std::time::SystemTime);

#[derive(Default)]
pub struct Files {
    pub wants_sha256: bool,
    /// None for a file that cannot be scanned.
    known: FxHashMap<Key, Option<Rc<CodeFile>>>,
    count: usize,
}

impl Files {
    /// `path` is the name to report. `readable` opens the file, even if it has been deleted.
    pub fn get(&mut self, readable: &Path, path: &Path) -> Option<Rc<CodeFile>> {
        let about = readable.metadata().ok()?;
        let inode = (about.dev(), about.ino());
        let key = (inode, about.len(), about.modified().ok()?);
        if self.known.len() > MOST_KEPT {
            let is_mapped = |file: &Rc<CodeFile>| Rc::strong_count(file) > 1;
            (self.known).retain(|_, file| file.as_ref().is_some_and(is_mapped));
        }
        if !self.known.contains_key(&key) {
            let file = self.scan(readable, path, inode);
            self.known.insert(key, file.map(Rc::new));
        }
        self.known[&key].clone()
    }

    fn scan(&mut self, readable: &Path, path: &Path, inode: (u64, u64)) -> Option<CodeFile> {
        let module = Arc::new(Module::open(readable, None).ok()?);
        let is_elf = |binary: &&Binary| binary.facts.format == Format::Elf;
        let binary = module.binary().ok().filter(is_elf)?;
        let points = binary.checkpoints().ok()?;
        let (hashed, is_hashed_on_request) = fips_module(binary);
        let is_newer = |p: &&Checkpoint| p.is_sure && matches!(p.effect, Effect::Needs(_));
        let newer = points.all.iter().filter(is_newer).map(|p| p.function);
        let sha256 = || format!("{:x}", Sha256::digest(binary.bytes()));
        let object = Object {
            path: path.into(),
            sha256: self.wants_sha256.then(sha256),
            newer_functions: newer.collect::<FxHashSet<_>>().len(),
        };
        self.count += 1;
        Some(CodeFile {
            number: self.count,
            object,
            inode,
            module,
            points,
            hashed,
            is_hashed_on_request,
        })
    }
}
