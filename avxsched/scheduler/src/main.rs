//! Loads the scheduler and holds it. The kernel unloads it when this process ends, however it ends.

mod cgroups;
mod config;
mod events;
mod status;
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/skeleton.rs"));
}

use std::mem::MaybeUninit;
use std::process::ExitCode;
use std::time::Duration;

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Error, MapHandle, PrintLevel};

use config::VERSION;
use skeleton::{OpenSchedulerSkel, SchedulerSkel, SchedulerSkelBuilder};

/// How soon a new CPU limit is noticed, on a kernel that does not report it.
const LIMIT_CHECK_INTERVAL: Duration = Duration::from_secs(5);

fn main() -> ExitCode {
    let (Ok(message) | Err(message)) = run();
    eprintln!("avxsched: {message}");
    ExitCode::from(2)
}

/// Returns only if the scheduler cannot start, or has to stop.
fn run() -> Result<String, String> {
    libbpf_rs::set_print(Some((PrintLevel::Warn, |_, message| eprint!("{message}"))));
    let mut object = MaybeUninit::uninit();
    let builder = SchedulerSkelBuilder::default();
    let mut open = builder.open(&mut object).map_err(refusal)?;
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let options = config::configure(&mut open.maps, &arguments).ok_or(format!(
        "this is the loader of avxkit {VERSION}, which only `avxsched start` of that version can \
         run. After an upgrade, delete avxsched-loader, and `avxsched start` says how to build the \
         new one."
    ))?;

    let ops = open.struct_ops.avxsched_mut();
    cgroups::drop_unknown_callbacks(ops).map_err(refusal)?;
    let limits_lapse = ops.cgroup_set_bandwidth.is_null();
    let objection = || {
        let limits = (limits_lapse && !options.ignore_cpu_max).then(cgroups::lapsing_limits)??;
        Some(format!(
            "{limits}\nBoot Linux 6.17 or later, or let them lapse with --ignore-cpu-max."
        ))
    };
    if let Some(objection) = objection() {
        return Err(objection);
    }
    if limits_lapse && let Some(limits) = cgroups::lapsing_limits() {
        eprintln!("warning: {limits}");
    }

    let mut scheduler = load(open).map_err(refusal)?;
    let maps = &mut scheduler.maps;
    let _attached = maps.avxsched.attach_struct_ops().map_err(refusal)?;
    let counters = MapHandle::try_from(&maps.counters).map_err(refusal)?;
    status::serve(counters, options.settings.clone()).map_err(|error| {
        let socket = status::SOCKET;
        format!("cannot listen on {socket}: {error}; make /run writable")
    })?;
    eprintln!("The scheduler is running. End this process to go back to the default one.");
    let reason = events::watch(
        &maps.events,
        options.has_avx_cpus,
        LIMIT_CHECK_INTERVAL,
        objection,
    )
    .map_err(refusal)?;
    Ok(format!(
        "{reason}\nThe default scheduler has taken over; `avxsched start` loads this one again."
    ))
}

fn load(mut open: OpenSchedulerSkel) -> Result<SchedulerSkel, Error> {
    let cpus = libbpf_rs::num_possible_cpus()? as u32;
    open.maps.cpu_states.set_max_entries(cpus)?;
    open.maps.licenses.set_max_entries(cpus)?;
    open.maps.slice_timers.set_max_entries(cpus)?;
    open.maps.throttle_timers.set_max_entries(cpus)?;
    open.maps.move_timers.set_max_entries(cpus)?;
    open.load()
}

fn refusal(error: Error) -> String {
    format!(
        "the kernel refused the scheduler: {error:#}\nIt needs Linux 6.12 or later with BTF, CAP_BPF and CAP_PERFMON, \
         no isolcpus= and no other sched_ext scheduler; `dmesg` may say more."
    )
}
