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

static void request_review(s32 cpu)
{
    state_of(cpu)->review_at = 0;
    kick(cpu, SCX_KICK_PREEMPT);
}

void CALLBACK(on_cgroup_set_bandwidth, struct cgroup *cgroup, u64 period_us, u64 quota_us,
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

struct position {
    u64 queue;
    u64 key; /* the queue's order */
};

/* Where a thread is to wait: at its home, or on `cpu` if it is throttled. Only `cpu` itself, or
 * whoever holds its lock, may call this. */
static __always_inline struct position position_of(const struct task_struct *p,
                                                   struct thread *thread, s32 cpu, u64 now)
{
    struct cpu *state = state_of(cpu);
    u64 until = throttled_until(p, thread, now);

    if (until) {
        set_aside(thread);
        if (!state->throttle_timer_at || until < state->throttle_timer_at) {
            state->throttle_timer_at = until;
            start_timer(cpu, THROTTLE_TIMER, until - now, 0);
        }
        return (struct position){queue_of(cpu, THROTTLED), thread->waiting_since};
    }
    if (thread->is_set_aside)
        set_home(thread, thread->home);
    if (before(thread->waiting_since + OVERDUE_AFTER_NS, now))
        return (struct position){queue_of(thread->home, OVERDUE + thread->queued_as),
                                 thread->waiting_since};
    return (struct position){queue_of(thread->home, thread->queued_as), account_of(thread)->vtime};
}

__noinline int review_queue(s32 cpu, u32 kind, u64 now)
{
    struct task_struct *p;

    if (!has_waiting(cpu, kind))
        return 0;
    bpf_for_each(scx_dsq, p, queue_of(cpu, kind), 0) {
        struct thread *thread = thread_of(p);

        if (!thread)
            continue;

        struct position position = position_of(p, thread, cpu, now);
        s32 home = thread->home;

        if (position.queue == queue_of(cpu, kind) ||
            !dsq_move_vtime(LOOP_ITERATOR, p, position.queue, position.key) || kind != THROTTLED)
            continue;
        set_membership(WAITING + position.queue % QUEUES_PER_CPU, home, true);
        if (home != cpu)
            kick(home, SCX_KICK_PREEMPT);
    }
    return 0;
}

/* Runs each thread of an offline CPU's queue where it last ran. If that is the CPU which is going
 * offline, the kernel then moves it. */
__noinline int empty_queue(u64 queue)
{
    struct task_struct *p;

    bpf_for_each(scx_dsq, p, queue, 0) {
        s32 cpu = scx_bpf_task_cpu(p);

        if (dsq_move(LOOP_ITERATOR, p, SCX_DSQ_LOCAL_ON | cpu))
            kick(cpu, 0);
    }
    return 0;
}

__noinline int review_queues(s32 cpu, u64 now)
{
    int queue, queues = has_members(WENT_OFFLINE) ? scx_bpf_nr_cpu_ids() * QUEUES_PER_CPU : 0;

    state_of(cpu)->review_at = now + REVIEW_EVERY_NS;
    state_of(cpu)->throttle_timer_at = 0;
    for (u32 kind = 0; kind < QUEUES_PER_CPU; kind++)
        review_queue(cpu, kind, now);
    /* Every review does this, since a thread may be queued on a CPU just as that goes offline. */
    bpf_for(queue, 0, queues) {
        if (is_in(WENT_OFFLINE, (u32)queue / QUEUES_PER_CPU) && scx_bpf_dsq_nr_queued(queue) > 0)
            empty_queue(queue);
    }
    return 0;
}

/* The kernel ends slices on ticks only, so a shorter one takes a timer. */
static void shorten_slice_if_crowded(s32 cpu)
{
    s32 overdue = waiting_in_pair(cpu, OVERDUE);

    if (overdue > OVERDUE_ROUND_NS / SLICE_NS) {
        u64 slice = clamp((u64)OVERDUE_ROUND_NS / (u32)overdue, SHORTEST_SLICE_NS, SLICE_NS);

        start_timer(cpu, SLICE_TIMER, slice, BPF_F_TIMER_CPU_PIN);
    }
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
