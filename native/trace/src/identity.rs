//! What a traced program is told about the CPU.

use std::mem::zeroed;

use avxkit_core::cpu::{CPUID_BITS, Cpu, FeatureRegister, Vendor, XCR0_BITS, host_cpuid};
use libc::cpu_set_t;
use rustc_hash::FxHashMap;

const EXTENDED: u32 = 0x8000_0000;
const ADDRESS_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const HWCAP2_FSGSBASE: u64 = 2;

pub struct Identity {
    /// The CPU that was asked for, less what this machine lacks.
    pub shown: Cpu,
    host: Cpu,
    /// This machine's answers by core, leaf and subleaf. They are kept since in a VM `cpuid` is slow.
    real: FxHashMap<(usize, u32, u32), [u32; 4]>,
}

impl Identity {
    pub fn new(asked: &Cpu) -> Self {
        let (mut shown, host) = (asked.clone(), Cpu::host());
        shown.flags.retain(|flag| host.shows(flag));
        let real = FxHashMap::default();
        Identity { shown, host, real }
    }

    /// What `cpuid` leaves in eax, ebx, ecx and edx, when the thread `tid` runs it.
    pub fn cpuid(&mut self, tid: i32, leaf: u32, subleaf: u32) -> [u32; 4] {
        // These leaves ignore ecx, so programs leave anything in it.
        let has_no_subleaves = matches!(leaf, 0..=3 | 0x19 | EXTENDED..=ADDRESS_SIZES);
        let subleaf = if has_no_subleaves { 0 } else { subleaf };
        let cpu = first_cpu(tid);
        let model = |cpu: &Cpu| (cpu.vendor, cpu.signature);
        let mut answer = match model(&self.shown) == model(&self.host) {
            true => self.real(cpu, leaf, subleaf),
            false => self.as_other_model(cpu, leaf, subleaf),
        };
        for row in CPUID_BITS.iter().chain([&XCR0_BITS]) {
            if (row.leaf, row.subleaf) == (leaf, subleaf) {
                answer[row.register] = self.narrowed(row, answer[row.register]);
            }
        }
        // With `xsave`, leaf 0xd keeps this machine's sizes: the instruction still writes that much.
        let is_absent = match leaf {
            0xd => !self.shown.shows("xsave"),
            0x1d | 0x1e => !self.shown.shows("amx_tile"),
            0x24 => !self.shown.shows("avx10_1"),
            _ => false,
        };
        if is_absent { [0; 4] } else { answer }
    }

    pub fn xgetbv(&self) -> u64 {
        // SAFETY: `xgetbv` is run only if the system has turned on `xsave`.
        let real = || unsafe { std::arch::x86_64::_xgetbv(0) } as u32;
        let saved = if self.host.shows("xsave") { real() } else { 0 };
        self.narrowed(&XCR0_BITS, saved).into()
    }

    /// The value for an entry of the auxiliary vector. AT_HWCAP stays: it has only baseline features.
    pub fn auxiliary(&self, key: u64, value: u64) -> u64 {
        match key {
            libc::AT_HWCAP2 if !self.shown.shows("fsgsbase") => value & !HWCAP2_FSGSBASE,
            _ => value,
        }
    }

    /// `value` with the feature bits that `row` lists replaced by those of the CPU that is shown.
    fn narrowed(&self, row: &FeatureRegister, value: u32) -> u32 {
        let listed: u32 = row.bits().map(|(bit, _)| 1 << bit).sum();
        value & !listed | self.shown.answer(row)
    }

    /// A `cpuid` answer with the vendor and model of the CPU that is shown, by which libraries choose
    /// code too. Intel and AMD describe caches in different leaves, so this machine's are translated.
    fn as_other_model(&mut self, cpu: usize, leaf: u32, subleaf: u32) -> [u32; 4] {
        let is_amd = self.shown.vendor == Vendor::Amd;
        let on_amd = self.host.vendor == Vendor::Amd;
        let [eax, ebx, ecx, edx] = self.real(cpu, leaf, subleaf);
        let last_leaf = self.last_leaf();
        let last_extended = match is_amd && on_amd {
            true => self.real(cpu, EXTENDED, 0)[0],
            false => ADDRESS_SIZES,
        };
        let [first, second, third, _] = words(self.shown.vendor.id().as_bytes());
        match leaf {
            0 => [last_leaf, first, third, second],
            1 => [self.shown.signature, ebx, ecx, edx],
            2 | 4 if is_amd => [0; 4],
            // The descriptor 0xff tells the program to read the caches from leaf 4.
            2 => [0xff01, 0, 0, 0],
            4 if on_amd => {
                let [eax, ebx, ecx, edx] = self.real(cpu, AMD_CACHES, subleaf);
                let other_cores = self.real(cpu, ADDRESS_SIZES, 0)[2] & 0x3f;
                let eax = if eax == 0 { 0 } else { eax | other_cores << 26 };
                [eax, ebx, ecx, edx]
            }
            // Bits that our table lacks may be newer features. ERMS and FSRM are only about speed.
            7 if subleaf == 0 && leaf <= last_leaf => [1, ebx & 1 << 9, 0, edx & 1 << 4],
            7 => [0; 4],
            0x4000_0000..0x5000_0000 => [eax, ebx, ecx, edx],
            EXTENDED if is_amd => [last_extended, first, third, second],
            EXTENDED => [last_extended, 0, 0, 0],
            0x8000_0001 if is_amd => [self.shown.signature, ebx, ecx, edx],
            // Of the bits that are not in our table, Intel has only `prefetchw`, NX and 1 GB pages.
            0x8000_0001 => [0, 0, ecx & 1 << 8, edx & (1 << 20 | 1 << 26)],
            0x8000_0002..=0x8000_0004 => {
                let brand = format!("{:.47}", self.shown.name);
                let start = 16 * (leaf as usize - 0x8000_0002);
                words(brand.as_bytes().get(start..).unwrap_or_default())
            }
            0x8000_0005 if is_amd && !on_amd => {
                [0, 0, self.first_cache(cpu, 0), self.first_cache(cpu, 1)]
            }
            _ if leaf <= last_leaf || (EXTENDED..=last_extended).contains(&leaf) => {
                [eax, ebx, ecx, edx]
            }
            _ => [0; 4],
        }
    }

    fn last_leaf(&self) -> u32 {
        let rows = CPUID_BITS.iter().filter(|row| row.leaf < EXTENDED);
        let used = rows.filter(|row| self.shown.answer(row) != 0);
        let least = if self.shown.shows("xsave") { 0xd } else { 0xb };
        used.map(|row| row.leaf).fold(least, u32::max)
    }

    /// Turns an L1 cache of Intel's leaf 4 into AMD's format: KiB, ways, lines per tag, line size.
    fn first_cache(&mut self, cpu: usize, index: u32) -> u32 {
        let [_, ebx, ecx, _] = self.real(cpu, 4, index);
        let (ways, line, sets) = ((ebx >> 22) + 1, (ebx & 0xfff) + 1, ecx + 1);
        (ways * line * sets / 1024) << 24 | ways << 16 | 1 << 8 | line
    }

    /// Runs `cpuid` on the core `cpu`, since programs learn the topology by asking on each core.
    fn real(&mut self, cpu: usize, leaf: u32, subleaf: u32) -> [u32; 4] {
        *self.real.entry((cpu, leaf, subleaf)).or_insert_with(|| {
            let before = affinity(0);
            // SAFETY: a set is plain bits, and the kernel only reads it.
            unsafe {
                let mut only = zeroed();
                libc::CPU_SET(cpu, &mut only);
                libc::sched_setaffinity(0, size_of::<cpu_set_t>(), &only);
                let answer = host_cpuid(leaf, subleaf);
                libc::sched_setaffinity(0, size_of::<cpu_set_t>(), &before);
                answer
            }
        })
    }
}

/// Up to 16 bytes of text, as registers hold it.
fn words(text: &[u8]) -> [u32; 4] {
    let byte = |at: usize| text.get(at).copied().unwrap_or(0);
    std::array::from_fn(|word| u32::from_le_bytes(std::array::from_fn(|at| byte(4 * word + at))))
}

fn affinity(tid: i32) -> cpu_set_t {
    // SAFETY: a set is plain bits, and the kernel writes at most its size.
    unsafe {
        let mut set = zeroed();
        libc::sched_getaffinity(tid, size_of::<cpu_set_t>(), &mut set);
        set
    }
}

fn first_cpu(tid: i32) -> usize {
    let allowed = affinity(tid);
    // SAFETY: each index lies within the set.
    let is_allowed = |&cpu: &usize| unsafe { libc::CPU_ISSET(cpu, &allowed) };
    (0..libc::CPU_SETSIZE as usize)
        .find(is_allowed)
        .unwrap_or(0)
}
