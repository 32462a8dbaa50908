//! Takes in perf's records, and keeps each distinct stack once and a row for each sample.

pub(crate) mod printed;

use std::collections::VecDeque;
use std::io;

use avxkit_core::FileOffset;
use linux_perf_event_reader::{EventRecord, Mmap2FileId, RawEventRecord, ReadFormat, RecordType};
use rustc_hash::FxHashMap;

use crate::address::RuntimeAddress;
use crate::bursts::{HIT_LAYOUT, Link, News, SampledBlock};
use crate::columns::{Columns, Throttling};
use crate::header::{Event, Header};
use crate::places::{File, Opener, Place, Places};
use crate::sample::{Chain, Layout, Sample, Words};
use crate::unwind::{Ending, IP, Registers, Unwinder};

const CALLCHAIN_DEFERRED: RecordType = RecordType(22);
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

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Thread {
    pub pid: i32,
    pub tid: i32,
    pub name: Vec<u8>,
}

#[derive(Default)]
pub struct Collected {
    /// Each with whether a sampled process had it loaded.
    pub files: Vec<(File, bool)>,
    pub places: Vec<Place>,
    pub stacks: Vec<Stack>,
    pub threads: Vec<Thread>,
    pub events: Vec<Columns>,
    pub lost: u64,
    /// Threads that began and ended within 2 ms, with no sample.
    pub short_threads: u64,
    /// Samples whose stacks a larger copy would have taken further.
    pub too_deep: u64,
    /// The symbol by which perf placed the kernel, and its address.
    pub kernel_anchor: Option<(Vec<u8>, u64)>,
    /// The recording ends in the middle of a record.
    pub is_cut: bool,
}

#[derive(Default)]
struct Task {
    name: Vec<u8>,
    /// Among the threads, once it has a sample under this name.
    number: Option<u32>,
    /// Cleared by its first sample.
    born: Option<u64>,
}

/// A sample whose user frames are still to come.
struct Deferred {
    cookie: u64,
    row: usize,
    /// The frames that it has so far.
    stack: Stack,
}

pub struct Collector<'a> {
    header: &'a Header,
    /// For each event, whether its branch records are wanted.
    keeps_branches: Vec<bool>,
    /// Samples of threads with this name are left out.
    ignored_name: &'a [u8],
    collected: Collected,
    places: Places<'a>,
    unwinder: Unwinder,
    throttling: Throttling,
    tasks: FxHashMap<i32, Task>,
    stacks: FxHashMap<Stack, u32>,
    scratch: Stack,
    /// By thread.
    deferred: FxHashMap<i32, Vec<Deferred>>,
    /// The last value that a sample read, by the counter's id and, if it is inherited, its thread.
    counts: FxHashMap<(u64, Option<i32>), u64>,
    watcher: Option<Link>,
    /// By place: its block, if that can lower a license.
    sampled_blocks: FxHashMap<u32, Option<SampledBlock>>,
    dropped: u64,
    exited: VecDeque<i32>,
}

impl<'a> Collector<'a> {
    pub fn new(
        header: &'a Header,
        keeps_branches: Vec<bool>,
        ignored_name: &'a [u8],
        open: &'a mut Opener<'a>,
        live: bool,
    ) -> Self {
        let columns = vec![Columns::default(); header.events.len()];
        Collector {
            header,
            keeps_branches,
            ignored_name,
            collected: Collected {
                events: columns,
                ..Collected::default()
            },
            places: Places::new(open, live),
            unwinder: Unwinder::default(),
            throttling: Throttling::default(),
            tasks: FxHashMap::default(),
            stacks: FxHashMap::default(),
            scratch: Stack::default(),
            deferred: FxHashMap::default(),
            counts: FxHashMap::default(),
            watcher: None,
            sampled_blocks: FxHashMap::default(),
            dropped: 0,
            exited: VecDeque::new(),
        }
    }

    /// Its hits become one more event, in which a sample's weight is the number of the hit.
    pub fn link_to(&mut self, watcher: Link) {
        self.watcher = Some(watcher);
        self.collected.events.push(Columns::default());
    }

    fn add_hits_until(&mut self, time: u64) -> io::Result<()> {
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

    pub fn finish(mut self) -> io::Result<Collected> {
        self.add_hits_until(u64::MAX)?;
        let mut stacks: Vec<_> = self.stacks.into_iter().collect();
        stacks.sort_unstable_by_key(|&(_, number)| number);
        Ok(Collected {
            files: self.places.files,
            places: self.places.all,
            stacks: stacks.into_iter().map(|(stack, _)| stack).collect(),
            // Since perf 6.1 a full buffer is reported both ways, so these two overlap.
            lost: self.collected.lost.max(self.dropped),
            ..self.collected
        })
    }

    pub fn add(&mut self, event: usize, record: &RawEventRecord) -> io::Result<()> {
        if self.watcher.is_some() {
            self.add_hits_until(record.timestamp().unwrap_or(0))?;
        }
        let bytes = record.data.as_slice();
        let word = |index| Words(&bytes).nth(index).ok_or(io::ErrorKind::UnexpectedEof);
        let Event { layout, period, .. } = &self.header.events[event];
        let columns = &mut self.collected.events[event];
        match record.record_type {
            RecordType::SAMPLE => {
                let sample = Sample::parse(&bytes, layout).ok_or(io::ErrorKind::UnexpectedEof)?;
                if sample.counts.is_empty() {
                    let weight = sample.period.or(*period).unwrap_or(1);
                    self.add_sample(event, layout, &sample, weight)?;
                    let name = self.header.events[event].name.as_deref();
                    let is_timer = name.is_some_and(|name| name.starts_with("cpu-clock"));
                    // A sample of the launcher would make its files count as the workload's.
                    if self.watcher.is_some()
                        && is_timer
                        && self.thread(sample.pid, sample.tid).is_some()
                    {
                        self.places.enter(sample.pid, sample.time);
                        self.show_watcher(&sample, weight)?;
                    }
                } else {
                    self.add_counts(layout, &sample)?;
                }
            }
            CALLCHAIN_DEFERRED => {
                let chain = bytes
                    .get(8..)
                    .and_then(|rest| Chain::parse(&mut Words(rest)));
                let chain = chain.ok_or(io::ErrorKind::UnexpectedEof)?;
                self.complete_deferred(record, word(0)?, &chain)?;
            }
            RecordType::LOST => self.collected.lost = self.collected.lost.saturating_add(word(1)?),
            RecordType::LOST_SAMPLES => self.dropped = self.dropped.saturating_add(word(0)?),
            RecordType::THROTTLE => {
                // The thread alone does not tell counters apart: each CPU's idle task is thread 0.
                let (whose, threads) = (record.common_data()?, &self.collected.threads);
                let is_its = |row: usize| {
                    Some(threads[columns.threads[row] as usize].tid) == whose.tid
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
            | RecordType::MMAP2 => {
                self.follow_processes(record)?;
            }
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
                (task.name, task.number) = (comm.name.as_slice().into_owned(), None);
                if comm.is_execve {
                    self.places.forget(comm.pid);
                    let (pid, time) = (comm.pid, record.timestamp().unwrap_or(0));
                    self.tell_watcher(News::Exec { pid, time });
                }
            }
            EventRecord::Fork(fork) => {
                let name = self.tasks.get(&fork.ptid).map(|parent| parent.name.clone());
                let (name, born) = (name.unwrap_or_default(), Some(fork.timestamp));
                self.tasks.insert(
                    fork.tid,
                    Task {
                        name,
                        number: None,
                        born,
                    },
                );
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
                let born = self
                    .tasks
                    .get_mut(&exit.tid)
                    .and_then(|task| task.born.take());
                let is_short = born.is_some_and(|born| exit.timestamp.abs_diff(born) < SHORT_LIFE);
                self.collected.short_threads += u64::from(is_short);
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
                let file = File {
                    path: map.path.as_slice().into_owned(),
                    ..File::default()
                };
                self.map(map.pid, [map.address, map.length, map.page_offset], file);
            }
            EventRecord::Mmap2(map)
                if map.protection & libc::PROT_EXEC as u32 != 0 || map.pid < 0 =>
            {
                let (build_id, inode) = match map.file_id {
                    Mmap2FileId::BuildId(id) => (id, 0),
                    Mmap2FileId::InodeAndVersion(found) => (Vec::new(), found.inode),
                };
                let path = map.path.as_slice().into_owned();
                let file = File {
                    path,
                    build_id,
                    inode,
                    found_in: is_from_proc.then_some(map.pid),
                };
                self.map(map.pid, [map.address, map.length, map.page_offset], file);
            }
            _ => {}
        }
        Ok(())
    }

    fn map(&mut self, pid: i32, [start, size, offset]: [u64; 3], mut file: File) {
        const KERNEL: &[u8] = b"[kernel.kallsyms]";
        if file.path.starts_with(KERNEL) {
            self.collected.kernel_anchor = Some((file.path.split_off(KERNEL.len()), offset));
        }
        (self.places).map(pid, RuntimeAddress(start), size, FileOffset(offset), file);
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
        for Deferred { row, stack, .. } in
            (waiting.into_iter().flatten()).filter(|sample| sample.cookie == cookie)
        {
            self.scratch = stack;
            for address in chain.addresses() {
                self.scratch.chain.push(self.places.at(address)?);
            }
            if !self.scratch.chain.is_empty() {
                self.collected.events[self.scratch.event].stacks[row] = self.number_of_stack();
            }
        }
        Ok(())
    }

    fn number_of_stack(&mut self) -> u32 {
        let next = self.stacks.len() as u32;
        match self.stacks.get(&self.scratch) {
            Some(&known) => known,
            None => *self.stacks.entry(self.scratch.clone()).or_insert(next),
        }
    }

    fn add_sample(
        &mut self,
        event: usize,
        layout: &Layout,
        sample: &Sample,
        weight: u64,
    ) -> io::Result<()> {
        let Some(thread) = self.thread(sample.pid, sample.tid) else {
            return Ok(());
        };
        self.places.enter(sample.pid, sample.time);
        self.find_stack(event, layout, sample)?;
        self.places.read_block(self.scratch.chain[0]);
        let stack = self.number_of_stack();
        let columns = &mut self.collected.events[event];
        if let Some(cookie) = sample.chain.cookie() {
            let (row, mut stack) = (columns.stacks.len(), self.scratch.clone());
            stack.chain.truncate(sample.chain.addresses().count());
            let waiting = self.deferred.entry(sample.tid).or_default();
            waiting.push(Deferred { cookie, row, stack });
        }
        columns.push(stack, thread, sample.cpu, sample.time, weight);
        Ok(())
    }

    fn thread(&mut self, pid: i32, tid: i32) -> Option<u32> {
        let (task, threads) = (
            self.tasks.entry(tid).or_default(),
            &mut self.collected.threads,
        );
        task.born = None;
        (task.name != self.ignored_name).then(|| {
            *task.number.get_or_insert_with(|| {
                threads.push(Thread {
                    pid,
                    tid,
                    name: task.name.clone(),
                });
                threads.len() as u32 - 1
            })
        })
    }

    fn find_stack(&mut self, event: usize, layout: &Layout, sample: &Sample) -> io::Result<()> {
        let (stack, places) = (&mut self.scratch, &mut self.places);
        (stack.event, stack.ending) = (event, None);
        stack.chain.clear();
        stack.branches.clear();
        let registers = sample
            .registers
            .filter(|found| found[IP] != 0 && layout.copies_stack());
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
            let ending = self
                .unwinder
                .unwind(places, registers, sample.stack, &mut stack.chain)?;
            self.collected.too_deep += u64::from(ending.cut_short && sample.stack_is_full);
            stack.ending = Some(ending);
        }
        for [source, target] in sample.branches() {
            if layout.branches_are_calls() {
                stack.chain.push(places.at(source)?);
            } else if self.keeps_branches[event] {
                let branch = [places.at(source)?, places.at(target)?];
                if !stack.branches.contains(&branch) {
                    stack.branches.push(branch);
                }
            }
        }
        Ok(())
    }
}
