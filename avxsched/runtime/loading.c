/* For libavxsched.so only: intercepts the targets at start-up and after each dlopen. */
#include "runtime.h"

/* The start files make every library call this, if it exists, after it is relocated and before its
 * constructors run. Wrapping dlopen would come later than that, and would change whose RUNPATH
 * it searches. */
EXPORTED void __gmon_start__(void)
{
    static bool started;
    int saved_errno = errno;

    /* A library that does not need libc may be set up before it. */
    if (!started && environ) {
        started = true;
        avxsched_read_settings();
        avxsched_choose_targets(true);
    }
    avxsched_redirect_new_objects();
    errno = saved_errno;
}

/* ASan refuses to start unless it is the first library, lest another replace malloc. This one
 * replaces nothing. */
EXPORTED const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}

__attribute__((constructor)) static void start(void)
{
    /* `avxsched run` sets this for the one program that it starts, to catch misspelled names. */
    static const char check_names[] = "_AVXSCHED_CHECK_WRAP";

    __gmon_start__();
    if (secure_getenv(check_names)) {
        unsetenv(check_names);
        avxsched_report_undefined_targets();
    }
}
