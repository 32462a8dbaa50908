//! Holds the interpreter against this machine's CPU, on random instructions.

use iced_x86::{
    Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register,
};
use memmap2::MmapMut;

use super::context::{Context, Exchange};
use super::cpus::{ALL, Lineup, NEWEST, OLDEST};
use super::index::Index;
use super::layout::Layout;

use super::nodes::Nodes;
use super::state::{RDI, RSP, State};
use super::value::{Bits, Value};
use crate::formats::{self, DebugFile};
use crate::recover::Program;

const SEQUENCES: usize = 30_000;

/// Marsaglia's xorshift.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    /// Numbers at the edges of each size find the most faults.
    fn number(&mut self) -> u64 {
        let edge = 1u64 << [0, 7, 8, 15, 16, 31, 32, 63][self.next() as usize % 8];
        match self.next() % 3 {
            0 => self.next(),
            _ => edge.wrapping_add(self.next() % 3).wrapping_sub(1),
        }
    }

    /// An integer instruction that touches no memory, and its bytes.
    fn instruction(&mut self) -> (Instruction, Vec<u8>) {
        use Mnemonic::*;
        loop {
            let prefixes: [&[u8]; 6] = [&[], &[0x48], &[0x4d], &[0x66], &[0x0f], &[0x48, 0x0f]];
            let mut bytes = prefixes[self.next() as usize % prefixes.len()].to_vec();
            bytes.extend((0..15).map(|_| self.next() as u8));
            let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
            let mnemonic = instruction.mnemonic();
            let kinds: [&[Mnemonic]; 4] = [
                &[Mov, Movzx, Movsx, Movsxd, Cdqe, Lea, Xchg],
                &[And, Or, Xor, Not, Test, Shl, Shr, Sar, Bt, Bts, Btr],
                &[Add, Sub, Imul, Inc, Dec, Neg, Cmp, Adc, Sbb],
                &[Rol, Ror, Mul, Btc, Shld, Xadd, Cwde, Cdq], // These are not modelled.
            ];
            let is_conditional = instruction.condition_code() != iced_x86::ConditionCode::None
                && instruction.op0_kind() == OpKind::Register;
            let mut factory = InstructionInfoFactory::new();
            let info = factory.info(&instruction);
            let is_safe =
                |register: Register| register.is_gpr() && register.full_register() != Register::RSP;
            if (is_conditional || kinds.iter().any(|kind| kind.contains(&mnemonic)))
                && info.used_memory().is_empty()
                && !instruction.is_ip_rel_memory_operand()
                && !instruction.has_segment_prefix()
                && (info.used_registers().iter()).all(|used| is_safe(used.register()))
            {
                return (instruction, bytes[..instruction.len()].to_vec());
            }
        }
    }
}

/// Run code on the real CPU, with these registers.
fn execute(code: &[u8], mut registers: [u64; 16]) -> [u64; 16] {
    // `opcode` loads a register from its word of the array at rdi, or stores it there.
    let moves = |opcode: u8, numbers: &mut dyn Iterator<Item = usize>| -> Vec<u8> {
        let one = |n: u8| [0x48 | (n >> 3) << 2, opcode, 0x47 | (n & 7) << 3, 8 * n];
        numbers.flat_map(|number| one(number as u8)).collect()
    };
    let others = || (0..16).filter(|&number| number != RSP && number != RDI);
    let function = [
        &b"\x53\x55\x41\x54\x41\x55\x41\x56\x41\x57\x57"[..], // push rbx, rbp, r12 to r15, rdi
        &moves(0x8b, &mut others().chain([RDI])),
        code,
        b"\x48\x87\x3c\x24", // xchg rdi, [rsp]
        &moves(0x89, &mut others()),
        b"\x8f\x47\x38",                                 // pop [rdi + 56]
        b"\x41\x5f\x41\x5e\x41\x5d\x41\x5c\x5d\x5b\xc3", // pop r15 to r12, rbp, rbx; ret
    ]
    .concat();
    let mut page = MmapMut::map_anon(function.len()).unwrap();
    page.copy_from_slice(&function);
    let page = page.make_exec().unwrap();
    // SAFETY: the code touches only the array, and restores the registers that it must.
    unsafe {
        let function: extern "sysv64" fn(*mut u64) = std::mem::transmute(page.as_ptr());
        function(registers.as_mut_ptr());
    }
    registers
}

#[test]
fn every_bit_that_the_interpreter_knows_is_as_on_the_real_cpu() {
    let (file, debug) = (std::fs::read("/bin/true").unwrap(), DebugFile::default());
    let program = Program::new(formats::load(&file, &debug).unwrap(), None);
    let (layout, lineup, given) = (Layout::new(&program), Lineup::new(&[]), Exchange::default());
    let index = Index::new(&layout);
    let nodes = Nodes::new(&layout, &index);
    let context = Context::new(&lineup, &layout, &index, &nodes, &given);
    let (mut random, mut factory, mut known) = (Random(1), InstructionInfoFactory::new(), 0);
    for _ in 0..SEQUENCES {
        // Two CPUs start with different registers, of which some bits are not known.
        let inputs = [OLDEST, NEWEST].map(|cpu| (cpu, [(); 16].map(|()| random.number())));
        let mut state = State::on_entry();
        for number in (0..16).filter(|&number| number != RSP) {
            let known = [random.next(), !0, !0, !0][random.next() as usize % 4];
            let [old, new] = inputs.map(|(_, registers)| Bits::new(known, registers[number], 0));
            state.registers[number] = Value::of_parts([(OLDEST, old), (ALL & !OLDEST, new)]);
        }
        let (instructions, code): (Vec<_>, Vec<_>) = (0..4).map(|_| random.instruction()).unzip();
        for instruction in &instructions {
            context.step(0, &mut state, instruction).run(&mut factory);
        }
        for (cpu, registers) in inputs {
            for (number, real) in execute(&code.concat(), registers).into_iter().enumerate() {
                let bits = state.registers[number].on(cpu);
                let text = || Vec::from_iter(instructions.iter().map(Instruction::to_string));
                assert!(
                    number == RSP || real & bits.known == bits.value,
                    "{:?}: register {number} is {real:#x}, not {bits:x?}",
                    text()
                );
                known += usize::from(real != registers[number] && bits.exact().is_some());
            }
        }
    }
    // An interpreter that knew nothing would never be wrong.
    assert!(known > 2 * SEQUENCES, "only {known} results were known");
}
