/* CPUs that go offline and come online. Without these callbacks the kernel stops the scheduler. */
#pragma once

#include "waiting.h"

/* The kernel does not describe an offline CPU. So one that was offline at the start counts as a
 * scalar core of its own. Returns whether the CPU was new. */
static bool add_to_topology(s32 cpu)
{
    struct cpu_config *added = &topology.cpus[cpu & (MAX_CPUS - 1)];
    u32 index = topology.cpu_count;

    if (added->cache_size)
        return false;
    *added = (struct cpu_config){index, .cache_start = index, .cache_size = 1, .core = cpu};
    topology.cpu_order[index & (MAX_CPUS - 1)] = cpu;
    topology.cpu_count = index + 1;
    return true;
}

static void set_online(s32 cpu, bool is_online)
{
    set_membership(HOMES_OF + AVXSCHED_UNDECLARED, cpu, is_online);
    set_membership(HOMES_OF + cpu_type(cpu), cpu, is_online);
    set_membership(WENT_OFFLINE, cpu, !is_online);
}

void CALLBACK(on_cpu_online, s32 cpu)
{
    if (add_to_topology(cpu))
        say("CPU %d came online, and counts as a scalar CPU. If it shares a core with an AVX CPU, "
            "start the scheduler again.",
            cpu);
    else
        say("CPU %d is online again.", cpu);
    set_online(cpu, true);
}

void CALLBACK(on_cpu_offline, s32 cpu)
{
    const struct cpumask *online = cpu_set(HOMES_OF + AVXSCHED_UNDECLARED);

    set_online(cpu, false);
    set_membership(SPILLING, cpu, false);
    for (u32 kind = 0; kind < THROTTLED; kind++)
        set_membership(WAITING + kind, cpu, false);
    request_review(bpf_cpumask_any_and_distribute(online, online));
    if (is_avx(cpu) && !has_members(HOMES_OF + AVXSCHED_AVX))
        say("CPU %d went offline. No AVX CPU is online, so marked code is not confined.", cpu);
    else
        say("CPU %d went offline.", cpu);
}
