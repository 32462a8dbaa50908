/* Each CPU's queues, and stealing from them.
 *
 * A CPU has one queue for undeclared threads and one for those of its own type, both in order of
 * virtual time. They are apart so that another CPU can steal the first of either without a search.
 */
#pragma once

#include "threads.h"

/* After the three of enum avxsched_type; see overdue.h. */
#define OVERDUE 3
#define QUEUES_PER_CPU 4

static u64 queue_of(s32 cpu, u32 type)
{
    return (u64)cpu * QUEUES_PER_CPU + type;
}

static enum avxsched_type cpu_type(s32 cpu)
{
    return is_avx(cpu) ? AVXSCHED_AVX : AVXSCHED_SCALAR;
}

static s32 waiting_on(s32 cpu, u32 type)
{
    return scx_bpf_dsq_nr_queued(queue_of(cpu, type));
}

static bool has_waiting(s32 cpu, u32 type)
{
    return waiting_on(cpu, type) > 0;
}

/* The thread with the least virtual time among those looked at so far. */
struct candidate {
    u64 vtime;
    u64 queue; /* NO_QUEUE for the running thread */
    bool exists;
};

#define NO_QUEUE (~0ULL)

__noinline int consider_head(struct candidate *best __arg_nonnull, s32 cpu, u32 type)
{
    struct task_struct *head;

    if (!has_waiting(cpu, type))
        return 0;
    bpf_for_each(scx_dsq, head, queue_of(cpu, type), 0) {
        if (!best->exists || before(head->scx.dsq_vtime, best->vtime))
            *best = (struct candidate){head->scx.dsq_vtime, queue_of(cpu, type), true};
        break;
    }
    return 0;
}

/* Only the CPU itself leaves a WAITING set, so a wrong entry lasts until its next tick at most. */
static void update_waiting_sets(s32 cpu)
{
    set_membership(WAITING + AVXSCHED_UNDECLARED, cpu, has_waiting(cpu, AVXSCHED_UNDECLARED));
    set_membership(WAITING + cpu_type(cpu), cpu, has_waiting(cpu, cpu_type(cpu)));
}

static bool may_be_waiting(enum avxsched_type type)
{
    const struct cpumask *waiting = cpumask_of(WAITING + type);

    return waiting && !bpf_cpumask_empty(waiting);
}

__noinline bool steal(s32 cpu, u32 type)
{
    const struct cpumask *waiting = cpumask_of(WAITING + type);
    int n;

    if (!waiting || bpf_cpumask_empty(waiting))
        return false;
    bpf_for(n, 0, config.online_cpus) {
        s32 victim = nth_nearest(cpu, n);

        if (bpf_cpumask_test_cpu(victim, waiting) &&
            scx_bpf_dsq_move_to_local(queue_of(victim, type)))
            return true;
    }
    return false;
}

/* Takes a scalar thread that is less than `lead` ahead of its CPU's clock. The search goes round a
 * cache and ends at `last_home`, so that an AVX CPU's spare time does not all go to one queue. */
__noinline bool steal_next_spill(s32 last_home, s64 lead)
{
    int n, size = config_of(last_home)->cache_size;

    if (!may_be_waiting(AVXSCHED_SCALAR))
        return false;
    bpf_for(n, 1, size + 1) {
        s32 victim = nth_nearest(last_home, n < size ? n : 0);
        struct cpu *state = state_of(victim);

        if (!state || is_avx(victim))
            continue;

        /* A low-weight thread advances the clock of the spill's home quickly, so that the spill
         * would always look furthest behind. Let the threads of other CPUs have turns too. */
        s64 limit = victim != last_home && lead < 2 * SLICE_NS ? 2 * SLICE_NS : lead;
        struct candidate best = {state->clock + limit, NO_QUEUE, true};

        consider_head(&best, victim, AVXSCHED_SCALAR);
        if (best.queue != NO_QUEUE && scx_bpf_dsq_move_to_local(best.queue))
            return true;
    }
    return false;
}

/* A CPU can go idle just as a thread is queued elsewhere, with neither seeing the other. So each
 * tick looks again for an idle CPU that may run the first thread of a queue. */
__noinline int wake_cpu_for_head(s32 cpu, u32 type)
{
    struct task_struct *head;

    if (!has_waiting(cpu, type))
        return 0;
    bpf_for_each(scx_dsq, head, queue_of(cpu, type), 0) {
        wake_idle_cpu_to_steal(head, type == AVXSCHED_AVX ? AVXSCHED_AVX : AVXSCHED_UNDECLARED,
                               cpu);
        break;
    }
    return 0;
}
