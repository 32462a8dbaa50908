/* The backend for stock schedulers: narrows a thread's own mask to its AVX or its scalar part. */
#include <errno.h>
#include <pthread.h>

#include "runtime.h"

static PER_THREAD struct {
    struct cpus own;     /* as the program, its parent or an administrator set it */
    struct cpus applied; /* as this file left it */
    unsigned changes_seen;
} thread;

/* Threads whose masks were set lately. Comparing masks cannot reveal a change to the very mask
 * that was applied. */
static uintptr_t changed_threads[256];
static unsigned change_count;

void avxsched_affinity_expect_change(uintptr_t target)
{
    unsigned index = __atomic_fetch_add(&change_count, 1, __ATOMIC_RELAXED);

    __atomic_store_n(&changed_threads[index % COUNT(changed_threads)], target, __ATOMIC_RELAXED);
}

static bool take_expected_change(void)
{
    unsigned count = __atomic_load_n(&change_count, __ATOMIC_RELAXED);
    bool found = false;

    if (count == thread.changes_seen)
        return false;
    thread.changes_seen = count;
    uintptr_t id = syscall(SYS_gettid), handle = (uintptr_t)pthread_self();
    for (unsigned i = 0; i < COUNT(changed_threads); i++) {
        uintptr_t target = __atomic_load_n(&changed_threads[i], __ATOMIC_RELAXED);

        if (target == id || target == handle) {
            __atomic_store_n(&changed_threads[i], 0, __ATOMIC_RELAXED);
            found = true;
        }
    }
    return found;
}

static bool equal(const struct cpus *a, const struct cpus *b)
{
    for (unsigned i = 0; i < CPU_WORDS; i++)
        if (a->words[i] != b->words[i])
            return false;
    return true;
}

/* Not an assignment, which a compiler may turn into a call of memcpy. */
static void copy(struct cpus *to, const struct cpus *from)
{
    for (unsigned i = 0; i < CPU_WORDS; i++)
        to->words[i] = from->words[i];
}

/* Says once why marks move nothing, and returns false. */
static bool report_failure(const char *system_call)
{
    static bool reported;

    if (!__atomic_exchange_n(&reported, true, __ATOMIC_RELAXED))
        avxsched_report(system_call,
                        "failed with errno #, so marked code is not confined; the affinity backend "
                        "needs this system call, and at most # CPUs",
                        (uint64_t[]){errno, CPU_WORDS * CPUS_PER_WORD});
    return false;
}

static bool get_mask(struct cpus *mask)
{
    long bytes = syscall(SYS_sched_getaffinity, 0L, sizeof *mask, mask);

    if (bytes < 0)
        return report_failure("sched_getaffinity");
    for (unsigned i = bytes / sizeof *mask->words; i < CPU_WORDS; i++)
        mask->words[i] = 0;
    return true;
}

static bool set_mask(const struct cpus *mask)
{
    return syscall(SYS_sched_setaffinity, 0L, sizeof *mask, mask) == 0 ||
           report_failure("sched_setaffinity");
}

/* A thread with no CPU of the wanted kind keeps all that it has. */
static void choose_mask(enum avxsched_type type, struct cpus *mask)
{
    uint64_t any = 0;

    for (unsigned i = 0; i < CPU_WORDS; i++) {
        uint64_t avx = avxsched_settings.avx_cpus.words[i];

        mask->words[i] = thread.own.words[i] & (type == AVXSCHED_AVX ? avx : ~avx);
        any |= mask->words[i];
    }
    if (type == AVXSCHED_UNDECLARED || !any)
        copy(mask, &thread.own);
}

void avxsched_affinity_place(enum avxsched_type type)
{
    int saved_errno = errno;
    struct cpus current;

    if (get_mask(&current)) {
        if (take_expected_change() || !equal(&current, &thread.applied))
            copy(&thread.own, &current);
        choose_mask(type, &thread.applied);
        if (!equal(&thread.applied, &current) && !set_mask(&thread.applied))
            copy(&thread.applied, &current);
    }
    errno = saved_errno;
}

/* Writes no state, which the child of a vfork shares with its parent. If exec fails, the next mark
 * takes the restored mask for the program's own, which it is. */
void avxsched_affinity_before_exec(void)
{
    int saved_errno = errno;
    struct cpus current;

    if (get_mask(&current) && equal(&current, &thread.applied) && !equal(&current, &thread.own))
        set_mask(&thread.own);
    errno = saved_errno;
}
