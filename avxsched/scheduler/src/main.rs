//! Loads the scheduler and holds it. The kernel unloads it when this process ends, however it ends.

mod config;
mod status;
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/skeleton.rs"));
}

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::process::ExitCode;
use std::time::Duration;

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Error, ErrorKind, MapHandle, MapMut, RingBufferBuilder};

use skeleton::{OpenSchedulerSkel, SchedulerSkel, SchedulerSkelBuilder};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn main() -> ExitCode {
    let (Ok(message) | Err(message)) = run();
    eprintln!("avxsched: {message}");
    ExitCode::from(2)
}

/// Returns only if the scheduler cannot start, or the kernel stops it.
fn run() -> Result<String, String> {
    let mut object = MaybeUninit::uninit();
    let builder = SchedulerSkelBuilder::default();
    let mut open = builder.open(&mut object).map_err(refusal)?;
    let constants = open.maps.rodata_data.as_mut().expect("it is not loaded");
    // `settings` is JSON, which the loader only hands on to `avxsched status`.
    let arguments: Vec<_> = std::env::args().collect();
    let settings = match &arguments[..] {
        [_, version, settings, policy @ ..] if version == VERSION => {
            config::configure(constants, policy).map(|()| settings.clone())
        }
        _ => None,
    }
    .ok_or(format!(
        "this is the loader of avxkit {VERSION}, which only `avxsched start` of that version can \
         run. After an upgrade, delete avxsched-loader, and `avxsched start` says how to build the \
         new one."
    ))?;
    let mut scheduler = load(open).map_err(refusal)?;
    let maps = &mut scheduler.maps;
    let _attached = maps.avxsched.attach_struct_ops().map_err(refusal)?;
    let counters = MapHandle::try_from(&maps.counters).map_err(refusal)?;
    status::serve(counters, settings).map_err(|error| {
        let socket = status::SOCKET;
        format!("cannot listen on {socket}: {error}; make /run writable")
    })?;
    eprintln!("The scheduler is running. End this process to go back to the default one.");
    let reason = wait_for_exit(&maps.exit_reason).map_err(refusal)?;
    Ok(format!(
        "the kernel stopped the scheduler: {}\nThe default one has taken over; `avxsched start` loads this one again.",
        reason.trim_end()
    ))
}

fn load(mut open: OpenSchedulerSkel) -> Result<SchedulerSkel, Error> {
    let cpus = libbpf_rs::num_possible_cpus()? as u32;
    open.maps.cpu_states.set_max_entries(cpus)?;
    open.maps.licenses.set_max_entries(cpus)?;
    open.maps.slice_timers.set_max_entries(cpus)?;
    open.maps.move_timers.set_max_entries(cpus)?;
    open.load()
}

fn wait_for_exit(exit_reason: &MapMut) -> Result<String, Error> {
    let reason = RefCell::new(None);
    let mut builder = RingBufferBuilder::new();
    builder.add(exit_reason, |text| {
        reason.replace(Some(String::from_utf8_lossy(text).into_owned()));
        0
    })?;
    let records = builder.build()?;
    loop {
        match (records.poll(Duration::MAX), reason.take()) {
            (_, Some(reason)) => return Ok(reason),
            (Err(error), _) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
}

fn refusal(error: Error) -> String {
    format!(
        "the kernel refused the scheduler: {error:#}\nIt needs Linux 6.16 or later with BTF, CAP_BPF and CAP_PERFMON, \
         and no other sched_ext scheduler; `dmesg` may say more."
    )
}
