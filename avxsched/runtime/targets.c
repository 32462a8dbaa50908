/* Which functions are intercepted, and why. */
#include <stdlib.h>
#include <string.h>

#include "intercept.h"

/* These agree with wrap.py. `annotate --binary` adds a segment with that heading. */
enum { MAX_NAMES = 256, MAX_NAME_BYTES = 16384 };
static const char names_heading[] = "avxsched marks v1: ";

/* Inside a region, these must see the thread's own mask and not the narrowed one. */
static const char *const mask_users[] = {
    "sched_setaffinity", "pthread_setaffinity_np", "sched_getaffinity", "pthread_getaffinity_np",
    "pthread_getattr_np", "pthread_create", "thrd_create", "clone", "posix_spawn", "posix_spawnp",
    "pidfd_spawn", "pidfd_spawnp", "popen", "system", "wordexp",
    /* glibc starts helper threads for these, which then serve the whole program. */
    "timer_create", "mq_notify", "getaddrinfo_a", "aio_read", "aio_read64", "aio_write",
    "aio_write64", "aio_fsync", "aio_fsync64", "lio_listio", "lio_listio64"};
static const char *const exec_family[] = {"execl",    "execle", "execlp",  "execv",  "execve",
                                          "execveat", "execvp", "execvpe", "fexecve"};
static const char *const setjmps[] = {"setjmp", "_setjmp", "__sigsetjmp"};
static const char *const longjmps[] = {"longjmp", "_longjmp", "siglongjmp", "__longjmp_chk"};

static struct target
    targets[MAX_NAMES + COUNT(mask_users) + COUNT(exec_family) + COUNT(setjmps) + COUNT(longjmps)];
static unsigned target_count;

struct target *avxsched_find_target(const char *name)
{
    for (struct target *target = targets; target < targets + target_count; target++)
        if (target->name[0] == name[0] && strcmp(target->name, name) == 0)
            return target;
    return NULL;
}

static void add_target(const char *name, unsigned roles)
{
    struct target *known = avxsched_find_target(name);

    if (known)
        known->roles |= roles;
    else if (target_count < COUNT(targets))
        targets[target_count++] = (struct target){name, roles, false};
    else
        avxsched_report(name, "not marked; wrap at most # functions", (uint64_t[]){MAX_NAMES});
}

/* Keeps a copy, since servers write their process title over the environment. */
static void add_marked(const char *list, size_t length)
{
    static char names[MAX_NAME_BYTES + 2];
    static size_t used;
    char *rest = names + used;

    if (length >= sizeof names - used) {
        avxsched_report("--wrap", "ignored; the names take over # bytes",
                        (uint64_t[]){MAX_NAME_BYTES});
        return;
    }
    memcpy(rest, list, length);
    used += length + 1;
    for (const char *name; (name = strsep(&rest, ","));)
        if (*name)
            add_target(name, MARKED);
}

static void add_marked_from_segment(const char *content, size_t size)
{
    size_t prefix = sizeof names_heading - 1;

    if (size > prefix && memcmp(content, names_heading, prefix) == 0)
        add_marked(content + prefix, strnlen(content + prefix, size - prefix));
}

static int add_marked_from_program(struct dl_phdr_info *program, size_t size, void *unused)
{
    (void)size;
    (void)unused;
    for (unsigned i = 0; i < program->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &program->dlpi_phdr[i];

        if (segment->p_type == PT_LOAD && segment->p_flags == PF_R)
            add_marked_from_segment((const char *)(program->dlpi_addr + segment->p_vaddr),
                                    segment->p_filesz);
    }
    return 1; /* The program comes first. */
}

void avxsched_target_libc_functions(void)
{
    for (unsigned i = 0; i < COUNT(setjmps); i++)
        add_target(setjmps[i], SETJMP);
    for (unsigned i = 0; i < COUNT(longjmps); i++)
        add_target(longjmps[i], LONGJMP);
    if (!avxsched_settings.may_use_affinity)
        return;
    for (unsigned i = 0; i < COUNT(mask_users); i++)
        add_target(mask_users[i], USES_MASK);
    for (unsigned i = 0; i < COUNT(exec_family); i++)
        add_target(exec_family[i], EXECUTES);
}

void avxsched_target_marked_functions(void)
{
    const char *names = secure_getenv("AVXSCHED_WRAP");

    dl_iterate_phdr(add_marked_from_program, NULL);
    if (names)
        add_marked(names, strlen(names));
}

void avxsched_report_undefined_targets(void)
{
    for (const struct target *target = targets; target < targets + target_count; target++)
        if (target->roles & MARKED && !target->defined)
            avxsched_report(target->name,
                            "no library loaded so far has this function; "
                            "it is marked only if a plugin or a child process brings it",
                            NULL);
}
