"""Small programs with one use of AVX2, and the verdict that each must get on a Nehalem."""

from typing import NamedTuple

# It includes no header of a C library, so that it builds for macOS too.
PRELUDE = r"""
#define APART __attribute__((noinline, unused))
#define WIDE __asm__ volatile("vpaddd %ymm0, %ymm1, %ymm2; vzeroupper")
#ifdef __cplusplus
extern "C" {
#endif
void exit(int), *calloc(__SIZE_TYPE__, __SIZE_TYPE__);
char *getenv(const char *);
int atoi(const char *), puts(const char *), strcmp(const char *, const char *), rand(void);
#ifdef __cplusplus
}
#endif
APART static void wide(void) { WIDE; }
APART static void plain(void) { __asm__ volatile(""); }
__attribute__((always_inline)) static inline unsigned ask(unsigned leaf, int is_ecx) {
    unsigned a, b, c, d;
    __asm__("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(leaf), "c"(0));
    return is_ecx ? c : b;
}
APART static int has_sse41(void) { return ask(1, 1) >> 19 & 1; }
APART static int has_avx2(void) { return ask(1, 1) >> 28 & 1 && ask(7, 0) >> 5 & 1; }
"""
MAIN = "int main(int argc, char **argv) { (void)argc, (void)argv; %s; return 0; }"
SUPPORTS = '__builtin_cpu_supports("%s")'


class Program(NamedTuple):
    verdict: str
    declarations: str
    body: str
    crashes: bool = False
    """Whether it does though its verdict is unknown."""

    def source(self):
        return PRELUDE + self.declarations + MAIN % self.body


def unguarded(body, declarations=""):
    return Program("unguarded", declarations, body, crashes=True)


def guarded(body, declarations=""):
    return Program("guarded", declarations, body)


def unknown(body, declarations="", crashes=False):
    return Program("unknown", declarations, body, crashes)


_PICKED = "void (*volatile picked)(void) = plain;"
_OPS = "typedef struct { void (*slow)(void), (*fast)(void); } ops;"
_STATE = "typedef struct { long size; int use, mode; } state; state *volatile kept;"
_FIRST = "__attribute__((constructor)) void first(void)"
_CACHED = (
    "static volatile char cache = -1; APART static int fill(void) { return cache = %s; }"
    'APART static int fast(void) { puts(""); return cache == 1 || (cache == -1 && fill()); }'
)
_FEATURES = (
    "unsigned found; static const unsigned char rows[][2] = {{1, 19}, {1, 28}, {7, 5}};"
    'APART void detect(void) { _Pragma("GCC unroll 1") for (int i = 0; i < 3; i++)'
    "found |= (ask(rows[i][0], rows[i][0] == 1) >> rows[i][1] & 1) << i; }"
)
_LENT = _STATE + "APART static void use(state *s) { if (s->use) wide(); kept = s; }"
_LENDS = "state s = {argc, %s, 0}; use(&s)"
_HOOKS = (
    "void (*volatile hooks[4])(void); volatile int count;"
    "APART void add(void (*f)(void)) { hooks[count++] = f; }"
    "APART void drop(void (*f)(void)) {"
    "for (int i = 0; i < count; i++) if (hooks[i] == f) hooks[i] = 0; }"
    "APART void run(void) { for (int i = 0; i < count; i++) if (hooks[i]) hooks[i](); }"
    "APART void set_up(void) { add(plain); add(wide); }"
)
_LIST = (
    "typedef struct hook { struct hook *next; const char *name; void (*run)(void); } hook;"
    "hook *head; APART void add(const char *name, void (*run)(void)) {"
    "hook *h = calloc(1, 24); h->next = head; h->name = name; h->run = run; head = h; }"
    "APART void drop(const char *name) { for (hook **h = &head; *h; h = &(*h)->next)"
    "if (!strcmp((*h)->name, name)) { *h = (*h)->next; break; } }"
    "APART void run(void) { for (hook *h = head; h; h = h->next) h->run(); }"
)
_SETTINGS = (
    _STATE + "state all; APART void init(void) { all.use = has_avx2(); }"
    "APART void test(void) { if (all.use) wide(); }"
)
# Too long to be walked as a part of its caller.
_LONG = "APART void visit(state *s) {" + 'puts("");' * 40 + "%s; }"
_USE = "int use; APART void init(void) { use = has_avx2(); }"
_USE += "APART void test(void) { if (use) wide(); }"

PORTABLE = {
    "call": unguarded("wide()"),
    "other branch": unguarded("if (argc == 1) wide()"),
    "initializer": unguarded("", f"{_FIRST} {{ wide(); }}"),
    "table": unguarded("table[argc]()", "void (*table[])(void) = {plain, wide};"),
    "callback": unguarded("each(wide)", "APART void each(void (*volatile f)(void)) { f(); }"),
    "field beside a check": unguarded(
        'if (has_avx2()) puts(""); kept = calloc(1, 16); kept->fast = wide; use()',
        _OPS + "ops *volatile kept; APART void use(void) { kept->fast(); }",
    ),
    "fallback": unguarded("if (has_avx2()) plain(); else wide()"),
    "after the check": unguarded("if (has_avx2()) plain(); wide()"),
    "after an unreadable check": unguarded("if (ask(7, 0) >> 9 & 1) plain(); wide()"),
    "too little": unguarded("if (has_sse41()) wide()"),
    "picked for too little": unguarded("if (has_sse41()) picked = wide; picked()", _PICKED),
    "passed too little": unguarded(
        "work(has_sse41())", "APART static void work(int fast) { if (fast) wide(); plain(); }"
    ),
    "also passed on": unknown(
        "void (*f)(void) = wide; if (has_avx2()) picked = f; each(f)",
        _PICKED + "APART void each(void (*volatile f)(void)) { f(); }",
        crashes=True,
    ),
    "cpuid": guarded("if (has_avx2()) wide()"),
    "inside": guarded("if (has_avx2()) WIDE; if (has_avx2()) wide()"),
    "exit": guarded("if (!has_avx2()) exit(0); wide()"),
    "exit in a callee": guarded(
        "demand(); wide()", "APART void demand(void) { if (!has_avx2()) exit(0); }"
    ),
    "flag": guarded(
        "if (level >= 2) wide()", f"int level; {_FIRST} {{ level = has_avx2() ? 3 : 1; }}"
    ),
    "cached": guarded(
        "if (fast()) wide()",
        "APART int fast(void) { static int is = -1; if (is < 0) is = has_avx2(); return is; }",
    ),
    "argument": guarded(
        "work(has_avx2()); work(0)",
        "APART static void work(int fast) { if (fast) wide(); plain(); }",
    ),
    "pointer": guarded("picked = has_avx2() ? wide : plain; picked()", _PICKED),
    "row of a table": guarded(
        "pick()->fast()",
        _OPS + "static const ops rows[] = {{plain, plain}, {wide, wide}};"
        "APART const ops *pick(void) { return &rows[has_avx2()]; }",
    ),
    "entry of a table": unknown(
        "table[has_avx2()]()", "static void (*const table[])(void) = {plain, wide};"
    ),
    "off switch": guarded(
        "init(); if (use) wide()",
        'int use; APART void init(void) { use = has_avx2(); if (getenv("OFF")) use = 0; }',
    ),
    "mask in a variable": guarded(
        "if (fast()) wide()",
        "unsigned needed = 32; APART int fast(void) { return (ask(7, 0) & needed) == needed; }",
    ),
    "cached by a callee": guarded("if (fast()) wide()", _CACHED % "has_avx2()"),
    "cached by a callee, too little": unguarded("if (fast()) wide()", _CACHED % "has_sse41()"),
    "cached twice": guarded(
        'if (level() > 1) wide(); puts(""); if (level() > 1) wide()',
        _CACHED % "has_avx2()" + "static inline int level(void) {"
        "static volatile int l = 99; if (l == 99) l = 1 + fast(); return l; }",
    ),
    "wrong on the first call": unknown(
        "work()",
        "int is = -1; APART void work(void) {"
        "if (is == 0) plain(); else if (is == 1) wide();"
        "else { is = has_avx2(); wide(); rand(); } }",
        crashes=True,
    ),
    "table of features": guarded("detect(); if (found & 4) wide()", _FEATURES),
    "table of features, too little": unguarded("detect(); if (found & 1) wide()", _FEATURES),
    "structure on the stack": guarded(_LENDS % "has_avx2()", _LENT),
    "structure given to an export": unknown(_LENDS % "has_avx2()", _LENT.replace("static", "")),
    "structure on the stack, too little": unguarded(_LENDS % "has_sse41()", _LENT),
    "structure from two callers": unknown(
        _LENDS % "has_avx2()" + "; s.use = argc; use(&s)", _LENT, crashes=True
    ),
    "recursion": guarded(
        "split(argc, has_avx2())",
        "APART static int split(int n, int fast) { if (n > 9) return split(n / 2, fast) * "
        "split(n / 3, fast); if (fast) wide(); return rand(); }",
    ),
    "compared address": unknown("if (picked == wide) puts(0); picked()", _PICKED),
    "kernel that writes a variable": guarded(
        "if (has_avx2()) fill(); return all[argc & 0] & 0",
        "int all[4]; APART static void fill(void) { WIDE; all[0] += all[1]; }",
    ),
    "fatal message": unknown(
        "note(argc); if (!has_avx2()) note(3); wide()",
        'APART void note(int level) { puts(""); if (level > 2) exit(0); }',
    ),
    "fatal handler": unknown(
        "if (!has_avx2()) handler(0); wide()", "void (*volatile handler)(int) = exit;"
    ),
    "mere warning": unguarded('if (!has_avx2()) puts(""); wide()'),
    "error through a pointer": unknown(
        "void *error = 0; check(&error); if (!error) wide()",
        f"int fast; {_FIRST} {{ fast = has_avx2(); }}"
        "APART void check(void **error) { if (!fast) *error = calloc(1, 1); }",
    ),
    "name handed on": unknown(
        'use(has_avx2() ? "avx2" : "sse2")',
        'APART void use(const char *name) { if (!strcmp(name, "avx2")) wide(); rand(); }',
    ),
    "overwritten by a callee": unknown(
        "int use = has_avx2(); setter(&use); if (use) wide()",
        "void set(int *use) { *use = 1; } void (*volatile setter)(int *) = set;",
        crashes=True,
    ),
    "overwritten at an index": unknown(
        "volatile int use[2] = {0, has_avx2()}; use[argc] = 1; if (use[1]) wide()", crashes=True
    ),
    "overwritten as an option": unknown(
        "use = has_avx2(); *options[argc] = 1; test()",
        "int use, other, *options[] = {&other, &use}; APART void test(void) { if (use) wide(); }",
        crashes=True,
    ),
    "variable overwritten by a callee": unknown(
        "init(); setter(&use); test()",
        _USE + "void set(int *use) { *use = 1; } void (*volatile setter)(int *) = set;",
        crashes=True,
    ),
    "variable overwritten through a kept pointer": unknown(
        "init(); kept = &use; set(); test()",
        _USE + "int *volatile kept; APART void set(void) { *kept = 1; }",
        crashes=True,
    ),
    "structure overwritten by a callee": unknown(
        "init(); visit(&all); visit(calloc(1, 16)); test()",
        _SETTINGS + _LONG % "s->use = 1",
        crashes=True,
    ),
    "structure overwritten through a kept pointer": unknown(
        "init(); kept = &all; set(); test()",
        _SETTINGS + "APART void set(void) { kept->use = 1; }",
        crashes=True,
    ),
    "structure read by a callee": guarded(
        "init(); visit(&all); test()", _SETTINGS + _LONG % "if (s->mode) rand()"
    ),
    "withdrawn by name": unknown(
        'add("", plain); add("avx2", wide); if (!has_avx2()) drop("avx2"); run()', _LIST
    ),
    "registered": unguarded('set_up(); if (has_avx2()) puts(""); run()', _HOOKS),
    "withdrawn by a call": unknown("set_up(); if (!has_avx2()) drop(wide); run()", _HOOKS),
    "withdrawn by a store": unknown("set_up(); if (!has_avx2()) hooks[1] = 0; run()", _HOOKS),
    "withdrawn by its count": unknown("set_up(); if (!has_avx2()) count--; run()", _HOOKS),
    "withdrawn from a table": unknown(
        "if (!has_avx2()) table[argc] = plain; run()",
        "void (*table[])(void) = {plain, wide}; volatile int count = 2;"
        "APART void run(void) { for (int i = 0; i < count; i++) table[i](); }",
    ),
    "switched off in a table": unknown(
        "if (!has_avx2()) rows[2].is_on = 0; run()",
        "struct { void (*run)(void); int is_on; } rows[] = {{plain, 1}, {plain, 1}, {wide, 1}};"
        "volatile int count = 3; APART void run(void) {"
        "for (int i = 0; i < count; i++) if (rows[i].is_on) rows[i].run(); }",
    ),
    "field replaced elsewhere": unknown(
        "kept = calloc(1, 16); set_up(); mend(); use()",
        _OPS + "ops *volatile kept; APART void set_up(void) { kept->fast = wide; }"
        "APART void mend(void) { if (!has_avx2()) kept->fast = plain; }"
        "APART void use(void) { kept->fast(); }",
    ),
    "emptied cache": unknown(
        "fast(); empty(); if (cache) wide()",
        _CACHED % "has_avx2()" + "APART void empty(void) { cache = -1; }",
        crashes=True,
    ),
    "on switch": unknown('if (has_avx2() || getenv("ON")) wide()'),
    "on switch first": unknown('if (getenv("ON") || has_avx2()) wide()'),
    "setting": unknown(
        "init(); set(); if (use) wide()",
        "int use; APART void init(void) { use = has_avx2(); }"
        'APART void set(void) { if (getenv("USE")) use = atoi(getenv("USE")); }',
    ),
    "unreadable check": unknown("if (!(ask(7, 0) >> 9 & 1)) wide()", crashes=True),
    "read too early": unknown(
        "if (use) wide(); init()",
        "int use = 1; APART void init(void) { use = has_avx2(); }",
        crashes=True,
    ),
    "replaced": unknown("picked = wide; if (!has_avx2()) picked = plain; picked()", _PICKED),
    "on the heap": unknown(
        "kept = calloc(1, 16); init(); use()",
        _STATE + "APART void init(void) { kept->use = has_avx2(); }"
        "APART void use(void) { if (kept->use) wide(); }",
    ),
    "derived on the heap": unknown(
        "kept = calloc(1, 16); init(); derive(); use()",
        _STATE + "APART void init(void) { kept->use = has_avx2(); }"
        "APART void derive(void) { kept->mode = kept->use ? 7 : 2; }"
        "APART void use(void) { if (kept->mode == 7) wide(); }",
    ),
    "checked call of a field": unknown(
        "kept = &all; use()",
        _OPS + "ops all = {plain, wide}, *volatile kept;"
        'APART void use(void) { if (has_avx2()) kept->fast(); else puts(""); }',
    ),
    "search": unknown(
        "add(&slow); add(&fast); for (item *i = all; i; i = i->next)"
        "if (!(i->needs & ~ask(7, 0))) { best = i; break; } run()",
        "typedef struct item { struct item *next; unsigned needs; void (*run)(void); } item;"
        "item slow = {0, 0, plain}, fast = {0, 32, wide}, *all, *best;"
        "APART void add(item *i) { i->next = all; all = i; } APART void run(void) { best->run(); }",
    ),
    "check in a table": unknown(
        "if (checks[argc - 1]()) wide()", "int (*volatile checks[])(void) = {has_avx2, rand};"
    ),
    "name": unknown(
        'if (!strcmp(best(), "avx2")) wide()',
        'APART const char *best(void) { return has_avx2() ? "avx2" : "sse2"; }',
    ),
    "initializer that exits": unknown("wide()", f"{_FIRST} {{ if (!has_avx2()) exit(0); }}"),
    "dead code": unknown("", "__attribute__((used)) static void dead(void) { wide(); }"),
}
_CODEC = (
    "struct Codec { virtual void run() { plain(); } };"
    "struct Wide : Codec { void run() override { wide(); } };"
    "inline void *operator new(__SIZE_TYPE__, void *place) { return place; } Codec *volatile kept;"
    "\n#define NEW new (calloc(1, 8))\n"
)
CLASSES = {
    "virtual": unguarded("kept = NEW Wide; kept->run()", _CODEC),
    "virtual beside a check": unguarded(
        'if (has_avx2()) puts(""); kept = argc == 1 ? NEW Wide : NEW Codec; kept->run()', _CODEC
    ),
    "chosen class": guarded("kept = has_avx2() ? NEW Wide : NEW Codec; kept->run()", _CODEC),
}
LINUX = {
    "dead code with unwind data": guarded(
        "", "__attribute__((used)) static void dead(void) { wide(); }"
    ),
    "found by offset": unknown(
        "extern int offset; ((void (*)(void))((char *)&offset + offset))()",
        "__attribute__((used)) static void hidden(void) { wide(); }"
        '__asm__(".pushsection .rodata; .balign 4; .long 1; offset: .long hidden - .;'
        '.popsection");',
        crashes=True,
    ),
    "structure for a thread": unknown(
        "state s = {0, has_avx2()}; pthread_t t; pthread_create(&t, 0, work, &s);"
        "pthread_join(t, 0)",
        f"\n#include <pthread.h>\n{_STATE}"
        "static void *work(void *s) { if (((state *)s)->use) wide(); return s; }",
    ),
    "called and also a thread": unknown(
        "work((void *)(long)has_avx2()); pthread_t t; pthread_create(&t, 0, work, argv);"
        "pthread_join(t, 0)",
        "#include <pthread.h>\nAPART static void *work(void *p) { if (p) wide(); return 0; }",
        crashes=True,
    ),
    "thread": unguarded(
        "pthread_t t; pthread_create(&t, 0, work, 0); pthread_join(t, 0)",
        "#include <pthread.h>\nstatic void *work(void *p) { wide(); return p; }",
    ),
    "auxiliary vector": unguarded("if (getauxval(AT_HWCAP)) wide()", "#include <sys/auxv.h>\n"),
    "flag in the low byte of an address": guarded(
        'long r = (long)pad; __asm__("test %k1, %k1; jnz 1f; mov %k2, %k0; jmp 2f;"'
        '"1: test %k3, %k3; mov $1, %b0; jnz 2f; mov $1, %k0; 2:"'
        ': "+&a"(r) : "r"(has_avx2()), "r"(has_sse41() * 2), "r"(argc)); if ((char)r == 1) wide()',
        "char pad[999] __attribute__((aligned(256)));",
    ),
    "builtin": guarded(f"if ({SUPPORTS % 'avx2'}) wide()"),
    "ifunc": guarded(
        "chosen()",
        "void (*pick(void))(void) { return has_avx2() ? wide : plain; }"
        'void chosen(void) __attribute__((ifunc("pick")));',
    ),
    "picked once": guarded(
        "pthread_once(&once, pick); picked()",
        "#include <pthread.h>\nvoid (*picked)(void); pthread_once_t once;"
        "void pick(void) { picked = has_avx2() ? wide : plain; }",
    ),
    "glibc": guarded("if (CPU_FEATURE_ACTIVE(AVX2)) wide()", "#include <sys/platform/x86.h>\n"),
    "warning in a cold part": unknown(
        "if (!has_avx2()) warn(); wide()",
        '__attribute__((cold, noinline)) void warn(void) { puts("old"); }',
        crashes=True,
    ),
    "thread's flag": unknown(
        "init(); if (use) wide()", "__thread int use; APART void init(void) { use = has_avx2(); }"
    ),
    "cpuinfo": unknown(
        'char line[9]; if (fgets(line, 9, fopen("/proc/cpuinfo", "r"))'
        ' && !strcmp(line, "avx2")) wide()',
        "#include <stdio.h>\n",
    ),
}
