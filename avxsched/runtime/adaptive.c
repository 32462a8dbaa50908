/* Stops moving a thread while its marks cost more than they can gain.
 *
 * The limit on a thread's pairs a second comes from the cost of a pair on an idle machine. It is
 * lowered for a while if the thread's moves turn out slower, as when they wait for busy CPUs.
 */
#include "runtime.h"

enum {
    WINDOW_MS = 200,
    /* A thread resumes well below the limit, lest one near it change at every window. */
    RESUME_DIVISOR = 2,
    MOVING_US_PER_SECOND = 80000,
    /* A busy machine makes any thread wait. Below this rate, marks add little to that. */
    LOWEST_LIMIT = 100,
    LOWERED_FOR_MS = 5000,
    REPORTED_IN_FULL = 16,
};

static PER_THREAD struct {
    uint64_t first_mark_ms;
    uint64_t window_start_ms;
    uint64_t pairs; /* in this window */
    uint64_t lowered_limit, lowered_until_ms;
    bool too_fast;
} thread;

static uint64_t per_window(uint64_t per_second)
{
    return per_second * WINDOW_MS / 1000 ?: 1;
}

static uint64_t limit_at(uint64_t now_ms)
{
    return now_ms < thread.lowered_until_ms ? thread.lowered_limit
                                            : avxsched_settings.max_pairs_per_second;
}

static uint64_t rate_at(uint64_t now_ms)
{
    return thread.pairs * 1000 / (now_ms - thread.window_start_ms ?: 1);
}

/* The numbers that change() puts in its message. */
#define FIGURES "thread # at # pairs a second (its limit is now #; notice #)"
#define STOPPED(cause) "stopped migrating " FIGURES ": " cause ", so its marked code runs anywhere"

/* Reports the first few changes, then the 32nd, the 64th and so on, so that no log fills up. */
static void change(bool too_fast, uint64_t now_ms, const char *message)
{
    static _Atomic uint64_t changes;
    uint64_t number = ++changes;
    uint64_t figures[] = {avxsched_syscall(SYS_gettid), rate_at(now_ms), limit_at(now_ms), number};

    thread.too_fast = too_fast;
    if (number <= REPORTED_IN_FULL || !(number & (number - 1)))
        avxsched_report("adaptive", message, figures);
}

static bool lower_limit_if_moves_are_slow(uint64_t now_ms)
{
    if (avxsched_thread.moving_us <= per_window(MOVING_US_PER_SECOND) ||
        thread.pairs <= per_window(LOWEST_LIMIT))
        return false;

    uint64_t affordable = MOVING_US_PER_SECOND * thread.pairs / avxsched_thread.moving_us;

    thread.lowered_limit = affordable > LOWEST_LIMIT ? affordable : LOWEST_LIMIT;
    thread.lowered_until_ms = now_ms + LOWERED_FOR_MS;
    return true;
}

/* A thread may use up a window's pairs in one burst. New threads share one such allowance, or a
 * program of short threads would never reach its limit. */
static bool exceeds_limit(uint64_t now_ms)
{
    static _Atomic uint64_t shared_window, shared_pairs;
    uint64_t limit = limit_at(now_ms), age_ms = now_ms - thread.first_mark_ms;

    if (age_ms >= WINDOW_MS || thread.pairs <= limit * age_ms / 1000)
        return thread.pairs > per_window(limit);
    if (atomic_exchange(&shared_window, now_ms / WINDOW_MS) != now_ms / WINDOW_MS)
        shared_pairs = 0;
    return ++shared_pairs > per_window(limit);
}

/* The fourth field of /proc/loadavg is the number of runnable threads. */
static bool is_every_cpu_busy(void)
{
    char text[64];
    long length = avxsched_read_file("/proc/loadavg", text, sizeof text), runnable = 0;

    for (long i = 0; i < length && text[i] != '/'; i++)
        runnable = text[i] >= '0' && text[i] <= '9' ? runnable * 10 + text[i] - '0' : 0;
    return runnable >= avxsched_settings.online_cpus;
}

bool avxsched_marks_too_fast(uint64_t now_ms, unsigned new_pairs)
{
    if (!avxsched_settings.max_pairs_per_second)
        return false;
    if (!thread.first_mark_ms)
        thread.first_mark_ms = thread.window_start_ms = now_ms;
    thread.pairs += new_pairs;
    if (!thread.too_fast && exceeds_limit(now_ms))
        change(true, now_ms, STOPPED("its marks come too fast to pay"));
    else if (!thread.too_fast && lower_limit_if_moves_are_slow(now_ms))
        change(true, now_ms, STOPPED("its moves are slow or wait for busy CPUs"));
    if (now_ms - thread.window_start_ms >= WINDOW_MS) {
        if (thread.too_fast && rate_at(now_ms) * RESUME_DIVISOR <= limit_at(now_ms))
            change(false, now_ms, "resumed migrating " FIGURES);
        /* Only the affinity backend counts its moves, and only it asks. */
        avxsched_thread.saw_every_cpu_busy = avxsched_thread.moving_us && is_every_cpu_busy();
        thread.window_start_ms = now_ms;
        thread.pairs = avxsched_thread.moving_us = 0;
    }
    return thread.too_fast;
}
