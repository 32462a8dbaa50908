/* The load behind `avxsched bench`: threads in a scalar loop of which 5% is marked.
 *
 *     marked-loop throughput THREADS STEPS MILLISECONDS marked|plain     prints rounds a second
 *     marked-loop pair                                     prints the median nanoseconds a pair
 */
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "../avxsched.h"

enum { MARKED_ONE_IN = 20, MAX_BATCHES = 101, MIN_BATCHES = 5 };
static const double MIN_BATCH_SECONDS = 20e-6, PAIR_BUDGET_SECONDS = 0.03;

static uint64_t steps_per_round;
static bool marked;
static atomic_bool stopping;
static atomic_ulong total_rounds;
static pthread_barrier_t ready;

static double seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Each step waits for the last, so its time does not depend on how the loop is laid out. */
__attribute__((noinline)) static uint64_t work(uint64_t value, uint64_t steps)
{
    while (steps--)
        __asm__ volatile("imul %0, %0" : "+r"(value));
    return value;
}

static void *run_rounds(void *unused)
{
    uint64_t marked_steps = steps_per_round / MARKED_ONE_IN, value = 3, rounds = 0;

    pthread_barrier_wait(&ready);
    for (; !atomic_load_explicit(&stopping, memory_order_relaxed); rounds++) {
        value = work(value, steps_per_round - marked_steps);
        value = marked ? AVXSCHED_CALL(work(value, marked_steps)) : work(value, marked_steps);
    }
    total_rounds += rounds;
    return NULL;
}

static double rounds_per_second(unsigned thread_count, long milliseconds)
{
    pthread_t threads[thread_count];

    pthread_barrier_init(&ready, NULL, thread_count + 1);
    for (unsigned i = 0; i < thread_count; i++)
        if ((errno = pthread_create(&threads[i], NULL, run_rounds, NULL)))
            err(1, "cannot start thread %u", i + 1);
    double start = seconds();
    pthread_barrier_wait(&ready);
    usleep(milliseconds * 1000);
    atomic_store(&stopping, true);
    for (unsigned i = 0; i < thread_count; i++)
        pthread_join(threads[i], NULL);
    return total_rounds / (seconds() - start);
}

static int by_value(const void *a, const void *b)
{
    double left = *(const double *)a, right = *(const double *)b;

    return (left > right) - (left < right);
}

/* Cheap pairs are timed in batches, to outweigh the clock. The median drops preemptions. */
static double seconds_per_pair(void)
{
    double costs[MAX_BATCHES], deadline = seconds() + PAIR_BUDGET_SECONDS;
    unsigned batches = 0, pairs = 1;

    while (batches < MIN_BATCHES || (batches < MAX_BATCHES && seconds() < deadline)) {
        double start = seconds();

        for (unsigned i = 0; i < pairs; i++) {
            with_avx();
            without_avx();
        }
        double elapsed = seconds() - start;

        costs[batches++] = elapsed / pairs;
        if (elapsed < MIN_BATCH_SECONDS)
            pairs *= 2;
    }
    qsort(costs, batches, sizeof *costs, by_value);
    return costs[batches / 2];
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "pair") == 0)
        return printf("%f\n", seconds_per_pair() * 1e9) < 0;
    if (argc != 6 || strcmp(argv[1], "throughput") != 0)
        errx(2, "this program is for `avxsched bench` to run");
    steps_per_round = strtoull(argv[3], NULL, 10);
    marked = strcmp(argv[5], "marked") == 0;
    return printf("%f\n", rounds_per_second(atoi(argv[2]), atol(argv[4]))) < 0;
}
