//! An open file, and how it becomes a `Program` to ask.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use crate::error::{Cause, Error, Result, foreign, sound_if};
use crate::flow::Graph;
use crate::formats::{self, Contents, DebugFile, Facts, Format, Kind, archive};
use crate::recover::Program;

type Files = (Arc<Contents>, Arc<DebugFile>);

self_cell::self_cell!(
    struct Analysis {
        owner: Files,
        #[covariant]
        dependent: Program,
    }
);

/// A file of x86-64 code, or an archive of them.
pub struct Binary {
    pub(super) contents: Arc<Contents>,
    debug: Arc<DebugFile>,
    kept: OnceLock<Analysis>,
    pub facts: Facts,
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(Arc::new(Contents::map(path)?), Arc::default())
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::new(Arc::new(Contents::Copied(bytes)), Arc::default())
    }

    fn new(contents: Arc<Contents>, debug: Arc<DebugFile>) -> Result<Self> {
        let facts = formats::facts(&contents)?;
        contents.release();
        Ok(Binary {
            contents,
            debug,
            kept: OnceLock::new(),
            facts,
        })
    }

    pub fn with_debug_file(&self, path: &Path) -> Result<Self> {
        let file = Contents::map(path)?;
        let facts = formats::facts(&file)?;
        let is_elf = facts.format == Format::Elf && facts.kind != Kind::Archive;
        sound_if(is_elf, "it is not ELF")?;
        if facts.build_id != self.facts.build_id {
            return Err(foreign("the debug file of another build"));
        }
        Self::new(self.contents.clone(), Arc::new(OnceLock::from(file)))
    }

    /// The x86_64h part of a universal file that has a plain x86_64 part too.
    pub fn haswell_part(&self) -> Result<Option<Self>> {
        let part = formats::parts(&self.contents)?.into_iter().nth(1);
        part.map(|part| Self::from_bytes(part.to_vec())).transpose()
    }

    /// Analyze the file now, so that a scan and the questions after it share the work.
    pub fn keep_analysis(&self) -> Result<()> {
        match self.facts.kind {
            Kind::Archive => Ok(()),
            _ => self.program().map(drop),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.contents
    }

    /// The same file, without the memory that its analysis takes.
    pub(super) fn unanalyzed(&self) -> Result<Self> {
        Self::new(self.contents.clone(), self.debug.clone())
    }

    fn analyze(&self) -> Result<Analysis> {
        let files = (self.contents.clone(), self.debug.clone());
        Analysis::try_new(files, |(contents, debug)| {
            Ok(Program::new(formats::load(contents, debug)?, None))
        })
    }

    /// Look-ups come in great numbers, so the first one keeps its analysis for the rest.
    pub(super) fn program(&self) -> Result<&Program<'_>> {
        if let Some(kept) = self.kept.get() {
            return Ok(kept.borrow_dependent());
        }
        let analysis = self.contents.read_in_passing(|| self.analyze())?;
        Ok(self.kept.get_or_init(|| analysis).borrow_dependent())
    }

    /// Of the function that holds an address.
    pub(super) fn graph_at(&self, address: u64) -> Result<Option<Graph<'_>>> {
        let program = self.program()?;
        Ok(program.function_at(address).map(|f| Graph::new(program, f)))
    }

    /// Ask the file, or each member of an archive. Also returns the members of other kinds.
    pub(super) fn each_program<T: Send>(
        &self,
        ask: impl Fn(&Program) -> T + Sync,
    ) -> Result<Answers<T>> {
        let answers = self.contents.read_in_passing(|| match self.kept.get() {
            Some(kept) => Ok((vec![ask(kept.borrow_dependent())], Vec::new())),
            None if self.facts.kind == Kind::Archive => each_member(&self.contents, &ask),
            None => Ok((vec![ask(self.analyze()?.borrow_dependent())], Vec::new())),
        });
        self.contents.release();
        answers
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
