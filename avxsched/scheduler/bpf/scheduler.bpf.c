/* Core specialization on sched_ext, after Gottschlag and Bellosa, "Mechanism to Mitigate
 * AVX-Induced Frequency Reduction". This file holds the kernel's entry points.
 *
 * An AVX thread queues on an AVX CPU, a scalar thread on a scalar CPU, an undeclared one on either.
 * So each thread has a home where it gets its fair share. A scalar thread reaches an AVX CPU only
 * as a spill, when that CPU has nothing else to do.
 */
#include "hotplug.h"
#include "placement.h"
#include "turns.h"

/* The kernel offers sched_ext to GPL-compatible programs only. */
char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* How far behind the running thread a newcomer must be to take its place. */
#define PREEMPTION_LEAD_NS NS_PER_MS

s32 CALLBACK(on_select_cpu, struct task_struct *p, s32 prev_cpu)
{
    struct thread *thread = thread_of(p);
    s32 here = bpf_get_smp_processor_id();

    if (!thread)
        return prev_cpu;
    return stays_with_waker(p, thread, here) ? here : choose_cpu(p, thread);
}

/* Makes the thread's home CPU schedule, if it is idle or the thread should preempt it. */
static void kick_home(struct task_struct *p, struct thread *thread, u64 flags)
{
    s32 cpu = thread->home;
    struct cpu *home = state_of(cpu);

    if (thread->choice == CHOSEN_WITH_WAKER)
        return;

    enum occupant occupant = home->occupant;
    bool is_behind = before(account_of(thread)->vtime + PREEMPTION_LEAD_NS, home->running_vtime);

    count(PREEMPTIONS, occupant == SPILL);
    if (occupant == SPILL || (occupant == RESIDENT && is_behind))
        kick(cpu, SCX_KICK_PREEMPT);
    else if (cpu != scx_bpf_task_cpu(p))
        /* That CPU's lock is not held, so it may go idle or take a spill before the insertion. */
        kick(cpu, occupant == NOBODY ? SCX_KICK_PREEMPT : 0);
    else if (!(flags & SCX_ENQ_WAKEUP))
        kick(cpu, SCX_KICK_IDLE);
}

void CALLBACK(on_enqueue, struct task_struct *p, u64 flags)
{
    struct thread *thread = thread_of(p);
    s32 cpu = scx_bpf_task_cpu(p);
    u64 now = bpf_ktime_get_ns();

    if (!thread) {
        dsq_insert_vtime(p, queue_of(cpu, OVERDUE), SLICE_NS, now);
        kick(cpu, SCX_KICK_IDLE);
        return;
    }

    enum avxsched_type type = type_of(p, thread);

    leave_home(thread);
    /* on_select_cpu runs only for a thread that was asleep. */
    if (thread->waiting_since || thread->choice == NOT_CHOSEN || !may_queue_on(p, type, cpu))
        cpu = choose_cpu(p, thread);
    update_weight(p, thread);
    set_home(thread, cpu);
    thread->queued_as = type;
    if (!thread->waiting_since)
        thread->waiting_since = now;

    struct position position = position_of(p, thread, scx_bpf_task_cpu(p), now);

    dsq_insert_vtime(p, position.queue, SLICE_NS, position.key);
    if (thread->is_set_aside) {
        /* The CPU was claimed for this thread, and counts as idle again only once it has woken. */
        if (thread->choice == CHOSEN_IDLE)
            kick(cpu, 0);
        return;
    }
    /* No CPU is to steal a thread that is kept with its waker, unless the timer wakes one. */
    if (thread->choice == CHOSEN_BUSY ||
        (thread->choice == CHOSEN_WITH_WAKER && config.placement == PLACEMENT_MOVE))
        set_membership(WAITING + position.queue % QUEUES_PER_CPU, cpu, true);
    kick_home(p, thread, flags);
    if (thread->choice != CHOSEN_BUSY || type != AVXSCHED_SCALAR)
        return;
    /* Find it a CPU to spill to. The one that it leaves is about to idle, but not yet known to. */
    if (!wake_idle_cpu_to_steal(p, AVXSCHED_AVX, cpu) && flags & SCX_ENQ_LAST)
        kick(scx_bpf_task_cpu(p), SCX_KICK_IDLE);
}

static void keep_running(struct task_struct *p, struct thread *thread)
{
    p->scx.slice = SLICE_NS;
    begin_turn(p, thread);
}

/* Runs the thread of this CPU with the least virtual time. `thread` is prev's, if runnable. */
static bool run_resident(s32 cpu, struct cpu *state, struct task_struct *prev,
                         struct thread *thread)
{
    struct candidate best = {.queue = NO_QUEUE};
    enum avxsched_type type = thread ? type_of(prev, thread) : AVXSCHED_UNDECLARED;
    bool suits_cpu = type == AVXSCHED_UNDECLARED || type == cpu_type(cpu);
    /* An undeclared thread leaves an AVX CPU for an idle scalar one if any AVX thread waits. */
    bool makes_room = thread && type == AVXSCHED_UNDECLARED && is_avx(cpu) &&
                      has_members(WAITING + AVXSCHED_AVX) &&
                      find_idle_home(prev, AVXSCHED_SCALAR, cpu) != NO_CPU;

    if (thread && thread->home == cpu && suits_cpu && !makes_room)
        best = (struct candidate){account_of(thread)->vtime, NO_QUEUE, true};
    consider_head(&best, cpu, cpu_type(cpu));
    consider_head(&best, cpu, AVXSCHED_UNDECLARED);
    if (!best.exists)
        return false;
    if (before(state->clock, best.vtime))
        state->clock = best.vtime;
    if (thread && best.queue == NO_QUEUE) {
        keep_running(prev, thread);
        return true;
    }
    /* Another CPU may have emptied the best queue. */
    return dsq_move_to_local(best.queue) || dsq_move_to_local(queue_of(cpu, cpu_type(cpu))) ||
           dsq_move_to_local(queue_of(cpu, AVXSCHED_UNDECLARED));
}

/* A spill goes on unless a scalar CPU is free for it, or a waiting thread has had less time. */
static void continue_or_replace_spill(struct task_struct *p, struct thread *thread, s32 cpu)
{
    struct cpu *home = state_of(thread->home);

    if (find_idle_home(p, AVXSCHED_SCALAR, thread->home) == NO_CPU &&
        !steal_from(cpu, OVERDUE + AVXSCHED_SCALAR) &&
        !steal_next_spill(thread->home, account_of(thread)->vtime - home->clock,
                          weighted(thread, SLICE_NS)))
        keep_running(p, thread);
}

static void run_next(s32 cpu, struct cpu *state, struct task_struct *prev, struct thread *thread)
{
    bool is_overdue_turn = !state->overdue_had_turn;

    state->overdue_had_turn = false;
    if ((is_overdue_turn && run_overdue(cpu, state)) || run_resident(cpu, state, prev, thread) ||
        run_overdue(cpu, state) || steal(cpu, cpu_type(cpu)) || steal(cpu, AVXSCHED_UNDECLARED) ||
        !is_avx(cpu))
        return;
    if (thread && state->occupant == SPILL)
        continue_or_replace_spill(prev, thread, cpu);
    else
        steal(cpu, AVXSCHED_SCALAR);
}

void CALLBACK(on_dispatch, s32 cpu, struct task_struct *prev)
{
    struct cpu *state = state_of(cpu);
    struct thread *thread = prev && (prev->scx.flags & SCX_TASK_QUEUED) ? thread_of(prev) : NULL;

    if (thread)
        charge(prev, thread);

    u64 now = bpf_ktime_get_ns();
    bool is_throttled = thread && throttled_until(prev, thread, now);

    /* Others of its group may be waiting here. */
    if (is_throttled || now >= state->review_at)
        review_queues(cpu, now);
    shorten_slice_if_crowded(cpu);
    run_next(cpu, state, prev, is_throttled ? NULL : thread);
    update_waiting_sets(cpu);
}

void CALLBACK(on_tick, struct task_struct *p)
{
    s32 cpu = scx_bpf_task_cpu(p);

    if (bpf_ktime_get_ns() < state_of(cpu)->kept_until)
        return;
    update_waiting_sets(cpu);
    wake_cpu_for_head(cpu, OVERDUE + cpu_type(cpu));
    wake_cpu_for_head(cpu, OVERDUE + AVXSCHED_UNDECLARED);
    wake_cpu_for_head(cpu, cpu_type(cpu));
    wake_cpu_for_head(cpu, AVXSCHED_UNDECLARED);
}

static bool is_misplaced(const struct task_struct *p, const struct thread *thread, s32 cpu)
{
    return !is_avx(cpu) && type_of(p, thread) == AVXSCHED_AVX;
}

/* The kernel calls on_quiescent and then this around every change of cgroup or nice value. */
void CALLBACK(on_runnable, struct task_struct *p)
{
    struct thread *thread = thread_of(p);

    if (thread && !thread->group && (thread->group = group_id_of(p))) {
        thread->group_load = p->scx.weight;
        add_group_load(thread->group, thread->group_load);
    }
}

void CALLBACK(on_running, struct task_struct *p)
{
    s32 cpu = scx_bpf_task_cpu(p);
    struct thread *thread = thread_of(p);
    struct cpu *state = state_of(cpu);

    if (!thread)
        return;
    state->charged_at = bpf_ktime_get_ns();
    if (thread->choice == CHOSEN_WITH_WAKER) {
        struct cpu *home = state_of(thread->home);

        count(MOVED_BY_TIMER, home->kept_too_long && cpu != thread->home);
        home->kept_from = NO_CPU;
        home->kept_until = 0;
    }
    begin_turn(p, thread);
    if (state->running_type == AVXSCHED_AVX && thread->waiting_since)
        count(AVX_WAIT_NS, state->charged_at - thread->waiting_since);
    count(MIGRATIONS, thread->last_cpu != NO_CPU && thread->last_cpu != cpu);
    thread->last_cpu = cpu;
    /* While it waited, its affinity may have gained an AVX CPU, or its group used up its quota. */
    if (is_misplaced(p, thread, cpu) || throttled_until(p, thread, state->charged_at))
        kick(cpu, SCX_KICK_PREEMPT);
    thread->waiting_since = 0;
    thread->choice = NOT_CHOSEN;
}

void CALLBACK(on_quiescent, struct task_struct *p)
{
    struct thread *thread = thread_of(p);

    if (!thread)
        return;
    leave_home(thread);
    if (thread->group) {
        charge_group(thread, bpf_ktime_get_ns());
        add_group_load(thread->group, -(s64)thread->group_load);
        thread->group = 0;
    }
}

static bool spill_should_end(struct task_struct *p, const struct thread *thread, s32 cpu)
{
    return has_members(WAITING + AVXSCHED_AVX) || has_members(WAITING + AVXSCHED_UNDECLARED) ||
           waiting_in_pair(cpu, OVERDUE) > 0 ||
           find_idle_home(p, AVXSCHED_SCALAR, thread->home) != NO_CPU;
}

/* The system call schedules next, so a slice of 0 takes effect before it returns. */
static void take_mark(struct task_struct *p, struct thread *thread, enum avxsched_type mark)
{
    s32 cpu = scx_bpf_task_cpu(p);

    count(TYPE_CHANGES, mark != mark_of(p, thread));
    thread->mark = mark;
    thread->exec_id = p->self_exec_id;
    if (is_misplaced(p, thread, cpu)) {
        p->scx.slice = 0;
        return;
    }
    begin_turn(p, thread);
    if (thread->home != cpu && spill_should_end(p, thread, cpu))
        p->scx.slice = 0;
}

bool CALLBACK(on_yield, struct task_struct *p, struct task_struct *to)
{
    struct pt_regs *registers = (struct pt_regs *)bpf_task_pt_regs(p);
    struct thread *thread = thread_of(p);
    u64 mark = registers->di - AVXSCHED_MARK_MAGIC;

    if (to || !thread)
        return false;
    charge(p, thread);
    if (registers->orig_ax == NR_SCHED_YIELD && mark <= AVXSCHED_AVX) {
        take_mark(p, thread, mark);
    } else {
        /* Without the cost of the slice, it would often be chosen again at once. */
        account_of(thread)->vtime += weighted(thread, SLICE_NS);
        p->scx.slice = 0;
    }
    return false;
}

s32 SLEEPABLE_CALLBACK(on_init_task, struct task_struct *p, struct scx_init_task_args *args)
{
    struct thread *thread = bpf_task_storage_get(&threads, p, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
    struct thread *parent = thread_of(bpf_get_current_task_btf());

    if (!thread)
        return -ENOMEM;
    thread->weight = SCX_WEIGHT_NICE_0 * WEIGHT_SCALE;
    thread->on_scalar.cpu = thread->on_avx.cpu = thread->home = thread->last_cpu = NO_CPU;
    /* A fork copies the runtime's nesting depth; a new thread starts outside every region. */
    if (args->fork && p->pid == p->tgid && parent) {
        thread->mark = parent->mark;
        thread->exec_id = parent->exec_id;
    }
    return 0;
}

static int on_timer(void *map, u32 *key, struct timer_slot *slot)
{
    s32 cpu = *key / TIMERS_PER_CPU, kind = *key % TIMERS_PER_CPU;
    s32 first_choice = state_of(cpu)->kept_from;

    if (kind == SLICE_TIMER) {
        kick(cpu, SCX_KICK_PREEMPT);
    } else if (kind == THROTTLE_TIMER) {
        request_review(cpu);
    } else if (first_choice != NO_CPU) {
        /* The thread that was kept with its waker has not run yet, so have that CPU steal it. */
        state_of(cpu)->kept_too_long = true;
        kick(first_choice, 0);
    }
    return 0;
}

s32 SLEEPABLE_CALLBACK(on_init)
{
    int n, cpu_ids = scx_bpf_nr_cpu_ids();

    bpf_for(n, 0, cpu_ids * QUEUES_PER_CPU) {
        if (scx_bpf_create_dsq(n, -1))
            return -ENOMEM;
    }
    bpf_for(n, 0, cpu_ids * TIMERS_PER_CPU) {
        struct timer_slot *slot = bpf_map_lookup_elem(&timers, &(u32){n});

        if (!slot || bpf_timer_init(&slot->timer, &timers, CLOCK_MONOTONIC) ||
            bpf_timer_set_callback(&slot->timer, on_timer))
            return -ENOMEM;
    }

    /* A CPU may have come online since the loader was given its list. */
    const struct cpumask *online = scx_bpf_get_online_cpumask();

    bpf_for(n, 0, cpu_ids) {
        if (bpf_cpumask_test_cpu(n, online)) {
            add_to_topology(n);
            set_online(n, true);
        }
    }
    scx_bpf_put_cpumask(online);
    return 0;
}

void CALLBACK(on_exit, struct scx_exit_info *info)
{
    has_stopped = true;
    say("avxsched: the kernel stopped the scheduler: %s. %s", info->reason, info->msg);
}

SEC(".struct_ops.link")
struct sched_ext_ops avxsched = {
    .select_cpu = (void *)on_select_cpu,
    .enqueue = (void *)on_enqueue,
    .dispatch = (void *)on_dispatch,
    .tick = (void *)on_tick,
    .runnable = (void *)on_runnable,
    .running = (void *)on_running,
    .stopping = (void *)on_stopping,
    .quiescent = (void *)on_quiescent,
    .yield = (void *)on_yield,
    .init_task = (void *)on_init_task,
    .cgroup_init = (void *)on_cgroup_init,
    .cgroup_exit = (void *)on_cgroup_exit,
    .cgroup_set_weight = (void *)on_cgroup_set_weight,
    .cgroup_set_idle = (void *)on_cgroup_set_idle,
    .cgroup_set_bandwidth = (void *)on_cgroup_set_bandwidth,
    .cpu_online = (void *)on_cpu_online,
    .cpu_offline = (void *)on_cpu_offline,
    .init = (void *)on_init,
    .exit = (void *)on_exit,
    /* Without ENQ_LAST, a thread that is alone on the wrong CPU would stay there. */
    .flags = SCX_OPS_ENQ_LAST | SCX_OPS_ENQ_EXITING,
    .name = AVXSCHED_SCHEDULER_NAME,
};
