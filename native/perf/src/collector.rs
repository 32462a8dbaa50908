//! Takes in perf's records, and keeps each distinct stack once and a row for each sample.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::hash::Hash;
use std::io::{self, ErrorKind::UnexpectedEof};
use std::mem::transmute;
use std::os::unix::ffi::OsStringExt;

use avxkit_core::has_license;
use linux_perf_event_reader::{
    AttrFlags, BranchSampleFormat, Endianness, EventRecord, Mmap2FileId, PerfEventAttr,
    RawEventRecord, ReadFormat, RecordParseInfo, RecordType as Kind, SamplingPolicy,
};
use perf_event_open_sys::bindings::perf_event_attr;
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::bursts::{BurstWatcher, breakpoint_event};
use crate::code::KERNEL;
use crate::columns::Columns;
use crate::places::{File, Numbered, Places};
use crate::sample::{IP, RuntimeAddress, Sample, Words, chain, word};
use crate::unwind::{Ending, unwind};

const CALLCHAIN_DEFERRED: Kind = Kind(22);
const KERNEL_PATH: &[u8] = b"[kernel.kallsyms]";
const EXITS_REMEMBERED: usize = 32;
const SHORT_LIFE: u64 = 2_000_000;

/// `PerfData` in avxprof/importing/perf_data.py documents them.
#[derive(Default, FromPyObject)]
pub struct Options {
    ignored_name: OsString,
    is_live: bool,
    hides_kernel: bool,
    watcher: Option<Py<BurstWatcher>>,
    only_pids: Option<FxHashSet<i32>>,
}

pub(crate) struct Event {
    /// avxprof's name for it, such as time or throttle.
    name: String,
    attribute: PerfEventAttr,
    pub layout: RecordParseInfo,
    pub columns: Columns,
}

/// Indexes into the places.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stack {
    pub event: usize,
    /// Leaf first.
    pub chain: Vec<u32>,
    /// Each source and target, newest first.
    pub branches: Vec<[u32; 2]>,
    /// None if the kernel walked it, by frame pointers.
    pub ending: Option<Ending>,
}

#[derive(Default)]
struct Task {
    name: OsString,
    /// Among the threads, once it has a sample under this name.
    number: Option<u32>,
    /// Cleared by its first sample.
    born: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Collector {
    options: Options,
    /// The recording's, and then one for the watcher's hits.
    pub events: Vec<Event>,
    /// An event has a counter, with its own id, for each CPU and thread that perf opened it on.
    pub event_by_id: FxHashMap<u64, usize>,
    pub places: Places,
    pub stacks: Numbered<Stack>,
    /// Each one's process, its own id, and its name.
    pub threads: Numbered<(i32, i32, OsString)>,
    /// Threads that began and ended within 2 ms, with no sample.
    pub short_threads: u64,
    /// Samples whose stacks a larger copy would have taken further.
    pub too_deep: u64,
    /// The symbol by which perf placed the kernel, and its address.
    pub kernel_anchor: Option<(Vec<u8>, u64)>,
    pub lost_records: u64,
    pub lost_samples: u64,
    tasks: FxHashMap<i32, Task>,
    /// By thread, the samples whose user frames are still to come: cookie, row and frames so far.
    deferred: FxHashMap<i32, Vec<(u64, usize, Stack)>>,
    /// The last value that a sample read, by the counter's id and, if it is inherited, its thread.
    counts: FxHashMap<(u64, Option<i32>), u64>,
    /// By place: the distances to its block's first instruction with a license, and to its end.
    wide_parts: FxHashMap<u32, Option<[u64; 2]>>,
    exited: VecDeque<i32>,
}

impl Collector {
    /// Each event comes as its name, its perf_event_attr and the ids of its counters.
    pub fn new(options: Options, mut events: Vec<(String, Vec<u8>, Vec<u8>)>) -> io::Result<Self> {
        let mut new = Collector::default();
        (new.places.is_live, new.options) = (options.is_live, options);
        // SAFETY: the structure holds only integers, with no padding.
        let hit: [u8; size_of::<perf_event_attr>()] = unsafe { transmute(breakpoint_event()) };
        events.push((String::new(), hit.into(), Vec::new()));
        for (name, bytes, ids) in events {
            (new.event_by_id).extend(Words(&ids).map(|id| (id, new.events.len())));
            let (mut attribute, _) = PerfEventAttr::parse::<_, byteorder::LE>(&bytes[..])?;
            // The library drops the bits that it does not know, and the sample parser needs these.
            attribute.read_format = ReadFormat::from_bits_retain(word(&bytes, 4));
            attribute.branch_sample_format = BranchSampleFormat::from_bits_retain(word(&bytes, 9));
            new.events.push(Event {
                name,
                attribute,
                layout: RecordParseInfo::new(&attribute, Endianness::LittleEndian),
                columns: Columns::default(),
            });
        }
        Ok(new)
    }

    fn watcher(&self) -> Option<&BurstWatcher> {
        self.options.watcher.as_ref().map(Py::get)
    }

    /// Hits are taken in step with perf's records, so that each finds what was mapped at its time.
    pub fn add_hits_until(&mut self, time: u64) {
        let event = self.events.len() - 1;
        while let Some((number, hit)) = self.watcher().and_then(|w| w.next_hit_until(time)) {
            if let Some(sample) = Sample::parse(&hit, &self.events[event].layout, 1) {
                self.add_sample(event, &sample, number);
            }
        }
    }

    pub fn add(&mut self, event: usize, record: &RawEventRecord) -> io::Result<()> {
        let bytes = record.data.as_slice();
        let word = |index| Words(&bytes).nth(index).ok_or(UnexpectedEof);
        let (layout, columns) = (self.events[event].layout, &mut self.events[event].columns);
        match record.record_type {
            Kind::SAMPLE => self.weigh(event, &bytes).ok_or(UnexpectedEof)?,
            CALLCHAIN_DEFERRED => self.complete_deferred(record).ok_or(UnexpectedEof)?,
            Kind::LOST => self.lost_records = self.lost_records.saturating_add(word(1)?),
            Kind::LOST_SAMPLES => self.lost_samples = self.lost_samples.saturating_add(word(0)?),
            Kind::THROTTLE => {
                // The thread alone does not tell counters apart: each CPU's idle task is thread 0.
                let (whose, threads) = (record.common_data()?, self.threads.keys());
                columns.throttle(word(2)?, word(0)?, |columns, row| {
                    Some(threads[columns.threads[row] as usize].1) == whose.tid
                        && whose.cpu.is_none_or(|cpu| cpu as i16 == columns.cpus[row])
                });
            }
            Kind::UNTHROTTLE => columns.resume(word(2)?, word(0)?),
            Kind::READ => {
                let times = ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING;
                if layout.read_format.contains(times) {
                    columns.running = columns.running.saturating_add(word(3)?);
                }
            }
            Kind::COMM | Kind::FORK | Kind::EXIT | Kind::MMAP | Kind::MMAP2 => {
                // Each of these starts with the id of its process.
                self.follow_process(word(0)? as i32, record)?;
            }
            _ => {}
        }
        self.places.failure.take().map_or(Ok(()), Err)
    }

    fn is_wanted(&self, pid: i32) -> bool {
        (self.options.only_pids.as_ref()).is_none_or(|pids| pids.contains(&pid))
    }

    fn follow_process(&mut self, pid: i32, record: &RawEventRecord) -> io::Result<()> {
        // perf dates what it read from /proc 0. That includes a fork for each process there.
        let (parsed, is_from_proc) = (record.parse()?, record.timestamp() == Some(0));
        if let (EventRecord::Fork(fork), Some(pids)) = (&parsed, &mut self.options.only_pids) {
            match pids.contains(&fork.ppid) {
                _ if is_from_proc => {}
                true => _ = pids.insert(pid),
                // A stranger may get the id of a wanted process that has exited.
                false => _ = pids.remove(&pid),
            }
        }
        match parsed {
            _ if pid != KERNEL && !self.is_wanted(pid) => {}
            EventRecord::Comm(comm) => {
                let task = self.tasks.entry(comm.tid).or_default();
                (task.name, task.number) = (OsString::from_vec(comm.name.as_slice().into()), None);
                if comm.is_execve {
                    self.places.forget(pid);
                    let time = record.timestamp().unwrap_or(0);
                    (self.watcher()).inspect(|w| w.tell(move |s| s.choice.forget(pid, time)));
                }
            }
            EventRecord::Fork(fork) => {
                let name = self.tasks.get(&fork.ptid).map(|parent| parent.name.clone());
                let task = self.tasks.entry(fork.tid).or_default();
                (task.name, task.number) = (name.unwrap_or_default(), None);
                task.born = Some(fork.timestamp);
                // After a fork that it made up, perf lists the mappings in full.
                if pid != fork.ppid && !is_from_proc {
                    self.places.fork(pid, fork.ppid);
                }
                (self.watcher()).inspect(|w| w.add_thread(pid, fork.tid, fork.ppid));
            }
            EventRecord::Exit(exit) => {
                (self.watcher()).inspect(|w| w.tell(move |s| s.note_exit(exit.tid)));
                let born = (self.tasks.get_mut(&exit.tid)).and_then(|task| task.born.take());
                let is_short = born.is_some_and(|born| exit.timestamp.abs_diff(born) < SHORT_LIFE);
                self.short_threads += u64::from(is_short);
                self.exited.extend((exit.tid == pid).then_some(pid));
                // The last samples of its other threads may yet come, and need its pages.
                if self.exited.len() > EXITS_REMEMBERED {
                    self.places.exit(self.exited.pop_front().unwrap_or(pid));
                }
            }
            EventRecord::Mmap(map) if map.is_executable => {
                let span = [map.address, map.length, map.page_offset];
                self.map(pid, span, map.path.as_slice().into(), File::default());
            }
            EventRecord::Mmap2(map) if map.protection & libc::PROT_EXEC as u32 != 0 || pid < 0 => {
                let (build_id, inode) = match map.file_id {
                    Mmap2FileId::BuildId(id) => ((!id.is_empty()).then(|| hex::encode(id)), None),
                    Mmap2FileId::InodeAndVersion(at) => (None, (at.inode > 0).then_some(at.inode)),
                };
                let found_in = is_from_proc.then_some(pid);
                let file = (OsString::new(), build_id, inode, found_in);
                let span = [map.address, map.length, map.page_offset];
                self.map(pid, span, map.path.as_slice().into(), file);
            }
            _ => {}
        }
        Ok(())
    }

    /// `span` is the start, the size and the file offset.
    fn map(&mut self, pid: i32, span: [u64; 3], mut path: Vec<u8>, mut file: File) {
        if path.starts_with(KERNEL_PATH) {
            self.kernel_anchor = Some((path.split_off(KERNEL_PATH.len()), span[2]));
        }
        file.0 = OsString::from_vec(path);
        self.places.map(pid, span, file);
    }

    /// Adds a sample to its own event, or else to each of those whose counters it read.
    fn weigh(&mut self, event: usize, record: &[u8]) -> Option<()> {
        let usual_period = match self.events[event].attribute.sampling_policy {
            SamplingPolicy::Period(period) => period.get(),
            _ => 1,
        };
        let sample = &Sample::parse(record, &self.events[event].layout, usual_period)?;
        let is_kept = sample.counts.is_empty() && self.add_sample(event, sample, sample.period);
        if is_kept && self.events[event].name == "time" {
            self.show_watcher(sample);
        }
        // As in `perf script`, each counter that has moved gets a sample, which weighs its advance.
        for &(id, value) in &sample.counts {
            if let Some(&event) = self.event_by_id.get(&id) {
                let flags = self.events[event].attribute.flags;
                let counter = (id, flags.contains(AttrFlags::INHERIT).then_some(sample.tid));
                let before = self.counts.insert(counter, value).unwrap_or(0);
                if value > before {
                    self.add_sample(event, sample, value - before);
                }
            }
        }
        Some(())
    }

    /// The watcher gives priority to the wide code that the timer finds running.
    fn show_watcher(&mut self, sample: &Sample) -> Option<()> {
        let (pid, thread, ip) = (sample.pid, sample.tid, sample.ip);
        let (time, weight) = (sample.time, sample.period);
        (self.watcher()?).tell(move |schedule| schedule.note_sample(pid, thread, time, weight));
        let place = (!ip.is_in_kernel()).then(|| self.places.at(ip))?;
        let find = || {
            let in_memory = || Some((self.places.memory(pid)?, ip.0));
            let (code, address) = self.places.code(place).or_else(in_memory)?;
            let block = code.block_at(address)?;
            let first = block.iter().find(|i| has_license(i))?;
            Some([first.ip(), block.last()?.next_ip()].map(|end| end.wrapping_sub(address)))
        };
        let distances = (*self.wide_parts.entry(place).or_insert_with(find))?;
        let [start, end] = distances.map(|distance| distance.wrapping_add(ip.0));
        (self.watcher()?).tell(move |schedule| schedule.choice.add_sampled(pid, start..end));
        Some(())
    }

    /// Gives a thread's user frames to the samples that were taken during its last system call.
    fn complete_deferred(&mut self, record: &RawEventRecord) -> Option<()> {
        let (whose, bytes) = (record.common_data().ok()?, record.data.as_slice());
        let mut rest = Words(&bytes);
        let (cookie, (frames, _)) = (rest.next()?, chain(&mut rest)?);
        let waiting = self.deferred.remove(&whose.tid.unwrap_or(-1));
        (self.places).enter(whose.pid.unwrap_or(-1), whose.timestamp.unwrap_or(0));
        for (_, row, mut stack) in waiting.into_iter().flatten().filter(|s| s.0 == cookie) {
            (stack.chain).extend(frames.iter().map(|&address| self.places.at(address)));
            if !stack.chain.is_empty() {
                self.events[stack.event].columns.stacks[row] = number(&mut self.stacks, &stack);
            }
        }
        Some(())
    }

    /// Returns whether it was kept.
    fn add_sample(&mut self, event: usize, sample: &Sample, weight: u64) -> bool {
        let is_wanted = self.is_wanted(sample.pid);
        let task = self.tasks.entry(sample.tid).or_default();
        task.born = None;
        if !is_wanted || task.name == self.options.ignored_name {
            return false;
        }
        let whose = || (sample.pid, sample.tid, task.name.clone());
        let thread = *(task.number).get_or_insert_with(|| number(&mut self.threads, &whose()));
        self.places.enter(sample.pid, sample.time);
        let mut stack = self.find_stack(event, sample);
        self.places.read_block(stack.chain[0]);
        let columns = &mut self.events[event].columns;
        columns.stacks.push(number(&mut self.stacks, &stack));
        columns.threads.push(thread);
        columns.cpus.push(sample.cpu);
        columns.times.push(sample.time);
        columns.weights.push(weight);
        if let Some(cookie) = sample.cookie {
            stack.chain.truncate(sample.chain.len());
            let waiting = self.deferred.entry(sample.tid).or_default();
            waiting.push((cookie, columns.stacks.len() - 1, stack));
        }
        true
    }

    fn find_stack(&mut self, event: usize, sample: &Sample) -> Stack {
        let (mut stack, places) = (Stack::default(), &mut self.places);
        (stack.event, stack.chain) = (event, Vec::with_capacity(64));
        let keeps_branches = self.events[event].name == "throttle";
        if self.options.hides_kernel && sample.ip.is_in_kernel() && !keeps_branches {
            stack.chain.push(places.at(RuntimeAddress(u64::MAX)));
            return stack;
        }
        // The user frames come from the copy of the stack, or else from the branch records.
        let user_frames = match sample.registers {
            Some(_) => 0,
            None if sample.branches_are_calls => 1,
            None => sample.chain.len(),
        };
        let kernel_frames = sample.chain.iter().take_while(|at| at.is_in_kernel());
        let walked = (sample.chain.iter()).take(kernel_frames.count() + user_frames);
        stack.chain.extend(walked.map(|&at| places.at(at)));
        // The registers are those at the interrupt, which can come after the sampled instruction.
        if stack.chain.is_empty() && (sample.registers.is_none() || sample.ip.is_in_kernel()) {
            stack.chain.push(places.at(sample.ip));
        }
        stack.ending = sample.registers.map(|registers| {
            // During an exec, the registers are still those of the old program.
            if !stack.chain.is_empty() && !places.is_mapped(RuntimeAddress(registers[IP])) {
                return Ending::default();
            }
            unwind(places, registers, sample.stack, &mut stack.chain)
        });
        let is_cut_short = stack.ending.is_some_and(|(_, cut_short)| cut_short);
        self.too_deep += u64::from(is_cut_short && sample.stack_is_full);
        for &[source, target] in &sample.branches {
            if sample.branches_are_calls {
                stack.chain.push(places.at(source));
            } else if keeps_branches {
                let branch = [places.at(source), places.at(target)];
                if !stack.branches.contains(&branch) {
                    stack.branches.push(branch);
                }
            }
        }
        stack
    }
}

fn number<T: Clone + Eq + Hash>(known: &mut Numbered<T>, value: &T) -> u32 {
    let index = known.get_index_of(value);
    index.unwrap_or_else(|| known.insert_full(value.clone(), ()).0) as u32
}
