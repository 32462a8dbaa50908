//! From an address to its source line and inline chain, through DWARF.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use addr2line::Context;

use crate::error::Result;
use crate::formats::dwarf::{self, Section};
use crate::names::demangle;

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
        let mut dwarf = dwarf::load(path)?;
        if let Some(path) = supplementary {
            dwarf.set_sup(dwarf::load(path)?);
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
