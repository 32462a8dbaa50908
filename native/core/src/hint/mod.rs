//! What a nameless function probably is, from evidence in its file.
//!
//! `algorithm` knows well-known constants and instruction mixes. Failing that, a hint states a
//! fact: what leads to the function, or a string that it uses.

mod algorithm;

use std::cell::LazyCell;
use std::collections::HashSet;

use rayon::prelude::*;

use crate::decode::{Reference, Use};
use crate::flow::{Mention, Mentions, Reading};
use crate::formats::{Extent, Image, Role, Symbol};
use crate::names::{demangle, outline};
use crate::recover::Program;

/// With more ways to it, a function is shared, and no one of them says what it is.
const MOST_REFERRERS: usize = 64;

/// For the function that holds each address. None for one that has a name, or gives no evidence.
pub(crate) fn hints(program: &Program, addresses: &[u64]) -> Vec<Option<String>> {
    let is_nameless = |function: &&Extent| program.symbols.first_name(function.start).is_none();
    let nameless = |&address: &u64| program.function_at(address).filter(is_nameless);
    let functions: Vec<_> = addresses.iter().map(nameless).collect();
    let own = |&function: &Option<&Extent>| match program.ifunc_names(function?.start).first() {
        Some(name) => Some(format!("variant of {}", short(name))),
        None => algorithm::recognize(program, function?).map(str::to_owned),
    };
    let mut hints: Vec<_> = functions.par_iter().map(own).collect();
    // These take a pass over all the code or symbols, which is saved if no function needs it.
    let (starts, hull) = (&program.functions, program.image.code_hull());
    // By the function's index, which takes half the memory of its address.
    let index_of = |at: u64| Some(starts.binary_search_by_key(&at, |f| f.start).ok()? as u32);
    let key = |at: u64| hull.contains(&at).then(|| index_of(at))?;
    let mentions = LazyCell::new(|| Mentions::new(program, Reading::Quick, key));
    let variables = LazyCell::new(|| {
        let mut exports = program.image.tables.linkage().exports;
        exports.retain(|symbol| symbol.role == Role::Data);
        exports.sort_by_key(|symbol| symbol.address);
        exports
    });
    for (hint, function) in hints.iter_mut().zip(functions) {
        if let (None, Some(function)) = (&hint, function)
            && let Some(index) = index_of(function.start)
        {
            let place = program.pointers().places_of(function.start).next();
            *hint = (place.and_then(|at| listed_as(program, at).or_else(|| table(&variables, at))))
                .or_else(|| named_referrer(program, &mentions, index, 1))
                .or_else(|| string_used(program, function))
                .or_else(|| callers_algorithm(program, mentions.of(index.into())))
                .or_else(|| named_referrer(program, &mentions, index, 6));
        }
    }
    hints
}

/// The name before a stored pointer, as in Python's method tables.
fn listed_as(program: &Program, place: u64) -> Option<String> {
    let beside = |bytes| program.pointers().at(place.wrapping_add_signed(bytes));
    let string = |bytes| string_at(&program.image, beside(bytes)?);
    // With a function before the string or a string after it, the name may be another entry's.
    let is_own =
        string(8).is_none() && beside(-16).is_none_or(|at| program.function_at(at).is_none());
    let name = string(-8).filter(|name| is_own && is_identifier(name))?;
    Some(format!("listed as \"{name}\""))
}

fn table(variables: &[Symbol], place: u64) -> Option<String> {
    let table = variables[..variables.partition_point(|s| s.address <= place)].last()?;
    (place - table.address < table.size).then(|| format!("in table {}", short(&table.name.text())))
}

/// The nearest function with a name that leads to another, within so many steps.
fn named_referrer(
    program: &Program,
    mentions: &Mentions<u32>,
    index: u32,
    steps: usize,
) -> Option<String> {
    let (mut level, mut seen) = (vec![index], HashSet::from([index]));
    let source = |mention: &Mention<u32>| mention.function() as u32;
    let name_of = |edge: &Mention<u32>| program.symbol_at(program.functions[edge.function()].start);
    for step in 0..steps {
        let edges = level.iter().flat_map(|&at| mentions.of(at.into()));
        let edges = edges.filter(|edge| edge.how >= Use::Address);
        let mut edges: Vec<_> = edges.take(MOST_REFERRERS + 1).collect();
        let is_shared = edges.len() > MOST_REFERRERS;
        edges.retain(|edge| seen.insert(source(edge)));
        let named = |edge: &&Mention<u32>| Some((edge.how < Use::Jump, name_of(edge)?));
        if let Some((is_taken, name)) = edges.iter().filter_map(named).min() {
            let how = match (step, is_taken) {
                (0, false) => "called by",
                (0, true) => "picked by",
                _ => "reached from",
            };
            let others = if edges.len() > 1 { " and others" } else { "" };
            return Some(format!("{how} {}{others}", short(name)));
        }
        level = (!is_shared).then(|| edges.into_iter().map(source).collect())?;
    }
    None
}

/// If all the callers have the same one.
fn callers_algorithm(program: &Program, mentions: &[Mention<u32>]) -> Option<String> {
    const LARGEST_KERNEL: u64 = 64 << 10;
    let calls = mentions.iter().filter(|mention| mention.how >= Use::Jump);
    let mut found = calls.take(8).map(|call| {
        let caller = &program.functions[call.function()];
        (caller.end - caller.start < LARGEST_KERNEL)
            .then(|| algorithm::recognize(program, caller))?
    });
    let first = found.next()??;
    (found.all(|other| other == Some(first))).then(|| format!("part of {first}"))
}

/// An identifier is the best, since an assertion passes its function's name.
fn string_used(program: &Program, function: &Extent) -> Option<String> {
    let (image, mut strings) = (&program.image, Vec::new());
    program.decode(function, |instruction, _| {
        let address = Reference::made_by(instruction).and_then(|made| made.taken_address(image));
        strings.extend(address.and_then(|address| string_at(image, address)));
    });
    let identifier = strings.iter().find(|text| is_identifier(text));
    Some(format!("uses \"{}\"", identifier.or(strings.first())?))
}

fn short(symbol: &str) -> String {
    outline(&demangle(symbol))
}

fn is_identifier(text: &str) -> bool {
    text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}

/// A C string that reads as words. Tables of small numbers are often printable too.
fn string_at<'a>(image: &Image<'a>, address: u64) -> Option<&'a str> {
    const LENGTHS: std::ops::Range<usize> = 4..80;
    let bytes = image.memory.bytes_from(address)?;
    let length = bytes.iter().take(LENGTHS.end).position(|&byte| byte == 0)?;
    let text = str::from_utf8(&bytes[..length]).ok()?.trim();
    let letters = text.bytes().filter(u8::is_ascii_alphabetic).count();
    let is_words = LENGTHS.contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        && 3 * letters >= 2 * text.len()
        && text.contains(['a', 'e', 'i', 'o', 'u', 'A', 'E', 'I', 'O', 'U'])
        && (text.as_bytes().windows(2)).any(|two| two[0].abs_diff(two[1]) > 4);
    is_words.then_some(text)
}
