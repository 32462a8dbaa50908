//! Tells well-known algorithms by their constants, their rotation counts and their instructions.
//!
//! The numbers are those of each algorithm's specification, and so hold for any build of it.

use iced_x86::{Instruction, Mnemonic, Mnemonic::*, OpKind};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::decode::Use;
use crate::formats::{Extent, Image};
use crate::recover::Program;

/// A test, and what a function that passes it is. The first that fits wins.
type Rule = (&'static str, fn(&Mix) -> bool);

#[rustfmt::skip]
const RULES: &[Rule] = &[
    ("AES-GCM", |m| m.uses(AES) && m.uses(CARRYLESS)),
    ("AES with SHA-256", |m| m.uses(AES) && m.is_sha256()),
    ("AES with SHA-1", |m| m.uses(AES) && m.is_sha1()),
    ("AES", |m| m.uses(AES)),
    ("ChaCha20-Poly1305", |m| m.has(SIGMA) && m.shifts_by(&[12]) && m.count(&[Mul, Mulx]) >= 8),
    ("ChaCha20", |m| m.has(SIGMA) && m.shifts_by(&[7, 12])),
    ("Salsa20", |m| m.has(SIGMA) && m.shifts_by(&[9, 13, 18])),
    ("SHA-512", |m| m.uses(&[Vsha512rnds2]) || (m.mixes_bits() && (m.shifts_by(&[14, 18, 41, 28, 34, 39]) || m.has(0x428a_2f98_d728_ae22)))),
    ("SHA-256", |m| m.is_sha256()),
    ("SHA-1", |m| m.is_sha1()),
    ("SHA-3 (Keccak)", |m| m.mixes_bits() && (m.has(0x8000_0000_0000_808a) || m.shifts_by(&[36, 41, 44, 45, 62, 43, 61]))),
    ("BLAKE2b", |m| m.mixes_bits() && m.has(0x6a09_e667_f3bc_c908) && m.shifts_by(&[63])),
    ("BLAKE2s or BLAKE3", |m| m.mixes_bits() && m.has(0x6a09_e667) && m.rotates_by(7) && m.rotates_by(12)),
    ("MD5", |m| m.mixes_bits() && m.has(0xd76a_a478)),
    ("SM3", |m| m.uses(&[Vsm3rnds2]) || (m.mixes_bits() && m.has(0x79cc_4519))),
    ("xxHash", |m| m.uses(MULTIPLIES) && m.has(0x9e37_79b1) && m.uses(XORS)),
    ("GHASH (AES-GCM)", |m| m.uses(CARRYLESS) && (m.has(0xc2 << 56) || m.shifts_by(&[57]))),
    ("CRC", |m| m.count(&[Crc32]) >= 3 || (m.uses(CARRYLESS) && CRC_32.iter().chain(&CRC_32C).any(|&p| m.has(p)))),
    ("carry-less multiplication, as in CRC or GHASH", |m| m.uses(CARRYLESS)),
    // The limbs are of 44 bits with IFMA, and else of 26. Curve25519's alternate with 25.
    ("Poly1305", |m| m.count(IFMA) >= 8 && m.shifts_by(&[44, 42])),
    ("Poly1305", |m| m.count(WIDENING) >= 20 && m.shifts_by(&[26]) && !m.shifts_by(&[25])),
    ("Curve25519", |m| m.count(WIDENING) >= 50 && m.shifts_by(&[25, 26])),
    ("big-number multiplication, as in RSA", |m| m.count(IFMA) >= 8 || (m.count(WIDENING) >= 20 && m.shifts_by(&[29]))),
    ("Adler-32", |m| m.has(65521) && m.uses(SADS)),
    ("sum of absolute differences", |m| m.count(SADS) >= 2 && 10 * m.count(SADS) >= m.total && m.sads_of_two >= m.count(SADS) / 2),
    ("constant-time table lookup", |m| m.is_masked_selection()),
];

/// CRC-32 and CRC-32C, reflected, as their Barrett reductions and first folds hold them.
const CRC_32: [u64; 3] = [0xdb71_0641, 0xdb71_0640, 0x5444_2bd4];
const CRC_32C: [u64; 2] = [0x05ec_76f1, 0x740e_ef02];
/// The first word of "expand 32-byte k".
const SIGMA: u64 = 0x6170_7865;
const AES: &[Mnemonic] = &[Aesenc, Aesdec, Vaesenc, Vaesdec];
const CARRYLESS: &[Mnemonic] = &[Pclmulqdq, Vpclmulqdq];
const XORS: &[Mnemonic] = &[Xor, Pxor, Vpxor, Vpxord, Vpxorq, Vpternlogd, Vpternlogq];
const IFMA: &[Mnemonic] = &[Vpmadd52luq, Vpmadd52huq];
const WIDENING: &[Mnemonic] = &[Pmuludq, Vpmuludq];
const MULTIPLIES: &[Mnemonic] = &[Pmuludq, Vpmuludq, Vpmulld, Vpmullq];
const SADS: &[Mnemonic] = &[Psadbw, Vpsadbw];
#[rustfmt::skip]
const SHIFTS: &[Mnemonic] = &[
    Rol, Ror, Rorx, Shld, Shrd, Pslld, Psllq, Psrld, Psrlq, Vpslld, Vpsllq, Vpsrld, Vpsrlq,
    Vprold, Vprolq, Vprord, Vprorq, Vprotd, Vprotq,
];

pub(super) fn recognize(program: &Program, function: &Extent) -> Option<&'static str> {
    let mut mix = Mix::default();
    program.decode(function, |next, _| mix.add(&program.image, next));
    Some(RULES.iter().find(|(_, fits)| fits(&mix))?.0)
}

#[derive(Default)]
struct Mix {
    total: usize,
    mnemonics: FxHashMap<Mnemonic, usize>,
    /// A bit for each count by which it shifts or rotates.
    shifts: u64,
    /// The 32-bit and 64-bit words of its immediates and of the data that it refers to.
    constants: FxHashSet<u64>,
    /// With a register of zeros as one operand, `psadbw` only adds bytes up.
    sads_of_two: usize,
    /// A bit for each vector register that holds zeros.
    zeroed: u32,
}

impl Mix {
    fn add(&mut self, image: &Image, instruction: &Instruction) {
        let mnemonic = instruction.mnemonic();
        self.total += 1;
        *self.mnemonics.entry(mnemonic).or_default() += 1;
        let last = instruction.op_count().saturating_sub(1);
        let displacement = instruction.memory_displacement32();
        match instruction.try_immediate(last) {
            Ok(count) if SHIFTS.contains(&mnemonic) => self.shifts |= 1 << (count % 64),
            Ok(value) => self.add_data(&value.to_le_bytes()),
            Err(_) if mnemonic == Lea => self.add_data(&displacement.to_le_bytes()),
            Err(_) => {}
        }
        let register = |operand| {
            let is_vector = instruction.op_kind(operand) == OpKind::Register
                && instruction.op_register(operand).is_vector_register();
            is_vector.then(|| instruction.op_register(operand).number())
        };
        if SADS.contains(&mnemonic) {
            let mut sources = [last - 1, last].into_iter().filter_map(register);
            self.sads_of_two += usize::from(!sources.any(|source| self.zeroed >> source & 1 != 0));
        }
        if let Some(written) = register(0) {
            let is_zeroed = XORS.contains(&mnemonic) && register(last - 1) == register(last);
            self.zeroed = self.zeroed & !(1 << written) | u32::from(is_zeroed) << written;
        }
        if instruction.is_ip_rel_memory_operand() && Use::of(instruction).is_some() {
            // Only the start of a table: what follows may be another function's.
            let size = match mnemonic {
                Lea => 32,
                _ => instruction.memory_size().size(),
            };
            let bytes = image.memory.bytes_from(instruction.ip_rel_memory_address());
            bytes.inspect(|bytes| self.add_data(&bytes[..bytes.len().min(size)]));
        }
    }

    fn add_data(&mut self, bytes: &[u8]) {
        let words = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        let pairs = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        self.constants.extend(words.map(u64::from).chain(pairs));
    }

    fn count(&self, mnemonics: &[Mnemonic]) -> usize {
        mnemonics.iter().filter_map(|m| self.mnemonics.get(m)).sum()
    }

    fn uses(&self, mnemonics: &[Mnemonic]) -> bool {
        self.count(mnemonics) > 0
    }

    fn has(&self, constant: u64) -> bool {
        self.constants.contains(&constant)
    }

    fn shifts_by(&self, counts: &[u32]) -> bool {
        counts.iter().all(|count| self.shifts >> count & 1 != 0)
    }

    /// A 32-bit word, in either direction.
    fn rotates_by(&self, count: u32) -> bool {
        self.shifts_by(&[count]) || self.shifts_by(&[32 - count])
    }

    /// Codecs shift by all sorts of counts too, but seldom take an exclusive or.
    fn mixes_bits(&self) -> bool {
        self.count(XORS) >= 8 && 20 * self.count(XORS) >= self.total
    }

    fn is_sha256(&self) -> bool {
        let has_rounds = self.shifts_by(&[2, 13, 22, 6, 11, 25]) || self.has(0x428a_2f98);
        self.uses(&[Sha256rnds2]) || (self.mixes_bits() && has_rounds)
    }

    fn is_sha1(&self) -> bool {
        let constants = [0x5a82_7999, 0x6ed9_eba1, 0x8f1b_bcdc, 0xca62_c1d6];
        let has_rounds = self.rotates_by(5) && constants.into_iter().any(|k| self.has(k));
        // RIPEMD shares three of the constants, but also rotates by 10.
        self.uses(&[Sha1rnds4]) || (self.mixes_bits() && has_rounds && !self.shifts_by(&[10]))
    }

    /// Each entry is compared with an index, masked and merged, and next to nothing else is done.
    fn is_masked_selection(&self) -> bool {
        let compares = self.count(&[Pcmpeqd, Vpcmpeqd, Vpcmpeqq, Vpcmpq]);
        let merges = self.count(&[Pand, Vpand, Por, Vpor, Vpxor, Vpblendmq]);
        let moves = self.count(&[Movdqa, Movdqu, Vmovdqa, Vmovdqu, Vmovdqa64, Vmovdqu64]);
        let steps = self.count(&[Paddd, Vpaddd, Vpaddq]);
        let masks = self.count(&[Pand, Vpand, Vpblendmq]);
        compares.min(steps) > 0
            && masks >= 2 * compares.min(2)
            && 4 * (compares + merges + moves + steps) >= 3 * self.total
    }
}
