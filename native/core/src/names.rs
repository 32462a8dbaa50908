//! Symbol names: as stored, and as people read them.

use std::borrow::Cow;
use std::ffi::{CStr, OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;

/// Longer names are cut, or left mangled. A short mangled name can expand exponentially.
const LONGEST_NAME: usize = 16 << 10;

/// A place in a string table. Few names are ever shown, so the end is only found on demand.
#[derive(Clone, Copy, Default)]
pub(crate) struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    /// The name that the bytes start with.
    pub fn new(bytes: &'a [u8]) -> Self {
        Name(&bytes[..bytes.len().min(LONGEST_NAME)])
    }

    /// Whether it is this name, of any symbol version.
    pub fn is(self, name: &str) -> bool {
        let rest = self.0.strip_prefix(name.as_bytes());
        rest.is_some_and(|rest| matches!(rest.first(), None | Some(0 | b'@')))
    }

    pub fn is_empty(self) -> bool {
        self.0.first().is_none_or(|&byte| byte == 0)
    }

    pub fn bytes(self) -> &'a [u8] {
        CStr::from_bytes_until_nul(self.0).map_or(self.0, CStr::to_bytes)
    }

    /// Without the `@GLIBC_2.14` that linkers append in `.symtab`.
    pub fn unversioned(self) -> &'a [u8] {
        let bytes = self.bytes();
        let at = bytes.iter().skip(1).position(|&byte| byte == b'@');
        // Microsoft's mangled names are full of them.
        let at = at.filter(|_| !bytes.starts_with(b"?"));
        at.map_or(bytes, |at| &bytes[..=at])
    }

    pub fn path(self) -> OsString {
        OsStr::from_bytes(self.bytes()).to_owned()
    }

    pub fn text(self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.bytes())
    }
}

/// A string table from an offset on. Empty if the table is shorter.
pub(crate) fn tail(table: &[u8], offset: u64) -> &[u8] {
    table.get(offset as usize..).unwrap_or_default()
}

/// Without the prefixes of glibc's internal aliases.
pub(crate) fn plain(symbol: &str) -> &str {
    symbol.trim_start_matches("__GI_").trim_start_matches('_')
}

/// A C++ or Rust symbol as its source spells it. Any other name is returned as it is.
pub fn demangle(symbol: &str) -> String {
    spell(symbol, cpp_demangle::DemangleOptions::new())
}

/// As people type it: with no parameters or return type, then with no template arguments either.
pub fn short_names(symbol: &str) -> [String; 2] {
    let options = cpp_demangle::DemangleOptions::new();
    let bare = spell(symbol, options.no_params().no_return_type());
    // The brackets of `operator<` and of Rust's `<T as Trait>::f` hold no arguments.
    let (path, rest) = bare.split_at(match bare.starts_with('<') {
        true => 0,
        false => bare.rfind("operator").unwrap_or(bare.len()),
    });
    let plain = empty_brackets(path, "<").replace("<>", "") + rest;
    [bare, plain]
}

/// For a narrow column: `void ns::sort<int>(int*) const` gives `ns::sort<>`.
pub fn outline(name: &str) -> String {
    let emptied = empty_brackets(&name.replace("(anonymous namespace)::", ""), "<(");
    let short = emptied.rsplit_once("()").and_then(|(path, after)| {
        let after = after.trim_start_matches(" const");
        let is_function = after.is_empty() || after.starts_with(" [");
        let is_plain = !(name.starts_with('<') || name.contains("operator"));
        (path.rsplit(' ').next()).filter(|short| is_function && is_plain && !short.is_empty())
    });
    short.unwrap_or(name).to_owned()
}

/// As a call in the source spells it: `int ns::Box<T>::f(int) const`, `f.isra.0` and `f@V1` give `f`.
pub fn source_name(name: &str) -> String {
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let operator = name.match_indices("operator").find_map(|(at, word)| {
        let rest = name[at + word.len()..].trim_start();
        let signs = match rest.get(..2) {
            Some(pair @ ("()" | "[]")) => pair,
            _ => rest.split(|c| is_word(c) || c == ' ' || c == '(').next()?,
        };
        (!signs.is_empty() && !name[..at].ends_with(is_word)).then(|| format!("{word}{signs}"))
    });
    operator.unwrap_or_else(|| {
        let bare = without_brackets(name);
        let is_qualifier = |word: &&str| matches!(*word, "const" | "volatile" | "&" | "&&");
        let path = bare.split_whitespace().rfind(|word| !is_qualifier(word));
        let last = path.and_then(|path| path.rsplit("::").next()?.split(['.', '@']).next());
        last.unwrap_or_default().to_owned()
    })
}

/// Without template arguments, parameters, and tags such as `[abi:cxx11]`.
pub fn without_brackets(name: &str) -> String {
    let emptied = empty_brackets(name, "<([");
    (emptied.replace("<>", "").replace("()", "")).replace("[]", "")
}

/// Drop what stands between each of the `opening` brackets and its partner, if it has one.
fn empty_brackets(name: &str, opening: &str) -> String {
    let (mut kept, mut open) = (String::new(), Vec::new());
    for letter in name.chars() {
        let partner = match letter {
            ')' => open.iter().rposition(|&(bracket, _)| bracket == '('),
            ']' => open.iter().rposition(|&(bracket, _)| bracket == '['),
            // Inside parentheses, this can be a comparison.
            '>' => (open.len().checked_sub(1)).filter(|&last| open[last].0 == '<'),
            _ => None,
        };
        if let Some(depth) = partner {
            kept.truncate(open[depth].1);
            open.truncate(depth);
        }
        kept.push(letter);
        if opening.contains(letter) {
            open.push((letter, kept.len()));
        }
    }
    kept
}

fn spell(symbol: &str, options: cpp_demangle::DemangleOptions) -> String {
    use fmt::Write;
    let mut text = Bounded(String::new());
    // Rust's older scheme is a subset of C++'s, so it goes first.
    let written = match rustc_demangle::try_demangle(symbol) {
        Ok(name) if symbol.starts_with('_') => write!(text, "{name:#}").is_ok(),
        _ if symbol.starts_with("_Z") => cpp_demangle::Symbol::new(symbol)
            .is_ok_and(|name| name.structured_demangle(&mut text, &options).is_ok()),
        _ => false,
    };
    if written { text.0 } else { symbol.to_owned() }
}

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > LONGEST_NAME {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}
