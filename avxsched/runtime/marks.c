/* The two entry points that avxsched.h calls, and the choice of backend. */
#include "runtime.h"

enum backend { NO_BACKEND, SCHEDULER, AFFINITY };

enum {
    SCHEDULER_POLL_MS = 1000,
    /* Even the coarse clock costs more than a pair that does nothing. */
    IDLE_PAIRS_PER_CLOCK_READ = 64,
};

PER_THREAD struct shared avxsched_thread;

static PER_THREAD struct {
    unsigned idle_pairs, idle_pairs_left; /* that skip begin_region() */
    enum backend backend;
    uint64_t last_region_ms;
} thread;

void (*avxsched_preloaded_enter)(void), (*avxsched_preloaded_leave)(void);

static uint64_t microseconds(clockid_t clock)
{
    struct timespec now;

    if (avxsched_settings.clock_gettime)
        avxsched_settings.clock_gettime(clock, &now);
    else
        avxsched_syscall(SYS_clock_gettime, (long)clock, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* A mark has no reply, so this looks in sysfs from time to time. */
static bool scheduler_is_loaded(uint64_t now_ms)
{
    static const char expected[] = AVXSCHED_SCHEDULER_NAME "\n";
    static _Atomic uint64_t next_poll_ms;
    static _Atomic bool was_loaded;
    char name[sizeof expected];

    if (now_ms < next_poll_ms)
        return was_loaded;
    long length = avxsched_read_file("/sys/kernel/sched_ext/root/ops", name, sizeof name);
    bool loaded = length == sizeof expected - 1;

    for (long i = 0; loaded && i < length; i++)
        loaded = name[i] == expected[i];
    /* A process that has run out of descriptors or entered a chroot keeps what it knew. */
    if (length < 0 && was_loaded)
        loaded = length == -EMFILE || avxsched_syscall(SYS_access, "/sys/kernel/sched_ext", F_OK);
    if (!loaded && was_loaded && !avxsched_settings.may_use_affinity)
        avxsched_report("scheduler", "it has stopped, so marked code is not confined", NULL);
    /* Store the answer before the deadline, or another thread could use the initial `false`. */
    was_loaded = loaded;
    next_poll_ms = now_ms + SCHEDULER_POLL_MS;
    return loaded;
}

static void place(enum avxsched_type type)
{
    if (thread.backend == SCHEDULER) {
        avxsched_channel_mark(type);
    } else if (thread.backend == AFFINITY) {
        uint64_t start_us = microseconds(CLOCK_MONOTONIC);

        avxsched_affinity_place(type);
        avxsched_thread.moving_us += microseconds(CLOCK_MONOTONIC) - start_us;
    }
}

__attribute__((noinline)) static void begin_region(void)
{
    /* Only the preloaded runtime sees a longjmp, so it alone must count the nesting. */
    if (avxsched_preloaded_enter) {
        avxsched_thread.depth = 0;
        avxsched_preloaded_enter();
        return;
    }
    /* The coarse clock never needs a system call, whatever the clock source. */
    uint64_t now_ms = microseconds(CLOCK_MONOTONIC_COARSE) / 1000;
    enum backend backend = avxsched_settings.may_use_affinity ? AFFINITY : NO_BACKEND;

    if (avxsched_settings.may_use_scheduler && scheduler_is_loaded(now_ms))
        backend = SCHEDULER;
    if (backend != NO_BACKEND && avxsched_marks_too_fast(now_ms, 1 + thread.idle_pairs))
        backend = NO_BACKEND;
    thread.idle_pairs = thread.idle_pairs_left =
        backend == NO_BACKEND && now_ms == thread.last_region_ms ? IDLE_PAIRS_PER_CLOCK_READ : 0;
    thread.last_region_ms = now_ms;
    if (backend != thread.backend) {
        place(AVXSCHED_UNDECLARED);
        thread.backend = backend;
    }
    place(AVXSCHED_AVX);
}

__attribute__((noinline)) static void end_region(void)
{
    place(AVXSCHED_SCALAR);
    avxsched_thread.depth = 0;
}

/* The outermost pair stores 1 and 0, since an increment would wait for the previous store. */
void avxsched_enter_v1(void)
{
    if (__builtin_expect(avxsched_thread.depth > 0, false)) {
        avxsched_thread.depth++;
        return;
    }
    avxsched_thread.depth = 1;
    if (__builtin_expect(thread.idle_pairs_left > 0, true))
        thread.idle_pairs_left--;
    else
        begin_region();
}

void avxsched_leave_v1(void)
{
    unsigned depth = avxsched_thread.depth;

    if (__builtin_expect(depth == 1 && thread.backend == NO_BACKEND, true))
        avxsched_thread.depth = 0;
    else if (depth == 1)
        end_region();
    else if (depth > 1)
        avxsched_thread.depth = depth - 1;
    else if (avxsched_preloaded_leave)
        avxsched_preloaded_leave();
}

/* Every jump buffer of glibc, the short ones of pthread_cleanup_push too, has four bytes of padding
 * after `__mask_was_saved`. The depth is noted there, plus a tag to tell it from leftovers. */
#define NOTE_IN(buffer) (*(uint32_t *)((char *)&(buffer)->__mask_was_saved + 4))
#define NOTE_TAG 0xa5c30000U

void avxsched_at_setjmp(struct __jmp_buf_tag *buffer)
{
    NOTE_IN(buffer) = NOTE_TAG + avxsched_thread.depth;
}

void avxsched_at_longjmp(struct __jmp_buf_tag *buffer)
{
    uint32_t depth = NOTE_IN(buffer) - NOTE_TAG;

    if (depth < avxsched_thread.depth) {
        avxsched_thread.depth = depth + 1;
        avxsched_leave_v1();
    }
}

static void place_by_affinity(enum avxsched_type type)
{
    avxsched_thread.depth++;
    avxsched_affinity_place(type);
    avxsched_thread.depth--;
}

void avxsched_suspend_affinity(void)
{
    place_by_affinity(AVXSCHED_UNDECLARED);
}

void avxsched_resume_affinity(void)
{
    if (avxsched_thread.depth > 0 && thread.backend == AFFINITY)
        place_by_affinity(AVXSCHED_AVX);
}
