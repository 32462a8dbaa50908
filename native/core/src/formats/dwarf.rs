//! From an address to its source line and inline chain, through DWARF, compressed or not.

use std::borrow::Cow;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use addr2line::Context;
use gimli::{Dwarf, EndianReader, LittleEndian, SectionId};
use object::{Object, ObjectSection};

use super::contents::Contents;
use crate::error::Result;
use crate::names::{Name, demangle};

#[derive(Clone, Debug)]
pub struct SourceLine {
    /// Demangled. None with split DWARF, which keeps only the lines in the file.
    pub function: Option<String>,
    pub path: PathBuf,
    pub line: u32,
    pub column: u32,
}

/// The DWARF of one file. A compile unit's functions and lines are read when first asked for.
pub struct SourceLines(Mutex<Context<Section>>);

impl SourceLines {
    pub fn open(path: &Path, supplementary: Option<&Path>) -> Result<Self> {
        let mut dwarf = load(path)?;
        if let Some(path) = supplementary {
            dwarf.set_sup(load(path)?);
        }
        // addr2line skips a damaged unit in silence, which would read as code with no source.
        let mut units = dwarf.units();
        while let Some(header) = units.next()? {
            dwarf.unit(header)?;
        }
        Ok(SourceLines(Mutex::new(Context::from_dwarf(dwarf)?)))
    }

    /// The name of the compile unit that holds an address, and its producer: the compiler and,
    /// if it recorded them, its flags.
    pub fn unit_at(&self, address: u64) -> (Option<String>, Option<String>) {
        let context = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let unit = context.find_dwarf_and_unit(address).skip_all_loads();
        let text = |attribute| {
            let unit = unit?;
            let root = unit.entry(unit.header.root_offset()).ok()?;
            let text = unit.attr_string(root.attr_value(attribute)?).ok()?;
            Some(String::from_utf8_lossy(text.bytes()).into())
        };
        (text(gimli::DW_AT_name), text(gimli::DW_AT_producer))
    }

    /// Where the address is, then each call by which it was inlined. Empty if unknown.
    pub fn at(&self, address: u64) -> Result<Vec<SourceLine>> {
        let context = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut frames = context.find_frames(address).skip_all_loads()?;
        let (mut chain, mut outermost) = (Vec::new(), None);
        while let Some(frame) = frames.next()?
            && let Some(location) = frame.location
        {
            outermost = frame.dw_die_offset;
            let name = frame.function.as_ref().map(|name| name.raw_name());
            chain.push(SourceLine {
                function: name.transpose()?.map(|name| demangle(&name)),
                path: location.file.unwrap_or_default().into(),
                line: location.line.unwrap_or(0),
                column: location.column.unwrap_or(0),
            });
        }
        // A function that the linker dropped stays in the DWARF at address 0, over other code.
        let unit = context.find_dwarf_and_unit(address).skip_all_loads();
        if let Some((unit, function)) = unit.zip(outermost) {
            let mut ranges = unit.die_ranges(&unit.entry(function)?)?;
            while let Some(range) = ranges.next()? {
                if range.begin == 0 && address < range.end {
                    chain.clear();
                }
            }
        }
        Ok(chain)
    }
}

type Section = EndianReader<LittleEndian, Shared>;

#[derive(Clone, Debug)]
struct Shared(Arc<Contents>);

impl Deref for Shared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: the bytes are behind an `Arc` and never change, so they stay put when it moves or clones.
unsafe impl gimli::StableDeref for Shared {}
unsafe impl gimli::CloneStableDeref for Shared {}

fn load(path: &Path) -> Result<Dwarf<Section>> {
    let contents = Arc::new(Contents::map(path)?);
    let file = object::File::parse(&contents[..])?;
    let reader = |contents| Section::new(Shared(contents), LittleEndian);
    Dwarf::load(|id| {
        // These say where variables are. They are among the largest, and lines do not need them.
        let is_needed = !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists);
        let section = file.section_by_name(id.name()).filter(|_| is_needed);
        let bytes = section.map(|s| s.uncompressed_data()).transpose()?;
        Ok(match bytes.unwrap_or_default() {
            Cow::Borrowed(bytes) if !bytes.is_empty() => {
                let start = bytes.as_ptr().addr() - contents.as_ptr().addr();
                reader(Arc::clone(&contents)).range(start..start + bytes.len())
            }
            bytes => reader(Arc::new(Contents::Copied(bytes.into_owned()))),
        })
    })
}

/// The name of the file to which dwz has moved the DWARF that this file shares with others.
pub fn supplementary_file(path: &Path) -> Result<Option<PathBuf>> {
    let contents = Contents::map(path)?;
    let file = object::File::parse(&contents[..])?;
    // In DWARF 5's section, a version and a flag come before the name.
    let mut links = [(".gnu_debugaltlink", 0), (".debug_sup", 3)].into_iter();
    let name = links.find_map(|(section, offset)| {
        let name = Name::new(file.section_by_name(section)?.data().ok()?.get(offset..)?);
        (!name.is_empty()).then(|| name.path().into())
    });
    Ok(name)
}
