//! Takes in samples whose call chains perf has already made, and printed as text.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::{Collected, Collector, Columns, Stack, Thread};
use crate::address::RuntimeAddress;
use crate::header::Header;
use crate::places::{Code, File};

static NO_HEADER: LazyLock<Header> = LazyLock::new(Header::default);

pub struct PrintedFrame<'a> {
    /// The caller's number for all else that was printed, such as the symbol.
    pub label: u32,
    pub address: RuntimeAddress,
    /// None if perf named no file.
    pub path: Option<&'a [u8]>,
}

pub struct PrintedSample<'a> {
    pub event: usize,
    pub thread: Thread,
    pub cpu: i16,
    pub time: u64,
    pub weight: u64,
    /// Leaf first.
    pub chain: Vec<PrintedFrame<'a>>,
    pub branches: Vec<[PrintedFrame<'a>; 2]>,
}

pub struct TextCollector {
    collector: Collector<'static>,
    threads: FxHashMap<Thread, u32>,
    /// By place.
    labels: Vec<u32>,
}

impl Default for TextCollector {
    fn default() -> Self {
        // The closure has no size, so nothing is leaked.
        let open_nothing = Box::leak(Box::new(|_: &File| Ok(Code::Missing)));
        TextCollector {
            collector: Collector::new(&NO_HEADER, Vec::new(), b"", open_nothing, false),
            threads: FxHashMap::default(),
            labels: Vec::new(),
        }
    }
}

impl TextCollector {
    pub fn map(&mut self, pid: i32, start_size_and_offset: [u64; 3], file: File) {
        self.collector.map(pid, start_size_and_offset, file);
    }

    pub fn fork(&mut self, pid: i32, parent: i32) {
        self.collector.places.fork(pid, parent);
    }

    pub fn exec(&mut self, pid: i32) {
        self.collector.places.forget(pid);
    }

    pub fn add(&mut self, sample: PrintedSample) {
        let (collector, labels) = (&mut self.collector, &mut self.labels);
        collector.places.enter(sample.thread.pid, sample.time);
        let mut place = |frame: &PrintedFrame| {
            let place = (collector.places).at_printed(frame.address, frame.path, frame.label);
            labels.resize(collector.places.all.len(), frame.label);
            place
        };
        let chain = sample.chain.iter().map(&mut place).collect();
        let branches = sample.branches.iter();
        collector.scratch = Stack {
            event: sample.event,
            chain,
            branches: branches
                .map(|ends| ends.each_ref().map(&mut place))
                .collect(),
            ending: None,
        };
        let stack = collector.number_of_stack();
        let Collected {
            threads, events, ..
        } = &mut collector.collected;
        let thread = *self.threads.entry(sample.thread).or_insert_with_key(|new| {
            threads.push(new.clone());
            threads.len() as u32 - 1
        });
        events.resize_with(events.len().max(sample.event + 1), Columns::default);
        events[sample.event].push(stack, thread, sample.cpu, sample.time, sample.weight);
    }

    /// Also returns the label of each place.
    pub fn finish(self) -> std::io::Result<(Collected, Vec<u32>)> {
        Ok((self.collector.finish()?, self.labels))
    }
}
