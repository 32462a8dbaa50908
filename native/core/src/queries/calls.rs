//! The calls that a file makes, and the symbols that they can lead to.

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::binary::Binary;
use crate::error::Result;
use crate::recover::Program;

/// A call, or the jump of a tail call. With neither target nor symbol, a pointer decides.
#[derive(Clone, Debug)]
pub struct CallInstruction {
    pub address: u64,
    pub end: u64,
    /// Where it goes in the same file, unless that is a PLT stub.
    pub target: Option<u64>,
    /// The name that the dynamic linker binds it to, through the PLT or the GOT.
    pub symbol: Option<String>,
    /// The address that it holds, stub or not. None if it goes through a register or memory.
    pub operand: Option<u64>,
}

impl CallInstruction {
    pub(super) fn new(program: &Program, instruction: &Instruction) -> Self {
        let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
        let operand = is_direct.then(|| instruction.near_branch64());
        let import = program.callee(instruction).filter(|callee| callee.imported);
        CallInstruction {
            address: instruction.ip(),
            end: instruction.next_ip(),
            target: operand.filter(|_| import.is_none()),
            symbol: import.and_then(|callee| callee.symbol).map(str::to_owned),
            operand,
        }
    }

    /// Whether it goes straight to a function. Only one in the same file has an `address`.
    pub fn enters(&self, symbol: Option<&str>, address: Option<u64>) -> bool {
        (symbol.is_some() && symbol == self.symbol.as_deref())
            || (address.is_some() && address == self.operand)
    }
}

impl Binary {
    pub fn call_ending_at(&self, address: u64) -> Result<Option<CallInstruction>> {
        self.with_kept_program(|program| {
            let code = program.instructions(program.function_at(address.checked_sub(1)?)?);
            let is_it = |i: &&Instruction| i.next_ip() == address && i.mnemonic() == Mnemonic::Call;
            Some(CallInstruction::new(program, code.iter().find(is_it)?))
        })
    }

    pub fn imports(&self) -> Result<Vec<String>> {
        self.with_kept_program(|p| p.image.imports.iter().map(|s| s.text().into()).collect())
    }

    pub fn defines(&self, name: &str) -> Result<bool> {
        self.with_kept_program(|program| program.symbols.function_named(name).is_some())
    }
}
