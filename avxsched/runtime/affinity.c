/* The backend for stock schedulers. Inside a region a thread's mask is narrowed to the AVX CPUs.
 * Outside, the thread has its own mask: the one that it would have without avxsched.
 */
#include "runtime.h"

static PER_THREAD struct {
    struct cpus own; /* when the last region began */
    /* What to ask the kernel for, to get `own` back. From Linux 6.2 it keeps a request when the
     * cpuset grows, so a thread that nobody pinned must ask for all CPUs. */
    struct cpus request;
    volatile bool is_changing; /* between the system calls of a mark */
} thread;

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

/* Sets `part` to the AVX or the scalar CPUs of `mask`, and returns whether there are any. */
static bool take_part(struct cpus *part, const struct cpus *mask, enum avxsched_type type)
{
    uint64_t any = 0;

    for (unsigned i = 0; i < CPU_WORDS; i++) {
        uint64_t avx = avxsched_settings.avx_cpus.words[i];

        part->words[i] = mask->words[i] & (type == AVXSCHED_AVX ? avx : ~avx);
        any |= part->words[i];
    }
    return any;
}

static bool is_part(const struct cpus *part, const struct cpus *mask, enum avxsched_type type)
{
    struct cpus expected;

    return take_part(&expected, mask, type) && equal(part, &expected);
}

/* Says once why marks move nothing, and returns false. */
static bool report_failure(const char *system_call, long result)
{
    REPORT_ONCE(system_call,
                "failed with errno #, so marked code is not confined; the affinity backend "
                "needs this system call, and at most # CPUs",
                (uint64_t[]){-result, MAX_CPUS});
    return false;
}

static bool get_mask(struct cpus *mask)
{
    long bytes = avxsched_syscall(SYS_sched_getaffinity, 0L, sizeof *mask, mask);

    if (bytes < 0)
        return report_failure("sched_getaffinity", bytes);
    for (unsigned i = bytes / sizeof *mask->words; i < CPU_WORDS; i++)
        mask->words[i] = 0;
    return true;
}

/* EINVAL only means that the cpuset has none of these CPUs. */
static bool set_mask(const struct cpus *mask)
{
    long result = avxsched_syscall(SYS_sched_setaffinity, 0L, sizeof *mask, mask);

    return result == 0 || (result != -EINVAL && report_failure("sched_setaffinity", result));
}

static bool request_gives(const struct cpus *mask)
{
    struct cpus given;

    return set_mask(&thread.request) && get_mask(&given) && equal(&given, mask);
}

/* The kernel does not say whether a mask comes from a pin or from the cpuset, so try it out. */
static void adopt(const struct cpus *own)
{
    copy(&thread.own, own);
    if (request_gives(own))
        return;
    for (unsigned i = 0; i < CPU_WORDS; i++)
        thread.request.words[i] = UINT64_MAX;
    if (!request_gives(own))
        copy(&thread.request, own);
}

static void narrow(void)
{
    struct cpus own, avx;

    if (!get_mask(&own))
        return;
    if (!take_part(&avx, &own, AVXSCHED_AVX)) {
        REPORT_ONCE("affinity",
                    "thread # may use no AVX CPU, so its marked code is not confined; "
                    "allow such threads both AVX and scalar CPUs",
                    (uint64_t[]){avxsched_syscall(SYS_gettid)});
    } else if (!equal(&avx, &own)) {
        if (!equal(&own, &thread.own))
            adopt(&own);
        avxsched_thread.is_narrowed = true;
        set_mask(&avx);
    }
}

/* Undoes a narrowing to one part of the own mask, unless the thread has been pinned since. */
static void widen(enum avxsched_type narrowed_to)
{
    struct cpus found, given;

    if (!get_mask(&found) || !set_mask(&thread.request) ||
        is_part(&found, &thread.own, narrowed_to))
        return;
    /* A change of the cpuset would explain both masks. Anything else was a pin. */
    if (get_mask(&given) && !equal(&found, &given) && !is_part(&found, &given, narrowed_to))
        set_mask(&found);
}

/* With its own mask alone, the thread would stay on the AVX CPU that it is on. That is better only
 * if it would have to wait for a scalar CPU while this one idles. */
static bool move_to_scalar_cpu(void)
{
    struct cpus mask;

    return !avxsched_thread.saw_every_cpu_busy && get_mask(&mask) &&
           is_part(&mask, &thread.own, AVXSCHED_AVX) &&
           take_part(&mask, &thread.own, AVXSCHED_SCALAR) && set_mask(&mask);
}

void avxsched_affinity_place(enum avxsched_type type)
{
    static const struct cpus unknown;

    /* A signal handler has jumped out of a mark. The mask that was left must not pass for a pin. */
    if (thread.is_changing) {
        if (avxsched_thread.is_narrowed)
            set_mask(&thread.request);
        copy(&thread.own, &unknown);
        avxsched_thread.is_narrowed = false;
    }
    thread.is_changing = true;
    if (type == AVXSCHED_AVX && !avxsched_thread.is_narrowed) {
        narrow();
    } else if (type != AVXSCHED_AVX && avxsched_thread.is_narrowed) {
        widen(type == AVXSCHED_SCALAR && move_to_scalar_cpu() ? AVXSCHED_SCALAR : AVXSCHED_AVX);
        avxsched_thread.is_narrowed = false;
    }
    thread.is_changing = false;
}

/* Writes no state, which the child of a vfork shares with its parent. If exec fails, the rest of
 * the region is not confined. */
void avxsched_affinity_before_exec(void)
{
    if (avxsched_thread.is_narrowed)
        widen(AVXSCHED_AVX);
}
