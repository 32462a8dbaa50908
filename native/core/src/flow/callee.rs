//! Names what a call leads to, through the PLT and the GOT.

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};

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

    pub(crate) fn symbol_at(&self, address: u64) -> Option<&'a str> {
        str::from_utf8(self.symbols.first_name(address)?).ok()
    }

    /// The function whose address a slot holds. Rust calls even its own code through the GOT.
    pub(crate) fn symbol_in_slot(&self, slot: u64) -> Option<&'a str> {
        if let Some(import) = self.imported(slot) {
            return import.symbol;
        }
        let pointers = self.function_pointers.get_or_init(|| {
            let pointers = self.image.tables.pointers();
            (pointers.filter(|&(_, target)| self.function_at(target).is_some())).collect()
        });
        self.symbol_at(*pointers.get(&slot)?)
    }

    fn imported(&self, slot: u64) -> Option<Callee<'a>> {
        let import = self.image.slots.get(&slot)?;
        let (address, symbol) = match import.name.is_empty() {
            true => (None, import.address.and_then(|at| self.symbol_at(at))),
            false => (
                import.address,
                str::from_utf8(import.name.unversioned()).ok(),
            ),
        };
        Some(Callee {
            address,
            symbol,
            imported: true,
        })
    }

    /// A stub jumps through its slot, perhaps after `endbr64` and a move of its number to r11.
    pub(crate) fn slot_of_stub(&self, stub: u64) -> Option<u64> {
        let code = self.image.code_between(stub, stub.saturating_add(16));
        if !matches!(
            code,
            [0xff | 0xf2 | 0xf3, ..] | [0x41, 0xbb, ..] | [0x48, 0xff, ..]
        ) {
            return None;
        }
        let is_preamble = |instruction: &Instruction| match instruction.code() {
            Code::Mov_r32_imm32 => instruction.op0_register() == iced_x86::Register::R11D,
            code => code == Code::Endbr64,
        };
        let mut decoder = Decoder::with_ip(64, code, stub, DecoderOptions::NONE);
        let jump = decoder
            .iter()
            .find(|instruction| !is_preamble(instruction))?;
        slot_used_by(&jump).filter(|_| jump.mnemonic() == Mnemonic::Jmp)
    }
}

pub(crate) fn never_returns(symbol: &str) -> bool {
    let name = symbol.trim_start_matches("__GI_").trim_start_matches('_');
    let is_c = matches!(
        name,
        "abort" | "exit" | "Exit" | "quick_exit" | "pthread_exit" | "err" | "errx" | "ExitProcess"
    ) || matches!(
        name,
        "assert_fail" | "stack_chk_fail" | "chk_fail" | "fortify_fail" | "longjmp" | "longjmp_chk"
    );
    let is_cpp = matches!(
        name,
        "cxa_throw" | "cxa_rethrow" | "Unwind_Resume" | "ZSt9terminatev"
    ) || symbol.contains("__throw_");
    let is_go = matches!(
        name,
        "os.Exit" | "log.Fatal" | "log.Fatalf" | "runtime.gopanic" | "runtime.throw"
    );
    let is_go_panic = name.starts_with("runtime.goPanic")
        || name.starts_with("runtime.panic") && !name.starts_with("runtime.panicCheck");
    is_c || is_cpp || is_go || is_go_panic
}

fn slot_used_by(instruction: &Instruction) -> Option<u64> {
    let is_indirect = matches!(instruction.code(), Code::Call_rm64 | Code::Jmp_rm64);
    (is_indirect && instruction.is_ip_rel_memory_operand())
        .then(|| instruction.ip_rel_memory_address())
}
