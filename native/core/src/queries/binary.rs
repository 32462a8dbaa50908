//! An open file, and how it becomes a `Program` to ask.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use crate::error::{Cause, Error, Result, foreign, sound_if};
use crate::formats::{self, Contents, DebugFile, Facts, Format, Kind, archive};
use crate::recover::Program;

struct Files {
    contents: Arc<Contents>,
    debug: DebugFile,
}

impl Files {
    fn program(&self) -> Result<Program<'_>> {
        let image = formats::load(&self.contents, &self.debug)?;
        Ok(Program::new(image, None))
    }
}

type LazyProgram<'a> = OnceLock<Program<'a>>;

self_cell::self_cell!(
    struct Open {
        owner: Arc<Files>,
        #[not_covariant]
        dependent: LazyProgram,
    }
);

/// A file of x86-64 code, or an archive of them.
pub struct Binary {
    open: Open,
    pub facts: Facts,
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(Arc::new(Contents::map(path)?), DebugFile::default())
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::new(Arc::new(Contents::Copied(bytes)), DebugFile::default())
    }

    fn new(contents: Arc<Contents>, debug: DebugFile) -> Result<Self> {
        let facts = formats::facts(&contents)?;
        contents.release();
        let open = Open::new(Arc::new(Files { contents, debug }), |_| OnceLock::new());
        Ok(Binary { open, facts })
    }

    pub fn with_debug_file(&self, path: &Path) -> Result<Self> {
        let file = Contents::map(path)?;
        let facts = formats::facts(&file)?;
        sound_if(
            facts.format == Format::Elf && facts.kind != Kind::Archive,
            "it is not ELF",
        )?;
        if facts.build_id != self.facts.build_id {
            return Err(foreign("the debug file of another build"));
        }
        let contents = Arc::clone(&self.open.borrow_owner().contents);
        let (separate, embedded) = (Some(file), OnceLock::new());
        Self::new(contents, DebugFile { separate, embedded })
    }

    /// The x86_64h part of a universal file that has a plain x86_64 part too.
    pub fn haswell_part(&self) -> Result<Option<Self>> {
        let part = formats::haswell_slice(self.contents())?;
        part.map(|part| Self::from_bytes(part.to_vec())).transpose()
    }

    /// Analyze the file now, so that a scan and the questions after it share the work.
    pub fn keep_analysis(&self) -> Result<()> {
        match self.facts.kind {
            Kind::Archive => Ok(()),
            _ => self.with_kept_program(|_| ()),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.contents()
    }

    /// The same file, without the memory that its analysis takes.
    pub(super) fn unanalyzed(&self) -> Self {
        let open = Open::new(Arc::clone(self.open.borrow_owner()), |_| OnceLock::new());
        let facts = self.facts.clone();
        Binary { open, facts }
    }

    pub(super) fn contents(&self) -> &Contents {
        &self.open.borrow_owner().contents
    }

    /// Look-ups come in great numbers, so the first one keeps its analysis for the rest.
    pub(super) fn with_kept_program<T>(&self, ask: impl FnOnce(&Program) -> T) -> Result<T> {
        self.open.with_dependent(|files, kept| {
            if let Some(program) = kept.get() {
                return Ok(ask(program));
            }
            let program = files.contents.read_in_passing(|| files.program())?;
            Ok(ask(kept.get_or_init(|| program)))
        })
    }

    /// Ask the file, or each member of an archive. Also returns the members of other kinds.
    pub(super) fn each_program<T: Send>(
        &self,
        ask: impl Fn(&Program) -> T + Sync,
    ) -> Result<Answers<T>> {
        self.open.with_dependent(|files, kept| {
            let answers = files.contents.read_in_passing(|| match kept.get() {
                Some(program) => Ok((vec![ask(program)], Vec::new())),
                None if self.facts.kind == Kind::Archive => each_member(&files.contents, &ask),
                None => Ok((vec![ask(&files.program()?)], Vec::new())),
            });
            files.contents.release();
            answers
        })
    }
}

type Answers<T> = (Vec<T>, Vec<(String, Cause, String)>);

fn each_member<T: Send>(data: &[u8], ask: &(impl Fn(&Program) -> T + Sync)) -> Result<Answers<T>> {
    let members = archive::members(data)?;
    let ask_member = |(name, bytes): &(String, &[u8])| {
        let debug = DebugFile::default();
        let image = formats::load(bytes, &debug)?;
        Ok(ask(&Program::new(image, Some(name))))
    };
    let results: Vec<_> = members.par_iter().map(ask_member).collect();
    let (mut answers, mut others) = (Vec::new(), Vec::new());
    for ((name, _), result) in members.into_iter().zip(results) {
        match result {
            Ok(answer) => answers.push(answer),
            Err(Error::Refused(Cause::Damaged, what)) => {
                let what = format!("{what} in member {name}");
                return Err(Error::Refused(Cause::Damaged, what));
            }
            Err(Error::Refused(cause, what)) => others.push((name, cause, what)),
            Err(error) => return Err(error),
        }
    }
    Ok((answers, others))
}
