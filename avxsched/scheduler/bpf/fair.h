/* --fair: how long each core has been slowed, and how much less a thread there is charged.
 * After Gottschlag et al., "Fair Scheduling for AVX2 and AVX-512 Workloads", ATC 2021.
 */
#pragma once

#include "threads.h"

/* How long a core stays slow after AVX code, from Gottschlag and Bellosa. */
#define RECOVERY_NS (2 * NS_PER_MS)

struct core_license {
    struct bpf_spin_lock lock;
    u32 holders; /* SMT siblings that run a marked thread */
    u64 until;
    u64 slowed_ns; /* in all, up to `updated_at` */
    u64 updated_at;
} __attribute__((aligned(64)));

/* By the core's first CPU. The loader sets the size. */
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __type(key, s32);
    __type(value, struct core_license);
} licenses SEC(".maps");

/* Adds to the holders of the core's license. Returns the time that it has been slowed so far. */
__noinline u64 update_license(s32 core, s32 new_holders, u64 now)
{
    struct core_license *license = bpf_map_lookup_elem(&licenses, &core);

    if (!license)
        return 0;
    bpf_spin_lock(&license->lock);
    u64 slow_until = license->holders || now < license->until ? now : license->until;

    if (slow_until > license->updated_at)
        license->slowed_ns += slow_until - license->updated_at;
    if (now > license->updated_at)
        license->updated_at = now;
    if (new_holders < 0)
        license->until = now + RECOVERY_NS;
    license->holders += new_holders;
    u64 slowed_ns = license->slowed_ns;

    bpf_spin_unlock(&license->lock);
    return slowed_ns;
}

/* Notes whether the CPU runs marked code from `charged_at` on. */
static void hold_license(struct thread *thread, s32 cpu, struct cpu *state, bool holds)
{
    u32 core = config_of(cpu)->core;

    if (!config.license_loss)
        return;
    if (state->holds_license) {
        thread->own_license_core = core;
        thread->own_license_until = state->charged_at + RECOVERY_NS;
    }
    state->slowed_seen = update_license(core, holds - state->holds_license, state->charged_at);
    state->holds_license = holds;
}

/* The time that the running thread has lost to the AVX code of others since `charged_at`. */
static u64 take_discount(const struct thread *thread, s32 cpu, struct cpu *state, u64 now)
{
    u32 core = config_of(cpu)->core;

    if (!config.license_loss || state->holds_license)
        return 0;

    u64 slowed_ns = update_license(core, 0, now);
    s64 ran = now - state->charged_at, slowed = slowed_ns - state->slowed_seen;

    state->slowed_seen = slowed_ns;
    if (thread->own_license_core == core)
        slowed -= clamp(thread->own_license_until - state->charged_at, 0, ran);

    u64 discount = (u64)clamp(slowed, 0, ran) * config.license_loss / LICENSE_LOSS_UNIT;

    count(DISCOUNT_NS, discount);
    return discount;
}
