/* The little that the scheduler uses of the kernel, in place of a generated vmlinux.h.
 * libbpf finds each field's real offset by name when it loads the program.
 */
#pragma once

#include <stdbool.h>

typedef unsigned char __u8;
typedef unsigned short __u16, __be16;
typedef int s32, __s32;
typedef unsigned u32, __u32, __be32, __wsum;
typedef long long s64, __s64;
typedef unsigned long long u64, __u64;

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

/* The build machine's <linux/bpf.h> may be too old for these. */
#define BPF_MAP_TYPE_HASH 1
#define BPF_MAP_TYPE_ARRAY 2
#define BPF_MAP_TYPE_PERCPU_ARRAY 6
#define BPF_MAP_TYPE_RINGBUF 27
#define BPF_MAP_TYPE_TASK_STORAGE 29
#define BPF_F_NO_PREALLOC 1
#define BPF_F_TIMER_CPU_PIN 2
#define BPF_LOCAL_STORAGE_GET_F_CREATE 1

#define MAX_CPUS 8192
#define ENOMEM 12
#define NS_PER_MS 1000000LL
#define CLOCK_MONOTONIC 1
#define NR_SCHED_YIELD 24
#define RUNTIME_INF (~0ULL)
#define PF_EXITING 0x00000004
#define PF_KTHREAD 0x00200000

#define SCX_OPS_ENQ_LAST (1ULL << 1)
#define SCX_OPS_ENQ_EXITING (1ULL << 2)
#define SCX_DSQ_LOCAL_ON (3ULL << 62)
#define SCX_ENQ_WAKEUP (1ULL << 0)
#define SCX_ENQ_LAST (1ULL << 41)
#define SCX_KICK_IDLE (1ULL << 0)
#define SCX_KICK_PREEMPT (1ULL << 1)
#define SCX_TASK_QUEUED (1U << 0)
#define SCX_WEIGHT_NICE_0 100
#define SCX_CPUPERF_ONE 1024

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct sched_ext_entity {
    u32 flags;
    u32 weight;
    u64 slice;
    u64 dsq_vtime;
};

struct task_struct {
    struct sched_ext_entity scx;
    const struct cpumask *cpus_ptr;
    u32 flags;
    int pid;
    int tgid;
    u64 self_exec_id;
};

struct pt_regs {
    unsigned long di;
    unsigned long orig_ax;
};

struct scx_init_task_args {
    bool fork;
};

struct kernfs_node {
    u64 id;
};

struct cgroup_subsys_state {
    struct cgroup *cgroup;
    struct cgroup_subsys_state *parent;
};

struct cgroup {
    struct cgroup_subsys_state self;
    struct kernfs_node *kn;
    int level;
};

struct scx_cgroup_init_args {
    u32 weight;
    u64 bw_period_us;
    u64 bw_quota_us;
    u64 bw_burst_us;
    bool sched_idle;
};

struct scx_exit_info {
    const char *reason;
    char *msg;
};

#pragma clang attribute pop

/* Kernel functions take one from plain memory too, if it is no smaller than the kernel's own. */
struct cpumask {
    u64 bits[MAX_CPUS / 64];
};

struct bpf_spin_lock {
    u32 val;
};

struct bpf_timer {
    u64 opaque[2];
};

struct bpf_iter_num {
    u64 opaque[1];
};

struct bpf_iter_scx_dsq {
    u64 opaque[6];
};

/* The kernel checks each program against its own prototype, so these need none. */
typedef void (*callback)(void);
#define CALLBACK(...) SEC("struct_ops") BPF_PROG(__VA_ARGS__)
#define SLEEPABLE_CALLBACK(...) SEC("struct_ops.s") BPF_PROG(__VA_ARGS__)

struct sched_ext_ops {
    callback select_cpu, enqueue, dispatch, tick, runnable, running, stopping, quiescent, yield;
    callback cgroup_init, cgroup_exit, cgroup_set_weight, cgroup_set_idle, cgroup_set_bandwidth;
    callback cpu_online, cpu_offline, init_task, init, exit;
    u64 flags;
    char name[128];
};

/* The kernel returns a bool in the low byte and leaves the rest of the register as it was, but
 * clang 14 tests all of it. So these functions are declared wider, and narrowed below. */
typedef u32 raw_bool;

s32 scx_bpf_create_dsq(u64 dsq, s32 node) __ksym;
s32 scx_bpf_dsq_nr_queued(u64 dsq) __ksym;
int bpf_iter_scx_dsq_new(struct bpf_iter_scx_dsq *it, u64 dsq, u64 flags) __ksym;
struct task_struct *bpf_iter_scx_dsq_next(struct bpf_iter_scx_dsq *it) __ksym;
void bpf_iter_scx_dsq_destroy(struct bpf_iter_scx_dsq *it) __ksym;

struct cgroup *scx_bpf_task_cgroup(struct task_struct *p) __ksym __weak;
void bpf_cgroup_release(struct cgroup *cgroup) __ksym;

const struct cpumask *scx_bpf_get_online_cpumask(void) __ksym;
void scx_bpf_put_cpumask(const struct cpumask *mask) __ksym;
u32 scx_bpf_nr_cpu_ids(void) __ksym;
s32 scx_bpf_task_cpu(const struct task_struct *p) __ksym;
void scx_bpf_kick_cpu(s32 cpu, u64 flags) __ksym;
u32 scx_bpf_cpuperf_cur(s32 cpu) __ksym;
const struct cpumask *scx_bpf_get_idle_cpumask(void) __ksym;
const struct cpumask *scx_bpf_get_idle_smtmask(void) __ksym;
void scx_bpf_put_idle_cpumask(const struct cpumask *mask) __ksym;
raw_bool scx_bpf_test_and_clear_cpu_idle(s32 cpu) __ksym;

raw_bool bpf_cpumask_test_cpu(u32 cpu, const struct cpumask *mask) __ksym;
raw_bool bpf_cpumask_empty(const struct cpumask *mask) __ksym;
raw_bool bpf_cpumask_intersects(const struct cpumask *a, const struct cpumask *b) __ksym;
u32 bpf_cpumask_any_and_distribute(const struct cpumask *a, const struct cpumask *b) __ksym;

#define scx_bpf_test_and_clear_cpu_idle(...) ((__u8)scx_bpf_test_and_clear_cpu_idle(__VA_ARGS__))
#define bpf_cpumask_test_cpu(...) ((__u8)bpf_cpumask_test_cpu(__VA_ARGS__))
#define bpf_cpumask_empty(...) ((__u8)bpf_cpumask_empty(__VA_ARGS__))
#define bpf_cpumask_intersects(...) ((__u8)bpf_cpumask_intersects(__VA_ARGS__))

/* Virtual times wrap around. */
static bool before(u64 a, u64 b)
{
    return (s64)(a - b) < 0;
}

static s64 clamp(s64 value, s64 low, s64 high)
{
    return value < low ? low : value > high ? high : value;
}
