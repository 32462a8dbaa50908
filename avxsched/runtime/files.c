/* Reading and writing from inside a mark, where stdio is out of reach. */
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include "runtime.h"

long avxsched_read_file(const char *path, char *text, size_t size)
{
    long file = avxsched_syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);

    if (file < 0)
        return file;
    long length = avxsched_syscall(SYS_read, file, text, size);

    avxsched_syscall(SYS_close, file);
    return length;
}

static struct stat first_stderr;

void avxsched_remember_stderr(void)
{
    avxsched_syscall(SYS_fstat, STDERR_FILENO, &first_stderr);
}

/* Once a program has closed stderr, its next data file or socket gets that descriptor. And a full
 * pipe would stall the program, and a closed one would kill it. */
static bool is_stderr_usable(void)
{
    struct pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};
    struct stat now;

    return avxsched_syscall(SYS_fstat, STDERR_FILENO, &now) == 0 &&
           now.st_dev == first_stderr.st_dev && now.st_ino == first_stderr.st_ino &&
           avxsched_syscall(SYS_poll, &output, 1L, 0L) == 1 && output.revents == POLLOUT;
}

static char *append_number(char *end, uint64_t number)
{
    if (number >= 10)
        end = append_number(end, number / 10);
    *end = '0' + number % 10;
    return end + 1;
}

void avxsched_report(const char *subject, const char *text, const uint64_t *numbers)
{
    const char *parts[] = {"avxsched: ", subject, ": ", text};
    /* Past `limit` there is room for one number and the newline. */
    char line[280], *end = line, *limit = line + 256;

    for (unsigned i = 0; i < COUNT(parts); i++)
        for (const char *next = parts[i]; *next && end < limit; next++)
            if (*next == '#' && parts[i] == text)
                end = append_number(end, *numbers++);
            else
                *end++ = *next;
    *end++ = '\n';
    if (is_stderr_usable())
        avxsched_syscall(SYS_write, STDERR_FILENO, line, end - line);
}
