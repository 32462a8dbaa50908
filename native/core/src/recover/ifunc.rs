//! Gives an IFUNC's variants its public name, which the symbol table puts on the resolver.

use std::collections::{BTreeSet, HashMap};

use super::program::Program;
use crate::decode::{Reference, Use};
use crate::formats::{Role, Symbol};

impl Program<'_> {
    /// The public names under which the function at an address can be picked, the best first.
    pub(crate) fn ifunc_names(&self, variant: u64) -> Vec<String> {
        let variants = self.variants.get_or_init(|| self.find_variants());
        let resolvers = variants.get(&variant).into_iter().flatten();
        let symbols = resolvers.flat_map(|&at| self.symbols.within(&(at..at + 1)));
        let mut public: Vec<_> = symbols.filter(|s| s.role == Role::Resolver).collect();
        public.sort_by_key(|s| (s.address, !s.global, s.name.unversioned()));
        let text = |s: &&Symbol| String::from_utf8_lossy(s.name.unversioned()).into_owned();
        let mut names: Vec<_> = public.iter().map(text).collect();
        // memcpy and memmove share their variants, whose own names tell which they were made for.
        let own = self.symbol_at(variant).unwrap_or_default();
        names.sort_by_key(|name| (name.starts_with('_'), !own.contains(name), name.len()));
        names
    }

    /// The functions that ld.so calls to pick the variant of an IFUNC.
    pub(crate) fn resolvers(&self) -> BTreeSet<u64> {
        let named = (self.symbols.all().iter()).filter(|s| s.role == Role::Resolver);
        let is_linked = self.image.first_undefined.is_none();
        let nameless = (self.image.slots.values()).filter(|to| is_linked && to.name.is_empty());
        (named
            .map(|s| s.address)
            .chain(nameless.flat_map(|to| to.address)))
        .collect()
    }

    /// A variant is a function whose address a resolver takes.
    fn find_variants(&self) -> HashMap<u64, Vec<u64>> {
        let mut variants: HashMap<u64, Vec<u64>> = HashMap::new();
        let image = &self.image;
        let has_plain_addresses = image.is_position_dependent() || image.first_undefined.is_some();
        let variant = |Reference { target, how }| match how {
            Use::Address => Some(target),
            Use::Label => has_plain_addresses.then_some(target),
            Use::Load | Use::Through => image.slots.get(&target)?.address,
            _ => None,
        };
        let function = |at| self.function_at(at).filter(|f| f.start == at);
        for resolver in self.resolvers().into_iter().filter_map(function) {
            for instruction in self.instructions(resolver) {
                if let Some(variant) = Reference::made_by(&instruction).and_then(variant) {
                    variants.entry(variant).or_default().push(resolver.start);
                }
            }
        }
        variants
    }
}
