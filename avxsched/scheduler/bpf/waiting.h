/* Threads that wait outside the order of virtual time: overdue ones, and throttled ones.
 *
 * The kernel ejects a scheduler that leaves a thread waiting for 30 s, and fair shares alone would:
 * at the lowest weight among 100 busy threads, or among 10,000 equals. So threads that have waited
 * long move to queues that get every other turn, oldest first, and slices shrink as those grow.
 *
 * The threads of a cgroup that has used up its cpu.max wait in a queue that is never run. A review
 * of a CPU's queues moves each thread to where it belongs by now.
 */
#pragma once

#include "queues.h"

#define OVERDUE_AFTER_NS (2000 * NS_PER_MS)
#define REVIEW_EVERY_NS (500 * NS_PER_MS)
/* The CPU time that one pass over the overdue threads may take. */
#define OVERDUE_ROUND_NS (1000 * NS_PER_MS)
#define SHORTEST_SLICE_NS 20000

struct timer_slot {
    struct bpf_timer timer;
};

ARRAY_BY_CPU(slice_timers, struct timer_slot);
ARRAY_BY_CPU(throttle_timers, struct timer_slot);

static int end_slice(void *map, s32 *cpu, struct timer_slot *slot)
{
    kick(*cpu, SCX_KICK_PREEMPT);
    return 0;
}

static void request_review(s32 cpu)
{
    struct cpu *state = state_of(cpu);

    if (state)
        state->review_at = 0;
    kick(cpu, SCX_KICK_PREEMPT);
}

static int end_throttling(void *map, s32 *cpu, struct timer_slot *slot)
{
    request_review(*cpu);
    return 0;
}

SEC("struct_ops")
void BPF_PROG(on_cgroup_set_bandwidth, struct cgroup *cgroup, u64 period_us, u64 quota_us,
              u64 burst_us)
{
    struct group *group = group_of(cgroup->kn->id);
    int cpu, cpu_ids = scx_bpf_nr_cpu_ids();

    if (group)
        set_bandwidth(group, period_us, quota_us, burst_us);
    bpf_for(cpu, 0, cpu_ids) {
        if (has_waiting(cpu, THROTTLED))
            request_review(cpu);
    }
}

/* When to look at a throttled thread again, or 0 if it may run. */
static u64 throttled_until(const struct task_struct *p, const struct thread *thread, u64 now)
{
    if (!thread->group || p->flags & PF_EXITING ||
        (thread->waiting_since && before(thread->waiting_since + MAX_THROTTLED_NS, now)))
        return 0;
    return group_throttled_until(thread->group, now);
}

/* Only `cpu` itself, or whoever holds its lock, may call this. */
__noinline int review_throttled_at(s32 cpu, u64 time, u64 now)
{
    struct timer_slot *slot = bpf_map_lookup_elem(&throttle_timers, &cpu);
    struct cpu *state = state_of(cpu);

    if (slot && state && (!state->throttle_timer_at || time < state->throttle_timer_at)) {
        state->throttle_timer_at = time;
        bpf_timer_start(&slot->timer, time - now, 0);
    }
    return 0;
}

struct position {
    u64 queue;
    u64 key; /* the queue's order */
};

/* Where a thread is to wait: at its home, or on `cpu` if it is throttled. */
static __always_inline struct position position_of(const struct task_struct *p,
                                                   struct thread *thread, s32 cpu, u64 now)
{
    u64 until = throttled_until(p, thread, now);

    if (until) {
        set_aside(thread);
        review_throttled_at(cpu, until, now);
        return (struct position){queue_of(cpu, THROTTLED), thread->waiting_since};
    }
    take_back(thread);
    if (before(thread->waiting_since + OVERDUE_AFTER_NS, now))
        return (struct position){queue_of(thread->home, OVERDUE + thread->queued_as),
                                 thread->waiting_since};
    return (struct position){queue_of(thread->home, thread->queued_as), account_of(thread)->vtime};
}

__noinline int review_queue(s32 cpu, u32 kind, u64 now)
{
    struct bpf_iter_scx_dsq waiting;
    struct task_struct *p;

    if (!has_waiting(cpu, kind))
        return 0;
    bpf_iter_scx_dsq_new(&waiting, queue_of(cpu, kind), 0);
    while ((p = bpf_iter_scx_dsq_next(&waiting))) {
        struct thread *thread = thread_of(p);

        if (!thread)
            continue;

        struct position position = position_of(p, thread, cpu, now);
        s32 home = thread->home;

        if (position.queue == queue_of(cpu, kind) ||
            !dsq_move_vtime(&waiting, p, position.queue, position.key) || kind != THROTTLED)
            continue;
        set_membership(WAITING + position.queue % QUEUES_PER_CPU, home, true);
        if (home != cpu)
            kick(home, SCX_KICK_PREEMPT);
    }
    bpf_iter_scx_dsq_destroy(&waiting);
    return 0;
}

/* Runs each thread of an offline CPU's queue where it last ran. If that is the CPU which is going
 * offline, the kernel then moves it. */
__noinline int empty_queue(u64 queue)
{
    struct bpf_iter_scx_dsq waiting;
    struct task_struct *p;

    bpf_iter_scx_dsq_new(&waiting, queue, 0);
    while ((p = bpf_iter_scx_dsq_next(&waiting))) {
        s32 cpu = scx_bpf_task_cpu(p);

        if (dsq_move(&waiting, p, SCX_DSQ_LOCAL_ON | cpu))
            kick(cpu, 0);
    }
    bpf_iter_scx_dsq_destroy(&waiting);
    return 0;
}

/* Every review does this, since a thread may be queued on a CPU just as that goes offline. */
__noinline int empty_offline_cpus(void)
{
    const struct cpumask *offline = cpumask_of(WENT_OFFLINE);
    int queue, queues = scx_bpf_nr_cpu_ids() * QUEUES_PER_CPU;

    if (!offline || bpf_cpumask_empty(offline))
        return 0;
    bpf_for(queue, 0, queues) {
        if (bpf_cpumask_test_cpu((u32)queue / QUEUES_PER_CPU, offline) &&
            scx_bpf_dsq_nr_queued(queue) > 0)
            empty_queue(queue);
    }
    return 0;
}

static void review_queues(s32 cpu, struct cpu *state, u64 now)
{
    state->review_at = now + REVIEW_EVERY_NS;
    state->throttle_timer_at = 0;
    review_queue(cpu, AVXSCHED_UNDECLARED, now);
    review_queue(cpu, cpu_type(cpu), now);
    review_queue(cpu, OVERDUE + AVXSCHED_UNDECLARED, now);
    review_queue(cpu, OVERDUE + cpu_type(cpu), now);
    review_queue(cpu, THROTTLED, now);
    empty_offline_cpus();
}

static s32 overdue_on(s32 cpu)
{
    return waiting_on(cpu, OVERDUE + AVXSCHED_UNDECLARED) +
           waiting_on(cpu, OVERDUE + cpu_type(cpu));
}

/* The kernel ends slices on ticks only, so a shorter one takes a timer. */
static void shorten_slice_if_crowded(s32 cpu)
{
    s32 overdue = overdue_on(cpu);

    if (overdue <= OVERDUE_ROUND_NS / SLICE_NS)
        return;

    struct timer_slot *slot = bpf_map_lookup_elem(&slice_timers, &cpu);
    u64 slice = clamp((u64)OVERDUE_ROUND_NS / (u32)overdue, SHORTEST_SLICE_NS, SLICE_NS);

    if (slot)
        bpf_timer_start(&slot->timer, slice, BPF_F_TIMER_CPU_PIN);
}

static bool run_overdue(s32 cpu, struct cpu *state)
{
    struct candidate oldest = {.queue = NO_QUEUE};

    consider_head(&oldest, cpu, OVERDUE + cpu_type(cpu));
    consider_head(&oldest, cpu, OVERDUE + AVXSCHED_UNDECLARED);
    state->overdue_had_turn = oldest.exists && dsq_move_to_local(oldest.queue);
    count(OVERDUE_TURNS, state->overdue_had_turn);
    return state->overdue_had_turn;
}
