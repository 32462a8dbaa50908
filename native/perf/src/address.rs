//! The three kinds of address. The third, `FileOffset`, is the core's.

use avxkit_core::FileOffset;

/// In a process, or in the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RuntimeAddress(pub u64);

/// As the file's own symbols and unwind tables count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImageAddress(pub u64);

#[derive(Clone, Copy, Debug)]
pub enum Position {
    InFile(FileOffset),
    /// The code of a JIT compiler or of the kernel, or an address at which nothing is mapped.
    InMemory(RuntimeAddress),
}

impl RuntimeAddress {
    pub fn is_in_kernel(self) -> bool {
        self.0 >> 63 == 1
    }
}
