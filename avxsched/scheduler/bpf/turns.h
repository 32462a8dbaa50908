/* A thread's turn on a CPU: its start, the charge for it, and its end. */
#pragma once

#include "fair.h"

#define GROUP_BATCH_NS (NS_PER_MS / 4)

static void charge_group(struct thread *thread, u64 now)
{
    charge_groups(thread->group, thread->uncharged_ns, now);
    thread->uncharged_ns = 0;
}

/* Charges the running thread for the time since it was last charged. */
__noinline int charge(struct task_struct *p __arg_trusted, struct thread *thread __arg_nonnull)
{
    s32 cpu = scx_bpf_task_cpu(p);
    struct cpu *state = state_of(cpu);

    if (state->occupant == NOBODY)
        return 0;

    struct account *account = account_of(thread);
    u64 now = bpf_ktime_get_ns(), ran = now - state->charged_at;

    count(UNDECLARED_NS + state->running_type, ran);
    account->vtime += weighted(thread, ran - take_discount(thread, cpu, state, now));
    state->charged_at = now;
    /* In batches, because all CPUs share a group's accounts. */
    if (thread->group && (thread->uncharged_ns += ran) >= GROUP_BATCH_NS)
        charge_group(thread, now);

    /* A spill keeps nobody waiting at its home, so it runs up a debt of two slices at most. */
    u64 limit = state_of(thread->home)->clock + weighted(thread, 2 * SLICE_NS);

    if (state->occupant == SPILL && before(limit, account->vtime))
        account->vtime = limit;
    return 0;
}

/* Called again whenever the thread gets a new slice or a new type. A spill keeps its account on a
 * scalar CPU, so that borrowed time is shared out by weight like any other. */
__noinline int begin_turn(struct task_struct *p __arg_trusted, struct thread *thread __arg_nonnull)
{
    s32 cpu = scx_bpf_task_cpu(p);
    struct cpu *state = state_of(cpu);
    enum avxsched_type type = type_of(p, thread);
    bool is_spill = type == AVXSCHED_SCALAR && is_avx(cpu);
    s32 home = is_spill ? usual_cpu(p, thread, type) : cpu;

    update_weight(p, thread);
    if (home != thread->home || thread->load != thread->weight)
        set_home(thread, home);
    state->occupant = is_spill ? SPILL : RESIDENT;
    state->running_type = type;
    state->running_vtime = account_of(thread)->vtime;
    set_membership(SPILLING, cpu, is_spill);
    hold_license(thread, cpu, state, mark_of(p, thread) == AVXSCHED_AVX);
    return 0;
}

void CALLBACK(on_stopping, struct task_struct *p, bool runnable)
{
    s32 cpu = scx_bpf_task_cpu(p);
    struct thread *thread = thread_of(p);

    if (thread) {
        charge(p, thread);
        hold_license(thread, cpu, state_of(cpu), false);
        set_membership(SPILLING, cpu, false);
        state_of(cpu)->occupant = NOBODY;
    }
    /* If a real-time thread preempts it with slice left, the kernel keeps it on this CPU. */
    if (runnable)
        p->scx.slice = 0;
}
