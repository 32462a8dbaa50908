/* The state of each CPU, sets of CPUs, and the search for an idle one. */
#pragma once

#include "../../runtime/channel.h"
#include "interface.h"

#define NO_CPU (-1)

/* Who runs on a CPU. A spill is a scalar thread that borrows an AVX CPU; any other is resident. */
enum occupant { NOBODY, SPILL, RESIDENT };

struct cpu {
    u64 clock;         /* the least virtual time among its threads; never goes back */
    u64 load;          /* the sum of their weights */
    u64 running_vtime; /* the resident's, when last charged */
    u64 charged_at;
    u64 slowed_seen;       /* its core's slowed time at `charged_at` */
    u64 review_at;         /* when it next goes through its queues */
    u64 throttle_timer_at; /* 0 if that timer is not set */
    u64 kept_until;        /* until then, wake no CPU to steal the thread kept with its waker */
    enum occupant occupant;
    enum avxsched_type running_type;
    s32 kept_from; /* the CPU first chosen for that thread, until it runs */
    bool kept_too_long;
    bool holds_license;
    bool overdue_had_turn;
} __attribute__((aligned(128)));

/* The loader shrinks this to fit the machine. The mask shows the verifier that an index fits. */
struct cpu cpu_states[MAX_CPUS] SEC(".bss.states");

static struct cpu *state_of(s32 cpu)
{
    return &cpu_states[cpu & config.cpu_mask];
}

/* Each CPU has one timer of each kind. The loader sets the size of this map. */
enum timer { SLICE_TIMER, THROTTLE_TIMER, MOVE_TIMER, TIMERS_PER_CPU };

struct timer_slot {
    struct bpf_timer timer;
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __type(key, u32);
    __type(value, struct timer_slot);
} timers SEC(".maps");

static void start_timer(s32 cpu, enum timer kind, u64 delay_ns, u64 flags)
{
    struct timer_slot *slot = bpf_map_lookup_elem(&timers, &(u32){cpu * TIMERS_PER_CPU + kind});

    if (slot)
        bpf_timer_start(&slot->timer, delay_ns, flags);
}

static const struct cpu_config *config_of(s32 cpu)
{
    return &topology.cpus[cpu & (MAX_CPUS - 1)];
}

static bool is_avx(s32 cpu)
{
    return config_of(cpu)->is_avx;
}

static enum avxsched_type cpu_type(s32 cpu)
{
    return is_avx(cpu) ? AVXSCHED_AVX : AVXSCHED_SCALAR;
}

/* A CPU that has just gone offline still wakes the thread that took it down. A kick from there
 * would leave an irq_work whose interrupt is lost, and once back online the CPU would run none. */
__noinline int kick(s32 cpu, u64 flags)
{
    const struct cpumask *online = scx_bpf_get_online_cpumask();

    if (bpf_cpumask_test_cpu(bpf_get_smp_processor_id(), online))
        scx_bpf_kick_cpu(cpu, flags);
    scx_bpf_put_cpumask(online);
    return 0;
}

/* The CPUs outward from `cpu`: itself, those that share its cache, then the rest. */
__noinline s32 nth_nearest(s32 cpu, u32 n)
{
    const struct cpu_config *from = config_of(cpu);
    u32 start = from->cache_start, size = from->cache_size;
    u32 index =
        n < size ? start + (from->index - start + n) % size : (start + n) % topology.cpu_count;

    return topology.cpu_order[index & (MAX_CPUS - 1)];
}

/* HOMES_OF starts a set for each enum avxsched_type, and WAITING one for each kind of queue that
 * can be stolen from, as in WAITING + AVXSCHED_AVX. */
enum cpu_set {
    HOMES_OF = 0, /* the online CPUs where threads of that type queue */
    WAITING = 3,  /* where such a queue may hold a thread now; a hint for stealing */
    SPILLING = 9,
    WENT_OFFLINE,
    CPU_SETS = 16 /* a power of two, so that the verifier sees that an index fits */
};

static struct cpumask cpu_sets[CPU_SETS] __attribute__((aligned(64)));

static struct cpumask *cpu_set(u32 set)
{
    return &cpu_sets[set % CPU_SETS];
}

static bool is_in(u32 set, s32 cpu)
{
    return bpf_cpumask_test_cpu(cpu, cpu_set(set));
}

static bool has_members(u32 set)
{
    return !bpf_cpumask_empty(cpu_set(set));
}

/* Returns whether it changed. It writes only then, because every CPU reads these cache lines. */
__noinline bool set_membership(u32 set, u32 cpu, bool is_member)
{
    u64 *word = &cpu_set(set)->bits[cpu % MAX_CPUS / 64], bit = 1ULL << cpu % 64;

    if ((bool)(*word & bit) == is_member)
        return false;
    if (is_member)
        return !(__sync_fetch_and_or(word, bit) & bit);
    return __sync_fetch_and_and(word, ~bit) & bit;
}

static bool may_queue_on(const struct task_struct *p, enum avxsched_type type, s32 cpu)
{
    return cpu != NO_CPU && is_in(HOMES_OF + type, cpu) && bpf_cpumask_test_cpu(cpu, p->cpus_ptr);
}

/* A member of the set that the thread's affinity allows; another one each time. */
static s32 any_allowed(const struct task_struct *p, u32 set)
{
    u32 cpu = bpf_cpumask_any_and_distribute(cpu_set(set), p->cpus_ptr);

    return cpu < scx_bpf_nr_cpu_ids() ? (s32)cpu : NO_CPU;
}

/* The nearest idle home of that type that the thread may use. Within the cache of `near`, a wholly
 * idle core beats a busy core's sibling. */
static s32 find_idle(const struct task_struct *p, enum avxsched_type type, s32 near)
{
    const struct cpumask *idle = scx_bpf_get_idle_cpumask();
    const struct cpumask *idle_cores = scx_bpf_get_idle_smtmask();
    s32 n, found = NO_CPU;

    if (bpf_cpumask_intersects(idle, cpu_set(HOMES_OF + type))) {
        bpf_for(n, 0, topology.cpu_count) {
            s32 cpu = nth_nearest(near, n);

            if (found != NO_CPU && (u32)n >= config_of(near)->cache_size)
                break;
            if (!bpf_cpumask_test_cpu(cpu, idle) || !may_queue_on(p, type, cpu))
                continue;
            if (bpf_cpumask_test_cpu(cpu, idle_cores)) {
                found = cpu;
                break;
            }
            if (found == NO_CPU)
                found = cpu;
        }
    }
    scx_bpf_put_idle_cpumask(idle_cores);
    scx_bpf_put_idle_cpumask(idle);
    return found;
}

/* Wakes an idle home of that type, to steal a thread that waits on `near`. */
static bool wake_idle_cpu_to_steal(const struct task_struct *p, enum avxsched_type type, s32 near)
{
    s32 cpu = find_idle(p, type, near);

    if (cpu == NO_CPU || !scx_bpf_test_and_clear_cpu_idle(cpu))
        return false;
    kick(cpu, 0);
    return true;
}
