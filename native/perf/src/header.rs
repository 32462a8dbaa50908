//! What a recording says of its host, its events and its files. See perf.data-file-format.txt.

use std::borrow::Cow;
use std::io;

use byteorder::LittleEndian;
use linux_perf_event_reader::constants::PERF_RECORD_MISC_BUILD_ID_SIZE;
use linux_perf_event_reader::{
    AttrFlags, Endianness, PerfEventAttr, PerfEventType, RecordParseInfo, SamplingPolicy,
};
use rustc_hash::FxHashMap;

use crate::input::{Input, damage};
use crate::sample::{Layout, Words};

const FILE_HEADER_SIZE: u64 = 104;
const LARGEST_SECTION: u64 = 1 << 30;
const BUILD_IDS: u64 = 2;
const EVENT_NAMES: u64 = 12;
/// The features that are one string, under the names that `perf script --header` gives them.
const FIELDS: [(u64, &str); 4] = [
    (3, "hostname"),
    (4, "os release"),
    (8, "cpudesc"),
    (9, "cpuid"),
];

pub struct Event {
    /// Old files and pipes may have none.
    pub name: Option<String>,
    /// What the library calls a generic event, such as CpuCycles.
    pub generic_name: String,
    pub is_software: bool,
    pub config: u64,
    pub excludes_kernel: bool,
    pub period: Option<u64>,
    pub(crate) is_inherited: bool,
    pub(crate) layout: Layout,
    pub(crate) parse_info: RecordParseInfo,
}

#[derive(Default)]
pub struct Header {
    pub fields: Vec<(&'static str, String)>,
    pub events: Vec<Event>,
    /// Each path and its build id.
    pub build_ids: Vec<(Vec<u8>, Vec<u8>)>,
    /// An event has a counter, with its own id, for each CPU and thread that perf opened it on.
    pub(crate) event_by_id: FxHashMap<u64, usize>,
}

impl Header {
    /// Reads that of a file, as opposed to a pipe. Leaves `input` at the records, and returns
    /// their size.
    pub(crate) fn read_file(&mut self, input: &mut Input) -> io::Result<u64> {
        let head = section(input, 0, FILE_HEADER_SIZE)?;
        let word = |index| Words(&head).nth(index).unwrap_or(0);
        let (stride, start, size) = (word(2) as usize, word(5), word(6));
        if word(1) != FILE_HEADER_SIZE || stride <= 16 {
            return Err(damage("no header"));
        }
        if size == 0 {
            return Err(damage("perf did not finish it"));
        }
        for entry in section(input, word(3), word(4))?.chunks_exact(stride) {
            let (attribute, ids) = entry.split_at(stride - 16);
            self.add_event(attribute, &described_section(input, ids)?)?;
        }
        let features = (0..256).filter(|bit| word(9 + bit / 64) >> (bit % 64) & 1 == 1);
        let count = features.clone().count() as u64;
        let table = section(input, start.saturating_add(size), 16 * count)?;
        for (feature, place) in features.zip(table.chunks(16)) {
            self.add_feature(feature as u64, &described_section(input, place)?)?;
        }
        input.seek(start)?;
        Ok(size)
    }

    pub(crate) fn add_event(&mut self, attribute: &[u8], ids: &[u8]) -> io::Result<()> {
        let (parsed, _) = PerfEventAttr::parse::<_, LittleEndian>(attribute)?;
        let parse_info = RecordParseInfo::new(&parsed, Endianness::LittleEndian);
        (self.event_by_id).extend(Words(ids).map(|id| (id, self.events.len())));
        self.events.push(Event {
            name: None,
            generic_name: match parsed.type_ {
                PerfEventType::Hardware(id, _) => format!("{id:?}"),
                PerfEventType::Software(id) => format!("{id:?}"),
                _ => String::new(),
            },
            is_software: matches!(parsed.type_, PerfEventType::Software(_)),
            config: Words(attribute).nth(1).unwrap_or(0),
            excludes_kernel: parsed.flags.contains(AttrFlags::EXCLUDE_KERNEL),
            period: match parsed.sampling_policy {
                SamplingPolicy::Period(period) => Some(period.get()),
                _ => None,
            },
            is_inherited: parsed.flags.contains(AttrFlags::INHERIT),
            layout: Layout::new(&parse_info, attribute),
            parse_info,
        });
        Ok(())
    }

    pub(crate) fn add_feature(&mut self, feature: u64, content: &[u8]) -> io::Result<()> {
        let mut rest = Words(content);
        let read = match FIELDS.iter().find(|(number, _)| *number == feature) {
            Some((_, name)) => string(&mut rest).map(|value| self.fields.push((name, value))),
            None if feature == EVENT_NAMES => self.name_events(rest),
            None if feature == BUILD_IDS => self.add_build_ids(rest),
            None => Some(()),
        };
        // perf writes an empty section for what it could not find out.
        (read.or(content.is_empty().then_some(()))).ok_or_else(|| damage("a wrong header"))
    }

    fn name_events(&mut self, mut rest: Words) -> Option<()> {
        let (count, attribute_size) = (rest.half()?, rest.half()?);
        for event in self.events.iter_mut().take(count as usize) {
            rest.bytes(attribute_size)?;
            let ids = rest.half()?;
            event.name = Some(string(&mut rest)?);
            rest.words(ids)?;
        }
        Some(())
    }

    fn add_build_ids(&mut self, mut rest: Words) -> Option<()> {
        while let Some(head) = rest.next() {
            let (misc, size) = ((head >> 32) as u16, head >> 48);
            // After a pid come 24 bytes for the id, the 21st of which may hold its size.
            let (id, path) = rest
                .bytes(size.checked_sub(8)?)?
                .get(4..)?
                .split_at_checked(24)?;
            let has_size = misc & PERF_RECORD_MISC_BUILD_ID_SIZE != 0;
            let size = if has_size { id[20].min(20) } else { 20 };
            (self.build_ids).push((until_zero(path).to_vec(), id[..size.into()].to_vec()));
        }
        Some(())
    }
}

fn section<'a>(input: &mut Input<'a>, start: u64, size: u64) -> io::Result<Cow<'a, [u8]>> {
    if size > LARGEST_SECTION || start > i64::MAX as u64 {
        return Err(damage("a section of over 1 GB"));
    }
    input.seek(start)?;
    let bytes = input.take(size)?;
    (bytes.len() as u64 == size)
        .then_some(bytes)
        .ok_or_else(|| damage("a section is missing"))
}

/// `place` holds its start and its size.
fn described_section<'a>(input: &mut Input<'a>, place: &[u8]) -> io::Result<Cow<'a, [u8]>> {
    let [start, size] = [0, 1].map(|index| Words(place).nth(index).unwrap_or(0));
    section(input, start, size)
}

fn string(rest: &mut Words) -> Option<String> {
    let size = rest.half()?;
    Some(String::from_utf8_lossy(until_zero(rest.bytes(size)?)).into_owned())
}

fn until_zero(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}
