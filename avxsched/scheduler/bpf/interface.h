/* What the scheduler takes from the loader, and what it reports. */
#pragma once

#include "renamed.h"

#define MAX_CPUS 8192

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

struct config {
    u32 license_loss; /* the part of its frequency that AVX code costs a core; 0 without --fair */
    enum placement placement;
    u32 move_delay_ns;
};

#define LICENSE_LOSS_UNIT 65536

const volatile struct config config;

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

enum event_kind { SCHEDULER_STOPPED, CPU_OFFLINE, CPU_ONLINE, CPU_ADDED };

struct event {
    enum event_kind kind;
    s32 cpu;
    u32 any_avx_cpu;  /* is online now */
    __u8 reason[240]; /* the kernel's, for stopping the scheduler */
};

/* A ring buffer names no type, so this puts it in the skeleton. */
const volatile struct event event_type;

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 18);
} events SEC(".maps");
