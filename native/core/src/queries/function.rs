//! A function as it is reported: its names, and the tally of its instructions.

use iced_x86::Instruction;

use crate::bounds::Extent;
use crate::classify::{self, FeatureSet, Width};
use crate::fingerprint::Fingerprint;
use crate::names::demangle;
use crate::program::Program;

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
    pub fingerprint: String,
    pub instructions: u64,
    pub ymm: u64,
    pub zmm: u64,
    pub heavy: u64,
    pub license: u8,
    pub width: Width,
    pub features: Vec<&'static str>,
    /// The first instruction with each feature, and of each wide width.
    pub first_use: Vec<(&'static str, u64)>,
    pub undecoded_bytes: u64,
}

/// What one pass over a function's instructions gives.
pub(crate) struct Tally {
    pub instructions: u64,
    pub undecoded_bytes: u64,
    pub width: Width,
    pub features: FeatureSet,
    ymm: u64,
    zmm: u64,
    heavy: u64,
    license: u8,
    first_use: Vec<(&'static str, u64)>,
    fingerprint: Fingerprint,
}

impl Tally {
    pub fn new(program: &Program, function: &Extent) -> Self {
        let undecoded = program.holes(function).iter().filter(|hole| !hole.is_data);
        let mut tally = Tally {
            instructions: 0,
            undecoded_bytes: undecoded.map(|h| h.extent.end - h.extent.start).sum(),
            width: Width::Scalar,
            features: FeatureSet::default(),
            ymm: 0,
            zmm: 0,
            heavy: 0,
            license: 0,
            first_use: Vec::new(),
            fingerprint: Fingerprint::new(),
        };
        let region = program.region_of(function);
        program.decode(function, |instruction, decoder| {
            tally.count(instruction, instruction.ip() - region.bias);
            let offset = (instruction.ip() - region.address) as usize;
            let bytes = &region.stored[offset..offset + instruction.len()];
            (tally.fingerprint).add(&program.image, bytes, instruction, decoder);
        });
        tally
    }

    fn count(&mut self, instruction: &Instruction, address: u64) {
        self.instructions += 1;
        let new = self.features.add(classify::features(instruction));
        if !new.is_empty() {
            self.first_use
                .extend(new.names().map(|name| (name, address)));
        }
        let width = classify::width(instruction);
        let count = match width {
            Width::Scalar => return,
            Width::Ymm => &mut self.ymm,
            Width::Zmm => &mut self.zmm,
        };
        *count += 1;
        if *count == 1 {
            self.first_use.push((width.name(), address));
        }
        let heavy = classify::is_heavy_operation(instruction);
        self.heavy += u64::from(heavy);
        self.width = self.width.max(width);
        self.license = self.license.max(classify::license(width, heavy));
    }
}

impl Function {
    pub(crate) fn new(program: &Program, extent: &Extent) -> Self {
        Self::from_tally(program, extent, Tally::new(program, extent))
    }

    pub(crate) fn from_tally(program: &Program, extent: &Extent, tally: Tally) -> Self {
        let region = program.region_of(extent);
        let address = extent.start - region.bias;
        let mut symbols = program.names(extent.start).into_iter();
        let symbol = symbols.next();
        let name = (symbol.as_deref()).map_or_else(|| format!("sub_{address:x}"), demangle);
        let mut aliases: Vec<_> = symbols.map(|symbol| demangle(&symbol)).collect();
        aliases.retain(|alias| *alias != name);
        aliases.dedup();
        let mut features: Vec<_> = tally.features.names().collect();
        features.sort_unstable();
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
            fingerprint: tally.fingerprint.finish(),
            instructions: tally.instructions,
            ymm: tally.ymm,
            zmm: tally.zmm,
            heavy: tally.heavy,
            license: tally.license,
            width: tally.width,
            features,
            first_use: tally.first_use,
            undecoded_bytes: tally.undecoded_bytes,
        }
    }
}

impl Program<'_> {
    /// The raw symbols of the function that starts at an address, the best first.
    pub(crate) fn names(&self, address: u64) -> Vec<String> {
        let names = self.symbols.names(address).into_iter();
        names
            .map(|name| String::from_utf8_lossy(name).into())
            .collect()
    }
}
