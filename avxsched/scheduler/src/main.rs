//! Loads the scheduler and holds it. The kernel unloads it when this process ends, however it ends.

mod cgroups;
mod status;
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/skeleton.rs"));
}

use std::convert::Infallible;
use std::ffi::CStr;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{ErrorKind, MapHandle, PrintLevel, RingBufferBuilder};

use skeleton::{OpenSchedulerMaps, SchedulerSkelBuilder, types};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// How soon a new CPU limit is noticed, on a kernel that does not report it.
const LIMIT_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// As in bpf/cpus.h.
const TIMERS_PER_CPU: u32 = 3;
const REFUSED: &str = "the kernel refused the scheduler, which needs Linux 6.12 or later with BTF, \
    CAP_BPF and CAP_PERFMON, no isolcpus= and no other sched_ext scheduler (`dmesg` may say more)";
const REPLACED: &str = "the default scheduler has taken over";

fn main() -> ExitCode {
    let Err(error) = run();
    eprintln!("avxsched: {error:#}");
    ExitCode::from(2)
}

/// Returns only if the scheduler cannot start, or has to stop.
fn run() -> Result<Infallible> {
    libbpf_rs::set_print(Some((PrintLevel::Warn, |_, message| eprint!("{message}"))));
    let mut object = MaybeUninit::uninit();
    let mut open = SchedulerSkelBuilder::default().open(&mut object)?;
    let cpus = libbpf_rs::num_possible_cpus()?.next_power_of_two() as u32;
    let (settings, ignores_limits) = configure(&mut open.maps, cpus).context(format!(
        "this is the loader of avxkit {VERSION}, which only `avxsched start` of that version can \
         run. After an upgrade, delete avxsched-loader, and `avxsched start` says how to build the \
         new one."
    ))?;
    let states_size = cpus * size_of::<types::cpu>() as u32;
    open.maps.bss_states.set_value_size(states_size)?;
    open.maps.licenses.set_max_entries(cpus)?;
    open.maps.timers.set_max_entries(cpus * TIMERS_PER_CPU)?;

    let ops = open.struct_ops.avxsched_mut();
    cgroups::drop_unknown_callbacks(ops).context(REFUSED)?;
    let limits_lapse = ops.cgroup_set_bandwidth.is_null();
    if limits_lapse {
        cgroups::check_limits(ignores_limits)?;
    }

    let mut scheduler = open.load().context(REFUSED)?;
    let maps = &mut scheduler.maps;
    let _attached = maps.avxsched.attach_struct_ops().context(REFUSED)?;
    status::serve(MapHandle::try_from(&maps.counters)?, settings)?;
    let mut messages = RingBufferBuilder::new();
    messages.add(&maps.messages, print_message)?;
    let messages = messages.build()?;
    eprintln!("The scheduler is running. End this process to go back to the default one.");
    while !maps.bss_data.as_ref().is_some_and(|bss| bss.has_stopped) {
        match messages.poll(LIMIT_CHECK_INTERVAL) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
            _ if limits_lapse && !ignores_limits => {
                cgroups::check_limits(false).context(REPLACED)?
            }
            _ => {}
        }
    }
    messages.consume()?;
    bail!("{REPLACED}; `avxsched start` loads this one again.")
}

/// Sets the BPF program's variables from the command line that ../loader.py writes. Returns the
/// settings as JSON, which are only for `avxsched status`, and whether CPU limits may lapse.
fn configure(maps: &mut OpenSchedulerMaps, cpu_count: u32) -> Option<(String, bool)> {
    let mut arguments = std::env::args().skip(1);
    arguments.next().filter(|version| version == VERSION)?;
    let settings = arguments.next()?;
    let numbers: Vec<u32> = arguments.map(|n| n.parse().ok()).collect::<Option<_>>()?;
    let (&[ignores_limits, loss, placement, delay], cpus) = numbers.split_first_chunk()?;
    maps.rodata_data.as_mut()?.config = types::config {
        license_loss: loss,
        placement,
        move_delay_ns: delay,
        cpu_mask: cpu_count - 1,
    };
    let topology = &mut maps.bss_data.as_mut()?.topology;
    for (index, &[id, cache_start, cache_size, core, is_avx]) in (0..).zip(cpus.as_chunks().0) {
        *topology.cpu_order.get_mut(index as usize)? = id;
        *topology.cpus.get_mut(id as usize)? = types::cpu_config {
            index,
            cache_start,
            cache_size,
            core,
            is_avx,
        };
        topology.cpu_count += 1;
    }
    Some((settings, ignores_limits != 0))
}

fn print_message(bytes: &[u8]) -> i32 {
    let message = CStr::from_bytes_until_nul(bytes).unwrap_or_default();
    // A log that has gone away is no reason to stop scheduling.
    let _ = writeln!(io::stderr(), "{}", message.to_string_lossy().trim_end());
    0
}
