//! The records of perf.data, as a file or a pipe, in time order.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;

use linux_perf_event_reader::{RawData, RawEventRecord, RecordType};
use zstd_safe::{DCtx, InBuffer, OutBuffer};

use crate::header::Header;
use crate::input::{Input, damage};
use crate::sample::Words;

const PIPE_HEADER_SIZE: u64 = 16;
// The kinds of record that perf adds to the kernel's.
const ATTRIBUTE: u32 = 64;
const TRACING_DATA: u32 = 66;
const FINISHED_ROUND: u32 = 68;
const AUXTRACE: u32 = 71;
const FEATURE: u32 = 80;
const COMPRESSED: u32 = 81;
const COMPRESSED_WITH_SIZE: u32 = 83;

struct Record<'a> {
    kind: u32,
    misc: u16,
    body: Cow<'a, [u8]>,
}

/// One file of a recording. `perf record --threads` adds one for each CPU to that of the header.
struct Part<'a> {
    input: Input<'a>,
    /// The bytes of records that are left, if the header states their size.
    left: Option<u64>,
    /// It was read while looking for the end of a pipe's header.
    first: Option<Record<'a>>,
    unpacker: DCtx<'static>,
    unpacked: Vec<u8>,
    unpacked_used: usize,
    is_cut: bool,
    /// No record still to come is earlier than this.
    settled: u64,
}

pub struct Stream<'a> {
    parts: Vec<Part<'a>>,
}

impl<'a> Stream<'a> {
    /// The first input is the one with the header.
    pub fn open(inputs: Vec<Input<'a>>) -> io::Result<(Header, Self)> {
        let mut parts: Vec<_> = inputs.into_iter().map(Part::new).collect();
        let (mut header, main) = (Header::default(), &mut parts[0]);
        if Words(&main.input.take(PIPE_HEADER_SIZE)?).nth(1) == Some(PIPE_HEADER_SIZE) {
            main.read_pipe_header(&mut header)?;
        } else {
            main.left = Some(header.read_file(&mut main.input)?);
        }
        match header.events.is_empty() {
            true => Err(damage("it names no event")),
            false => Ok((header, Stream { parts })),
        }
    }

    /// Gives `take` each of the kernel's records, with the index of its event. Returns whether the
    /// recording ends in the middle of a record.
    pub fn each(
        mut self,
        header: &Header,
        mut take: impl FnMut(usize, &RawEventRecord) -> io::Result<()>,
    ) -> io::Result<bool> {
        // By time, and then in the order of reading.
        let mut waiting = BTreeMap::new();
        let (has_rounds, mut is_cut) = (self.parts.len() == 1, false);
        let (mut latest, mut latest_of_last_round) = (0, 0);
        for number in 0_u64.. {
            let earliest = (0..self.parts.len()).min_by_key(|&index| self.parts[index].settled);
            let settled = earliest.map_or(u64::MAX, |index| self.parts[index].settled);
            while let Some(entry) = waiting
                .first_entry()
                .filter(|entry| *entry.key() <= (settled, number))
            {
                let (event, record): (usize, Record) = entry.remove();
                take(event, &record.of_event(header, event))?;
            }
            let Some(index) = earliest else { break };
            let part = &mut self.parts[index];
            match part.next()? {
                None => is_cut |= self.parts.remove(index).is_cut,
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
        Ok(is_cut)
    }
}

impl<'a> Record<'a> {
    /// A record's first word holds its kind, some flags, and its size with that word.
    fn new(head: u64, body: Cow<'a, [u8]>) -> Self {
        let (kind, misc) = (head as u32, (head >> 32) as u16);
        Record { kind, misc, body }
    }

    fn body_size(head: u64) -> io::Result<u64> {
        (head >> 48)
            .checked_sub(8)
            .ok_or_else(|| damage("a record has no size"))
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
            left: None,
            first: None,
            unpacker: DCtx::create(),
            unpacked: Vec::new(),
            unpacked_used: 0,
            is_cut: false,
            settled: 0,
        }
    }

    fn read_pipe_header(&mut self, header: &mut Header) -> io::Result<()> {
        while let Some(record) = self.next()? {
            let mut rest = Words(&record.body);
            let first_word = rest.next().unwrap_or(0);
            if record.kind == ATTRIBUTE {
                let both = record.body.split_at_checked((first_word >> 32) as usize);
                let (attribute, ids) = both.ok_or_else(|| damage("a wrong event"))?;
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
        if let Some(left) = &mut self.left {
            if *left == 0 && size > 0 {
                return Ok(None);
            }
            *left = left
                .checked_sub(size)
                .ok_or_else(|| damage("a record is too long"))?;
        }
        let bytes = self.input.take(size)?;
        let is_whole = bytes.len() as u64 == size;
        self.is_cut |= !is_whole && !bytes.is_empty();
        Ok(is_whole.then_some(bytes))
    }

    /// None if its end is in the next compressed record.
    fn next_unpacked(&mut self) -> Option<io::Result<Record<'a>>> {
        let mut rest = Words(&self.unpacked[self.unpacked_used..]);
        let head = rest.next()?;
        let body = Record::body_size(head)
            .map(|size| rest.bytes(size))
            .transpose()?;
        self.unpacked_used = self.unpacked.len() - rest.0.len();
        Some(body.map(|body| Record::new(head, body.to_vec().into())))
    }

    fn unpack(&mut self, packed: &[u8]) -> io::Result<()> {
        self.unpacked
            .drain(..std::mem::take(&mut self.unpacked_used));
        let mut input = InBuffer::around(packed);
        // When the output is full, zstd may be holding more back.
        while input.pos() < packed.len() || self.unpacked.len() == self.unpacked.capacity() {
            self.unpacked.try_reserve(DCtx::out_size())?;
            let end = self.unpacked.len();
            let mut output = OutBuffer::around_pos(&mut self.unpacked, end);
            let result = self.unpacker.decompress_stream(&mut output, &mut input);
            result.map_err(|code| damage(zstd_safe::get_error_name(code)))?;
        }
        Ok(())
    }
}
