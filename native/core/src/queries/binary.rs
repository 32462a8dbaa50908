//! An open file, and the questions that it can be asked.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use memmap2::{Mmap, UncheckedAdvice};
use rayon::prelude::*;

use crate::bounds::DebugSymbols;
use crate::elf::{Facts, FileOffset, Image, Kind};
use crate::error::{Error, Result, damaged, foreign};
use crate::listing::Listing;
use crate::locate::{Call, Location};
use crate::program::Program;
use crate::query::Query;
use crate::scan::{Scan, ScanOptions};
use crate::{archive, listing, locate, scan};

const LARGE_FILE: usize = 128 << 20;

pub(crate) enum Contents {
    Mapped(Mmap),
    Copied(Vec<u8>),
}

impl Contents {
    fn map(path: &Path) -> Result<Self> {
        // Opening a FIFO would block.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file").into());
        }
        // SAFETY: as with ld.so, the file must not be rewritten in place while it is mapped.
        Ok(Contents::Mapped(unsafe { Mmap::map(&File::open(path)?)? }))
    }

    /// Give back the pages, so that memory does not grow with the number of open files.
    fn release(&self) {
        if let Contents::Mapped(map) = self {
            // SAFETY: the mapping is read-only, so its pages come back from the file unchanged.
            let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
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

struct Files {
    contents: Arc<Contents>,
    debug: DebugSymbols,
}

impl Files {
    fn program(&self) -> Result<Program<'_>> {
        // What is learned of a large file takes the place of its pages, and is not added to them.
        Program::new(&self.contents, &self.debug, None, || {
            if self.contents.len() > LARGE_FILE {
                self.contents.release();
            }
        })
    }
}

type LazyProgram<'a> = OnceLock<Program<'a>>;

self_cell::self_cell!(
    struct Open {
        owner: Files,
        #[not_covariant]
        dependent: LazyProgram,
    }
);

/// An x86-64 ELF file, or an archive of them.
pub struct Binary {
    open: Open,
    pub facts: Facts,
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(Arc::new(Contents::map(path)?), DebugSymbols::default())
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::new(Arc::new(Contents::Copied(bytes)), DebugSymbols::default())
    }

    fn new(contents: Arc<Contents>, debug: DebugSymbols) -> Result<Self> {
        let facts = match archive::is_archive(&contents) {
            true => Facts::default(),
            false => Image::parse(&contents)?.facts()?,
        };
        contents.release();
        let open = Open::new(Files { contents, debug }, |_| OnceLock::new());
        Ok(Binary { open, facts })
    }

    pub fn with_debug_file(&self, path: &Path) -> Result<Self> {
        let file = Contents::map(path)?;
        let image = Image::parse(&file)?;
        image.symtab()?;
        if image.facts()?.build_id != self.facts.build_id {
            return Err(foreign("the debug file of another build"));
        }
        let contents = Arc::clone(&self.open.borrow_owner().contents);
        Self::new(contents, DebugSymbols::in_file(file))
    }

    pub fn scan(&self, options: &ScanOptions) -> Result<Scan> {
        let (scans, foreign_members) = self.each_program(|program| scan::scan(program, options))?;
        let mut total = Scan {
            foreign_members,
            ..Scan::default()
        };
        scans.into_iter().for_each(|scan| total.append(scan));
        Ok(total)
    }

    pub fn listings(&self, query: &Query) -> Result<Vec<Listing>> {
        let (listings, _) = self.each_program(|program| listing::listings(program, query))?;
        Ok(listings.into_iter().flatten().collect())
    }

    pub fn locate(&self, offsets: &[FileOffset]) -> Result<Vec<Option<Location>>> {
        self.with_kept_program(|program| locate::locate(program, offsets))
    }

    pub fn entry_offsets(&self, name: String) -> Result<Vec<FileOffset>> {
        self.with_kept_program(|program| locate::entry_offsets(program, &Query::Name(name)))
    }

    pub fn call_ending_at(&self, address: u64) -> Result<Option<Call>> {
        self.with_kept_program(|program| locate::call_ending_at(program, address))
    }

    /// Look-ups come in great numbers, so the first one keeps its analysis for the rest.
    fn with_kept_program<T>(&self, ask: impl FnOnce(&Program) -> T) -> Result<T> {
        self.open.with_dependent(|files, kept| {
            if let Some(program) = kept.get() {
                return Ok(ask(program));
            }
            let program = files.program()?;
            Ok(ask(kept.get_or_init(|| program)))
        })
    }

    /// Ask the file, or each member of an archive. Also returns the members of other kinds.
    fn each_program<T: Send>(&self, ask: impl Fn(&Program) -> T + Sync) -> Result<Answers<T>> {
        self.open.with_dependent(|files, kept| {
            let answers = match kept.get() {
                Some(program) => Ok((vec![ask(program)], Vec::new())),
                None if self.facts.kind == Kind::Archive => each_member(&files.contents, &ask),
                None => files
                    .program()
                    .map(|program| (vec![ask(&program)], Vec::new())),
            };
            files.contents.release();
            answers
        })
    }
}

type Answers<T> = (Vec<T>, Vec<(String, String)>);

fn each_member<T: Send>(data: &[u8], ask: &(impl Fn(&Program) -> T + Sync)) -> Result<Answers<T>> {
    let members = archive::members(data)?;
    let ask_member = |(name, bytes): &(String, &[u8])| {
        let debug = DebugSymbols::default();
        Program::new(bytes, &debug, Some(name), || ()).map(|program| ask(&program))
    };
    let results: Vec<_> = members.par_iter().map(ask_member).collect();
    let (mut answers, mut others) = (Vec::new(), Vec::new());
    for ((name, _), result) in members.into_iter().zip(results) {
        match result {
            Ok(answer) => answers.push(answer),
            Err(Error::Damaged(cause)) => return Err(damaged(format!("member {name}: {cause}"))),
            Err(other) => others.push((name, other.to_string())),
        }
    }
    Ok((answers, others))
}
