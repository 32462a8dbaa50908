//! The fields of a sample, as perf_event_open(2) lays them out.
//!
//! linux-perf-event-reader's own parser drops branch records, and misreads counter values.

use linux_perf_event_reader::SampleFormat as Has;
use linux_perf_event_reader::{BranchSampleFormat, ReadFormat, RecordParseInfo};

const ABI_64: u64 = 2;
/// In a call chain, numbers from here on say whose frames follow.
const FIRST_MARKER: u64 = -4095_i64 as u64;
/// Ends a chain. The user's frames come in a later record, with the cookie that follows this.
const DEFERRED_MARKER: u64 = -640_i64 as u64;
const READ_FORMAT_LOST: u64 = 1 << 4;
const BRANCH_COUNTERS: u64 = 1 << 19;
/// DWARF's number for each of perf's registers. Flags and segments have none.
const DWARF_NUMBERS: [u8; 24] = [
    0, 3, 2, 1, 4, 5, 6, 7, 16, 99, 99, 99, 99, 99, 99, 99, 8, 9, 10, 11, 12, 13, 14, 15,
];

/// An address in a process, or in the kernel.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RuntimeAddress(pub u64);

impl RuntimeAddress {
    pub fn is_in_kernel(self) -> bool {
        self.0 >> 63 == 1
    }
}

/// By their DWARF numbers.
pub(crate) type Registers = [u64; 17];
pub(crate) const BP: usize = 6;
pub(crate) const SP: usize = 7;
pub(crate) const IP: usize = 16;

/// The address at which a copy of the top of a stack starts, and its bytes.
pub(crate) struct StackCopy<'a>(pub u64, pub &'a [u8]);

impl StackCopy<'_> {
    pub fn word(&self, address: u64) -> Option<u64> {
        Words(self.1.get(address.checked_sub(self.0)? as usize..)?).next()
    }
}

#[derive(Default)]
pub(crate) struct Sample<'a> {
    pub ip: RuntimeAddress,
    pub pid: i32,
    pub tid: i32,
    pub time: u64,
    pub cpu: i16,
    pub period: u64,
    /// The id and the value so far of each counter that it read, as for a group with `:S`.
    pub counts: Vec<(u64, u64)>,
    /// The call chain that the kernel walked, leaf first.
    pub chain: Vec<RuntimeAddress>,
    /// Names the record that will bring the rest of the chain, under `--call-graph fp,defer`.
    pub cookie: Option<u64>,
    /// Each source and target, newest first.
    pub branches: Vec<[RuntimeAddress; 2]>,
    /// The branches are the calls on the stack, as under `--call-graph lbr`.
    pub branches_are_calls: bool,
    /// Those of user mode, if the sample has a copy of the stack to go with them.
    pub registers: Option<Registers>,
    pub stack: &'a [u8],
    /// The kernel also stops copying at a page that was never touched.
    pub stack_is_full: bool,
}

pub(crate) struct Words<'a>(pub &'a [u8]);

impl Iterator for Words<'_> {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*word))
    }
}

/// 0 if the bytes end before that word.
pub(crate) fn word(bytes: &[u8], index: usize) -> u64 {
    Words(bytes).nth(index).unwrap_or(0)
}

impl<'a> Words<'a> {
    pub fn half(&mut self) -> Option<u64> {
        Some(u32::from_le_bytes(self.bytes(4)?.try_into().ok()?).into())
    }

    pub fn bytes(&mut self, count: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(count).ok()?)
    }

    pub fn words(&mut self, count: u64) -> Option<&'a [u8]> {
        self.bytes(count.checked_mul(8)?)
    }
}

impl<'a> Sample<'a> {
    /// None if the record is too short for its fields. One with no period gets `usual_period`.
    pub fn parse(record: &'a [u8], layout: &RecordParseInfo, usual_period: u64) -> Option<Self> {
        let mut rest = Words(record);
        let has = |field| layout.sample_format.contains(field);
        let mut word_or = |field, absent| match has(field) {
            true => rest.next(),
            false => Some(absent),
        };
        let mut sample = Sample::default();
        word_or(Has::IDENTIFIER, 0)?;
        sample.ip = RuntimeAddress(word_or(Has::IP, 0)?);
        let ids = word_or(Has::TID, u64::MAX)?;
        (sample.pid, sample.tid) = (ids as i32, (ids >> 32) as i32);
        sample.time = word_or(Has::TIME, 0)?;
        for unused in [Has::ADDR, Has::ID, Has::STREAM_ID] {
            word_or(unused, 0)?;
        }
        sample.cpu = word_or(Has::CPU, u64::MAX)? as i16;
        sample.period = word_or(Has::PERIOD, usual_period)?;
        if has(Has::READ) {
            sample.counts = counts(&mut rest, layout.read_format.bits())?;
        }
        if has(Has::CALLCHAIN) {
            (sample.chain, sample.cookie) = chain(&mut rest)?;
        }
        if has(Has::RAW) {
            let size = rest.half()?;
            rest.bytes(size)?;
        }
        if has(Has::BRANCH_STACK) {
            let count = rest.next()?;
            let with = |flag: u64| u64::from(layout.branch_sample_format.bits() & flag != 0);
            rest.words(with(BranchSampleFormat::HW_INDEX.bits()))?;
            let entries = rest.words(count.checked_mul(3)?)?.chunks(24);
            let ends = |entry| [0, 1].map(|end| RuntimeAddress(word(entry, end)));
            // Unused slots hold zeros.
            sample.branches = entries.map(ends).filter(|ends| ends[0].0 != 0).collect();
            sample.branches_are_calls = with(BranchSampleFormat::CALL_STACK.bits()) == 1;
            rest.words(count * with(BRANCH_COUNTERS))?;
        }
        if has(Has::REGS_USER)
            && let abi @ 1.. = rest.next()?
        {
            let values = Words(rest.words(layout.user_regs_count.into())?);
            let found = registers(layout.sample_regs_user, values);
            let is_usable = abi == ABI_64 && found[IP] != 0 && has(Has::STACK_USER);
            sample.registers = is_usable.then_some(found);
        }
        if has(Has::STACK_USER)
            && let size @ 1.. = rest.next()?
        {
            let room = rest.bytes(size)?;
            sample.stack = room.get(..rest.next()? as usize)?;
            sample.stack_is_full = sample.stack.len() == room.len();
        }
        Some(sample)
    }
}

/// A call chain's addresses, and its cookie.
pub(crate) fn chain(rest: &mut Words) -> Option<(Vec<RuntimeAddress>, Option<u64>)> {
    let count = rest.next()?;
    let mut words = Words(rest.words(count)?);
    let before_cookie = words.by_ref().take_while(|&word| word != DEFERRED_MARKER);
    let addresses = before_cookie.filter(|&word| word < FIRST_MARKER);
    Some((addresses.map(RuntimeAddress).collect(), words.next()))
}

/// Counters with no ids are left out.
fn counts(rest: &mut Words, format: u64) -> Option<Vec<(u64, u64)>> {
    let words = |flags: u64| u64::from((format & flags).count_ones());
    let times = words((ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING).bits());
    // A group's times come once, before its counters. A lone counter's follow its value.
    let (counters, id_at) = match words(ReadFormat::GROUP.bits()) {
        0 => (1, 1 + times),
        _ => (word(rest.words(1 + times)?, 0), 1),
    };
    let each = id_at + words(ReadFormat::ID.bits() | READ_FORMAT_LOST);
    let entries = rest.words(counters.checked_mul(each)?)?;
    let counts = (entries.chunks(8 * each as usize)).map(|e| (word(e, id_at as usize), word(e, 0)));
    let has_ids = format & ReadFormat::ID.bits() != 0;
    Some(counts.filter(|_| has_ids).collect())
}

fn registers(mask: u64, values: Words) -> Registers {
    let mut registers = Registers::default();
    let sampled = (DWARF_NUMBERS.iter().enumerate()).filter(|(bit, _)| mask >> bit & 1 == 1);
    for ((_, &number), value) in sampled.zip(values) {
        if let Some(register) = registers.get_mut(usize::from(number)) {
            *register = value;
        }
    }
    registers
}
