/* Which functions are intercepted, and why. */
#include "runtime.h"

/* These agree with wrap.py. `annotate --binary` adds a segment with that heading. */
enum { MAX_NAMES = 256, MAX_NAME_BYTES = 16384 };
static const char names_heading[] = "avxsched marks v1: ";

/* Inside a region, these must see the thread's own mask and not the narrowed one. */
static const char mask_users[] =
    "sched_setaffinity,pthread_setaffinity_np,sched_getaffinity,pthread_getaffinity_np,"
    "pthread_getattr_np,pthread_create,thrd_create,clone,posix_spawn,posix_spawnp,pidfd_spawn,"
    "pidfd_spawnp,popen,system,wordexp,"
    /* glibc starts helper threads for these, which then serve the whole program. */
    "timer_create,mq_notify,getaddrinfo_a,aio_read,aio_read64,aio_write,aio_write64,aio_fsync,"
    "aio_fsync64,lio_listio,lio_listio64";

/* Both have room for libc's functions too. The names are copied, since servers write their process
 * title over the environment. */
static struct target targets[MAX_NAMES + 64];
static char names[MAX_NAME_BYTES + 1024];
static size_t target_count, names_used;

struct target *avxsched_find_target(const char *name)
{
    for (struct target *target = targets; target < targets + target_count; target++)
        if (target->name[0] == name[0] && strcmp(target->name, name) == 0)
            return target;
    return NULL;
}

/* `list` has commas between the names. */
static void add_targets(const char *list, unsigned roles)
{
    if (strlen(list) >= sizeof names - names_used) {
        avxsched_report("--wrap", "ignored; the names take over # bytes",
                        (uint64_t[]){MAX_NAME_BYTES});
        return;
    }
    char *rest = strcpy(names + names_used, list);

    names_used += strlen(list) + 1;
    for (const char *name; (name = strsep(&rest, ","));) {
        struct target *known = avxsched_find_target(name);

        if (known)
            known->roles |= roles;
        else if (target_count == COUNT(targets))
            avxsched_report(name, "not marked; wrap at most # functions", (uint64_t[]){MAX_NAMES});
        else if (*name)
            targets[target_count++] = (struct target){name, roles, false};
    }
}

static int add_marked_from_program(struct dl_phdr_info *program, size_t size, void *unused)
{
    for (unsigned i = 0; i < program->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &program->dlpi_phdr[i];
        const char *content = (const char *)(program->dlpi_addr + segment->p_vaddr);
        size_t prefix = sizeof names_heading - 1;

        if (segment->p_type == PT_LOAD && segment->p_flags == PF_R && segment->p_filesz > prefix &&
            memcmp(content, names_heading, prefix) == 0 && memchr(content, 0, segment->p_filesz))
            add_targets(content + prefix, MARKED);
    }
    return 1; /* The program comes first. */
}

void avxsched_choose_targets(bool with_marked)
{
    add_targets("setjmp,_setjmp,__sigsetjmp", SETJMP);
    add_targets("longjmp,_longjmp,siglongjmp,__longjmp_chk", LONGJMP);
    if (avxsched_settings.may_use_affinity) {
        add_targets(mask_users, USES_MASK);
        add_targets("execl,execle,execlp,execv,execve,execveat,execvp,execvpe,fexecve", EXECUTES);
    }
    if (with_marked) {
        dl_iterate_phdr(add_marked_from_program, NULL);
        add_targets(secure_getenv("AVXSCHED_WRAP") ?: "", MARKED);
    }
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
