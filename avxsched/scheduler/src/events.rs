//! What the scheduler reports while it runs.

use std::cell::RefCell;
use std::ffi::CStr;
use std::io::{self, Write};
use std::time::Duration;

use libbpf_rs::{Error, ErrorKind, MapMut, RingBufferBuilder};

use crate::skeleton::types::{event, event_kind};

/// Prints changes of CPUs until the kernel stops the scheduler or `check` returns a message. That
/// is called after each event, and each `interval` without one. Returns why the scheduler ended.
pub fn watch(
    events: &MapMut,
    has_avx_cpus: bool,
    interval: Duration,
    check: impl Fn() -> Option<String>,
) -> Result<String, Error> {
    let stopped = RefCell::new(None);
    let mut builder = RingBufferBuilder::new();
    builder.add(events, |bytes| {
        assert_eq!(bytes.len(), size_of::<event>());
        // SAFETY: `event` holds only integers, and there are enough bytes.
        let event = unsafe { bytes.as_ptr().cast::<event>().read_unaligned() };
        if event.kind == event_kind::SCHEDULER_STOPPED {
            let reason = CStr::from_bytes_until_nul(&event.reason).unwrap_or_default();
            let reason = reason.to_string_lossy();
            stopped.replace(Some(format!(
                "the kernel stopped the scheduler: {}",
                reason.trim_end()
            )));
        } else {
            // A log that has gone away is no reason to stop scheduling.
            let _ = writeln!(io::stderr(), "{}", describe_hotplug(&event, has_avx_cpus));
        }
        0
    })?;
    let records = builder.build()?;
    loop {
        match (records.poll(interval), stopped.take().or_else(&check)) {
            (_, Some(reason)) => return Ok(reason),
            (Err(error), _) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
}

fn describe_hotplug(event: &event, has_avx_cpus: bool) -> String {
    let change = match event.kind {
        event_kind::CPU_OFFLINE => "went offline.",
        event_kind::CPU_ONLINE => "is online again.",
        _ => {
            "came online, and counts as a scalar CPU. If it shares a core with an AVX CPU, start \
             the scheduler again."
        }
    };
    let warning = if has_avx_cpus && event.any_avx_cpu == 0 {
        " No AVX CPU is online, so marked code is not confined until one is back."
    } else {
        ""
    };
    format!("CPU {} {change}{warning}", event.cpu)
}
