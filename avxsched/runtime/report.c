/* Messages from inside a mark, where stdio is out of reach. */
#include <errno.h>
#include <poll.h>
#include <sys/stat.h>

#include "runtime.h"

struct line {
    char text[256];
    unsigned length;
};

static void add_character(struct line *line, char character)
{
    if (line->length < sizeof line->text - 1)
        line->text[line->length++] = character;
}

static void add_text(struct line *line, const char *text)
{
    while (*text)
        add_character(line, *text++);
}

static void add_number(struct line *line, uint64_t number)
{
    if (number >= 10)
        add_number(line, number / 10);
    add_character(line, '0' + number % 10);
}

static struct stat first_stderr;

void avxsched_remember_stderr(void)
{
    syscall(SYS_fstat, STDERR_FILENO, &first_stderr);
}

/* Once a program has closed stderr, its next data file or socket gets that descriptor. */
static bool stderr_is_the_same(void)
{
    struct stat now;

    return syscall(SYS_fstat, STDERR_FILENO, &now) == 0 && now.st_dev == first_stderr.st_dev &&
           now.st_ino == first_stderr.st_ino;
}

/* A full pipe would stall the program, and a closed one would kill it. */
static bool stderr_is_ready(void)
{
    struct pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};

    return syscall(SYS_poll, &output, 1L, 0L) == 1 && output.revents == POLLOUT;
}

void avxsched_report(const char *subject, const char *text, const uint64_t *numbers)
{
    int saved_errno = errno;
    struct line line;

    line.length = 0;
    add_text(&line, "avxsched: ");
    add_text(&line, subject);
    add_text(&line, ": ");
    for (; *text; text++) {
        if (*text == '#')
            add_number(&line, *numbers++);
        else
            add_character(&line, *text);
    }
    line.text[line.length] = '\n';
    if (stderr_is_the_same() && stderr_is_ready())
        syscall(SYS_write, STDERR_FILENO, line.text, line.length + 1L);
    errno = saved_errno;
}
