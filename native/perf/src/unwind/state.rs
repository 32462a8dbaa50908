//! What a sample holds of a thread: its registers, and a copy of the top of its stack.

/// By their DWARF numbers.
pub(crate) type Registers = [u64; 17];
pub(crate) const BP: usize = 6;
pub(crate) const SP: usize = 7;
pub(crate) const IP: usize = 16;

/// The address at which the copy starts, and its bytes.
pub(crate) struct StackCopy<'a>(pub u64, pub &'a [u8]);

impl StackCopy<'_> {
    pub fn word(&self, address: u64) -> Option<u64> {
        let rest = self.1.get(address.checked_sub(self.0)? as usize..)?;
        Some(u64::from_le_bytes(*rest.first_chunk()?))
    }
}
