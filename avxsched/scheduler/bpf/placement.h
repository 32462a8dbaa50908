/* Which CPU a runnable thread queues on.
 * --placement is S_local and S_move of Gouicem et al., "Fewer Cores, More Hertz", ATC 2020.
 */
#pragma once

#include "waiting.h"

ARRAY_BY_CPU(move_timers, struct timer_slot);

/* An undeclared thread prefers a scalar CPU, which no license slows. */
__noinline s32 find_idle_home(struct task_struct *p __arg_trusted, u32 type, s32 near)
{
    s32 cpu = type == AVXSCHED_AVX ? NO_CPU : find_idle(p, AVXSCHED_SCALAR, near);

    return cpu != NO_CPU || type == AVXSCHED_SCALAR ? cpu : find_idle(p, AVXSCHED_AVX, near);
}

static s32 claim_spilling_cpu(const struct task_struct *p)
{
    struct bpf_cpumask *spilling = cpu_set(SPILLING);
    s32 cpu = any_allowed(p, SPILLING);

    return spilling && cpu != NO_CPU && bpf_cpumask_test_and_clear_cpu(cpu, spilling) ? cpu
                                                                                      : NO_CPU;
}

/* Balances load in constant time, by comparing the usual CPU with just one other. A CPU in another
 * cache must be a fifth less loaded, to pay for the cache misses. */
static s32 less_loaded_home(const struct task_struct *p, enum avxsched_type type, s32 usual)
{
    s32 other = any_allowed(p, HOMES_OF + type);

    /* any_allowed() is round-robin, so a thread could draw its usual CPU every time. */
    if (other == usual)
        other = any_allowed(p, HOMES_OF + type);

    struct cpu *here = state_of(usual), *there = state_of(other);

    if (!here || !there)
        return usual;

    u64 load = there->load;

    if (config_of(other)->cache_start != config_of(usual)->cache_start)
        load += load / 4;
    return load < here->load ? other : usual;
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
    cpu = type == AVXSCHED_SCALAR ? NO_CPU : claim_spilling_cpu(p);
    return cpu != NO_CPU ? cpu : less_loaded_home(p, type, usual);
}

/* The margin covers the jitter of the kernel's estimate. */
static bool is_slower(s32 cpu, s32 than)
{
    return scx_bpf_cpuperf_cur(cpu) + SCX_CPUPERF_ONE / 16 < scx_bpf_cpuperf_cur(than);
}

static int move_kept_thread(void *map, s32 *cpu, struct timer_slot *slot)
{
    struct cpu *state = state_of(*cpu);
    s32 chosen = state ? state->kept_from : NO_CPU;

    if (chosen == NO_CPU)
        return 0;
    state->kept_too_long = true;
    kick(chosen, 0);
    return 0;
}

/* Whether the CPU is too busy to keep a woken thread: it keeps one already, or two threads wait.
 * One waiting thread is allowed, because a fork often wakes the CPU's kworker. */
static bool is_full(s32 cpu, const struct cpu *state)
{
    return bpf_ktime_get_ns() < state->kept_until ||
           waiting_on(cpu, AVXSCHED_UNDECLARED) + waiting_on(cpu, cpu_type(cpu)) > 1;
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

    if (!state || state->occupant != RESIDENT || !may_queue_on(p, type, cpu) || is_full(cpu, state))
        return false;

    u64 patience = SLICE_NS;

    if (config.placement == PLACEMENT_MOVE) {
        struct timer_slot *slot = bpf_map_lookup_elem(&move_timers, &cpu);
        s32 chosen = find_idle_home(p, type, usual_cpu(p, thread, type));

        if (!slot || chosen == NO_CPU || !is_slower(chosen, cpu))
            return false;
        state->kept_from = chosen;
        state->kept_too_long = false;
        patience += config.move_delay_ns;
        bpf_timer_start(&slot->timer, config.move_delay_ns, BPF_F_TIMER_CPU_PIN);
    }
    state->kept_until = bpf_ktime_get_ns() + patience;
    thread->choice = CHOSEN_WITH_WAKER;
    count(KEPT_WITH_WAKER, 1);
    return true;
}

static void kept_thread_runs(const struct thread *thread, s32 cpu)
{
    struct cpu *home = state_of(thread->home);

    if (!home)
        return;
    count(MOVED_BY_TIMER, home->kept_too_long && cpu != thread->home);
    home->kept_from = NO_CPU;
    home->kept_until = 0;
}
