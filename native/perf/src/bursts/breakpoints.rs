//! Four execute breakpoints in some threads and all that they start. See perf_event_open(2).

use std::hint::black_box;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use linux_perf_event_reader::SampleFormat as Has;
use memmap2::{MmapOptions, MmapRaw};

use crate::address::RuntimeAddress;
use crate::live_code::{PAGE, now};
use crate::sample::Layout;

pub(super) const SLOTS: usize = 4;
/// Only this slot copies the stack. A frequent burst would otherwise overflow the buffers.
pub(super) const WITH_STACK: usize = 0;
/// A buffer wakes its reader after so many hits.
const WAKING_HITS: u64 = 8;
const USUAL_HIT_COST: u64 = 10_000;
const STACK_PAGES: u64 = 64;
const PLAIN_PAGES: u64 = 16;
/// A hit takes 40 bytes, and a full buffer keeps a little free.
pub(super) const HITS_IN_A_BUFFER: usize = (PLAIN_PAGES * PAGE / 41) as usize;
const GENERAL_REGISTERS: u64 = 0xff_01ff;
const SET_OUTPUT: libc::Ioctl = 0x2405;
const MODIFY_ATTRIBUTES: libc::Ioctl = 0x4008_240b;
const RECORD_SAMPLE: u32 = 9;
/// In a buffer's first page.
const HEAD_AT: usize = 1024;

pub(crate) fn layout(with_stack: bool) -> Layout {
    let stack = if with_stack {
        Has::REGS_USER | Has::STACK_USER
    } else {
        Has::empty()
    };
    Layout {
        fields: Has::IP | Has::TID | Has::TIME | Has::CPU | stack,
        read_format: 0,
        branch_format: 0,
        registers: if with_stack { GENERAL_REGISTERS } else { 0 },
    }
}

struct Buffer {
    owner: libc::pollfd,
    map: MmapRaw,
    with_stack: bool,
}

pub(super) struct Breakpoints {
    events: [Vec<OwnedFd>; SLOTS],
    addresses: [Option<RuntimeAddress>; SLOTS],
    buffers: Vec<Buffer>,
    stack_bytes: u32,
}

impl Breakpoints {
    pub fn open(threads: &[i32], cpus: &[i32], stack_bytes: u32) -> io::Result<Self> {
        let (events, addresses, buffers) = Default::default();
        let mut all = Breakpoints {
            events,
            addresses,
            buffers,
            stack_bytes,
        };
        for &cpu in cpus {
            let mut owners = [None, None];
            for (&thread, slot) in threads.iter().flat_map(|t| (0..SLOTS).map(move |s| (t, s))) {
                let attributes = all.attributes(slot, None);
                // SAFETY: the attributes are as long as they say.
                let result = unsafe {
                    libc::syscall(libc::SYS_perf_event_open, &attributes, thread, cpu, -1, 8)
                };
                let event = match checked(result as i32) {
                    Err(gone)
                        if matches!(gone.raw_os_error(), Some(libc::ESRCH | libc::ENODEV)) =>
                    {
                        continue;
                    }
                    // SAFETY: the descriptor is new.
                    result => unsafe { OwnedFd::from_raw_fd(result?) },
                };
                let (fd, with_stack) = (event.as_raw_fd(), slot == WITH_STACK);
                if let Some(owner) = owners[usize::from(with_stack)] {
                    // SAFETY: it takes a descriptor, and touches no memory of ours.
                    checked(unsafe { libc::ioctl(fd, SET_OUTPUT, libc::c_long::from(owner)) })?;
                } else {
                    let pages = if with_stack { STACK_PAGES } else { PLAIN_PAGES };
                    let map = MmapOptions::new()
                        .len(((pages + 1) * PAGE) as usize)
                        .map_raw(fd)?;
                    let owner = libc::pollfd {
                        fd,
                        events: libc::POLLIN,
                        revents: 0,
                    };
                    all.buffers.push(Buffer {
                        owner,
                        map,
                        with_stack,
                    });
                    owners[usize::from(with_stack)] = Some(fd);
                }
                all.events[slot].push(event);
            }
        }
        Ok(all)
    }

    /// None turns it off. A thread that has ended may refuse, which does no harm.
    pub fn set(&mut self, slot: usize, address: Option<RuntimeAddress>) -> bool {
        if std::mem::replace(&mut self.addresses[slot], address) == address {
            return true;
        }
        let attributes = self.attributes(slot, address);
        // SAFETY: the attributes are as long as they say.
        let modify = |event: &&OwnedFd| unsafe {
            libc::ioctl(event.as_raw_fd(), MODIFY_ATTRIBUTES, &attributes) == 0
        };
        self.events[slot].iter().filter(modify).count() > 0
    }

    /// Returns early once there are a few hits, in any slot or only in that with stacks.
    pub fn wait(&mut self, longest: Duration, for_any: bool) {
        let mut buffers: Vec<_> = (self.buffers.iter_mut())
            .filter(|b| for_any || b.with_stack)
            .collect();
        let mut owners: Vec<_> = buffers.iter().map(|buffer| buffer.owner).collect();
        let milliseconds = longest.as_micros().div_ceil(1000) as i32;
        // SAFETY: the length is that of the vector.
        unsafe { libc::poll(owners.as_mut_ptr(), owners.len() as _, milliseconds) };
        for (buffer, owner) in buffers.iter_mut().zip(owners) {
            if owner.revents & libc::POLLHUP != 0 {
                buffer.owner.fd = -1;
            }
        }
    }

    /// Gives `take` each new sample, and whether it has a stack.
    pub fn drain(&mut self, mut take: impl FnMut(Vec<u8>, bool)) {
        for Buffer {
            map, with_stack, ..
        } in &self.buffers
        {
            let size = map.len() as u64 - PAGE;
            // SAFETY: the kernel keeps the head and the tail there, and writes only past the head.
            let ([head, tail], data) = unsafe {
                let ends = &*map.as_ptr().add(HEAD_AT).cast::<[AtomicU64; 2]>();
                (ends, map.as_ptr().add(PAGE as usize))
            };
            // SAFETY: records are whole words, and the remainder keeps within the buffer.
            let word = |at: u64| unsafe { data.add((at % size) as usize).cast::<[u8; 8]>().read() };
            let (mut at, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
            while at < end {
                let header = u64::from_le_bytes(word(at));
                let next = at + (header >> 48).max(8);
                if header as u32 == RECORD_SAMPLE {
                    take(
                        (at + 8..next).step_by(8).flat_map(word).collect(),
                        *with_stack,
                    );
                }
                at = next;
            }
            tail.store(end, Ordering::Release);
        }
    }

    /// A perf_event_attr, word by word.
    fn attributes(&self, slot: usize, address: Option<RuntimeAddress>) -> [u64; 12] {
        const BREAKPOINT: u64 = 5;
        const EXECUTE: u64 = 4;
        // inherit, exclude_kernel, exclude_hv and use_clockid.
        const FLAGS: u64 = 1 << 1 | 1 << 5 | 1 << 6 | 1 << 25;
        let layout = layout(slot == WITH_STACK);
        let stack_bytes = if slot == WITH_STACK {
            self.stack_bytes
        } else {
            0
        };
        let (config, period, read_format, length, branches) = (0, 1, 0, 8, 0);
        [
            BREAKPOINT | 96 << 32,
            config,
            period,
            layout.fields.bits(),
            read_format,
            FLAGS | u64::from(address.is_none()),
            WAKING_HITS | EXECUTE << 32,
            address.map_or(PAGE, |address| address.0),
            length,
            branches,
            layout.registers,
            u64::from(stack_bytes) | (libc::CLOCK_MONOTONIC as u64) << 32,
        ]
    }
}

/// The nanoseconds that a hit takes from a thread. A hypervisor makes that several times as much.
pub(super) fn measure_hit_cost() -> io::Result<u64> {
    const BATCHES: usize = 9;
    const HITS: u64 = 16;
    #[inline(never)]
    extern "C" fn target() -> u64 {
        black_box(HITS)
    }
    // SAFETY: neither call takes an argument.
    let (thread, cpu) = unsafe { (libc::syscall(libc::SYS_gettid), libc::sched_getcpu()) };
    let mut own = Breakpoints::open(&[thread as i32], &[cpu], 0)?;
    if !own.set(SLOTS - 1, Some(RuntimeAddress(target as *const () as u64))) {
        return Err(io::Error::other("they cannot be moved"));
    }
    let mut costs = Vec::new();
    for _ in 0..BATCHES {
        let start = now();
        for _ in 0..HITS {
            black_box(target as extern "C" fn() -> u64)();
        }
        let (elapsed, mut hits) = (now() - start, 0);
        own.drain(|_, _| hits += 1);
        // There are fewer if this thread has moved to another CPU.
        costs.extend((hits == HITS).then_some(elapsed / HITS));
    }
    costs.sort_unstable();
    Ok(costs
        .get(costs.len() / 2)
        .copied()
        .unwrap_or(USUAL_HIT_COST))
}

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
