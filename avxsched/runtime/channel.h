/* How a thread tells the avxsched scheduler what it is about to run.
 *
 * A mark is a sched_yield with a magic first argument, which the scheduler reads from the caller's
 * saved registers. So it needs no privilege and cannot name another thread. It gives up the CPU
 * only where the policy asks for that; under any other scheduler it is an ordinary yield.
 *
 * Marks do not nest: the last one holds. The child of a fork inherits it. A new thread, a new
 * program after exec, and every thread of a freshly started scheduler are undeclared.
 */
#pragma once

#define AVXSCHED_SCHEDULER_NAME "avxsched"

/* "avxsch", the protocol's version, and a byte for the type. Not a valid pointer. */
#define AVXSCHED_MARK_MAGIC 0x6176787363680100ULL

enum avxsched_type { AVXSCHED_UNDECLARED, AVXSCHED_SCALAR, AVXSCHED_AVX };

#ifndef __bpf__

#include <sys/syscall.h>

/* One system call. Keeps errno and every vector register. After AVXSCHED_AVX, returns on an AVX
 * core. */
static inline void avxsched_channel_mark(enum avxsched_type type)
{
    unsigned long number = SYS_sched_yield, mark = AVXSCHED_MARK_MAGIC | type;

    /* Left in the register, the magic would turn a later plain yield into a mark. */
    __asm__ volatile("syscall\n\txorl %%edi, %%edi"
                     : "+a"(number), "+D"(mark)
                     :
                     : "rcx", "r11", "cc", "memory");
}

#endif
