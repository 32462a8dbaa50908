/* Points the targets' entries in each library's dynamic symbol table at stubs.
 *
 * From then on the dynamic linker itself hands out the stub: to lazy binding, to libraries loaded
 * later and to dlsym, with its usual rules for scopes and versions. References that it has already
 * bound are rewritten here.
 */
#include <sys/auxv.h>
#include <sys/mman.h>

#include "runtime.h"

#define PAGE_START(address) ((address) & -(uintptr_t)4096)

typedef const struct dl_phdr_info Object;

static const Elf64_Phdr *segment_of_type(Object *object, Elf64_Word type)
{
    for (unsigned i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == type)
            return &object->dlpi_phdr[i];
    return NULL;
}

static const Elf64_Phdr *segment_at(Object *object, uintptr_t address)
{
    uintptr_t in_file = address - object->dlpi_addr;

    for (const Elf64_Phdr *at = object->dlpi_phdr; at < object->dlpi_phdr + object->dlpi_phnum;
         at++)
        if (at->p_type == PT_LOAD && in_file - at->p_vaddr < at->p_memsz)
            return at;
    return NULL;
}

static uintptr_t dynamic_value(Object *object, Elf64_Sxword tag)
{
    const Elf64_Phdr *segment = segment_of_type(object, PT_DYNAMIC);
    const Elf64_Dyn *entry = segment ? (void *)(object->dlpi_addr + segment->p_vaddr) : NULL;

    for (; entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

/* The dynamic linker adds the load address to these entries unless they are read-only. */
static void *dynamic_table(Object *object, Elf64_Sxword tag)
{
    uintptr_t value = dynamic_value(object, tag);

    return (void *)(!value || segment_at(object, value) ? value : object->dlpi_addr + value);
}

/* No dynamic tag gives the count. In a GNU hash table, the last chain ends at the last symbol. */
static uint32_t symbol_count(Object *object)
{
    const uint32_t *gnu = dynamic_table(object, DT_GNU_HASH),
                   *sysv = dynamic_table(object, DT_HASH);

    if (!gnu)
        return sysv ? sysv[1] : 0;
    uint32_t bucket_count = gnu[0], first_hashed = gnu[1], bloom_words = gnu[2], last = 0;
    const uint32_t *buckets = gnu + 4 + 2 * bloom_words, *chains = buckets + bucket_count;

    for (uint32_t i = 0; i < bucket_count; i++)
        if (buckets[i] > last)
            last = buckets[i];
    if (last == 0)
        return 0;
    while (!(chains[last - first_hashed] & 1))
        last++;
    return last + 1;
}

static int protection_at(Object *object, uintptr_t address)
{
    const Elf64_Phdr *relro = segment_of_type(object, PT_GNU_RELRO);
    uintptr_t start = relro ? object->dlpi_addr + relro->p_vaddr : 0;
    Elf64_Word flags = segment_at(object, address)->p_flags;

    if (address >= PAGE_START(start) && address < PAGE_START(start + (relro ? relro->p_memsz : 0)))
        return PROT_READ;
    return PROT_READ | (flags & PF_W ? PROT_WRITE : 0) | (flags & PF_X ? PROT_EXEC : 0);
}

static void overwrite(Object *object, const char *name, void *place, const void *bytes, size_t size)
{
    uintptr_t page = PAGE_START((uintptr_t)place);
    size_t length = (uintptr_t)place + size - page;
    int protection = protection_at(object, (uintptr_t)place);

    if (mprotect((void *)page, length, protection | PROT_WRITE) == 0) {
        __builtin_memcpy(place, bytes, size);
        mprotect((void *)page, length, protection);
    } else {
        avxsched_report(name, "not wrapped; a security policy forbids mprotect", NULL);
    }
}

static void redirect_definition(Object *object, Elf64_Sym *symbol, struct target *target)
{
    unsigned type = ELF64_ST_TYPE(symbol->st_info);
    uintptr_t function = object->dlpi_addr + symbol->st_value;
    const Elf64_Phdr *segment = segment_at(object, function);
    Elf64_Sym redirected = *symbol;

    /* Assembly leaves both code and data untyped. A symbol that points at a stub has no segment. */
    if ((type != STT_FUNC && type != STT_GNU_IFUNC && type != STT_NOTYPE) || !segment ||
        !(segment->p_flags & PF_X))
        return;
    if (type == STT_GNU_IFUNC)
        function = ((uintptr_t (*)(void))function)();
    uintptr_t stub = avxsched_stub_for(function, target->roles, true);

    target->defined = true;
    redirected.st_value = stub - object->dlpi_addr;
    redirected.st_info = ELF64_ST_INFO(ELF64_ST_BIND(symbol->st_info), STT_FUNC);
    if (!stub)
        avxsched_report(target->name, "not wrapped; all # stubs are in use",
                        (uint64_t[]){STUB_COUNT});
    else
        overwrite(object, target->name, symbol, &redirected, sizeof redirected);
}

/* Of the vDSO's functions, which are never wrapped, this only notes the clock. */
static void redirect_definitions(Object *object)
{
    Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    bool is_vdso = segment_at(object, getauxval(AT_SYSINFO_EHDR));

    for (uint32_t i = symbol_count(object); i-- > 0;) {
        const char *name = names + symbols[i].st_name;
        struct target *target;

        if (symbols[i].st_shndx == SHN_UNDEF || symbols[i].st_shndx == SHN_ABS)
            continue;
        if (is_vdso && strcmp(name, "__vdso_clock_gettime") == 0)
            avxsched_settings.clock_gettime = (void *)(object->dlpi_addr + symbols[i].st_value);
        else if (!is_vdso && (target = avxsched_find_target(name)))
            redirect_definition(object, &symbols[i], target);
    }
}

static void redirect_references(Object *object, Elf64_Sxword table_tag, Elf64_Sxword size_tag)
{
    const Elf64_Rela *relocations = dynamic_table(object, table_tag);
    const Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    size_t count = dynamic_value(object, size_tag) / sizeof *relocations;

    for (size_t i = 0; i < count; i++) {
        unsigned type = ELF64_R_TYPE(relocations[i].r_info);

        if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT && type != R_X86_64_64)
            continue;
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(relocations[i].r_info)];
        const struct target *target = avxsched_find_target(names + symbol->st_name);
        uintptr_t *slot = (uintptr_t *)(object->dlpi_addr + relocations[i].r_offset);
        uintptr_t stub = target ? avxsched_stub_for(*slot, target->roles, false) : 0;

        if (stub)
            overwrite(object, target->name, slot, &stub, sizeof stub);
    }
}

/* One pass over the list of objects. It handles those from the index `first` on. */
struct pass {
    enum { COUNTING, DEFINITIONS, REFERENCES } task;
    uint64_t first, count;
};

static int visit(struct dl_phdr_info *object, size_t size, void *data)
{
    struct pass *pass = data;
    /* The first object is the program, which may have the runtime linked in. */
    bool is_runtime = pass->count > 0 && segment_at(object, (uintptr_t)visit);

    if (pass->count++ < pass->first || is_runtime)
        return 0;
    if (pass->task == DEFINITIONS) {
        redirect_definitions(object);
    } else if (pass->task == REFERENCES) {
        redirect_references(object, DT_RELA, DT_RELASZ);
        redirect_references(object, DT_JMPREL, DT_PLTRELSZ);
    }
    return 0;
}

/* New objects join the end of the list. `dlpi_adds` may overstate them, which does no harm. */
static int redirect_under_lock(struct dl_phdr_info *program, size_t size, void *unused)
{
    static uint64_t adds_seen;
    uint64_t added = program->dlpi_adds - adds_seen;
    struct pass all = {.task = COUNTING};

    if (added > 0) {
        adds_seen = program->dlpi_adds;
        dl_iterate_phdr(visit, &all);
        uint64_t first = added < all.count ? all.count - added : 0;

        dl_iterate_phdr(visit, &(struct pass){DEFINITIONS, first, 0});
        dl_iterate_phdr(visit, &(struct pass){REFERENCES, first, 0});
    }
    return 1;
}

/* The callback holds the dynamic linker's recursive lock, which keeps the list still. */
void avxsched_redirect_new_objects(void)
{
    dl_iterate_phdr(redirect_under_lock, NULL);
}
