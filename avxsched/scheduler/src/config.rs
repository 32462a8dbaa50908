//! The command line that `avxsched start` writes, and the BPF program's variables that it sets.

use crate::skeleton::OpenSchedulerMaps;
use crate::skeleton::types::{cpu_config, placement, topology};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What the loader itself needs of its command line.
pub struct Options {
    /// JSON, which the loader only hands on to `avxsched status`.
    pub settings: String,
    pub has_avx_cpus: bool,
    pub ignore_cpu_max: bool,
}

/// Takes `[--ignore-cpu-max] VERSION SETTINGS LICENSE_LOSS PLACEMENT MOVE_DELAY_NS CPU...`, and
/// returns `None` for anything else.
pub fn configure(maps: &mut OpenSchedulerMaps, arguments: &[&str]) -> Option<Options> {
    let after_flag = arguments.strip_prefix(&["--ignore-cpu-max"]);
    let [
        VERSION,
        settings,
        license_loss,
        placement_name,
        move_delay_ns,
        cpus @ ..,
    ] = after_flag.unwrap_or(arguments)
    else {
        return None;
    };
    let config = &mut maps.rodata_data.as_mut()?.config;
    config.license_loss = license_loss.parse().ok()?;
    config.move_delay_ns = move_delay_ns.parse().ok()?;
    config.placement = match *placement_name {
        "default" => placement::PLACEMENT_DEFAULT,
        "local" => placement::PLACEMENT_LOCAL,
        "move" => placement::PLACEMENT_MOVE,
        _ => return None,
    };
    let topology = &mut maps.bss_data.as_mut()?.topology;
    describe_cpus(topology, cpus)?;
    Some(Options {
        settings: settings.to_string(),
        has_avx_cpus: topology.cpus.iter().any(|cpu| cpu.is_avx != 0),
        ignore_cpu_max: after_flag.is_some(),
    })
}

/// Each CPU is `ID:CACHE:CORE:IS_AVX`, and those of one cache are next to each other.
fn describe_cpus(topology: &mut topology, cpus: &[&str]) -> Option<()> {
    let cpus: Vec<_> = cpus.iter().map(|cpu| fields(cpu)).collect::<Option<_>>()?;
    let mut index = 0;
    for cache in cpus.chunk_by(|[_, a, ..], [_, b, ..]| a == b) {
        let cache_start = index;
        for &[id, _, core, is_avx] in cache {
            *topology.cpu_order.get_mut(index as usize)? = id;
            *topology.cpus.get_mut(id as usize)? = cpu_config {
                index,
                cache_start,
                cache_size: cache.len() as u32,
                core,
                is_avx,
            };
            index += 1;
        }
    }
    topology.cpu_count = index as i32;
    (index > 0).then_some(())
}

fn fields(cpu: &str) -> Option<[u32; 4]> {
    let numbers: Option<Vec<_>> = cpu.split(':').map(|field| field.parse().ok()).collect();
    numbers?.try_into().ok()
}
