//! What a nameless function probably is, from evidence in its file.
//!
//! `algorithm` knows well-known constants and instruction mixes. Failing that, a hint states a
//! fact: what leads to the function, which `referrers` finds, or a string that it uses.

mod algorithm;
mod referrers;
mod text;

use std::sync::OnceLock;

use rayon::prelude::*;

use crate::decode::{Reference, Use};
use crate::formats::{Extent, Image};
use crate::recover::Program;
use referrers::Referrers;
use text::{is_identifier, short, string_at};

/// For the function that holds each address. None for one that has a name, or gives no evidence.
pub(crate) fn hints(program: &Program, addresses: &[u64]) -> Vec<Option<String>> {
    let nameless = |&address: &u64| {
        let function = program.function_at(address)?;
        (program.symbols.first_name(function.start).is_none()).then_some(function)
    };
    let functions: Vec<_> = addresses.iter().map(nameless).collect();
    let own = |function: &Option<&Extent>| own_hint(program, (*function)?);
    let mut hints: Vec<_> = functions.par_iter().map(own).collect();
    // This takes a pass over all the code, which is saved if no function needs it.
    let referrers = OnceLock::new();
    for (hint, function) in hints.iter_mut().zip(functions) {
        if let (None, Some(function)) = (&hint, function) {
            let referrers = referrers.get_or_init(|| Referrers::new(program));
            *hint = (referrers.table(function))
                .or_else(|| referrers.named(function, 1))
                .or_else(|| string_used(program, function).map(|text| format!("uses \"{text}\"")))
                .or_else(|| referrers.algorithm(function))
                .or_else(|| referrers.named(function, 6));
        }
    }
    hints
}

fn own_hint(program: &Program, function: &Extent) -> Option<String> {
    match program.ifunc_names(function.start).first() {
        Some(name) => Some(format!("variant of {}", short(name))),
        None => algorithm::recognize(program, function).map(str::to_owned),
    }
}

/// An identifier is the best, since an assertion passes its function's name.
fn string_used<'a>(program: &Program<'a>, function: &Extent) -> Option<&'a str> {
    let mut strings = Vec::new();
    program.decode(function, |instruction, _| {
        let reference = Reference::made_by(instruction).filter(|r| is_address(&program.image, r));
        strings.extend(reference.and_then(|r| string_at(&program.image, r.target)));
    });
    let identifier = strings.iter().find(|text| is_identifier(text));
    identifier.or(strings.first()).copied()
}

fn is_address(image: &Image, reference: &Reference) -> bool {
    reference.how == Use::Address || (reference.how == Use::Label && image.is_position_dependent())
}
