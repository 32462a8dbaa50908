//! The fields of a sample, as perf_event_open(2) lays them out.
//!
//! linux-perf-event-reader's own parser drops branch records, and misreads counter values.

use linux_perf_event_reader::{
    BranchSampleFormat, ReadFormat, RecordParseInfo, SampleFormat as Has,
};

use crate::address::RuntimeAddress;
use crate::unwind::Registers;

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

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub fields: Has,
    pub read_format: u64,
    pub branch_format: u64,
    pub registers: u64,
}

impl Layout {
    /// The library drops the bits that it does not know, so two formats come from the raw bytes.
    pub fn new(info: &RecordParseInfo, attribute: &[u8]) -> Self {
        Layout {
            fields: info.sample_format,
            read_format: word(attribute, 4),
            branch_format: word(attribute, 9),
            registers: info.sample_regs_user,
        }
    }

    pub fn copies_stack(&self) -> bool {
        self.fields.contains(Has::STACK_USER)
    }

    pub fn branches_are_calls(&self) -> bool {
        self.branch_format & BranchSampleFormat::CALL_STACK.bits() != 0
    }
}

#[derive(Default)]
pub(crate) struct Sample<'a> {
    pub ip: RuntimeAddress,
    pub pid: i32,
    pub tid: i32,
    pub time: u64,
    pub cpu: i16,
    pub period: Option<u64>,
    pub counts: Counts<'a>,
    pub chain: Chain<'a>,
    branches: &'a [u8],
    pub registers: Option<Registers>,
    pub stack: &'a [u8],
    /// The kernel also stops copying at a page that was never touched.
    pub stack_is_full: bool,
}

#[derive(Clone, Default)]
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

/// The call chain that the kernel walked, leaf first.
#[derive(Clone, Default)]
pub(crate) struct Chain<'a>(Words<'a>);

impl<'a> Chain<'a> {
    pub fn parse(rest: &mut Words<'a>) -> Option<Self> {
        let count = rest.next()?;
        Some(Chain(Words(rest.words(count)?)))
    }

    pub fn addresses(&self) -> impl Iterator<Item = RuntimeAddress> {
        let words = self.0.clone().take_while(|&word| word != DEFERRED_MARKER);
        words
            .filter(|&word| word < FIRST_MARKER)
            .map(RuntimeAddress)
    }

    /// Names the record that will bring the rest, under `--call-graph fp,defer`.
    pub fn cookie(&self) -> Option<u64> {
        (self.0.clone().skip_while(|&word| word != DEFERRED_MARKER)).nth(1)
    }
}

/// The counters that a sample read, as it does for the events of a group with `:S`.
#[derive(Default)]
pub(crate) struct Counts<'a> {
    /// Empty unless they have ids.
    entries: &'a [u8],
    words_each: usize,
    id_at: usize,
}

impl<'a> Counts<'a> {
    fn parse(rest: &mut Words<'a>, format: u64) -> Option<Self> {
        let words = |flags: u64| u64::from((format & flags).count_ones());
        let times = words((ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING).bits());
        // A group's times come once, before its counters. A lone counter's follow its value.
        let (counters, id_at) = match words(ReadFormat::GROUP.bits()) {
            0 => (1, 1 + times),
            _ => (Words(rest.words(1 + times)?).next()?, 1),
        };
        let words_each = id_at + words(ReadFormat::ID.bits() | READ_FORMAT_LOST);
        let entries = rest.words(counters.checked_mul(words_each)?)?;
        let has_ids = format & ReadFormat::ID.bits() != 0;
        Some(Counts {
            entries: if has_ids { entries } else { &[] },
            words_each: words_each as usize,
            id_at: id_at as usize,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Each counter's id, and its value so far.
    pub fn values(&self) -> impl Iterator<Item = (u64, u64)> {
        (self.entries.chunks(8 * self.words_each.max(1)))
            .filter_map(|entry| Some((Words(entry).nth(self.id_at)?, Words(entry).next()?)))
    }
}

impl<'a> Sample<'a> {
    /// None if the record is too short for its fields.
    pub fn parse(record: &'a [u8], layout: &Layout) -> Option<Self> {
        let mut rest = Words(record);
        let has = |field| layout.fields.contains(field);
        let mut word = |field| match has(field) {
            true => rest.next().map(Some),
            false => Some(None),
        };
        word(Has::IDENTIFIER)?;
        let (ip, thread, time) = (word(Has::IP)?, word(Has::TID)?, word(Has::TIME)?);
        for unused in [Has::ADDR, Has::ID, Has::STREAM_ID] {
            word(unused)?;
        }
        let mut sample = Sample {
            ip: RuntimeAddress(ip.unwrap_or(0)),
            pid: thread.map_or(-1, |both| both as i32),
            tid: thread.map_or(-1, |both| (both >> 32) as i32),
            time: time.unwrap_or(0),
            cpu: word(Has::CPU)?.map_or(-1, |cpu| cpu as i16),
            period: word(Has::PERIOD)?,
            ..Sample::default()
        };
        if has(Has::READ) {
            sample.counts = Counts::parse(&mut rest, layout.read_format)?;
        }
        if has(Has::CALLCHAIN) {
            sample.chain = Chain::parse(&mut rest)?;
        }
        if has(Has::RAW) {
            let size = rest.half()?;
            rest.bytes(size)?;
        }
        if has(Has::BRANCH_STACK) {
            let count = rest.next()?;
            let with = |flag: u64| u64::from(layout.branch_format & flag != 0);
            rest.words(with(BranchSampleFormat::HW_INDEX.bits()))?;
            sample.branches = rest.words(count.checked_mul(3)?)?;
            rest.words(count * with(BRANCH_COUNTERS))?;
        }
        if has(Has::REGS_USER)
            && let abi @ 1.. = rest.next()?
        {
            let values = Words(rest.words(layout.registers.count_ones().into())?);
            sample.registers = (abi == ABI_64).then(|| registers(layout.registers, values));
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

    /// Each source and target, newest first. Unused slots hold zeros.
    pub fn branches(&self) -> impl Iterator<Item = [RuntimeAddress; 2]> {
        let pairs = (self.branches.chunks(24)).map(|entry| [word(entry, 0), word(entry, 1)]);
        (pairs.filter(|pair| pair[0] != 0)).map(|pair| pair.map(RuntimeAddress))
    }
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
