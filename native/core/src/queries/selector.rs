//! Finds functions by what a user calls them.

use rayon::prelude::*;

use crate::formats::Extent;
use crate::names::{demangle, short_names};
use crate::recover::Program;

pub enum Selector {
    /// A raw, demangled or short name of a symbol, or an IFUNC's public name.
    Name(String),
    Address(u64),
}

impl Selector {
    pub(crate) fn functions<'p>(
        &self,
        program: &'p Program,
    ) -> impl ParallelIterator<Item = &'p Extent> {
        let functions = program.functions.par_iter();
        functions.filter(|function| self.matches(program, function))
    }

    fn matches(&self, program: &Program, function: &Extent) -> bool {
        let bias = program.region_of(function).bias;
        match self {
            Selector::Address(address) => {
                (function.start - bias..function.end - bias).contains(address)
            }
            Selector::Name(name) => {
                let mut symbols = program.names(function.start);
                symbols.extend(program.ifunc_names(function.start));
                *name == format!("sub_{:x}", function.start - bias)
                    || symbols.iter().any(|symbol| is_spelled(symbol, name))
            }
        }
    }
}

fn is_spelled(symbol: &str, name: &str) -> bool {
    // The cold part of a C++ function demangles to the function's own name.
    symbol == name
        || demangle(symbol) == name
        || (!symbol.contains(".cold") && short_names(symbol).iter().any(|short| short == name))
}
