/* A bound on waiting. The kernel ejects a scheduler that leaves a thread waiting for 30 s, and fair
 * shares alone would: at the lowest weight among 100 busy threads, or among 10,000 equals.
 *
 * Threads that have waited long move to a queue that gets every other turn, oldest first, and
 * slices shrink as that queue grows.
 */
#pragma once

#include "queues.h"

#define OVERDUE_AFTER_NS (2000 * NS_PER_MS)
#define OVERDUE_CHECK_NS (500 * NS_PER_MS)
/* The CPU time that one pass over the overdue threads may take. */
#define OVERDUE_ROUND_NS (1000 * NS_PER_MS)
#define SHORTEST_SLICE_NS 20000

struct timer_slot {
    struct bpf_timer timer;
};

ARRAY_BY_CPU(slice_timers, struct timer_slot);

static bool is_overdue(const struct thread *thread, u64 now)
{
    return thread->waiting_since && before(thread->waiting_since + OVERDUE_AFTER_NS, now);
}

__noinline int promote_overdue(s32 cpu, u32 type, u64 now)
{
    struct bpf_iter_scx_dsq waiting;
    struct task_struct *p;

    bpf_iter_scx_dsq_new(&waiting, queue_of(cpu, type), 0);
    while ((p = bpf_iter_scx_dsq_next(&waiting))) {
        struct thread *thread = thread_of(p);

        if (thread && is_overdue(thread, now)) {
            scx_bpf_dsq_move_set_vtime(&waiting, thread->waiting_since);
            scx_bpf_dsq_move_vtime(&waiting, p, queue_of(cpu, OVERDUE), 0);
        }
    }
    bpf_iter_scx_dsq_destroy(&waiting);
    return 0;
}

static void check_for_overdue(s32 cpu, struct cpu *state)
{
    u64 now = bpf_ktime_get_ns();

    if (now - state->overdue_checked_at < OVERDUE_CHECK_NS)
        return;
    state->overdue_checked_at = now;
    promote_overdue(cpu, AVXSCHED_UNDECLARED, now);
    promote_overdue(cpu, cpu_type(cpu), now);
}

static int end_slice(void *map, s32 *cpu, struct timer_slot *slot)
{
    scx_bpf_kick_cpu(*cpu, SCX_KICK_PREEMPT);
    return 0;
}

/* The kernel ends slices on ticks only, so a shorter one takes a timer. */
static void shorten_slice_if_crowded(s32 cpu)
{
    s32 overdue = waiting_on(cpu, OVERDUE);

    if (overdue <= OVERDUE_ROUND_NS / SLICE_NS)
        return;

    struct timer_slot *slot = bpf_map_lookup_elem(&slice_timers, &cpu);
    u64 slice = clamp((u64)OVERDUE_ROUND_NS / (u32)overdue, SHORTEST_SLICE_NS, SLICE_NS);

    if (slot)
        bpf_timer_start(&slot->timer, slice, BPF_F_TIMER_CPU_PIN);
}

static bool run_overdue(s32 cpu, struct cpu *state)
{
    state->overdue_had_turn = scx_bpf_dsq_move_to_local(queue_of(cpu, OVERDUE));
    count(OVERDUE_TURNS, state->overdue_had_turn);
    return state->overdue_had_turn;
}
