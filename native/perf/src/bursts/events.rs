//! The kernel's events that trials are made of. See perf_event_open(2).

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use linux_perf_event_reader::SampleFormat as Has;
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};

use crate::sample::Layout;

pub(crate) const HIT_LAYOUT: Layout = Layout {
    fields: (Has::IP.union(Has::TID).union(Has::TIME).union(Has::CPU))
        .union(Has::READ.union(Has::REGS_USER).union(Has::STACK_USER)),
    read_format: sys::PERF_FORMAT_TOTAL_TIME_RUNNING as u64,
    branch_format: 0,
    // The general registers and the instruction pointer.
    registers: 0xff_01ff,
};

/// Opens a disabled task clock for user mode, or whatever `change` makes of that.
fn open(
    thread: i32,
    leader: Option<&File>,
    change: impl Fn(&mut perf_event_attr),
) -> io::Result<File> {
    const ANY_CPU: i32 = -1;
    let mut attributes = perf_event_attr::default();
    attributes.size = size_of_val(&attributes) as u32;
    attributes.type_ = sys::PERF_TYPE_SOFTWARE;
    attributes.config = sys::PERF_COUNT_SW_TASK_CLOCK.into();
    attributes.clockid = libc::CLOCK_MONOTONIC;
    attributes.set_use_clockid(1);
    attributes.set_disabled(1);
    attributes.set_exclude_kernel(1);
    change(&mut attributes);
    let leader = leader.map_or(-1, File::as_raw_fd);
    let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: the attributes are as long as they say, and the descriptor is new.
    unsafe {
        let fd =
            perf_event_open_sys::perf_event_open(&mut attributes, thread, ANY_CPU, leader, flags);
        Ok(File::from_raw_fd(checked(fd)?))
    }
}

/// Sends `signal` to the calling thread each time that `thread` has used `period` ns of CPU time.
pub(super) fn alarm(thread: i32, period: u64, signal: i32) -> io::Result<File> {
    // The libc crate lacks these.
    const F_SETSIG: i32 = 10;
    const F_SETOWN_EX: i32 = 15;
    const F_OWNER_TID: i32 = 0;
    let task_clock = |excludes_kernel: bool| {
        open(thread, None, |attributes| {
            attributes.sample_period = period;
            attributes.set_exclude_kernel(excludes_kernel.into());
        })
    };
    // As with perf's timer, time in the kernel counts only for a user who may sample it.
    let event = task_clock(false).or_else(|_| task_clock(true))?;
    let fd = event.as_raw_fd();
    // SAFETY: the only pointer is to two integers, as in a struct f_owner_ex.
    unsafe {
        let owner = [F_OWNER_TID, own_thread()];
        checked(libc::fcntl(fd, F_SETOWN_EX, &owner))?;
        checked(libc::fcntl(fd, F_SETSIG, signal))?;
        checked(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC))?;
    }
    enable(&event)?;
    Ok(event)
}

pub(super) fn set_period(alarm: &File, period: u64) -> io::Result<()> {
    control(alarm, sys::PERIOD, &raw const period as usize)
}

/// Counts a thread's CPU time once it is enabled, and writes a record at each context switch.
pub(super) fn stopwatch(thread: i32) -> io::Result<File> {
    open(thread, None, |attributes| {
        attributes.sample_type = Has::TIME.bits();
        attributes.set_context_switch(1);
        attributes.set_sample_id_all(1);
    })
}

/// It is set when the stopwatch is enabled, and writes its one hit to the stopwatch's buffer.
pub(super) fn one_shot_breakpoint(
    thread: i32,
    address: u64,
    stack_bytes: u32,
    stopwatch: &File,
) -> io::Result<File> {
    let event = open(thread, Some(stopwatch), |attributes| {
        (attributes.type_, attributes.config) = (sys::PERF_TYPE_BREAKPOINT, 0);
        // The disabled stopwatch holds it back. Enabling it later would interrupt the thread.
        attributes.set_disabled(0);
        attributes.bp_type = sys::HW_BREAKPOINT_X;
        attributes.bp_addr = address;
        attributes.bp_len = size_of::<usize>() as u64;
        attributes.sample_period = 1;
        attributes.sample_type = HIT_LAYOUT.fields.bits();
        attributes.read_format = HIT_LAYOUT.read_format;
        attributes.sample_regs_user = HIT_LAYOUT.registers;
        attributes.sample_stack_user = stack_bytes;
    })?;
    control(&event, sys::SET_OUTPUT, stopwatch.as_raw_fd() as usize)?;
    control(&event, sys::REFRESH, 1)?;
    Ok(event)
}

pub(super) fn enable(event: &File) -> io::Result<()> {
    control(event, sys::ENABLE, 0)
}

fn control(event: &File, request: u32, argument: usize) -> io::Result<()> {
    // SAFETY: each request above takes a number, or reads one through a pointer that is valid.
    checked(unsafe { libc::ioctl(event.as_raw_fd(), request as _, argument) }).map(drop)
}

pub(super) fn own_thread() -> i32 {
    // SAFETY: it takes no argument.
    unsafe { libc::syscall(libc::SYS_gettid) as i32 }
}

pub(super) fn checked(result: i32) -> io::Result<i32> {
    match result {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}
