/* A thread's type, and its account of virtual time: CPU time divided by weight. */
#pragma once

#include "cgroups.h"

#define SLICE_NS (3 * NS_PER_MS)
/* How far a thread can get behind its CPU's clock by sleeping, and ahead of it by running. */
#define MAX_CREDIT_NS SLICE_NS
#define MAX_DEBT_NS (100 * NS_PER_MS)

struct account {
    u64 vtime;
    s32 cpu; /* whose clock `vtime` goes by */
};

/* Why a CPU was chosen for a thread. */
enum choice { NOT_CHOSEN, CHOSEN_IDLE, CHOSEN_BUSY, CHOSEN_WITH_WAKER };

struct thread {
    /* Each type of CPU charges only for its own time. With one account, a thread that had just used
     * up a slice of scalar time would start its region at the back of the AVX queue. */
    struct account on_scalar, on_avx;
    u64 exec_id; /* the program that `mark` came from */
    u64 waiting_since;
    u64 own_license_until;
    u32 own_license_core;
    u64 group;        /* its cgroup's id while it is runnable, or 0 */
    u64 uncharged_ns; /* time that it has run, and that its group has not been charged for */
    u32 group_load;   /* its part of its group's load */
    u32 weight;       /* from flat_weight() */
    u32 load;         /* its part of its home's load */
    bool is_set_aside;
    s64 lead; /* over its home's clock, when it was set aside */
    s32 home; /* the CPU that it queues on, and whose clock it goes by */
    s32 last_cpu;
    enum avxsched_type mark;
    enum avxsched_type queued_as;
    enum choice choice;
};

struct {
    __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __type(key, int);
    __type(value, struct thread);
} threads SEC(".maps");

static struct thread *thread_of(struct task_struct *p)
{
    return bpf_task_storage_get(&threads, p, NULL, 0);
}

static enum avxsched_type mark_of(const struct task_struct *p, const struct thread *thread)
{
    return thread->exec_id == p->self_exec_id ? thread->mark : AVXSCHED_UNDECLARED;
}

/* The mark, unless the thread's affinity allows no CPU of that type: it would then starve. */
static enum avxsched_type type_of(const struct task_struct *p, const struct thread *thread)
{
    enum avxsched_type mark = mark_of(p, thread);
    const struct cpumask *homes = cpu_set(HOMES_OF + mark);

    return bpf_cpumask_intersects(homes, p->cpus_ptr) ? mark : AVXSCHED_UNDECLARED;
}

static struct account *account_of(struct thread *thread)
{
    return is_avx(thread->home) ? &thread->on_avx : &thread->on_scalar;
}

static u64 weighted(const struct thread *thread, u64 ns)
{
    return ns * (SCX_WEIGHT_NICE_0 * WEIGHT_SCALE) / thread->weight;
}

static void update_weight(const struct task_struct *p, struct thread *thread)
{
    thread->weight =
        thread->group ? flat_weight(thread->group, p->scx.weight) : p->scx.weight * WEIGHT_SCALE;
}

/* Where the thread last was as that type, or else anywhere that it may queue. */
static s32 usual_cpu(const struct task_struct *p, const struct thread *thread,
                     enum avxsched_type type)
{
    s32 cpu = type == AVXSCHED_AVX      ? thread->on_avx.cpu
              : type == AVXSCHED_SCALAR ? thread->on_scalar.cpu
                                        : scx_bpf_task_cpu(p);

    if (!may_queue_on(p, type, cpu))
        cpu = any_allowed(p, HOMES_OF + type);
    return cpu == NO_CPU ? scx_bpf_task_cpu(p) : cpu;
}

static void leave_home(struct thread *thread)
{
    if (thread->load)
        __sync_fetch_and_sub(&state_of(thread->home)->load, thread->load);
    thread->load = 0;
}

/* Makes `cpu` the thread's home. It stays as far ahead of the new clock as it was of the old one.
 * A new thread starts a slice ahead, or a chain of forks could keep all others waiting. */
__noinline int set_home(struct thread *thread __arg_nonnull, s32 cpu)
{
    struct cpu *home = state_of(cpu);

    leave_home(thread);
    thread->home = cpu;
    thread->load = thread->weight;
    __sync_fetch_and_add(&home->load, thread->load);

    struct account *account = account_of(thread);
    s64 debt = account->cpu == NO_CPU ? weighted(thread, SLICE_NS)
                                      : account->vtime - state_of(account->cpu)->clock;

    if (thread->is_set_aside)
        debt = thread->lead;
    thread->is_set_aside = false;
    account->vtime = home->clock + clamp(debt, -MAX_CREDIT_NS, weighted(thread, MAX_DEBT_NS));
    account->cpu = cpu;
    return 0;
}

/* Takes a throttled thread out of its home's load. It keeps its lead, so that the threads of a
 * group go on in the same order, however far others advance the clock meanwhile. */
static void set_aside(struct thread *thread)
{
    if (thread->is_set_aside)
        return;
    leave_home(thread);
    thread->lead = account_of(thread)->vtime - state_of(thread->home)->clock;
    thread->is_set_aside = true;
}
