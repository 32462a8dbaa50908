/* For avxsched.o only: sees the threads, programs and longjmps that start inside a region.
 *
 * With a shared libc, the runtime intercepts the same calls as when it is preloaded. A static libc
 * has no symbol table to change, so this file takes the place of the functions that all of those
 * pass through. They are weak, so that a program's or a sanitizer's own one wins.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/auxv.h>
#include <threads.h>

#include "runtime.h"

#define WEAK EXPORTED __attribute__((weak))

/* Only a static libc has the first, and only a dynamic program needs the second. */
WEAK typeof(pthread_create) __pthread_create;
#pragma weak dlsym
#pragma weak dlerror

/* Before glibc 2.34 these are in libpthread, which the program may not link. */
#ifndef OLD_GLIBC
/* A weak reference takes nothing from libc.a. This strong one brings __pthread_create with it. */
__attribute__((used)) static void *const needs_pthread_create = thrd_create;

WEAK int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                        void *argument)
{
    typeof(pthread_create) *create = (void *)__pthread_create ?: dlsym(RTLD_NEXT, "pthread_create");

    if (!avxsched_thread.is_narrowed)
        return create(thread, attributes, body, argument);
    avxsched_suspend_affinity();
    int error = create(thread, attributes, body, argument);
    avxsched_resume_affinity();
    return error;
}
#endif

static typeof(execve) *shared_libc_execve;

/* In libc.a, the exec family, posix_spawn, system and popen all end here. */
WEAK int __execve(const char *path, char *const arguments[], char *const environment[])
{
    avxsched_affinity_before_exec();
    return shared_libc_execve ? shared_libc_execve(path, arguments, environment)
                              : syscall(SYS_execve, path, arguments, environment);
}

WEAK typeof(execve) execve __attribute__((alias("__execve")));

/* In libc.a, every setjmp ends here. */
__attribute__((weak)) int __sigjmp_save(struct __jmp_buf_tag *buffer, int saves_mask)
{
    buffer->__mask_was_saved = saves_mask && !sigprocmask(SIG_BLOCK, NULL, &buffer->__saved_mask);
    avxsched_at_setjmp(buffer);
    return 0;
}

void _pthread_cleanup_push(struct _pthread_cleanup_buffer *, void (*)(void *), void *);
void _pthread_cleanup_pop(struct _pthread_cleanup_buffer *, int runs);
#ifdef OLD_GLIBC
#pragma weak _pthread_cleanup_push
#pragma weak _pthread_cleanup_pop
#endif

static struct _pthread_cleanup_buffer *innermost_cleanup(void)
{
    struct _pthread_cleanup_buffer probe;

#ifdef OLD_GLIBC
    if (!_pthread_cleanup_push)
        return NULL;
#endif
    _pthread_cleanup_push(&probe, NULL, NULL);
    _pthread_cleanup_pop(&probe, false);
    return probe.__prev;
}

/* In libc.a, every longjmp calls this first. Like the one that it replaces, it runs libc's cleanup
 * handlers of the frames that are left: those unlock a stream, if the jump is out of printf. */
__attribute__((weak)) void _longjmp_unwind(struct __jmp_buf_tag *buffer)
{
    /* A thread's descriptor lies above its stack, so a signal stack counts as deeper than that. */
    uintptr_t top = (uintptr_t)pthread_self(), target = buffer->__jmpbuf[6];

    /* glibc stores the stack pointer mangled. */
    __asm__("ror $17, %0\n\txor %%fs:0x30, %0" : "+r"(target) : : "cc");
    for (struct _pthread_cleanup_buffer *cleanup;
         (cleanup = innermost_cleanup()) && (uintptr_t)cleanup - top < target - top;)
        _pthread_cleanup_pop(cleanup, true);
    avxsched_at_longjmp(buffer);
}

/* Early, so that marks in the program's own constructors count. */
__attribute__((constructor(101))) static void start(void)
{
    int saved_errno = errno;

    if (getauxval(AT_BASE) && dlsym) {
        shared_libc_execve = dlsym(RTLD_NEXT, "execve");
        avxsched_preloaded_leave = dlsym(RTLD_NEXT, "avxsched_leave_v1");
        avxsched_preloaded_enter = dlsym(RTLD_NEXT, "avxsched_enter_v1");
        dlerror(); /* The program would take it for its own. */
    }
    /* A preloaded runtime has intercepted libc already, so it must be the one that narrows. */
    if (!avxsched_preloaded_enter) {
        avxsched_read_settings();
        avxsched_choose_targets(false);
        avxsched_redirect_new_objects();
    }
    errno = saved_errno;
}
