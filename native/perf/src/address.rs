//! The three kinds of address. The third, `FileOffset`, is the core's.

/// In a process, or in the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RuntimeAddress(pub u64);

/// As the file's own symbols and unwind tables count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageAddress(pub u64);

impl RuntimeAddress {
    pub fn is_in_kernel(self) -> bool {
        self.0 >> 63 == 1
    }
}
