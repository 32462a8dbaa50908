/* For avxsched.o only: frees the threads and programs that are started inside a region.
 *
 * With a shared libc, the runtime intercepts the same calls as when it is preloaded. A static libc
 * has no symbol table to change, so this file takes the place of the two functions through which it
 * starts threads and programs. They are weak, so that a program's or a sanitizer's own one wins.
 */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <threads.h>

#include "intercept.h"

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

    if (!avxsched_affinity_is_narrowed())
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
        avxsched_target_mask_functions();
        avxsched_redirect_new_objects();
    }
    errno = saved_errno;
}
