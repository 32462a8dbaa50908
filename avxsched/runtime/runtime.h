/* What the parts of the runtime share.
 *
 * Marks run between a caller and a wrapped function, with arguments or results live in vector
 * registers. So the runtime is compiled to use general registers only, and a mark calls nothing in
 * libc but syscall() and clock_gettime(). That also makes marks safe in signal handlers.
 */
#ifndef AVXSCHED_RUNTIME_H
#define AVXSCHED_RUNTIME_H

#include <stdbool.h>
#include <stdint.h>

#include "channel.h"

#define EXPORTED __attribute__((visibility("default")))
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { CPU_WORDS = 16, CPUS_PER_WORD = 64 };

struct cpus {
    uint64_t words[CPU_WORDS];
};

/* settings.c */
struct settings {
    bool may_use_scheduler;
    bool may_use_affinity;
    struct cpus avx_cpus;
    uint64_t max_pairs_per_second; /* of one thread; 0 for no limit */
};
extern struct settings avxsched_settings;
void avxsched_read_settings(void);

/* marks.c */
EXPORTED void avxsched_enter_v1(void);
EXPORTED void avxsched_leave_v1(void);
/* Between these two the calling thread has the affinity mask that the program gave it. */
void avxsched_lend_mask(void);
void avxsched_reclaim_mask(void);

/* affinity.c */
void avxsched_affinity_place(enum avxsched_type type);
void avxsched_affinity_before_exec(void);
/* `thread` is a thread id or a pthread_t whose mask the program is about to set. */
void avxsched_affinity_expect_change(uintptr_t thread);

/* adaptive.c: counts one pair. */
bool avxsched_marks_too_fast(uint64_t now_ms);

/* report.c */
void avxsched_remember_stderr(void);
/* Writes a line to stderr, with each # in `text` replaced by the next number. */
void avxsched_report(const char *subject, const char *text, const uint64_t *numbers);

#endif
