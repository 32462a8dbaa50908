/* Running code around calls of library functions, whatever their signature.
 *
 * targets.c says which functions, symbols.c points their symbols at stubs, and trampoline.S takes
 * each call through calls.c.
 */
#ifndef AVXSCHED_INTERCEPT_H
#define AVXSCHED_INTERCEPT_H

#define STUB_COUNT 1024
#define STUB_CODE_SIZE 16
#define STUB_DATA_SIZE 16

#ifndef __ASSEMBLER__

#include <link.h>

#include "runtime.h"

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

/* targets.c */
void avxsched_target_libc_functions(void);
void avxsched_target_marked_functions(void);
struct target *avxsched_find_target(const char *name);
void avxsched_report_undefined_targets(void);

/* calls.c: both return the address of a stub's code, or 0. */
uintptr_t avxsched_find_stub(uintptr_t function, unsigned roles);
uintptr_t avxsched_make_stub(uintptr_t function, unsigned roles);

/* symbols.c */
void avxsched_redirect_new_objects(void);

#endif
#endif
