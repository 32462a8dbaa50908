//! What a traced program is told about the CPU.

use std::cell::RefCell;

use avxkit_core::cpu::{CPUID_BITS, Cpu, FeatureRegister, Vendor, XCR0_BITS, host_cpuid};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, gettid};
use rustc_hash::FxHashMap;

pub const ARCH_SET_CPUID: u64 = 0x1012;
const EXTENDED: u32 = 0x8000_0000;
const ADDRESS_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;

/// What `cpuid` leaves in eax, ebx, ecx and edx.
type Answer = [u32; 4];
pub struct Identity {
    pub asked: Cpu,
    /// `asked`, less the features that this machine lacks.
    pub shown: Cpu,
    /// The text that the command reads from /proc/cpuinfo.
    pub cpuinfo: Vec<u8>,
    /// The kernel can make `cpuid` fault on this machine.
    pub can_fault_cpuid: bool,
    host: Cpu,
    /// This machine's answers by cores, leaf and subleaf, since in a VM `cpuid` is slow.
    real: RefCell<FxHashMap<(CpuSet, u32, u32), Answer>>,
}

impl Identity {
    pub fn new(asked: Cpu, cpuinfo: Vec<u8>) -> Self {
        let (mut shown, host) = (asked.clone(), Cpu::host());
        shown.flags.retain(|flag| host.shows(flag));
        Identity {
            asked,
            shown,
            cpuinfo,
            // SAFETY: this only allows our own `cpuid`, which is allowed already.
            can_fault_cpuid: unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_SET_CPUID, 1) } == 0,
            host,
            real: RefCell::default(),
        }
    }

    /// The answer for the thread `tid`.
    pub fn cpuid(&self, tid: i32, leaf: u32, subleaf: u32) -> Answer {
        // These leaves ignore ecx, so programs leave anything in it.
        let has_no_subleaves = matches!(leaf, 0..=3 | 0x19 | EXTENDED..=ADDRESS_SIZES);
        let subleaf = if has_no_subleaves { 0 } else { subleaf };
        let model = |cpu: &Cpu| (cpu.vendor, cpu.signature);
        let mut answer = match model(&self.shown) == model(&self.host) {
            true => self.real(tid, leaf, subleaf),
            false => self.as_other_model(tid, leaf, subleaf),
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

    /// `value` with the feature bits that `row` lists replaced by those of the CPU that is shown.
    fn narrowed(&self, row: &FeatureRegister, value: u32) -> u32 {
        let listed: u32 = row.bits().map(|(bit, _)| 1 << bit).sum();
        value & !listed | self.shown.answer(row)
    }

    /// A `cpuid` answer with the vendor and model of the CPU that is shown, by which libraries choose
    /// code too. Intel and AMD describe caches in different leaves, so this machine's are translated.
    fn as_other_model(&self, tid: i32, leaf: u32, subleaf: u32) -> Answer {
        let is_amd = self.shown.vendor == Vendor::Amd;
        let on_amd = self.host.vendor == Vendor::Amd;
        let real @ [_, ebx, ecx, edx] = self.real(tid, leaf, subleaf);
        let is_used = |row: &&FeatureRegister| row.leaf < EXTENDED && self.shown.answer(row) != 0;
        let least = if self.shown.shows("xsave") { 0xd } else { 0xb };
        let last_leaf = (CPUID_BITS.iter().filter(is_used)).fold(least, |l, row| l.max(row.leaf));
        let last_extended = match is_amd && on_amd {
            true => self.real(tid, EXTENDED, 0)[0],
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
                let [eax, ebx, ecx, edx] = self.real(tid, AMD_CACHES, subleaf);
                let other_cores = self.real(tid, ADDRESS_SIZES, 0)[2] & 0x3f;
                let eax = if eax == 0 { 0 } else { eax | other_cores << 26 };
                [eax, ebx, ecx, edx]
            }
            // Clear unknown bits, which may be newer features. Keep ERMS and FSRM, hints of speed.
            7 if subleaf == 0 && leaf <= last_leaf => [1, ebx & 1 << 9, 0, edx & 1 << 4],
            7 => [0; 4],
            // The hypervisor's leaves.
            0x4000_0000..0x5000_0000 => real,
            EXTENDED if is_amd => [last_extended, first, third, second],
            EXTENDED => [last_extended, 0, 0, 0],
            0x8000_0001 if is_amd => [self.shown.signature, ebx, ecx, edx],
            // Besides the features in CPUID_BITS, Intel has only `prefetchw`, NX and 1 GB pages.
            0x8000_0001 => [0, 0, ecx & 1 << 8, edx & (1 << 20 | 1 << 26)],
            0x8000_0002..=0x8000_0004 => {
                let brand = format!("{:.47}", self.shown.name);
                let start = 16 * (leaf as usize - 0x8000_0002);
                words(brand.as_bytes().get(start..).unwrap_or_default())
            }
            0x8000_0005 if is_amd && !on_amd => [0, 0, self.l1(tid, 0), self.l1(tid, 1)],
            _ if leaf <= last_leaf || (EXTENDED..=last_extended).contains(&leaf) => real,
            _ => [0; 4],
        }
    }

    /// Turns an L1 cache of Intel's leaf 4 into AMD's format: KiB, ways, lines per tag, line size.
    fn l1(&self, tid: i32, index: u32) -> u32 {
        let [_, ebx, ecx, _] = self.real(tid, 4, index);
        let (ways, line, sets) = ((ebx >> 22) + 1, (ebx & 0xfff) + 1, ecx + 1);
        (ways * line * sets / 1024) << 24 | ways << 16 | 1 << 8 | line
    }

    /// Runs `cpuid` where the thread may run. Programs learn the topology by asking on each core.
    fn real(&self, tid: i32, leaf: u32, subleaf: u32) -> Answer {
        let theirs = sched_getaffinity(Pid::from_raw(tid)).unwrap_or_default();
        let mut known = self.real.borrow_mut();
        *known.entry((theirs, leaf, subleaf)).or_insert_with(|| {
            let ours = sched_getaffinity(gettid()).unwrap_or_default();
            let _ = sched_setaffinity(gettid(), &theirs);
            let answer = host_cpuid(leaf, subleaf);
            let _ = sched_setaffinity(gettid(), &ours);
            answer
        })
    }
}

/// Up to 16 bytes of text, as registers hold it.
fn words(text: &[u8]) -> [u32; 4] {
    let byte = |at: usize| text.get(at).copied().unwrap_or(0);
    std::array::from_fn(|word| u32::from_le_bytes(std::array::from_fn(|at| byte(4 * word + at))))
}
