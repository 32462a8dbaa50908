//! Sets the BPF program's constants from the command line that `avxsched start` writes.

use crate::skeleton::types::{cpu_config, placement, rodata};

/// Takes `LICENSE_LOSS PLACEMENT MOVE_DELAY_NS ID:CACHE:CORE:IS_AVX...`, with the CPUs of one cache
/// next to each other. Returns `None` for anything else.
pub fn configure(constants: &mut rodata, arguments: &[String]) -> Option<()> {
    let [license_loss, placement_name, move_delay_ns, cpus @ ..] = arguments else {
        return None;
    };
    let config = &mut constants.config;
    config.license_loss = license_loss.parse().ok()?;
    config.move_delay_ns = move_delay_ns.parse().ok()?;
    config.placement = match placement_name.as_str() {
        "default" => placement::PLACEMENT_DEFAULT,
        "local" => placement::PLACEMENT_LOCAL,
        "move" => placement::PLACEMENT_MOVE,
        _ => return None,
    };
    let cpus: Vec<_> = cpus.iter().map(|cpu| fields(cpu)).collect::<Option<_>>()?;
    let mut index = 0;
    for cache in cpus.chunk_by(|[_, a, ..], [_, b, ..]| a == b) {
        let cache_start = index;
        for &[id, _, core, is_avx] in cache {
            *config.cpu_order.get_mut(index as usize)? = id;
            *config.cpus.get_mut(id as usize)? = cpu_config {
                index,
                cache_start,
                cache_size: cache.len() as u32,
                core,
                is_avx,
            };
            index += 1;
        }
    }
    config.online_cpus = index as i32;
    (index > 0).then_some(())
}

fn fields(cpu: &str) -> Option<[u32; 4]> {
    let numbers: Option<Vec<_>> = cpu.split(':').map(|field| field.parse().ok()).collect();
    numbers?.try_into().ok()
}
