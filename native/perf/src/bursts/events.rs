//! The kernel's events that trials are made of. See perf_event_open(2).

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use linux_perf_event_reader::SampleFormat as Has;

use crate::sample::Layout;

const SOFTWARE: u32 = 1;
const TASK_CLOCK: u64 = 1;
const BREAKPOINT: u32 = 5;
const ON_EXECUTION: u32 = 4;
const TOTAL_TIME_RUNNING: u64 = 2;
const GENERAL_REGISTERS: u64 = 0xff_01ff;

const DISABLED: u64 = 1;
const EXCLUDE_KERNEL_AND_HYPERVISOR: u64 = 3 << 5;
const SAMPLE_ID_ALL: u64 = 1 << 18;
const USE_CLOCKID: u64 = 1 << 25;
const CONTEXT_SWITCH: u64 = 1 << 26;
const IN_A_TRIAL: u64 = DISABLED | EXCLUDE_KERNEL_AND_HYPERVISOR | USE_CLOCKID;

const ENABLE: libc::Ioctl = 0x2400;
const REFRESH: libc::Ioctl = 0x2402;
const PERIOD: libc::Ioctl = 0x4008_2404;
const SET_OUTPUT: libc::Ioctl = 0x2405;
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;

pub(crate) const HIT_LAYOUT: Layout = Layout {
    fields: (Has::IP.union(Has::TID).union(Has::TIME).union(Has::CPU))
        .union(Has::READ.union(Has::REGS_USER).union(Has::STACK_USER)),
    read_format: TOTAL_TIME_RUNNING,
    branch_format: 0,
    registers: GENERAL_REGISTERS,
};

/// A perf_event_attr.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    period: u64,
    fields: u64,
    read_format: u64,
    flags: u64,
    wakeup: u32,
    breakpoint_kind: u32,
    address: u64,
    length: u64,
    branch_format: u64,
    registers: u64,
    stack_bytes: u32,
    clock: i32,
}

fn open(attributes: Attributes, thread: i32, leader: Option<&File>) -> io::Result<File> {
    const ANY_CPU: i32 = -1;
    const CLOSE_ON_EXEC: u64 = 8;
    let attributes = Attributes {
        size: size_of::<Attributes>() as u32,
        clock: libc::CLOCK_MONOTONIC,
        ..attributes
    };
    let (call, leader) = (
        libc::SYS_perf_event_open,
        leader.map_or(-1, File::as_raw_fd),
    );
    // SAFETY: the attributes are as long as they say, and the descriptor is new.
    unsafe {
        let result = libc::syscall(call, &attributes, thread, ANY_CPU, leader, CLOSE_ON_EXEC);
        Ok(File::from_raw_fd(checked(result as i32)?))
    }
}

/// Sends `signal` to the calling thread each time that `thread` has used `period` ns of CPU time.
pub(super) fn alarm(thread: i32, period: u64, signal: i32) -> io::Result<File> {
    let attributes = |flags| Attributes {
        kind: SOFTWARE,
        config: TASK_CLOCK,
        period,
        flags: DISABLED | flags,
        ..Attributes::default()
    };
    // As with perf's timer, time in the kernel counts only for a user who may sample it.
    let event = open(attributes(0), thread, None)
        .or_else(|_| open(attributes(EXCLUDE_KERNEL_AND_HYPERVISOR), thread, None))?;
    let fd = event.as_raw_fd();
    // SAFETY: the only pointer is to two integers, as in a struct f_owner_ex.
    unsafe {
        let owner = [F_OWNER_TID, libc::syscall(libc::SYS_gettid) as i32];
        checked(libc::fcntl(fd, F_SETOWN_EX, &owner))?;
        checked(libc::fcntl(fd, F_SETSIG, signal))?;
        checked(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC))?;
    }
    enable(&event)?;
    Ok(event)
}

pub(super) fn set_period(alarm: &File, period: u64) -> io::Result<()> {
    control(alarm, PERIOD, &raw const period as usize)
}

/// Counts a thread's CPU time once it is enabled, and writes a record at each context switch.
pub(super) fn stopwatch(thread: i32) -> io::Result<File> {
    let attributes = Attributes {
        kind: SOFTWARE,
        config: TASK_CLOCK,
        fields: Has::TIME.bits(),
        flags: IN_A_TRIAL | CONTEXT_SWITCH | SAMPLE_ID_ALL,
        ..Attributes::default()
    };
    open(attributes, thread, None)
}

/// It is set when the stopwatch is enabled, and writes its one hit to the stopwatch's buffer.
pub(super) fn one_shot_breakpoint(
    thread: i32,
    address: u64,
    stack_bytes: u32,
    stopwatch: &File,
) -> io::Result<File> {
    let attributes = Attributes {
        kind: BREAKPOINT,
        period: 1,
        fields: HIT_LAYOUT.fields.bits(),
        read_format: HIT_LAYOUT.read_format,
        flags: IN_A_TRIAL,
        breakpoint_kind: ON_EXECUTION,
        address,
        length: size_of::<usize>() as u64,
        registers: HIT_LAYOUT.registers,
        stack_bytes,
        ..Attributes::default()
    };
    let event = open(attributes, thread, Some(stopwatch))?;
    control(&event, SET_OUTPUT, stopwatch.as_raw_fd() as usize)?;
    control(&event, REFRESH, 1)?;
    Ok(event)
}

pub(super) fn enable(event: &File) -> io::Result<()> {
    control(event, ENABLE, 0)
}

fn control(event: &File, request: libc::Ioctl, argument: usize) -> io::Result<()> {
    // SAFETY: each request above takes a number, or reads one through a pointer that is valid.
    checked(unsafe { libc::ioctl(event.as_raw_fd(), request, argument) }).map(drop)
}

pub(super) fn checked(result: i32) -> io::Result<i32> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
