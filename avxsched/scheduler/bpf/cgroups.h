/* cgroup cpu.weight and cpu.max, which the kernel leaves to the scheduler.
 *
 * The hierarchy is flattened: a group's weight is divided among its runnable threads and child
 * groups, which gives each thread one weight that every queue can use. CPUs balance their load in
 * whole threads, so that alone is not exact. A group that has had less time than its weight is
 * worth therefore weighs more until it has caught up, and the other way round.
 */
#pragma once

#include "cpus.h"

#define MAX_GROUPS (1 << 17)
#define MAX_DEPTH 32
/* A thread's weight is SCX_WEIGHT_NICE_0 times this at nice 0, so that it can be divided. */
#define WEIGHT_SCALE 1024
/* The most time that a group can be owed. Its weight is then tripled. */
#define MAX_OWED_NS (25 * NS_PER_MS * topology.cpu_count)
/* The kernel ejects a scheduler that keeps a thread waiting for 30 s, whatever the reason. */
#define MAX_THROTTLED_NS (15000 * NS_PER_MS)

struct group {
    struct bpf_spin_lock lock;
    bool is_idle;
    u32 weight;
    u64 parent;       /* 0 for the root */
    s64 load;         /* the weights of its runnable threads and of its runnable children */
    s64 child_load;   /* of the children alone */
    s64 parents_load; /* its own part of both sums in its parent */
    /* The CPU time that a child of weight 1 deserved, had it always been runnable. */
    u64 child_clock;
    u64 parents_clock; /* when `owed_ns` was last updated */
    s64 owed_ns;
    u64 quota_ns; /* 0 for no limit */
    u64 burst_ns;
    u64 period_ns;
    u64 period_end;
    s64 budget_ns; /* left in this period; a slice that overruns it is repaid from the next */
};

/* By cgroup id. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, MAX_GROUPS);
    __type(key, u64);
    __type(value, struct group);
} groups SEC(".maps");

static struct group *group_of(u64 id)
{
    return id ? bpf_map_lookup_elem(&groups, &id) : NULL;
}

/* The group of a thread, or 0 for the root, which needs no accounts. */
static u64 group_id_of(struct task_struct *p)
{
    if (!bpf_ksym_exists(scx_bpf_task_cgroup))
        return 0;

    struct cgroup *cgroup = scx_bpf_task_cgroup(p);
    u64 id = cgroup->level ? cgroup->kn->id : 0;

    bpf_cgroup_release(cgroup);
    return id;
}

/* Adds a thread's weight to a group, or with 0 passes a change of the group's own weight on. */
__noinline int add_group_load(u64 id, s64 load)
{
    bpf_repeat(MAX_DEPTH) {
        struct group *group = group_of(id), *parent = group ? group_of(group->parent) : NULL;

        if (!group)
            break;
        bpf_spin_lock(&group->lock);
        group->load += load;
        load = (group->load <= 0 ? 0 : group->is_idle ? 1 : group->weight) - group->parents_load;
        /* It is owed nothing for the time when it had nothing to run. */
        if (parent && !group->parents_load)
            group->parents_clock = parent->child_clock;
        group->parents_load += load;
        bpf_spin_unlock(&group->lock);
        if (!load || !parent)
            break;
        __sync_fetch_and_add(&parent->child_load, load);
        if (!parent->parent)
            break;
        id = group->parent;
    }
    return 0;
}

/* The weight, beside threads of the root group, of a runnable thread with that weight in `id`. */
__noinline u64 flat_weight(u64 id, u64 weight)
{
    u64 span = 2 * MAX_OWED_NS;

    weight *= WEIGHT_SCALE;
    bpf_repeat(MAX_DEPTH) {
        struct group *group = group_of(id);

        if (!group || !group->parent)
            break;

        s64 load = group->load, owed_ns = group->owed_ns;

        if (load > 0)
            weight = weight * group->parents_load / load;
        weight = weight * (WEIGHT_SCALE * (span + owed_ns) / (span - owed_ns)) / WEIGHT_SCALE;
        id = group->parent;
    }
    return clamp(weight, 1, 1 << 30);
}

/* Called with the group's lock held. */
static __always_inline void start_due_periods(struct group *group, u64 now)
{
    if (!group->quota_ns || now < group->period_end)
        return;

    u64 periods = (now - group->period_end) / group->period_ns + 1;
    s64 full = group->quota_ns + group->burst_ns;

    group->period_end += periods * group->period_ns;
    group->budget_ns += clamp(periods, 0, 1 << 16) * group->quota_ns;
    if (group->budget_ns > full)
        group->budget_ns = full;
}

/* Charges a group and its ancestors for CPU time. */
__noinline int charge_groups(u64 id, u64 ran_ns, u64 now)
{
    s64 max_owed = MAX_OWED_NS;

    bpf_repeat(MAX_DEPTH) {
        struct group *group = group_of(id), *parent = group ? group_of(group->parent) : NULL;

        if (!group || !parent)
            break;

        s64 siblings = parent->child_load;

        if (siblings > 0)
            __sync_fetch_and_add(&parent->child_clock, ran_ns / (u64)siblings);
        bpf_spin_lock(&group->lock);
        u64 clock = parent->child_clock;
        s64 deserved_ns = clamp(clock - group->parents_clock, 0, 1LL << 40) * group->parents_load;

        group->parents_clock = clock;
        group->owed_ns = clamp(group->owed_ns + deserved_ns - ran_ns, -max_owed, max_owed);
        if (group->quota_ns) {
            start_due_periods(group, now);
            if (group->budget_ns > -(s64)(MAX_THROTTLED_NS / group->period_ns * group->quota_ns))
                group->budget_ns -= ran_ns;
        }
        bpf_spin_unlock(&group->lock);
        id = group->parent;
    }
    return 0;
}

/* If the group or an ancestor has used up its quota: when to look again. Otherwise 0. */
__noinline u64 group_throttled_until(u64 id, u64 now)
{
    bpf_repeat(MAX_DEPTH) {
        struct group *group = group_of(id);

        if (!group)
            break;
        if (group->quota_ns && group->budget_ns <= 0) {
            bpf_spin_lock(&group->lock);
            start_due_periods(group, now);
            u64 until = group->quota_ns && group->budget_ns <= 0 ? group->period_end : 0;

            bpf_spin_unlock(&group->lock);
            if (until)
                return until;
        }
        id = group->parent;
    }
    return 0;
}

static void set_bandwidth(struct group *group, u64 period_us, u64 quota_us, u64 burst_us)
{
    u64 now = bpf_ktime_get_ns();

    bpf_spin_lock(&group->lock);
    group->period_ns = period_us * 1000;
    group->burst_ns = burst_us * 1000;
    group->budget_ns = group->quota_ns = quota_us == RUNTIME_INF ? 0 : quota_us * 1000;
    group->period_end = now + group->period_ns;
    bpf_spin_unlock(&group->lock);
}

s32 SLEEPABLE_CALLBACK(on_cgroup_init, struct cgroup *cgroup, struct scx_cgroup_init_args *args)
{
    u64 id = cgroup->kn->id;
    struct group new = {.weight = args->weight}, *group;

    if (cgroup->level)
        new.parent = cgroup->self.parent->cgroup->kn->id;
    if (bpf_core_field_exists(args->sched_idle))
        new.is_idle = args->sched_idle;
    if (bpf_map_update_elem(&groups, &id, &new, 0) || !(group = group_of(id)))
        return -ENOMEM;
    if (bpf_core_field_exists(args->bw_quota_us))
        set_bandwidth(group, args->bw_period_us, args->bw_quota_us, args->bw_burst_us);
    return 0;
}

void SLEEPABLE_CALLBACK(on_cgroup_exit, struct cgroup *cgroup)
{
    u64 id = cgroup->kn->id;

    /* An exiting thread can outlive its group, and would leave its load in the parent. */
    add_group_load(id, -(1LL << 60));
    bpf_map_delete_elem(&groups, &id);
}

void CALLBACK(on_cgroup_set_weight, struct cgroup *cgroup, u32 weight)
{
    struct group *group = group_of(cgroup->kn->id);

    if (group)
        group->weight = weight;
    add_group_load(cgroup->kn->id, 0);
}

void CALLBACK(on_cgroup_set_idle, struct cgroup *cgroup, bool is_idle)
{
    struct group *group = group_of(cgroup->kn->id);

    if (group)
        group->is_idle = is_idle;
    add_group_load(cgroup->kn->id, 0);
}
