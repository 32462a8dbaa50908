/* The kernel functions whose names differ between Linux 6.12 and 7.3, newest name first.
 *
 * libbpf looks a function up without its last ___suffix. A weak one that is missing, or that has
 * another signature, is null, and the verifier drops the branch that calls it.
 */
#pragma once

#include "kernel.h"

#define OPTIONAL __ksym __weak
#define CALL_EITHER(name, old_name, ...)                                                           \
    (bpf_ksym_exists(name) ? name(__VA_ARGS__) : old_name(__VA_ARGS__))

struct scx_bpf_dsq_insert_vtime_args {
    u64 dsq, slice, vtime, flags;
};

raw_bool __scx_bpf_dsq_insert_vtime(struct task_struct *p,
                                    struct scx_bpf_dsq_insert_vtime_args *args) OPTIONAL;
void scx_bpf_dsq_insert_vtime(struct task_struct *p, u64 dsq, u64 slice, u64 vtime,
                              u64 flags) OPTIONAL;
typeof(scx_bpf_dsq_insert_vtime) scx_bpf_dispatch_vtime OPTIONAL;

static void dsq_insert_vtime(struct task_struct *p, u64 dsq, u64 slice, u64 vtime)
{
    if (bpf_ksym_exists(__scx_bpf_dsq_insert_vtime))
        __scx_bpf_dsq_insert_vtime(p,
                                   &(struct scx_bpf_dsq_insert_vtime_args){dsq, slice, vtime, 0});
    else
        CALL_EITHER(scx_bpf_dsq_insert_vtime, scx_bpf_dispatch_vtime, p, dsq, slice, vtime, 0);
}

/* The kernel plans to give the ___v2 function the plain name. */
raw_bool scx_bpf_dsq_move_to_local___planned(u64 dsq, u64 flags) OPTIONAL;
raw_bool scx_bpf_dsq_move_to_local___v2___kept(u64 dsq, u64 flags) OPTIONAL;
raw_bool scx_bpf_dsq_move_to_local___v1(u64 dsq) OPTIONAL;
raw_bool scx_bpf_consume(u64 dsq) OPTIONAL;

static bool dsq_move_to_local(u64 dsq)
{
    if (bpf_ksym_exists(scx_bpf_dsq_move_to_local___planned))
        return (__u8)scx_bpf_dsq_move_to_local___planned(dsq, 0);
    if (bpf_ksym_exists(scx_bpf_dsq_move_to_local___v2___kept))
        return (__u8)scx_bpf_dsq_move_to_local___v2___kept(dsq, 0);
    return (__u8)CALL_EITHER(scx_bpf_dsq_move_to_local___v1, scx_bpf_consume, dsq);
}

typedef struct bpf_iter_scx_dsq dsq_iterator;
/* The iterator of the enclosing bpf_for_each. */
#define LOOP_ITERATOR (&___it)

raw_bool scx_bpf_dsq_move(dsq_iterator *it, struct task_struct *p, u64 dsq, u64 flags) OPTIONAL;
typeof(scx_bpf_dsq_move) scx_bpf_dispatch_from_dsq OPTIONAL;
typeof(scx_bpf_dsq_move) scx_bpf_dsq_move_vtime OPTIONAL;
typeof(scx_bpf_dsq_move) scx_bpf_dispatch_vtime_from_dsq OPTIONAL;
void scx_bpf_dsq_move_set_vtime(dsq_iterator *it, u64 vtime) OPTIONAL;
void scx_bpf_dispatch_from_dsq_set_vtime(dsq_iterator *it, u64 vtime) OPTIONAL;

static __always_inline bool dsq_move(dsq_iterator *it, struct task_struct *p, u64 dsq)
{
    return (__u8)CALL_EITHER(scx_bpf_dsq_move, scx_bpf_dispatch_from_dsq, it, p, dsq, 0);
}

static __always_inline bool dsq_move_vtime(dsq_iterator *it, struct task_struct *p, u64 dsq,
                                           u64 vtime)
{
    CALL_EITHER(scx_bpf_dsq_move_set_vtime, scx_bpf_dispatch_from_dsq_set_vtime, it, vtime);
    return (__u8)CALL_EITHER(scx_bpf_dsq_move_vtime, scx_bpf_dispatch_vtime_from_dsq, it, p, dsq,
                             0);
}
