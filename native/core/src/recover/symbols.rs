//! Bounds and names from symbols.

use super::go_pclntab;
use super::ranges::{between, cut};
use crate::formats::{Extent, Image, Role, Symbol};
use crate::names::Name;

/// A linker can fold thousands of identical functions into one.
const MOST_NAMES: usize = 256;

/// The symbols that lie in code, by address.
pub(crate) struct Symbols<'a>(Vec<Symbol<'a>>);

impl<'a> Symbols<'a> {
    pub(super) fn new(image: &Image<'a>, mut symbols: Vec<Symbol<'a>>) -> Self {
        // Go's own table gives what the file's symbols lack: in PE and Mach-O, the sizes.
        let go_main = symbols.iter().find(|symbol| symbol.name.is("runtime.main"));
        let (is_named, is_sized) = (go_main.is_some(), go_main.is_some_and(|s| s.size > 0));
        let from_go = (!is_sized).then(|| go_pclntab::symbols(image)).flatten();
        for mut symbol in from_go.unwrap_or_default() {
            if is_named {
                symbol.name = Name::default();
            }
            symbols.push(symbol);
        }
        symbols.retain(|symbol| image.is_code(symbol.address));
        symbols.sort_unstable_by_key(|symbol| symbol.address);
        Symbols(symbols)
    }

    pub fn all(&self) -> &[Symbol<'a>] {
        &self.0
    }

    pub fn within(&self, range: &Extent) -> &[Symbol<'a>] {
        between(&self.0, range, |symbol| symbol.address)
    }

    /// Of several with one name, the one that another file's call would be bound to.
    pub fn function_named(&self, name: &str) -> Option<&Symbol<'a>> {
        let named = self.0.iter().filter(|s| s.is_function() && s.name.is(name));
        named.max_by_key(|symbol| (symbol.global, symbol.role == Role::Resolver))
    }

    pub(super) fn sized_functions(&self) -> impl Iterator<Item = Extent> {
        let sized = self.0.iter().filter(|s| s.is_function() && s.size > 0);
        sized.map(|symbol| symbol.address..symbol.address.saturating_add(symbol.size))
    }

    /// Cut sorted ranges at each function symbol: assembly can put many under one unwind entry.
    pub(super) fn split(&self, ranges: impl Iterator<Item = Extent>) -> Vec<Extent> {
        let mut ranges = ranges.peekable();
        let first = ranges.peek().map_or(0, |range| range.start);
        let functions = (self.within(&(first..u64::MAX)).iter()).filter(|s| s.is_function());
        let (mut starts, mut pieces) = (functions.map(|s| s.address).peekable(), Vec::new());
        for range in ranges {
            while starts.next_if(|&start| start < range.start).is_some() {}
            let inside = std::iter::from_fn(|| starts.next_if(|&start| start < range.end));
            pieces.extend(cut(range.clone(), inside));
        }
        pieces
    }

    /// The raw names of the function that starts at an address, the one that people know first.
    pub fn names(&self, address: u64) -> Vec<String> {
        let mut ranked: Vec<_> = self.ranked_names(address).collect();
        ranked.sort_unstable_by_key(|&(rank, name)| (name, rank));
        ranked.dedup_by_key(|(_, name)| *name);
        ranked.sort_unstable();
        let text = |(_, name)| String::from_utf8_lossy(name).into();
        ranked.into_iter().map(text).collect()
    }

    pub fn first_name(&self, address: u64) -> Option<&'a [u8]> {
        self.ranked_names(address).min().map(|(_, name)| name)
    }

    fn ranked_names(&self, address: u64) -> impl Iterator<Item = (impl Ord + Copy, &'a [u8])> {
        let here = self.within(&(address..address.saturating_add(1)));
        let here = &here[..here.len().min(MOST_NAMES)];
        let typed = here.iter().any(|s| s.is_function() && !s.name.is_empty());
        let is_name = move |s: &&Symbol| s.is_function() || (s.role == Role::Label && !typed);
        let named = here.iter().filter(is_name).filter(|s| !s.name.is_empty());
        named.map(|symbol| {
            let name = symbol.name.unversioned();
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            ((!symbol.global, underscores, name.len()), name)
        })
    }
}
