//! The ways into a file's code from outside it, and the pointers that its data holds.

use super::image::{Binding, Extent, Symbol};

/// Imports are the `Image::slots` with no address. Pointers to the file itself that need no symbol
/// are `Tables::pointers`.
#[derive(Default)]
pub(crate) struct Linkage<'a> {
    /// Where a program starts, or its `main`. None for a library.
    pub program_entry: Option<u64>,
    /// What the system calls whenever it loads or unloads the file: constructors, destructors,
    /// TLS callbacks and `DllMain`.
    pub initializers: Vec<u64>,
    /// The functions and data that other files can bind to, named as their imports name them.
    pub exports: Vec<Symbol<'a>>,
    /// The words of data, other than slots, that the loader fills with a symbol's address.
    pub bound_pointers: Vec<(u64, Binding<'a>)>,
    /// Variables of a library that a program keeps in its own data, by their address there.
    pub copied_variables: Vec<Symbol<'a>>,
    /// Each section of data, zero-filled ones included, sorted and disjoint.
    pub data: Vec<DataSection>,
}

pub(crate) struct DataSection {
    pub extent: Extent,
    /// Whether the program can still change it once it is loaded.
    pub writable: bool,
}
