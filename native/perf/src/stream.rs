//! The records of perf.data, as a file or a pipe, in time order. See perf.data-file-format.txt.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::ErrorKind::UnexpectedEof;
use std::io::{self, BufRead, Read};
use std::ops::Range;

use linux_perf_event_reader::{RawData, RawEventRecord, RecordType};
use memmap2::{Mmap, UncheckedAdvice};
use zstd_safe::{DCtx, InBuffer, OutBuffer};

use crate::collector::{Collector, Event};
use crate::sample::{Words, word};

/// A mapped file's pages are let go in steps of this size, one step behind the reader.
const RELEASE_STEP: usize = 8 << 20;
/// A damaged file may state any size, so no more than this is allocated before it has been read.
const LARGEST_RECORD: u64 = 1 << 16;
// The kinds of record that perf adds to the kernel's.
const FIRST_OF_PERFS: u32 = 64;
const TRACING_DATA: u32 = 66;
const FINISHED_ROUND: u32 = 68;
const AUXTRACE: u32 = 71;
const COMPRESSED: u32 = 81;
const COMPRESSED_WITH_SIZE: u32 = 83;

pub enum Input<'a> {
    /// With the part that is still to be read. Most of a recording is copies of stacks, of which
    /// the unwinder needs a few words each. Mapping the file spares copying the rest.
    Mapped(&'a Mmap, Range<usize>),
    Streamed(Box<dyn BufRead>),
}

/// Its first word, which holds its kind, some flags and its size, and then the rest.
struct Record<'a>(u64, Cow<'a, [u8]>);

/// One file of a recording. `perf record --threads` adds one for each CPU to that of the header.
struct Part<'a> {
    input: Input<'a>,
    unpacker: DCtx<'static>,
    unpacked: Vec<u8>,
    unpacked_used: usize,
    /// No record still to come is earlier than this.
    settled: u64,
}

/// Returns whether an input ends in the middle of a record.
pub(crate) fn read(inputs: Vec<Input>, collector: &mut Collector) -> io::Result<bool> {
    let mut parts = Vec::from_iter(inputs.into_iter().map(|input| Part {
        input,
        unpacker: DCtx::create(),
        unpacked: Vec::new(),
        unpacked_used: 0,
        settled: 0,
    }));
    // By time, and then in the order of reading.
    let mut waiting = BTreeMap::<_, (usize, Record)>::new();
    let (has_rounds, mut is_cut) = (parts.len() == 1, false);
    let (mut latest, mut latest_of_last_round) = (0, 0);
    for number in 0_u64.. {
        let earliest = (0..parts.len()).min_by_key(|&index| parts[index].settled);
        let settled = earliest.map_or(u64::MAX, |index| parts[index].settled);
        while let Some(entry) = (waiting.first_entry()).filter(|e| *e.key() <= (settled, number)) {
            let ((time, _), (event, record)) = entry.remove_entry();
            collector.add_hits_until(time);
            collector.add(event, &record.of(&collector.events[event]))?;
        }
        let Some(index) = earliest else { break };
        let (part, events) = (&mut parts[index], &collector.events);
        match part.next() {
            Err(error) if error.kind() != UnexpectedEof => return Err(error),
            end @ (Ok(None) | Err(_)) => {
                is_cut |= end.is_err();
                parts.remove(index);
            }
            // In a round, perf empties each CPU's buffer in turn. So a record can be earlier
            // than those of the last round, but not than those of the one before.
            Ok(Some(record)) if record.0 as u32 == FINISHED_ROUND && has_rounds => {
                part.settled = std::mem::replace(&mut latest_of_last_round, latest);
            }
            Ok(Some(record)) if (record.0 as u32) < FIRST_OF_PERFS => {
                // All events of a recording have their id in the same place.
                let id = record.of(&events[0]).id();
                let event = *(id.and_then(|id| collector.event_by_id.get(&id))).unwrap_or(&0);
                let time = record.of(&events[event]).timestamp().unwrap_or(0);
                latest = latest.max(time);
                if !has_rounds {
                    part.settled = time;
                }
                waiting.insert((time, number), (event, record));
            }
            Ok(Some(_)) => {}
        }
    }
    collector.add_hits_until(u64::MAX);
    Ok(is_cut)
}

impl<'a> Input<'a> {
    fn has_ended(&mut self) -> io::Result<bool> {
        match self {
            Input::Mapped(_, rest) => Ok(rest.start >= rest.end),
            Input::Streamed(source) => Ok(source.fill_buf()?.is_empty()),
        }
    }

    fn take(&mut self, size: u64) -> io::Result<Cow<'a, [u8]>> {
        let bytes = match self {
            Input::Mapped(map, rest) => {
                let start = rest.start;
                rest.start += rest.len().min(size as usize);
                let step = rest.start / RELEASE_STEP;
                if step > start / RELEASE_STEP && step >= 2 {
                    let (advice, from) = (UncheckedAdvice::DontNeed, (step - 2) * RELEASE_STEP);
                    // SAFETY: nothing wrote to these pages, so they come back the same if read.
                    unsafe { map.unchecked_advise_range(advice, from, RELEASE_STEP)? };
                }
                Cow::Borrowed(map.get(start..rest.start).unwrap_or_default())
            }
            Input::Streamed(source) => {
                let mut bytes = Vec::with_capacity(size.min(LARGEST_RECORD) as usize);
                source.take(size).read_to_end(&mut bytes)?;
                Cow::Owned(bytes)
            }
        };
        ((bytes.len() as u64 == size).then_some(bytes)).ok_or(UnexpectedEof.into())
    }
}

impl Record<'_> {
    fn of(&self, event: &Event) -> RawEventRecord<'_> {
        let (kind, flags) = (RecordType(self.0 as u32), (self.0 >> 32) as u16);
        RawEventRecord::new(kind, flags, RawData::Single(&self.1), event.layout)
    }
}

fn body_size(head: u64) -> io::Result<u64> {
    ((head >> 48).checked_sub(8)).ok_or_else(|| io::Error::other("a record has no size"))
}

impl<'a> Part<'a> {
    fn next(&mut self) -> io::Result<Option<Record<'a>>> {
        loop {
            // The end of an unpacked record may be in the next compressed one.
            let mut unpacked = Words(&self.unpacked[self.unpacked_used..]);
            if let Some(head) = unpacked.next()
                && let Some(body) = unpacked.bytes(body_size(head)?)
            {
                self.unpacked_used += 8 + body.len();
                return Ok(Some(Record(head, body.to_vec().into())));
            }
            if self.unpacked_used == self.unpacked.len() && self.input.has_ended()? {
                return Ok(None);
            }
            let head = word(&self.input.take(8)?, 0);
            let body = self.input.take(body_size(head)?)?;
            let mut rest = Words(&body);
            match (head as u32, rest.next()) {
                (COMPRESSED, _) => self.unpack(&body)?,
                (COMPRESSED_WITH_SIZE, Some(n)) => self.unpack(rest.bytes(n).unwrap_or(&[]))?,
                // Each of these is followed by data that its own size leaves out.
                (AUXTRACE, Some(size)) => drop(self.input.take(size)?),
                (TRACING_DATA, _) => drop(self.input.take(Words(&body).half().unwrap_or(0))?),
                _ => return Ok(Some(Record(head, body))),
            }
        }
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
