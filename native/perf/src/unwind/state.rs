//! What a sample holds of a thread: its registers, and a copy of the top of its stack.

/// By their DWARF numbers.
pub(crate) type Registers = [u64; 17];
pub(crate) const BP: usize = 6;
pub(crate) const SP: usize = 7;
pub(crate) const IP: usize = 16;

pub(crate) struct StackCopy<'a> {
    start: u64,
    bytes: &'a [u8],
}

impl<'a> StackCopy<'a> {
    pub fn new(registers: &Registers, bytes: &'a [u8]) -> Self {
        let start = registers[SP];
        StackCopy { start, bytes }
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        let rest = (self.bytes).get(address.checked_sub(self.start)? as usize..)?;
        Some(u64::from_le_bytes(*rest.first_chunk()?))
    }
}
