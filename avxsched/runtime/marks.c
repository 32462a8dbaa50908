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

static bool look_for_scheduler(bool was_loaded)
{
    static const char expected[] = AVXSCHED_SCHEDULER_NAME "\n";
    char name[sizeof expected];
    long length = avxsched_read_file("/sys/kernel/sched_ext/root/ops", name, sizeof name);
    bool loaded = length == sizeof expected - 1;

    for (long i = 0; loaded && i < length; i++)
        loaded = name[i] == expected[i];
    /* A process that has run out of descriptors or entered a chroot keeps what it knew. */
    if (length < 0 && was_loaded)
        loaded = length == -EMFILE || avxsched_syscall(SYS_access, "/sys/kernel/sched_ext", F_OK);
    if (!loaded && was_loaded && !avxsched_settings.may_use_affinity)
        avxsched_report("scheduler",
                        "it has stopped, so marked code is not confined until it starts again",
                        NULL);
    return loaded;
}

/* A mark has no reply, so ask again from time to time. */
static bool scheduler_is_loaded(uint64_t now_ms)
{
    static uint64_t next_poll_ms;
    static bool loaded;

    /* Store the answer before the deadline, or another thread could use the initial `false`. */
    if (now_ms >= __atomic_load_n(&next_poll_ms, __ATOMIC_ACQUIRE)) {
        bool answer = look_for_scheduler(__atomic_load_n(&loaded, __ATOMIC_RELAXED));

        __atomic_store_n(&loaded, answer, __ATOMIC_RELAXED);
        __atomic_store_n(&next_poll_ms, now_ms + SCHEDULER_POLL_MS, __ATOMIC_RELEASE);
    }
    return __atomic_load_n(&loaded, __ATOMIC_RELAXED);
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
 * after `__mask_was_saved`. The tag tells a note from what lay there before. */
struct jump_note {
    uint16_t tag, depth;
};
enum { JUMP_NOTE_TAG = 0xa5c3 };

static struct jump_note *note_in(struct __jmp_buf_tag *buffer)
{
    return (struct jump_note *)(&buffer->__mask_was_saved + 1);
}

void avxsched_at_setjmp(struct __jmp_buf_tag *buffer)
{
    unsigned depth = avxsched_thread.depth;

    *note_in(buffer) = (struct jump_note){depth <= UINT16_MAX ? JUMP_NOTE_TAG : 0, depth};
}

void avxsched_at_longjmp(struct __jmp_buf_tag *buffer)
{
    struct jump_note note = *note_in(buffer);

    if (note.tag != JUMP_NOTE_TAG || note.depth >= avxsched_thread.depth)
        return;
    avxsched_thread.depth = note.depth + 1;
    avxsched_leave_v1();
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
