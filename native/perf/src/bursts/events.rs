//! Opens and controls the kernel's events. See perf_event_open(2).

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_event_open_sys::perf_event_open;

const ANY_CPU: i32 = -1;

/// For a disabled event that counts a thread's CPU time, and takes no samples in the kernel.
pub fn task_clock() -> perf_event_attr {
    let mut event = perf_event_attr::default();
    event.size = size_of_val(&event) as u32;
    event.type_ = sys::PERF_TYPE_SOFTWARE;
    event.config = sys::PERF_COUNT_SW_TASK_CLOCK.into();
    event.clockid = libc::CLOCK_MONOTONIC;
    event.set_use_clockid(1);
    event.set_disabled(1);
    event.set_exclude_kernel(1);
    event
}

pub fn open(mut event: perf_event_attr, thread: i32, leader: Option<&File>) -> nix::Result<File> {
    let leader = leader.map_or(-1, File::as_raw_fd);
    let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: the attributes are as long as they say, and the descriptor is new.
    let fd = unsafe { perf_event_open(&mut event, thread, ANY_CPU, leader, flags) };
    Ok(unsafe { File::from_raw_fd(Errno::result(fd)?) })
}

pub fn control(event: &File, request: u32, argument: usize) -> nix::Result<()> {
    // SAFETY: each request in use takes a number, or reads one through a pointer that is valid.
    Errno::result(unsafe { libc::ioctl(event.as_raw_fd(), request as _, argument) }).map(drop)
}
