/* Reads the AVXSCHED_* variables. A setuid program ignores them, and uses the scheduler alone. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"

struct settings avxsched_settings;

static const char *variable(const char *name)
{
    const char *value = secure_getenv(name);

    return value && *value ? value : NULL;
}

static bool take_number(const char **text, uint64_t *number)
{
    char *end;

    if (**text < '0' || **text > '9')
        return false;
    *number = strtoull(*text, &end, 10);
    *text = end;
    return true;
}

static bool parse_cpus(const char *text, struct cpus *cpus)
{
    do {
        uint64_t first, last;

        if (!take_number(&text, &first))
            return false;
        last = first;
        if (*text == '-') {
            text++;
            if (!take_number(&text, &last))
                return false;
        }
        if (first > last || last >= CPU_WORDS * CPUS_PER_WORD)
            return false;
        for (uint64_t cpu = first; cpu <= last; cpu++)
            cpus->words[cpu / CPUS_PER_WORD] |= 1ULL << cpu % CPUS_PER_WORD;
    } while (*text++ == ',');
    return text[-1] == '\0';
}

static bool any_exists(const struct cpus *cpus)
{
    long count = sysconf(_SC_NPROCESSORS_CONF);

    for (long cpu = 0; cpu < count && cpu < CPU_WORDS * CPUS_PER_WORD; cpu++)
        if (cpus->words[cpu / CPUS_PER_WORD] >> cpu % CPUS_PER_WORD & 1)
            return true;
    return false;
}

static void read_backend(struct settings *settings)
{
    const char *backend = variable("AVXSCHED_BACKEND"), *cpus = variable("AVXSCHED_AVX_CPUS");
    bool only_scheduler = backend && strcmp(backend, "scx") == 0;
    bool only_affinity = backend && strcmp(backend, "affinity") == 0;

    if (backend && !only_scheduler && !only_affinity && strcmp(backend, "auto") != 0)
        avxsched_report("AVXSCHED_BACKEND", "ignored; set it to auto, scx or affinity", NULL);
    settings->may_use_scheduler = !only_affinity;
    if (only_scheduler || !(cpus || only_affinity))
        return;
    settings->may_use_affinity = cpus && parse_cpus(cpus, &settings->avx_cpus);
    if (!settings->may_use_affinity)
        avxsched_report("AVXSCHED_AVX_CPUS",
                        "affinity is off; set this to a list of CPUs below #, such as 10-11,22-23",
                        (uint64_t[]){CPU_WORDS * CPUS_PER_WORD});
    else if (!any_exists(&settings->avx_cpus))
        avxsched_report("AVXSCHED_AVX_CPUS", "this machine has none of these CPUs", NULL);
}

static void read_rate_limit(struct settings *settings)
{
    const char *text = variable("AVXSCHED_MAX_RATE");
    uint64_t limit;

    if (!text)
        return;
    if (take_number(&text, &limit) && *text == '\0' && limit <= UINT32_MAX)
        settings->max_pairs_per_second = limit;
    else
        avxsched_report("AVXSCHED_MAX_RATE", "ignored; set it to a number of pairs a second", NULL);
}

void avxsched_read_settings(void)
{
    avxsched_remember_stderr();
    avxsched_settings.clock_gettime = (void *)avxsched_find_in_vdso("__vdso_clock_gettime");
    avxsched_settings.online_cpus = sysconf(_SC_NPROCESSORS_ONLN);
    read_backend(&avxsched_settings);
    read_rate_limit(&avxsched_settings);
    /* A worker that is forked inside a region may never leave it. */
    if (avxsched_settings.may_use_affinity)
        pthread_atfork(NULL, NULL, avxsched_suspend_affinity);
}
