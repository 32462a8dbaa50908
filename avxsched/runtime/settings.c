/* Reads the AVXSCHED_* variables. A setuid program ignores them, and uses the scheduler alone. */
#include <pthread.h>

#include "runtime.h"

struct settings avxsched_settings;

static char *variable(const char *name, char *fallback)
{
    char *value = secure_getenv(name);

    return value && *value ? value : fallback;
}

/* Returns UINT64_MAX, which no setting allows, if no number comes next. */
static uint64_t take_number(char **text)
{
    return **text >= '0' && **text <= '9' ? strtoull(*text, text, 10) : UINT64_MAX;
}

/* Returns whether the list is valid. */
static bool read_avx_cpus(char *text)
{
    uint64_t existing = sysconf(_SC_NPROCESSORS_CONF);
    bool any_exists = false;

    do {
        uint64_t first = take_number(&text), last = first;

        if (*text == '-') {
            text++;
            last = take_number(&text);
        }
        if (first > last || last >= MAX_CPUS || (*text && *text != ','))
            return false;
        any_exists |= first < existing;
        for (uint64_t cpu = first; cpu <= last; cpu++)
            avxsched_settings.avx_cpus.words[cpu / CPUS_PER_WORD] |= 1ULL << cpu % CPUS_PER_WORD;
    } while (*text++);
    if (!any_exists)
        avxsched_report("AVXSCHED_AVX_CPUS", "this machine has none of these CPUs", NULL);
    return true;
}

void avxsched_read_settings(void)
{
    char *backend = variable("AVXSCHED_BACKEND", "auto"), *cpus = variable("AVXSCHED_AVX_CPUS", "");
    char *rate = variable("AVXSCHED_MAX_RATE", "0");
    bool only_scheduler = !strcmp(backend, "scx"), only_affinity = !strcmp(backend, "affinity");
    uint64_t limit = take_number(&rate);

    avxsched_remember_stderr();
    avxsched_settings.online_cpus = sysconf(_SC_NPROCESSORS_ONLN);
    avxsched_settings.may_use_scheduler = !only_affinity;
    if (!only_scheduler && !only_affinity && strcmp(backend, "auto") != 0)
        avxsched_report("AVXSCHED_BACKEND", "ignored; set it to auto, scx or affinity", NULL);
    if (*rate == '\0' && limit <= UINT32_MAX)
        avxsched_settings.max_pairs_per_second = limit;
    else
        avxsched_report("AVXSCHED_MAX_RATE", "ignored; set it to a number of pairs a second", NULL);
    if (only_scheduler || !(*cpus || only_affinity))
        return;
    avxsched_settings.may_use_affinity = read_avx_cpus(cpus);
    if (avxsched_settings.may_use_affinity)
        /* A worker that is forked inside a region may never leave it. */
        pthread_atfork(NULL, NULL, avxsched_suspend_affinity);
    else
        avxsched_report("AVXSCHED_AVX_CPUS",
                        "affinity is off; set this to a list of CPUs below #, such as 10-11,22-23",
                        (uint64_t[]){MAX_CPUS});
}
