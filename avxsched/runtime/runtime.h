/* What the parts of the runtime share.
 *
 * Marks run between a caller and a wrapped function, with arguments or results live in vector
 * registers. So the runtime is compiled to use general registers only, and a mark calls nothing in
 * libc but syscall(). That also makes marks safe in signal handlers.
 */
#ifndef AVXSCHED_RUNTIME_H
#define AVXSCHED_RUNTIME_H

#ifdef __SSE__
#error "The runtime needs a compiler that honors -mgeneral-regs-only."
#endif

#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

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
    long online_cpus;
    uint64_t max_pairs_per_second; /* of one thread; 0 turns adaptive.c off */
    /* From the vDSO, or null. A sanitizer or libfaketime replaces libc's with code that may use
     * vector registers. */
    int (*clock_gettime)(clockid_t, struct timespec *);
};
extern struct settings avxsched_settings;
void avxsched_read_settings(void);

/* marks.c */
EXPORTED void avxsched_enter_v1(void);
EXPORTED void avxsched_leave_v1(void);
/* The marks of a preloaded runtime, to which a linked one hands its own. Else null. */
extern void (*avxsched_preloaded_enter)(void), (*avxsched_preloaded_leave)(void);
bool avxsched_is_in_region(void);
/* A longjmp ends the regions that began after its setjmp. */
void avxsched_at_setjmp(struct __jmp_buf_tag *buffer);
void avxsched_at_longjmp(struct __jmp_buf_tag *buffer);
/* Between these two a thread has its own affinity mask, even inside a region. */
void avxsched_suspend_affinity(void);
void avxsched_resume_affinity(void);

/* affinity.c. AVXSCHED_UNDECLARED gives the thread its own mask back without moving it. */
void avxsched_affinity_place(enum avxsched_type type);
bool avxsched_affinity_is_narrowed(void);
void avxsched_affinity_before_exec(void);

/* adaptive.c */
bool avxsched_marks_too_fast(uint64_t now_ms, unsigned new_pairs);
bool avxsched_scalar_cpus_are_busy(void);
void avxsched_count_move(uint64_t duration_us);

/* symbols.c: returns the address of a function in the kernel's vDSO, or 0. */
uintptr_t avxsched_find_in_vdso(const char *name);

/* report.c */
void avxsched_remember_stderr(void);
/* Writes a line to stderr, with each # in `text` replaced by the next number. */
void avxsched_report(const char *subject, const char *text, const uint64_t *numbers);
/* The same, but only the first time that this line of code runs. */
#define REPORT_ONCE(...)                                                                           \
    do {                                                                                           \
        static bool reported;                                                                      \
        if (!__atomic_exchange_n(&reported, true, __ATOMIC_RELAXED))                               \
            avxsched_report(__VA_ARGS__);                                                          \
    } while (0)

#endif
