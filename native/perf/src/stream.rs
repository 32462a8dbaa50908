//! The records of perf.data, as a file or a pipe, in time order.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;

use linux_perf_event_reader::{RawData, RawEventRecord, RecordType};
use memmap2::{Mmap, UncheckedAdvice};
use zstd_safe::{DCtx, InBuffer, OutBuffer};

use crate::collector::Collector;
use crate::header::Header;
use crate::sample::{Words, word};

/// A mapped file's pages are let go in steps of this size, one step behind the reader.
const RELEASE_STEP: usize = 8 << 20;
/// A damaged file may state any size, so no more than this is allocated before it has been read.
const LARGEST_RECORD: u64 = 1 << 16;
const PIPE_HEADER_SIZE: u64 = 16;
// The kinds of record that perf adds to the kernel's.
const ATTRIBUTE: u32 = 64;
const TRACING_DATA: u32 = 66;
const FINISHED_ROUND: u32 = 68;
const AUXTRACE: u32 = 71;
const FEATURE: u32 = 80;
const COMPRESSED: u32 = 81;
const COMPRESSED_WITH_SIZE: u32 = 83;

pub enum Input<'a> {
    /// With the part that is still to be read. Most of a recording is copies of stacks, of which
    /// the unwinder needs a few words each. Mapping the file spares copying the rest.
    Mapped(&'a Mmap, Range<usize>),
    /// It must be in the pipe format.
    Streamed(Box<dyn Read>),
}

struct Record<'a> {
    kind: u32,
    misc: u16,
    body: Cow<'a, [u8]>,
}

/// One file of a recording. `perf record --threads` adds one for each CPU to that of the header.
struct Part<'a> {
    input: Input<'a>,
    /// The header states the size of its records.
    has_size: bool,
    /// It was read while looking for the end of a pipe's header.
    first: Option<Record<'a>>,
    unpacker: DCtx<'static>,
    unpacked: Vec<u8>,
    unpacked_used: usize,
    is_cut: bool,
    /// No record still to come is earlier than this.
    settled: u64,
}

/// The first input is the one with the header, which `begin` sees before any record is read.
pub fn read(
    inputs: Vec<Input>,
    collector: &mut Collector,
    begin: impl FnOnce(&mut Header) -> io::Result<()>,
) -> io::Result<()> {
    let mut parts: Vec<_> = inputs.into_iter().map(Part::new).collect();
    parts[0].read_header(&mut collector.header)?;
    if collector.header.events.is_empty() {
        return Err(io::Error::other("it names no event"));
    }
    begin(&mut collector.header)?;
    // By time, and then in the order of reading.
    let mut waiting = BTreeMap::new();
    let has_rounds = parts.len() == 1;
    let (mut latest, mut latest_of_last_round) = (0, 0);
    for number in 0_u64.. {
        let earliest = (0..parts.len()).min_by_key(|&index| parts[index].settled);
        let settled = earliest.map_or(u64::MAX, |index| parts[index].settled);
        while let Some(entry) = waiting
            .first_entry()
            .filter(|e| *e.key() <= (settled, number))
        {
            let (event, record): (usize, Record) = entry.remove();
            collector.add(event, &record.of_event(&collector.header, event))?;
        }
        let Some(index) = earliest else { break };
        let (part, header) = (&mut parts[index], &collector.header);
        match part.next()? {
            None => collector.is_cut |= parts.remove(index).is_cut,
            // In a round, perf empties each CPU's buffer in turn. So a record can be earlier
            // than those of the last round, but not than those of the one before.
            Some(record) if record.kind == FINISHED_ROUND && has_rounds => {
                part.settled = std::mem::replace(&mut latest_of_last_round, latest);
            }
            Some(record) if record.kind < ATTRIBUTE => {
                // All events of a recording have their id in the same place.
                let id = record.of_event(header, 0).id();
                let event = *id.and_then(|id| header.event_by_id.get(&id)).unwrap_or(&0);
                let time = record.of_event(header, event).timestamp().unwrap_or(0);
                latest = latest.max(time);
                if !has_rounds {
                    part.settled = time;
                }
                waiting.insert((time, number), (event, record));
            }
            Some(_) => {}
        }
    }
    collector.add_hits_until(u64::MAX)
}

impl<'a> Input<'a> {
    /// Gives fewer bytes only at the end.
    fn take(&mut self, size: u64) -> io::Result<Cow<'a, [u8]>> {
        match self {
            Input::Mapped(map, rest) => {
                let start = rest.start;
                rest.start += rest.len().min(size as usize);
                let step = rest.start / RELEASE_STEP;
                if step > start / RELEASE_STEP && step >= 2 {
                    let (advice, from) = (UncheckedAdvice::DontNeed, (step - 2) * RELEASE_STEP);
                    // SAFETY: nothing wrote to these pages, so they come back the same if read.
                    unsafe { map.unchecked_advise_range(advice, from, RELEASE_STEP)? };
                }
                Ok(Cow::Borrowed(&map[start..rest.start]))
            }
            Input::Streamed(source) => {
                let mut bytes = Vec::with_capacity(size.min(LARGEST_RECORD) as usize);
                source.take(size).read_to_end(&mut bytes)?;
                Ok(Cow::Owned(bytes))
            }
        }
    }
}

impl<'a> Record<'a> {
    /// A record's first word holds its kind, some flags, and its size with that word.
    fn new(head: u64, body: Cow<'a, [u8]>) -> Self {
        let (kind, misc) = (head as u32, (head >> 32) as u16);
        Record { kind, misc, body }
    }

    fn body_size(head: u64) -> io::Result<u64> {
        ((head >> 48).checked_sub(8)).ok_or_else(|| io::Error::other("a record has no size"))
    }

    fn of_event(&self, header: &Header, event: usize) -> RawEventRecord<'_> {
        let (kind, data) = (RecordType(self.kind), RawData::Single(&self.body));
        RawEventRecord::new(kind, self.misc, data, header.events[event].parse_info)
    }
}

impl<'a> Part<'a> {
    fn new(input: Input<'a>) -> Self {
        Part {
            input,
            has_size: false,
            first: None,
            unpacker: DCtx::create(),
            unpacked: Vec::new(),
            unpacked_used: 0,
            is_cut: false,
            settled: 0,
        }
    }

    fn read_header(&mut self, header: &mut Header) -> io::Result<()> {
        let is_pipe = word(&self.input.take(PIPE_HEADER_SIZE)?, 1) == PIPE_HEADER_SIZE;
        if let (Input::Mapped(file, rest), false) = (&mut self.input, is_pipe) {
            (*rest, self.has_size) = (header.read_file(file)?, true);
            return Ok(());
        }
        while let Some(record) = self.next()? {
            let mut rest = Words(&record.body);
            let first_word = rest.next().unwrap_or(0);
            if record.kind == ATTRIBUTE {
                let both = record.body.split_at_checked((first_word >> 32) as usize);
                let (attribute, ids) = both.ok_or_else(|| io::Error::other("a wrong event"))?;
                header.add_event(attribute, ids)?;
            } else if record.kind == FEATURE {
                header.add_feature(first_word, rest.0)?;
            } else {
                self.first = Some(record);
                break;
            }
        }
        Ok(())
    }

    fn next(&mut self) -> io::Result<Option<Record<'a>>> {
        loop {
            if let Some(record) = self.first.take().map(Ok).or_else(|| self.next_unpacked()) {
                return record.map(Some);
            }
            let Some(record) = self.next_stored()? else {
                self.is_cut |= self.unpacked_used < self.unpacked.len();
                return Ok(None);
            };
            let mut rest = Words(&record.body);
            match (record.kind, rest.next()) {
                (COMPRESSED, _) => self.unpack(&record.body)?,
                (COMPRESSED_WITH_SIZE, Some(size)) => {
                    self.unpack(rest.bytes(size).unwrap_or(&[]))?
                }
                // Each of these is followed by data that its own size leaves out.
                (AUXTRACE, Some(size)) => drop(self.take(size)?),
                (TRACING_DATA, _) => drop(self.take(Words(&record.body).half().unwrap_or(0))?),
                _ => return Ok(Some(record)),
            }
        }
    }

    fn next_stored(&mut self) -> io::Result<Option<Record<'a>>> {
        let Some(head) = self.take(8)?.and_then(|head| Words(&head).next()) else {
            return Ok(None);
        };
        let body = self.take(Record::body_size(head)?)?;
        self.is_cut |= body.is_none();
        Ok(body.map(|body| Record::new(head, body)))
    }

    /// None if the records end first.
    fn take(&mut self, size: u64) -> io::Result<Option<Cow<'a, [u8]>>> {
        let bytes = self.input.take(size)?;
        let is_whole = bytes.len() as u64 == size;
        self.is_cut |= !is_whole && !bytes.is_empty();
        if self.is_cut && self.has_size {
            return Err(io::Error::other("a record is too long"));
        }
        Ok(is_whole.then_some(bytes))
    }

    /// None if its end is in the next compressed record.
    fn next_unpacked(&mut self) -> Option<io::Result<Record<'a>>> {
        let mut rest = Words(&self.unpacked[self.unpacked_used..]);
        let head = rest.next()?;
        let body = (Record::body_size(head).map(|size| rest.bytes(size))).transpose()?;
        self.unpacked_used = self.unpacked.len() - rest.0.len();
        Some(body.map(|body| Record::new(head, body.to_vec().into())))
    }

    fn unpack(&mut self, packed: &[u8]) -> io::Result<()> {
        (self.unpacked).drain(..std::mem::take(&mut self.unpacked_used));
        let mut input = InBuffer::around(packed);
        // When the output is full, zstd may be holding more back.
        while input.pos() < packed.len() || self.unpacked.len() == self.unpacked.capacity() {
            self.unpacked.try_reserve(DCtx::out_size())?;
            let end = self.unpacked.len();
            let mut output = OutBuffer::around_pos(&mut self.unpacked, end);
            let result = self.unpacker.decompress_stream(&mut output, &mut input);
            result.map_err(|code| io::Error::other(zstd_safe::get_error_name(code)))?;
        }
        Ok(())
    }
}
