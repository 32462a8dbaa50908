/* What the parts of the runtime share.
 *
 * Marks run between a caller and a wrapped function, with arguments or results live in vector
 * registers. So the runtime is compiled to use general registers only, and a mark calls nothing in
 * libc. That also keeps errno, and makes marks safe in signal handlers.
 *
 * To intercept calls of library functions, targets.c says which ones, symbols.c points their
 * symbols at stubs, and trampoline.S takes each call through calls.c.
 */
#pragma once

#define STUB_COUNT 1024
#define STUB_CODE_SIZE 16
#define STUB_DATA_SIZE 16

#ifndef __ASSEMBLER__

#ifdef __SSE__
#error "The runtime needs a compiler that honors -mgeneral-regs-only."
#endif

#include <errno.h>
#include <link.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "channel.h"

#define EXPORTED __attribute__((visibility("default")))
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { CPU_WORDS = 16, CPUS_PER_WORD = 64, MAX_CPUS = CPU_WORDS * CPUS_PER_WORD };

struct cpus {
    uint64_t words[CPU_WORDS];
};

/* settings.c */
extern struct settings {
    bool may_use_scheduler;
    bool may_use_affinity;
    struct cpus avx_cpus;
    long online_cpus;
    uint64_t max_pairs_per_second; /* of one thread; 0 turns adaptive.c off */
    /* From the vDSO, or null. A sanitizer or libfaketime replaces libc's with code that may use
     * vector registers. */
    int (*clock_gettime)(clockid_t, struct timespec *);
} avxsched_settings;
void avxsched_read_settings(void);

/* marks.c */
extern PER_THREAD struct shared {
    /* Above zero whenever any state changes, so a mark in a signal handler only nests. */
    volatile unsigned depth;
    bool is_narrowed;        /* by affinity.c, to the AVX CPUs */
    bool saw_every_cpu_busy; /* at the end of the last window of adaptive.c */
    uint64_t moving_us;      /* in this window */
} avxsched_thread;
EXPORTED void avxsched_enter_v1(void);
EXPORTED void avxsched_leave_v1(void);
/* The marks of a preloaded runtime, to which a linked one hands its own. Else null. */
extern void (*avxsched_preloaded_enter)(void), (*avxsched_preloaded_leave)(void);
/* A longjmp ends the regions that began after its setjmp. */
void avxsched_at_setjmp(struct __jmp_buf_tag *buffer);
void avxsched_at_longjmp(struct __jmp_buf_tag *buffer);
/* Between these two a thread has its own affinity mask, even inside a region. */
void avxsched_suspend_affinity(void);
void avxsched_resume_affinity(void);

/* affinity.c. AVXSCHED_UNDECLARED gives the thread its own mask back without moving it. */
void avxsched_affinity_place(enum avxsched_type type);
void avxsched_affinity_before_exec(void);

/* adaptive.c */
bool avxsched_marks_too_fast(uint64_t now_ms, unsigned new_pairs);

/* targets.c */
enum role {
    MARKED = 1,
    USES_MASK = 2, /* reads the caller's affinity mask, sets it or hands it on */
    EXECUTES = 4,
    SETJMP = 8,
    LONGJMP = 16,
};

struct target {
    const char *name;
    unsigned roles;
    bool defined;
};

void avxsched_choose_targets(bool with_marked);
struct target *avxsched_find_target(const char *name);
void avxsched_report_undefined_targets(void);

/* calls.c: the address of the code of a function's stub, or 0. */
uintptr_t avxsched_stub_for(uintptr_t function, unsigned roles, bool may_create);

/* symbols.c. The first call also finds the vDSO's clock. */
void avxsched_redirect_new_objects(void);

/* trampoline.S. Like syscall(), but a failure is returned as -errno. */
long avxsched_syscall(long number, ...);

/* files.c */
/* Returns the number of bytes, or -errno. */
long avxsched_read_file(const char *path, char *text, size_t size);
void avxsched_remember_stderr(void);
/* Writes a line to stderr, with each # in `text` replaced by the next number. */
void avxsched_report(const char *subject, const char *text, const uint64_t *numbers);
/* The same, but only the first time that this line of code runs. */
#define REPORT_ONCE(...)                                                                           \
    do {                                                                                           \
        static atomic_bool reported;                                                               \
        if (!atomic_exchange(&reported, true))                                                     \
            avxsched_report(__VA_ARGS__);                                                          \
    } while (0)

#endif
