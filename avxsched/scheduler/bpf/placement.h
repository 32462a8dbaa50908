/* Which CPU a runnable thread queues on.
 * --placement is S_local and S_move of Gouicem et al., "Fewer Cores, More Hertz", ATC 2020.
 */
#pragma once

#include "waiting.h"

/* An undeclared thread prefers a scalar CPU, which no license slows. */
__noinline s32 find_idle_home(struct task_struct *p __arg_trusted, u32 type, s32 near)
{
    s32 cpu = type == AVXSCHED_AVX ? NO_CPU : find_idle(p, AVXSCHED_SCALAR, near);

    return cpu != NO_CPU || type == AVXSCHED_SCALAR ? cpu : find_idle(p, AVXSCHED_AVX, near);
}

/* Balances load in constant time, by comparing the usual CPU with just one other. A CPU in another
 * cache must be a fifth less loaded, to pay for the cache misses. */
static s32 less_loaded_home(const struct task_struct *p, enum avxsched_type type, s32 usual)
{
    s32 other = any_allowed(p, HOMES_OF + type);

    /* any_allowed() is round-robin, so a thread could draw its usual CPU every time. */
    if (other == usual)
        other = any_allowed(p, HOMES_OF + type);
    if (other == NO_CPU)
        return usual;

    u64 load = state_of(other)->load;

    if (config_of(other)->cache_start != config_of(usual)->cache_start)
        load += load / 4;
    return load < state_of(usual)->load ? other : usual;
}

__noinline s32 choose_cpu(struct task_struct *p __arg_trusted, struct thread *thread __arg_nonnull)
{
    enum avxsched_type type = type_of(p, thread);
    s32 usual = usual_cpu(p, thread, type), cpu = find_idle_home(p, type, usual);

    if (cpu != NO_CPU && scx_bpf_test_and_clear_cpu_idle(cpu)) {
        thread->choice = CHOSEN_IDLE;
        return cpu;
    }
    thread->choice = CHOSEN_BUSY;
    cpu = type == AVXSCHED_SCALAR ? NO_CPU : any_allowed(p, SPILLING);
    /* Only one thread gets to take the place of a spill. */
    if (cpu != NO_CPU && set_membership(SPILLING, cpu, false))
        return cpu;
    return less_loaded_home(p, type, usual);
}

/* Whether a new or waking thread should wait on this CPU, which is at full speed, for its waker to
 * sleep. */
static bool stays_with_waker(struct task_struct *p, struct thread *thread, s32 cpu)
{
    /* Kernel threads are mostly woken by interrupts, so no waker is about to make room. */
    if (config.placement == PLACEMENT_DEFAULT || p->flags & PF_KTHREAD)
        return false;

    enum avxsched_type type = type_of(p, thread);
    struct cpu *state = state_of(cpu);

    /* A CPU keeps one thread at a time. One other may be waiting: a fork often wakes a kworker. */
    if (state->occupant != RESIDENT || !may_queue_on(p, type, cpu) ||
        bpf_ktime_get_ns() < state->kept_until || waiting_in_pair(cpu, REGULAR) > 1)
        return false;

    u64 patience = SLICE_NS;

    if (config.placement == PLACEMENT_MOVE) {
        s32 chosen = find_idle_home(p, type, usual_cpu(p, thread, type));

        /* It must be slower by a margin, which covers the jitter of the kernel's estimate. */
        if (chosen == NO_CPU ||
            scx_bpf_cpuperf_cur(chosen) + SCX_CPUPERF_ONE / 16 >= scx_bpf_cpuperf_cur(cpu))
            return false;
        state->kept_from = chosen;
        state->kept_too_long = false;
        patience += config.move_delay_ns;
        start_timer(cpu, MOVE_TIMER, config.move_delay_ns, BPF_F_TIMER_CPU_PIN);
    }
    state->kept_until = bpf_ktime_get_ns() + patience;
    thread->choice = CHOSEN_WITH_WAKER;
    count(KEPT_WITH_WAKER, 1);
    return true;
}
