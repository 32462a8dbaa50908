//! What a recording says of its host, its events and its files. See perf.data-file-format.txt.

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;

use byteorder::LittleEndian;
use linux_perf_event_reader::constants::PERF_RECORD_MISC_BUILD_ID_SIZE;
use linux_perf_event_reader::{
    AttrFlags, Endianness, PerfEventAttr, PerfEventType, RecordParseInfo, SamplingPolicy,
};
use rustc_hash::FxHashMap;

use crate::sample::{Layout, Words, word};

const FILE_HEADER_SIZE: u64 = 104;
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
    /// For the caller to set, if it has a use for the branch records.
    pub keeps_branches: bool,
    pub(crate) period: Option<u64>,
    pub(crate) is_inherited: bool,
    pub(crate) layout: Layout,
    pub(crate) parse_info: RecordParseInfo,
}

#[derive(Default)]
pub struct Header {
    pub fields: Vec<(&'static str, String)>,
    pub events: Vec<Event>,
    /// Each path and its build id.
    pub build_ids: Vec<(OsString, Vec<u8>)>,
    /// An event has a counter, with its own id, for each CPU and thread that perf opened it on.
    pub(crate) event_by_id: FxHashMap<u64, usize>,
}

impl Header {
    /// Reads that of a file, as opposed to a pipe. Returns where its records are.
    pub(crate) fn read_file(&mut self, file: &[u8]) -> io::Result<Range<usize>> {
        let section = |start: u64, size: u64| {
            let bytes = file.get(start as usize..start.saturating_add(size) as usize);
            bytes.ok_or_else(|| io::Error::other("a section is missing"))
        };
        let described = |place| section(word(place, 0), word(place, 1));
        let head = section(0, FILE_HEADER_SIZE)?;
        let (stride, start, size) = (word(head, 2) as usize, word(head, 5), word(head, 6));
        if word(head, 1) != FILE_HEADER_SIZE || stride <= 16 {
            return Err(io::Error::other("no header"));
        }
        if size == 0 {
            return Err(io::Error::other("perf did not finish it"));
        }
        for entry in section(word(head, 3), word(head, 4))?.chunks_exact(stride) {
            let (attribute, ids) = entry.split_at(stride - 16);
            self.add_event(attribute, described(ids)?)?;
        }
        let features = (0..256).filter(|bit| word(head, 9 + bit / 64) >> (bit % 64) & 1 == 1);
        let end = start.saturating_add(size);
        let table = section(end, 16 * features.clone().count() as u64)?;
        for (feature, place) in features.zip(table.chunks(16)) {
            self.add_feature(feature as u64, described(place)?)?;
        }
        Ok(start as usize..end as usize)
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
            config: word(attribute, 1),
            excludes_kernel: parsed.flags.contains(AttrFlags::EXCLUDE_KERNEL),
            keeps_branches: false,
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
        (read.or(content.is_empty().then_some(())))
            .ok_or_else(|| io::Error::other("a wrong header"))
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
            let entry = rest.bytes(size.checked_sub(8)?)?;
            let (id, path) = entry.get(4..)?.split_at_checked(24)?;
            let has_size = misc & PERF_RECORD_MISC_BUILD_ID_SIZE != 0;
            let size = if has_size { id[20].min(20) } else { 20 };
            let path = OsString::from_vec(until_zero(path).to_vec());
            self.build_ids.push((path, id[..size.into()].to_vec()));
        }
        Some(())
    }
}

fn string(rest: &mut Words) -> Option<String> {
    let size = rest.half()?;
    Some(String::from_utf8_lossy(until_zero(rest.bytes(size)?)).into_owned())
}

fn until_zero(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}
