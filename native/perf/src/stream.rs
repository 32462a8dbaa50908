//! perf.data, as a file or a pipe, in time order.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};
use std::rc::Rc;

use linux_perf_data::linux_perf_event_reader::{
    AttrFlags, PerfEventType, RawData, RawEventRecord, RecordParseInfo, SamplingPolicy,
};
use linux_perf_data::{AttributeDescription, Feature, PerfFileReader, PerfFileRecord};
use rustc_hash::FxHashSet;

use crate::sample::{Layout, Words};

const PIPE_HEADER_SIZE: u64 = 16;
const FILE_HEADER_SIZE: usize = 104;
const LARGEST_SECTION: u64 = 1 << 30;
const AUXTRACE: u32 = 71;

pub trait Source: Read + Seek {
    fn is_in_pipe_format(&self) -> bool;
}

pub struct Event {
    /// Old files and pipes may have none.
    pub name: Option<String>,
    /// What the library calls a generic event, such as CpuCycles.
    pub generic_name: String,
    pub is_software: bool,
    /// Of a raw event.
    pub config: u64,
    pub excludes_kernel: bool,
    pub period: Option<u64>,
    pub(crate) layout: Layout,
    /// Of its counters, one for each CPU and thread that perf opened it on.
    pub(crate) ids: FxHashSet<u64>,
    pub(crate) is_inherited: bool,
}

pub struct Header {
    /// Under the names that `perf script --header` gives them.
    pub fields: Vec<(&'static str, String)>,
    pub events: Vec<Event>,
    /// Each path and its build id.
    pub build_ids: Vec<(Vec<u8>, Vec<u8>)>,
}

/// `perf record --threads` writes several sources, each of them in order.
pub struct Stream<S: Source> {
    readers: Vec<PerfFileReader<Framed<S>>>,
    is_cut: Rc<Cell<bool>>,
}

/// Follows the bounds of a pipe's records, because the library drops a partial one in silence.
struct Framed<S> {
    source: S,
    /// The bytes to pass before the next record's start is read.
    to_skip: u64,
    start: Vec<u8>,
    is_cut: Rc<Cell<bool>>,
}

impl<S: Source> Read for Framed<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        if self.source.is_in_pipe_format() {
            self.pass(&buffer[..count]);
            if count == 0 && (self.to_skip > 0 || !self.start.is_empty()) {
                self.is_cut.set(true);
            }
        }
        Ok(count)
    }
}

impl<S: Source> Seek for Framed<S> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.source.seek(to)
    }
}

impl<S> Framed<S> {
    fn pass(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.to_skip.min(bytes.len() as u64);
            self.to_skip -= skipped;
            let Some((&next, rest)) = bytes[skipped as usize..].split_first() else {
                return;
            };
            bytes = rest;
            self.start.push(next);
            if let Some(size) = record_size(&self.start) {
                self.to_skip = size.saturating_sub(self.start.len() as u64);
                self.start.clear();
            }
        }
    }
}

/// None if it takes more of the record to tell.
fn record_size(start: &[u8]) -> Option<u64> {
    let mut words = Words(start);
    let header = words.next()?;
    // A hardware trace follows its record, whose first field gives its size.
    let trace = if header as u32 == AUXTRACE {
        words.next()?
    } else {
        0
    };
    Some(trace.saturating_add(header >> 48))
}

struct Waiting {
    event: usize,
    record: RawEventRecord<'static>,
    bytes: Vec<u8>,
    time: u64,
}

impl<S: Source> Stream<S> {
    pub fn open(sources: Vec<S>) -> io::Result<Self> {
        let is_cut = Rc::default();
        let open = |source: S| {
            let mut source = Framed {
                source,
                to_skip: PIPE_HEADER_SIZE,
                start: Vec::new(),
                is_cut: Rc::clone(&is_cut),
            };
            let reader = match source.source.is_in_pipe_format() {
                true => PerfFileReader::parse_pipe(source),
                false => {
                    check_sections(&mut source)?;
                    PerfFileReader::parse_file(source)
                }
            };
            reader.map_err(damage)
        };
        let readers = sources.into_iter().map(open).collect::<Result<_, _>>()?;
        Ok(Stream { readers, is_cut })
    }

    pub fn header(&self) -> Header {
        let file = &self.readers[0].perf_file;
        let fields = [
            ("hostname", file.hostname()),
            ("os release", file.os_release()),
            ("cpudesc", file.cpu_desc()),
            ("cpuid", file.cpu_id()),
        ];
        let described = file.feature_section_data(Feature::EVENT_DESC);
        let mut raw = described
            .map(raw_attributes)
            .unwrap_or_default()
            .into_iter();
        let describe = |found: &AttributeDescription| {
            let attr = &found.attr;
            Event {
                name: found.name.clone(),
                generic_name: match attr.type_ {
                    PerfEventType::Hardware(id, _) => format!("{id:?}"),
                    PerfEventType::Software(id) => format!("{id:?}"),
                    _ => String::new(),
                },
                is_software: matches!(attr.type_, PerfEventType::Software(_)),
                config: match attr.type_ {
                    PerfEventType::DynamicPmu(_, config, ..) => config,
                    _ => 0,
                },
                excludes_kernel: attr.flags.contains(AttrFlags::EXCLUDE_KERNEL),
                period: match attr.sampling_policy {
                    SamplingPolicy::Period(period) => Some(period.get()),
                    _ => None,
                },
                layout: Layout::new(&RecordParseInfo::new(attr, file.endian()), raw.next()),
                ids: found.event_ids.iter().copied().collect(),
                is_inherited: attr.flags.contains(AttrFlags::INHERIT),
            }
        };
        let build_ids = file.build_ids().unwrap_or_default().into_values();
        Header {
            fields: (fields.into_iter())
                .filter_map(|(name, value)| Some((name, value.ok()??.to_owned())))
                .collect(),
            events: file.event_attributes().iter().map(describe).collect(),
            build_ids: build_ids.map(|dso| (dso.path, dso.build_id)).collect(),
        }
    }

    /// Gives `take` each of the kernel's records, with the index of its event.
    pub fn each(
        &mut self,
        mut take: impl FnMut(usize, &RawEventRecord) -> io::Result<()>,
    ) -> io::Result<()> {
        if let [only] = &mut self.readers[..] {
            while let Some(result) = with_next(only, &mut take)? {
                result?;
            }
            return Ok(());
        }
        let next = |reader: &mut PerfFileReader<_>| with_next(reader, Waiting::new);
        let mut heads = self
            .readers
            .iter_mut()
            .map(next)
            .collect::<io::Result<Vec<_>>>()?;
        while let Some((index, head)) = (heads.iter().enumerate())
            .filter_map(|(index, head)| Some((index, head.as_ref()?)))
            .min_by_key(|(_, head)| head.time)
        {
            let data = RawData::Single(&head.bytes);
            take(
                head.event,
                &RawEventRecord {
                    data,
                    ..head.record
                },
            )?;
            heads[index] = next(&mut self.readers[index])?;
        }
        Ok(())
    }

    /// Whether a pipe has ended in the middle of a record.
    pub fn is_cut(&self) -> bool {
        self.is_cut.get()
    }
}

impl Waiting {
    fn new(event: usize, record: &RawEventRecord) -> Self {
        let (kind, misc, info) = (record.record_type, record.misc, record.parse_info);
        Waiting {
            event,
            record: RawEventRecord::new(kind, misc, RawData::empty(), info),
            bytes: record.data.as_slice().into_owned(),
            time: record.timestamp().unwrap_or(0),
        }
    }
}

fn with_next<T>(
    reader: &mut PerfFileReader<impl Read>,
    take: impl FnOnce(usize, &RawEventRecord) -> T,
) -> io::Result<Option<T>> {
    while let Some(next) =
        (reader.record_iter.next_record(&mut reader.perf_file)).map_err(damage)?
    {
        if let PerfFileRecord::EventRecord { attr_index, record } = next {
            return Ok(Some(take(attr_index, &record)));
        }
    }
    Ok(None)
}

fn damage(error: linux_perf_data::Error) -> io::Error {
    match error {
        linux_perf_data::Error::IoError(error) => error,
        other => io::Error::new(io::ErrorKind::InvalidData, other.to_string()),
    }
}

/// The perf_event_attr of each event that an EVENT_DESC section holds whole.
fn raw_attributes(mut section: &[u8]) -> Vec<&[u8]> {
    fn number(rest: &mut &[u8]) -> Option<usize> {
        Some(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?) as usize)
    }
    let (count, size) = (number(&mut section), number(&mut section));
    let next = || {
        let attribute = section.split_off(..size?)?;
        let (ids, name) = (number(&mut section)?, number(&mut section)?);
        section.split_off(..name + 8 * ids).and(Some(attribute))
    };
    std::iter::from_fn(next).take(count.unwrap_or(0)).collect()
}

/// The library allocates whatever sizes a file states, and a failed allocation ends the process.
fn check_sections(source: &mut (impl Read + Seek)) -> io::Result<()> {
    let wrong = |what| Err(io::Error::new(io::ErrorKind::InvalidData, what));
    let mut read = |at: u64, size: usize| {
        let mut bytes = vec![0; size];
        source.seek(SeekFrom::Start(at))?;
        source.read_exact(&mut bytes).map(|()| bytes)
    };
    let header: Vec<_> = Words(&read(0, FILE_HEADER_SIZE)?).collect();
    let [
        _,
        size,
        attribute_size,
        _,
        attributes,
        start,
        length,
        _,
        types,
        features @ ..,
    ] = &header[..]
    else {
        return wrong("no header");
    };
    if *size <= PIPE_HEADER_SIZE || *attribute_size == 0 || *attributes.max(types) > LARGEST_SECTION
    {
        return wrong("no header");
    }
    if *length == 0 {
        return wrong("perf did not finish it");
    }
    let count: u32 = features.iter().map(|word| word.count_ones()).sum();
    let table: Vec<_> = Words(&read(start.saturating_add(*length), 16 * count as usize)?).collect();
    if table.chunks(2).any(|section| section[1] > LARGEST_SECTION) {
        return wrong("a section of over 1 GB");
    }
    let bit = 1 << Feature::EVENT_DESC.0;
    if features[0] & bit != 0 {
        let section = &table[2 * (features[0] & (bit - 1)).count_ones() as usize..];
        let described = read(section[0], section[1] as usize)?;
        let stated = described
            .first_chunk()
            .map(|count| u32::from_le_bytes(*count));
        if stated != Some(raw_attributes(&described).len() as u32) {
            return wrong("a wrong list of events");
        }
    }
    source.rewind()
}
