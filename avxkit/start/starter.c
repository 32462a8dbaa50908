/* The avxprof and avxsched commands. Compile it with -DCOMMAND='"avxprof"'.
 *
 * They start other programs, which must ignore just the signals that the caller had ignored. But
 * Python ignores SIGPIPE and SIGXFSZ as it starts, and keeps no note of how it found them. So this
 * looks first, and then becomes the Python script that pip has installed beside it.
 */

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SCRIPT "avxkit-start"
#define WRAPPER_FAILED 125

static int is_ignored(int number)
{
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

int main(int count, char **words)
{
    char script[PATH_MAX + sizeof SCRIPT] = "/proc/self/exe", ignored[32];
    char *self = realpath(script, NULL);
    char **arguments = calloc(count + 4, sizeof *arguments);
    if (self && arguments) {
        *strrchr(self, '/') = '\0';
        snprintf(script, sizeof script, "%s/" SCRIPT, self);
        snprintf(ignored, sizeof ignored, "--ignored=%s%s", is_ignored(SIGPIPE) ? "SIGPIPE," : "",
                 is_ignored(SIGXFSZ) ? "SIGXFSZ" : "");
        arguments[0] = script;
        arguments[1] = ignored;
        arguments[2] = COMMAND;
        for (int i = 1; i < count; i++)
            arguments[i + 2] = words[i];
        execv(script, arguments);
    }
    fprintf(stderr, COMMAND ": %s: %s. Install avxkit again.\n", script, strerror(errno));
    return WRAPPER_FAILED;
}
