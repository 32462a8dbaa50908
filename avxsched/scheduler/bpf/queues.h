/* Each CPU's queues, and stealing from them.
 *
 * A CPU has one queue for undeclared threads and one for those of its own type, both in order of
 * virtual time. They are apart so that another CPU can steal the first of either without a search.
 */
#pragma once

#include "threads.h"

/* A queue's kind is REGULAR or OVERDUE plus an enum avxsched_type, or THROTTLED; see waiting.h. */
enum { REGULAR = 0, OVERDUE = 3, THROTTLED = 6, QUEUES_PER_CPU };

static u64 queue_of(s32 cpu, u32 kind)
{
    return (u64)cpu * QUEUES_PER_CPU + kind;
}

static bool has_waiting(s32 cpu, u32 kind)
{
    return scx_bpf_dsq_nr_queued(queue_of(cpu, kind)) > 0;
}

/* The threads in the CPU's two REGULAR queues, or in its two OVERDUE ones. */
static s32 waiting_in_pair(s32 cpu, u32 pair)
{
    return scx_bpf_dsq_nr_queued(queue_of(cpu, pair + AVXSCHED_UNDECLARED)) +
           scx_bpf_dsq_nr_queued(queue_of(cpu, pair + cpu_type(cpu)));
}

/* The thread with the least virtual time among those looked at so far. */
struct candidate {
    u64 vtime;
    u64 queue; /* NO_QUEUE for the running thread */
    bool exists;
};

#define NO_QUEUE (~0ULL)

__noinline int consider_head(struct candidate *best __arg_nonnull, s32 cpu, u32 kind)
{
    struct task_struct *head;

    if (!has_waiting(cpu, kind))
        return 0;
    bpf_for_each(scx_dsq, head, queue_of(cpu, kind), 0) {
        if (!best->exists || before(head->scx.dsq_vtime, best->vtime))
            *best = (struct candidate){head->scx.dsq_vtime, queue_of(cpu, kind), true};
        break;
    }
    return 0;
}

/* Only the CPU itself leaves a WAITING set, so a wrong entry lasts until its next tick at most. */
__noinline int update_waiting_sets(s32 cpu)
{
    for (u32 pair = REGULAR; pair <= OVERDUE; pair += OVERDUE) {
        set_membership(WAITING + pair, cpu, has_waiting(cpu, pair));
        set_membership(WAITING + pair + cpu_type(cpu), cpu, has_waiting(cpu, pair + cpu_type(cpu)));
    }
    return 0;
}

__noinline bool steal_from(s32 cpu, u32 kind)
{
    int n;

    if (!has_members(WAITING + kind))
        return false;
    bpf_for(n, 0, topology.cpu_count) {
        s32 victim = nth_nearest(cpu, n);

        if (is_in(WAITING + kind, victim) && dsq_move_to_local(queue_of(victim, kind)))
            return true;
    }
    return false;
}

static bool steal(s32 cpu, enum avxsched_type type)
{
    return steal_from(cpu, OVERDUE + type) || steal_from(cpu, type);
}

/* Takes a scalar thread that is less than `lead` ahead of its CPU's clock. The search goes round a
 * cache and ends at `last_home`, so that an AVX CPU's spare time does not all go to one queue. */
__noinline bool steal_next_spill(s32 last_home, s64 lead, s64 slice)
{
    int n, size = config_of(last_home)->cache_size;

    if (!has_members(WAITING + AVXSCHED_SCALAR))
        return false;
    bpf_for(n, 1, size + 1) {
        s32 victim = nth_nearest(last_home, n < size ? n : 0);

        if (is_avx(victim))
            continue;

        /* A low-weight thread advances the clock of the spill's home quickly, so that the spill
         * would always look furthest behind. Let the threads of other CPUs have turns too. */
        s64 limit = victim != last_home && lead < 2 * slice ? 2 * slice : lead;
        struct candidate best = {state_of(victim)->clock + limit, NO_QUEUE, true};

        consider_head(&best, victim, AVXSCHED_SCALAR);
        if (best.queue != NO_QUEUE && dsq_move_to_local(best.queue))
            return true;
    }
    return false;
}

/* A CPU can go idle just as a thread is queued elsewhere, with neither seeing the other. So each
 * tick looks again for an idle CPU that may run the first thread of a queue. */
__noinline int wake_cpu_for_head(s32 cpu, u32 kind)
{
    struct task_struct *head;

    if (!has_waiting(cpu, kind))
        return 0;
    bpf_for_each(scx_dsq, head, queue_of(cpu, kind), 0) {
        wake_idle_cpu_to_steal(
            head, kind % OVERDUE == AVXSCHED_AVX ? AVXSCHED_AVX : AVXSCHED_UNDECLARED, cpu);
        break;
    }
    return 0;
}
