//! A function as it is reported: its names, and the tally of its instructions.

use iced_x86::Instruction;
use rayon::prelude::*;

use crate::decode::{self, FeatureSet, Fingerprint, Width};
use crate::formats::Extent;
use crate::names::{demangle, short_names};
use crate::recover::Program;

#[derive(Clone, Debug)]
pub struct Function {
    pub member: Option<String>,
    pub section: Option<String>,
    pub name: String,
    pub symbol: Option<String>,
    pub aliases: Vec<String>,
    /// The public name of the IFUNC that this is a variant of.
    pub ifunc: Option<String>,
    pub address: u64,
    pub size: u64,
    pub has_unwind_data: bool,
    pub tally: Tally,
}

/// What one pass over a function's instructions gives.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub instructions: u64,
    pub ymm: u64,
    pub zmm: u64,
    pub heavy: u64,
    pub license: u8,
    pub width: Width,
    pub features: FeatureSet,
    /// The first instruction with each feature, and of each wide width.
    pub first_use: Vec<(&'static str, u64)>,
    pub fingerprint: Fingerprint,
    pub undecoded_bytes: u64,
}

impl Tally {
    pub(crate) fn new(program: &Program, function: &Extent) -> Self {
        let undecoded = program.holes(function).iter().filter(|hole| !hole.is_data);
        let mut tally = Tally {
            undecoded_bytes: undecoded.map(|h| h.extent.end - h.extent.start).sum(),
            ..Tally::default()
        };
        let region = program.region_of(function);
        program.decode(function, |instruction, decoder| {
            tally.count(instruction, instruction.ip() - region.bias);
            let bytes = region.stored_between(instruction.ip(), instruction.next_ip());
            (tally.fingerprint).add(&program.image, bytes, instruction, decoder);
        });
        tally
    }

    fn count(&mut self, instruction: &Instruction, address: u64) {
        self.instructions += 1;
        let new = self.features.add(decode::features(instruction));
        if !new.is_empty() {
            (self.first_use).extend(new.names().map(|name| (name, address)));
        }
        let width = decode::width(instruction);
        let count = match width {
            Width::Scalar => return,
            Width::Ymm => &mut self.ymm,
            Width::Zmm => &mut self.zmm,
        };
        *count += 1;
        if *count == 1 {
            self.first_use.push((width.name(), address));
        }
        let heavy = decode::is_heavy_operation(instruction);
        self.heavy += u64::from(heavy);
        self.width = self.width.max(width);
        self.license = self.license.max(decode::license(width, heavy));
    }
}

impl Function {
    pub(crate) fn new(program: &Program, extent: &Extent) -> Self {
        Self::from_tally(program, extent, Tally::new(program, extent))
    }

    pub(crate) fn from_tally(program: &Program, extent: &Extent, tally: Tally) -> Self {
        let region = program.region_of(extent);
        let address = extent.start - region.bias;
        let mut symbols = program.symbols.names(extent.start).into_iter();
        let symbol = symbols.next();
        let name = (symbol.as_deref()).map_or_else(|| format!("sub_{address:x}"), demangle);
        let mut aliases: Vec<_> = symbols.map(|symbol| demangle(&symbol)).collect();
        aliases.retain(|alias| *alias != name);
        aliases.dedup();
        Function {
            member: program.member.map(str::to_owned),
            section: region.section.map(|name| name.text().into()),
            name,
            symbol,
            aliases,
            ifunc: (program.ifunc_names(extent.start).first()).map(|name| demangle(name)),
            address,
            size: extent.end - extent.start,
            has_unwind_data: program.has_unwind_data(extent),
            tally,
        }
    }
}

/// Finds functions by what a user calls them.
pub enum Selector {
    /// A raw, demangled or short name of a symbol, or an IFUNC's public name.
    Name(String),
    Address(u64),
}

impl Selector {
    pub(crate) fn functions<'p>(&self, program: &'p Program) -> Vec<&'p Extent> {
        let matches = |function: &&Extent| {
            let bias = program.region_of(function).bias;
            let (start, end) = (function.start - bias, function.end - bias);
            match self {
                Selector::Address(address) => (start..end).contains(address),
                Selector::Name(name) => {
                    let mut symbols = program.symbols.names(function.start);
                    symbols.extend(program.ifunc_names(function.start));
                    *name == format!("sub_{start:x}") || symbols.iter().any(|s| is_spelled(s, name))
                }
            }
        };
        program.functions.par_iter().filter(matches).collect()
    }
}

fn is_spelled(symbol: &str, name: &str) -> bool {
    // The cold part of a C++ function demangles to the function's own name.
    symbol == name
        || demangle(symbol) == name
        || (!symbol.contains(".cold") && short_names(symbol).iter().any(|short| short == name))
}
