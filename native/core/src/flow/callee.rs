//! Names what a call leads to, through the PLT and the GOT.

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};

use crate::names::plain;
use crate::recover::Program;

pub(crate) struct Callee<'a> {
    /// Its code, if that is in this file and is not picked at run time.
    pub address: Option<u64>,
    pub symbol: Option<&'a str>,
    /// Whether the dynamic linker, or for a relocatable file the linker, supplies it.
    pub imported: bool,
}

impl<'a> Program<'a> {
    /// Where a call or jump goes. None for other instructions, and where a register decides.
    pub(crate) fn callee(&self, instruction: &Instruction) -> Option<Callee<'a>> {
        if instruction.op0_kind() != OpKind::NearBranch64 {
            return self.imported(slot_used_by(instruction)?);
        }
        let target = instruction.near_branch64();
        if self.image.is_undefined(target) {
            return self.imported(target);
        }
        let symbol = self.symbol_at(target);
        let is_stub = symbol.is_none_or(|name| name.ends_with("$plt"));
        let through_stub = is_stub.then(|| self.imported(self.slot_of_stub(target)?));
        through_stub.flatten().or(Some(Callee {
            address: Some(target),
            symbol,
            imported: false,
        }))
    }

    /// The function whose address a slot holds. Rust calls even its own code through the GOT.
    pub(crate) fn symbol_in_slot(&self, slot: u64) -> Option<&'a str> {
        if let Some(import) = self.imported(slot) {
            return import.symbol;
        }
        self.symbol_at(self.pointers().at(slot)?)
    }

    fn imported(&self, slot: u64) -> Option<Callee<'a>> {
        let import = self.image.slots.get(&slot)?;
        let symbol = match import.name.is_empty() {
            true => import.address.and_then(|at| self.symbol_at(at)),
            false => str::from_utf8(import.name.unversioned()).ok(),
        };
        Some(Callee {
            address: import.address.filter(|_| !import.name.is_empty()),
            symbol,
            imported: true,
        })
    }

    /// The function of this file that a PLT stub leads to. Any other address stays as it is.
    pub(crate) fn past_stub(&self, address: u64) -> u64 {
        let target = |slot| self.image.slots.get(&slot)?.address;
        (self.slot_of_stub(address).and_then(target)).unwrap_or(address)
    }

    /// A stub jumps through its slot, perhaps after `endbr64` and a move of its number to r11.
    pub(crate) fn slot_of_stub(&self, stub: u64) -> Option<u64> {
        let code = self.image.code_between(stub, stub.saturating_add(16));
        let ([0xff | 0xf2 | 0xf3, ..] | [0x41, 0xbb, ..] | [0x48, 0xff, ..]) = code else {
            return None;
        };
        let is_preamble = |instruction: &Instruction| match instruction.code() {
            Code::Mov_r32_imm32 => instruction.op0_register() == iced_x86::Register::R11D,
            code => code == Code::Endbr64,
        };
        let mut decoder = Decoder::with_ip(64, code, stub, DecoderOptions::NONE);
        let jump = decoder.iter().find(|next| !is_preamble(next))?;
        slot_used_by(&jump).filter(|_| jump.mnemonic() == Mnemonic::Jmp)
    }
}

pub(crate) fn never_returns(symbol: &str) -> bool {
    #[rustfmt::skip]
    const NAMES: &[&str] = &[
        "abort", "exit", "Exit", "quick_exit", "pthread_exit", "err", "errx", "ExitProcess",
        "assert_fail", "stack_chk_fail", "chk_fail", "fortify_fail", "longjmp", "longjmp_chk",
        "cxa_throw", "cxa_rethrow", "Unwind_Resume", "ZSt9terminatev",
        "os.Exit", "log.Fatal", "log.Fatalf", "runtime.gopanic", "runtime.throw",
    ];
    let name = plain(symbol);
    let is_go_panic = name.starts_with("runtime.goPanic")
        || name.starts_with("runtime.panic") && !name.starts_with("runtime.panicCheck");
    is_go_panic || symbol.contains("__throw_") || NAMES.contains(&name)
}

fn slot_used_by(instruction: &Instruction) -> Option<u64> {
    let is_indirect = matches!(instruction.code(), Code::Call_rm64 | Code::Jmp_rm64);
    (is_indirect && instruction.is_ip_rel_memory_operand())
        .then(|| instruction.ip_rel_memory_address())
}
