/* What the scheduler takes from the loader, and what it reports. */
#pragma once

#include "renamed.h"

/* In the order of PLACEMENTS in ../loader.py. */
enum placement { PLACEMENT_DEFAULT, PLACEMENT_LOCAL, PLACEMENT_MOVE };

struct cpu_config {
    u32 index;       /* in `cpu_order` */
    u32 cache_start; /* the part of `cpu_order` that shares its last-level cache */
    u32 cache_size;
    u32 core; /* the first of its SMT siblings */
    u32 is_avx;
};

/* The loader lists the CPUs that are online at the start, and hotplug.h adds any others. */
struct topology {
    s32 cpu_count;
    u32 cpu_order[MAX_CPUS]; /* those of one cache together */
    struct cpu_config cpus[MAX_CPUS];
} topology;

#define LICENSE_LOSS_UNIT 65536

const volatile struct config {
    u32 license_loss; /* the part of its frequency that AVX code costs a core; 0 without --fair */
    u32 placement;
    u32 move_delay_ns;
    u32 cpu_mask; /* the size of `cpu_states`, a power of two, less one */
} config;

/* In the order of Counters in ../state.py. */
enum counter {
    /* Time run by threads of each enum avxsched_type. */
    UNDECLARED_NS,
    SCALAR_NS,
    AVX_NS,
    AVX_WAIT_NS,
    TYPE_CHANGES,
    MIGRATIONS,
    PREEMPTIONS,
    OVERDUE_TURNS,
    DISCOUNT_NS,
    KEPT_WITH_WAKER,
    MOVED_BY_TIMER,
    COUNTERS
};

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, COUNTERS);
    __type(key, u32);
    __type(value, u64);
} counters SEC(".maps");

static void count(u32 counter, u64 amount)
{
    u64 *total = bpf_map_lookup_elem(&counters, &counter);

    if (total)
        *total += amount;
}

bool has_stopped;

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 18);
} messages SEC(".maps");

/* Has the loader print a line. */
#define say(...)                                                                                   \
    do {                                                                                           \
        char line[256] = {};                                                                       \
        BPF_SNPRINTF(line, sizeof line, __VA_ARGS__);                                              \
        bpf_ringbuf_output(&messages, line, sizeof line, 0);                                       \
    } while (0)
