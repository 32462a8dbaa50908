//! Takes in perf's records, and keeps each distinct stack once and a row for each sample.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::hash::Hash;
use std::io;
use std::os::unix::ffi::OsStringExt;

use linux_perf_event_reader::{EventRecord, Mmap2FileId, RawEventRecord, ReadFormat, RecordType};
use rustc_hash::FxHashMap;

use crate::address::RuntimeAddress;
use crate::bursts::{HIT_LAYOUT, Link, News, SampledBlock};
use crate::columns::{Columns, Throttling};
use crate::family::Family;
use crate::header::{Event, Header};
use crate::places::{File, Numbered, Places};
use crate::sample::{Chain, Layout, Sample, Words};
use crate::unwind::{Ending, IP, Registers, Unwinder};

const CALLCHAIN_DEFERRED: RecordType = RecordType(22);
const KERNEL: &[u8] = b"[kernel.kallsyms]";
const PROT_EXEC: u32 = libc::PROT_EXEC as u32;
const EXITS_REMEMBERED: usize = 32;
const SHORT_LIFE: u64 = 2_000_000;

/// Indexes into the places.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    pub event: usize,
    /// Leaf first.
    pub chain: Vec<u32>,
    /// Each source and target, newest first.
    pub branches: Vec<[u32; 2]>,
    /// None if the kernel walked it, by frame pointers.
    pub ending: Option<Ending>,
}

/// Its process, its own id, and its name.
pub type Thread = (i32, i32, OsString);

#[derive(Default)]
struct Task {
    name: OsString,
    /// Among the threads, once it has a sample under this name.
    number: Option<u32>,
    /// Cleared by its first sample.
    born: Option<u64>,
}

#[derive(Default)]
pub struct Collector {
    pub header: Header,
    /// Samples of threads with this name are left out.
    pub ignored_name: OsString,
    /// All samples in the kernel get one place and no callers, since they will not be shown.
    pub hides_kernel: bool,
    /// Its hits become one more event, in which a sample's weight is the number of the hit.
    pub watcher: Option<Link>,
    /// If there is one, the records of other processes are left out.
    pub family: Option<Family>,
    pub places: Places,
    pub stacks: Numbered<Stack>,
    pub threads: Numbered<Thread>,
    /// By the index of the event.
    pub events: FxHashMap<usize, Columns>,
    /// Threads that began and ended within 2 ms, with no sample.
    pub short_threads: u64,
    /// Samples whose stacks a larger copy would have taken further.
    pub too_deep: u64,
    /// The symbol by which perf placed the kernel, and its address.
    pub kernel_anchor: Option<(Vec<u8>, u64)>,
    /// The recording ends in the middle of a record.
    pub is_cut: bool,
    lost_records: u64,
    lost_samples: u64,
    unwinder: Unwinder,
    throttling: Throttling,
    tasks: FxHashMap<i32, Task>,
    scratch: Stack,
    /// By thread, the samples whose user frames are still to come: cookie, row and frames so far.
    deferred: FxHashMap<i32, Vec<(u64, usize, Stack)>>,
    /// The last value that a sample read, by the counter's id and, if it is inherited, its thread.
    counts: FxHashMap<(u64, Option<i32>), u64>,
    /// By place: its block, if that can lower a license.
    sampled_blocks: FxHashMap<u32, Option<SampledBlock>>,
    exited: VecDeque<i32>,
}

impl Collector {
    /// Since perf 6.1 a full buffer is reported both ways, so the two counts overlap.
    pub fn lost(&self) -> u64 {
        self.lost_records.max(self.lost_samples)
    }

    /// For a sample of `perf script` text, whose stack perf has made.
    pub fn add_printed(&mut self, stack: Stack, thread: Thread, cpu: i16, time: u64, weight: u64) {
        let columns = self.events.entry(stack.event).or_default();
        let stack = number(&mut self.stacks, &stack);
        let thread = number(&mut self.threads, &thread);
        columns.push(stack, thread, cpu, time, weight);
    }

    pub(crate) fn add_hits_until(&mut self, time: u64) -> io::Result<()> {
        while let Some((number, hit)) = self.watcher.as_ref().and_then(|w| w.next_hit_until(time)) {
            if let Some(sample) = Sample::parse(&hit, &HIT_LAYOUT) {
                self.add_sample(self.header.events.len(), &HIT_LAYOUT, &sample, number)?;
            }
        }
        Ok(())
    }

    fn tell_watcher(&self, news: News) {
        if let Some(watcher) = &self.watcher {
            watcher.tell(news);
        }
    }

    /// The watcher gives priority to the code that the timer finds running.
    fn show_watcher(&mut self, sample: &Sample, weight: u64) -> io::Result<()> {
        let mut block = None;
        if !sample.ip.is_in_kernel() {
            let place = self.places.at(sample.ip)?;
            let read = || (self.places).code_around(place, sample.ip, SampledBlock::around);
            let known = self.sampled_blocks.entry(place).or_insert_with(read);
            block = known.as_ref().map(|block| block.moved_to(sample.ip.0));
        }
        self.tell_watcher(News::Sample {
            pid: sample.pid,
            thread: sample.tid,
            time: sample.time,
            weight,
            block,
        });
        Ok(())
    }

    pub(crate) fn add(&mut self, event: usize, record: &RawEventRecord) -> io::Result<()> {
        if self.family.as_mut().is_some_and(|own| !own.owns(record)) {
            return Ok(());
        }
        if self.watcher.is_some() {
            self.add_hits_until(record.timestamp().unwrap_or(0))?;
        }
        let bytes = record.data.as_slice();
        let word = |index| Words(&bytes).nth(index).ok_or(io::ErrorKind::UnexpectedEof);
        let Event { layout, period, .. } = self.header.events[event];
        let columns = self.events.entry(event).or_default();
        match record.record_type {
            RecordType::SAMPLE => {
                let sample = Sample::parse(&bytes, &layout).ok_or(io::ErrorKind::UnexpectedEof)?;
                if !sample.counts.is_empty() {
                    return self.add_counts(&layout, &sample);
                }
                let weight = sample.period.or(period).unwrap_or(1);
                let name = self.header.events[event].name.as_deref();
                let is_timer = name.is_some_and(|name| name.starts_with("cpu-clock"));
                let is_kept = self.add_sample(event, &layout, &sample, weight)?;
                if is_kept && is_timer && self.watcher.is_some() {
                    self.show_watcher(&sample, weight)?;
                }
            }
            CALLCHAIN_DEFERRED => {
                let chain = Chain::parse(&mut Words(bytes.get(8..).unwrap_or_default()));
                let chain = chain.ok_or(io::ErrorKind::UnexpectedEof)?;
                self.complete_deferred(record, word(0)?, &chain)?;
            }
            RecordType::LOST => self.lost_records = self.lost_records.saturating_add(word(1)?),
            RecordType::LOST_SAMPLES => {
                self.lost_samples = self.lost_samples.saturating_add(word(0)?);
            }
            RecordType::THROTTLE => {
                // The thread alone does not tell counters apart: each CPU's idle task is thread 0.
                let (whose, threads) = (record.common_data()?, self.threads.keys());
                let is_its = |row: usize| {
                    Some(threads[columns.threads[row] as usize].1) == whose.tid
                        && whose.cpu.is_none_or(|cpu| cpu as i16 == columns.cpus[row])
                };
                self.throttling.stop(word(2)?, word(0)?, columns, is_its);
            }
            RecordType::UNTHROTTLE => self.throttling.resume(word(2)?, word(0)?, columns),
            RecordType::READ => {
                let times = ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING;
                if layout.read_format & times.bits() == times.bits() {
                    columns.running = columns.running.saturating_add(word(3)?);
                }
            }
            RecordType::COMM
            | RecordType::FORK
            | RecordType::EXIT
            | RecordType::MMAP
            | RecordType::MMAP2 => self.follow_processes(record)?,
            _ => {}
        }
        Ok(())
    }

    fn follow_processes(&mut self, record: &RawEventRecord) -> io::Result<()> {
        // perf dates what it read from /proc 0.
        let is_from_proc = record.timestamp() == Some(0);
        match record.parse()? {
            EventRecord::Comm(comm) => {
                let task = self.tasks.entry(comm.tid).or_default();
                (task.name, task.number) = (OsString::from_vec(comm.name.as_slice().into()), None);
                if comm.is_execve {
                    self.places.forget(comm.pid);
                    let (pid, time) = (comm.pid, record.timestamp().unwrap_or(0));
                    self.tell_watcher(News::Exec { pid, time });
                }
            }
            EventRecord::Fork(fork) => {
                let name = self.tasks.get(&fork.ptid).map(|parent| parent.name.clone());
                let task = self.tasks.entry(fork.tid).or_default();
                (task.name, task.number) = (name.unwrap_or_default(), None);
                task.born = Some(fork.timestamp);
                // After a fork that it made up, perf lists the mappings in full.
                if fork.pid != fork.ppid && !is_from_proc {
                    self.places.fork(fork.pid, fork.ppid);
                }
                let (pid, thread, parent) = (fork.pid, fork.tid, fork.ppid);
                self.tell_watcher(News::Thread {
                    pid,
                    thread,
                    parent,
                });
            }
            EventRecord::Exit(exit) => {
                self.tell_watcher(News::Exit { thread: exit.tid });
                let born = (self.tasks.get_mut(&exit.tid)).and_then(|task| task.born.take());
                let is_short = born.is_some_and(|born| exit.timestamp.abs_diff(born) < SHORT_LIFE);
                self.short_threads += u64::from(is_short);
                if exit.tid == exit.pid {
                    self.exited.push_back(exit.pid);
                }
                // The last samples of its other threads may yet come, and need its pages.
                if self.exited.len() > EXITS_REMEMBERED
                    && let Some(pid) = self.exited.pop_front()
                {
                    self.places.exit(pid);
                }
            }
            EventRecord::Mmap(map) if map.is_executable => {
                let span = [map.address, map.length, map.page_offset];
                self.map(map.pid, span, map.path.as_slice().into(), File::default());
            }
            EventRecord::Mmap2(map) if map.protection & PROT_EXEC != 0 || map.pid < 0 => {
                let mut file = File::default();
                match map.file_id {
                    Mmap2FileId::BuildId(id) => file.build_id = id,
                    Mmap2FileId::InodeAndVersion(found) => file.inode = found.inode,
                }
                file.found_in = is_from_proc.then_some(map.pid);
                let span = [map.address, map.length, map.page_offset];
                self.map(map.pid, span, map.path.as_slice().into(), file);
            }
            _ => {}
        }
        Ok(())
    }

    /// `span` is the start, the size and the file offset.
    pub fn map(&mut self, pid: i32, span: [u64; 3], mut path: Vec<u8>, mut file: File) {
        if path.starts_with(KERNEL) {
            self.kernel_anchor = Some((path.split_off(KERNEL.len()), span[2]));
        }
        file.path = OsString::from_vec(path);
        self.places.map(pid, span, file);
    }

    /// As in `perf script`, each counter that has moved gets a sample, which weighs its advance.
    fn add_counts(&mut self, layout: &Layout, sample: &Sample) -> io::Result<()> {
        for (id, value) in sample.counts.values() {
            let Some(&event) = self.header.event_by_id.get(&id) else {
                continue;
            };
            let thread = self.header.events[event].is_inherited.then_some(sample.tid);
            let before = self.counts.insert((id, thread), value).unwrap_or(0);
            if value > before {
                self.add_sample(event, layout, sample, value - before)?;
            }
        }
        Ok(())
    }

    /// Gives a thread's user frames to the samples that were taken during its last system call.
    fn complete_deferred(
        &mut self,
        record: &RawEventRecord,
        cookie: u64,
        chain: &Chain,
    ) -> io::Result<()> {
        let whose = record.common_data()?;
        let waiting = self.deferred.remove(&whose.tid.unwrap_or(-1));
        (self.places).enter(whose.pid.unwrap_or(-1), whose.timestamp.unwrap_or(0));
        for (_, row, mut stack) in waiting.into_iter().flatten().filter(|s| s.0 == cookie) {
            for address in chain.addresses() {
                stack.chain.push(self.places.at(address)?);
            }
            if !stack.chain.is_empty() {
                let columns = self.events.entry(stack.event).or_default();
                columns.stacks[row] = number(&mut self.stacks, &stack);
            }
        }
        Ok(())
    }

    /// Returns whether it was kept.
    fn add_sample(
        &mut self,
        event: usize,
        layout: &Layout,
        sample: &Sample,
        weight: u64,
    ) -> io::Result<bool> {
        let task = self.tasks.entry(sample.tid).or_default();
        task.born = None;
        if task.name == self.ignored_name {
            return Ok(false);
        }
        let whose = || (sample.pid, sample.tid, task.name.clone());
        let thread = *(task.number).get_or_insert_with(|| number(&mut self.threads, &whose()));
        self.places.enter(sample.pid, sample.time);
        self.find_stack(event, layout, sample)?;
        self.places.read_block(self.scratch.chain[0]);
        let columns = self.events.entry(event).or_default();
        if let Some(cookie) = sample.chain.cookie() {
            let mut stack = self.scratch.clone();
            stack.chain.truncate(sample.chain.addresses().count());
            let waiting = self.deferred.entry(sample.tid).or_default();
            waiting.push((cookie, columns.stacks.len(), stack));
        }
        let stack = number(&mut self.stacks, &self.scratch);
        columns.push(stack, thread, sample.cpu, sample.time, weight);
        Ok(true)
    }

    fn find_stack(&mut self, event: usize, layout: &Layout, sample: &Sample) -> io::Result<()> {
        let (stack, places) = (&mut self.scratch, &mut self.places);
        (stack.event, stack.ending) = (event, None);
        stack.chain.clear();
        stack.branches.clear();
        let keeps_branches = (self.header.events.get(event)).is_some_and(|e| e.keeps_branches);
        if self.hides_kernel && sample.ip.is_in_kernel() && !keeps_branches {
            stack.chain.push(places.at(RuntimeAddress(u64::MAX))?);
            return Ok(());
        }
        let registers = (sample.registers).filter(|found| found[IP] != 0 && layout.copies_stack());
        for address in sample.chain.addresses() {
            if registers.is_some() && !address.is_in_kernel() {
                break;
            }
            stack.chain.push(places.at(address)?);
            if layout.branches_are_calls() && !address.is_in_kernel() {
                break;
            }
        }
        // The registers are those at the interrupt, which can come after the sampled instruction.
        if stack.chain.is_empty() && (registers.is_none() || sample.ip.is_in_kernel()) {
            stack.chain.push(places.at(sample.ip)?);
        }
        let is_nowhere = |found: Registers| !places.is_mapped(RuntimeAddress(found[IP]));
        if !stack.chain.is_empty() && registers.is_some_and(is_nowhere) {
            // During an exec, the registers are still those of the old program.
            stack.ending = Some(Ending::default());
        } else if let Some(registers) = registers {
            let ending =
                (self.unwinder).unwind(places, registers, sample.stack, &mut stack.chain)?;
            self.too_deep += u64::from(ending.cut_short && sample.stack_is_full);
            stack.ending = Some(ending);
        }
        for [source, target] in sample.branches() {
            if layout.branches_are_calls() {
                stack.chain.push(places.at(source)?);
            } else if keeps_branches {
                let branch = [places.at(source)?, places.at(target)?];
                if !stack.branches.contains(&branch) {
                    stack.branches.push(branch);
                }
            }
        }
        Ok(())
    }
}

fn number<T: Clone + Eq + Hash>(known: &mut Numbered<T>, value: &T) -> u32 {
    let index = known.get_index_of(value);
    index.unwrap_or_else(|| known.insert_full(value.clone(), ()).0) as u32
}
