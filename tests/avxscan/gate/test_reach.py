"""The verdicts on stripped programs, held against an emulated CPU that lacks AVX."""

import signal
import subprocess

import pytest

from fixtures.toolchain import build_text
from tests.avxscan.samples import YMM, library, program, relocatable, scan_json
from tests.commands import run

GATE = ("--max-level=x86-64-v2", "--unguarded")
PRELUDE = r"""
#include <cpuid.h>
#include <pthread.h>
#include <stdlib.h>
#define APART __attribute__((noinline, unused))
#define WIDE __asm__ volatile("vpaddd %ymm0, %ymm1, %ymm2; vzeroupper")
APART static void wide(void) { WIDE; }
APART static void plain(void) { __asm__ volatile(""); }
APART static int has_avx2(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}
"""
MAIN = "int main(int argc, char **argv) { (void)argc, (void)argv; %s; return 0; }"
SUPPORTS = '__builtin_cpu_supports("%s")'
# The verdict, the declarations, and the body of main.
PROGRAMS = {
    "call": ("unguarded", "", "wide()"),
    "other branch": ("unguarded", "", "if (argc == 1) wide()"),
    "initializer": ("unguarded", "__attribute__((constructor)) void first(void) { wide(); }", ""),
    "table": ("unguarded", "void (*table[])(void) = {plain, wide};", "table[argc]()"),
    "thread": (
        "unguarded",
        "static void *work(void *p) { wide(); return p; }",
        "pthread_t t; pthread_create(&t, 0, work, 0); pthread_join(t, 0)",
    ),
    "fallback": ("unguarded", "", "if (has_avx2()) plain(); else wide()"),
    "after the check": ("unguarded", "", "if (has_avx2()) plain(); wide()"),
    "too little": ("unguarded", "", f"if ({SUPPORTS % 'sse4.1'}) wide()"),
    "picked for too little": (
        "unguarded",
        "void (*volatile picked)(void) = plain;",
        f"if ({SUPPORTS % 'sse4.1'}) picked = wide; picked()",
    ),
    "builtin": ("guarded", "", f"if ({SUPPORTS % 'avx2'}) wide()"),
    "cpuid": ("guarded", "", "if (has_avx2()) wide()"),
    "inside": ("guarded", "", "if (has_avx2()) WIDE; if (has_avx2()) wide()"),
    "exit": ("guarded", "", "if (!has_avx2()) exit(0); wide()"),
    "flag": (
        "guarded",
        "int level; __attribute__((constructor)) void first(void) { level = has_avx2() ? 3 : 1; }",
        "if (level >= 2) wide()",
    ),
    "cached": (
        "guarded",
        "APART int fast(void) { static int is = -1; if (is < 0) is = has_avx2(); return is; }",
        "if (fast()) wide()",
    ),
    "pointer": (
        "guarded",
        "void (*volatile picked)(void);",
        "picked = has_avx2() ? wide : plain; picked()",
    ),
    "ifunc": (
        "guarded",
        "void (*pick(void))(void) { return has_avx2() ? wide : plain; }"
        'void chosen(void) __attribute__((ifunc("pick")));',
        "chosen()",
    ),
    "picked once": (
        "guarded",
        "void (*picked)(void); pthread_once_t once; void pick(void) { unsigned a, b, c, d;"
        "picked = __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_AVX2 ? wide : plain; }",
        "pthread_once(&once, pick); picked()",
    ),
    "row of a table": (
        "guarded",
        "typedef struct { void (*f)(void), (*g)(void); } row;"
        "static const row rows[] = {{plain, plain}, {wide, wide}};"
        "APART const row *pick(void) { return &rows[has_avx2()]; }",
        "pick()->g()",
    ),
    "stub for another CPU": (
        "guarded",
        'int has_neon(void); __asm__(".text; .type has_neon, @function; has_neon: xor %eax, %eax;"'
        '"ret; .size has_neon, 3");',
        "if (has_avx2() || has_neon()) wide()",
    ),
    "glibc": ("guarded", "#include <sys/platform/x86.h>\n", "if (CPU_FEATURE_ACTIVE(AVX2)) wide()"),
    "off switch": (
        "guarded",
        'int use; APART void init(void) { use = has_avx2(); if (getenv("OFF")) use = 0; }',
        "init(); if (use) wide()",
    ),
    "mask in a variable": (
        "guarded",
        "unsigned needed = bit_AVX2; APART int fast(void) { unsigned a, b = 0, c, d;"
        "__get_cpuid_count(7, 0, &a, &b, &c, &d); return (b & needed) == needed; }",
        "if (fast()) wide()",
    ),
    "lazy table": (
        "unknown",
        "static void choose(void); static void (*const table[])(void) = {choose, plain, wide};"
        "APART static int *best(void) { static int *volatile p; return p ?: (p = calloc(1, 4)); }"
        'static void choose(void) { *best() = strtol(has_avx2() ? "2" : "1", 0, 0);'
        "table[*best()](); }",
        "table[*best()]()",
    ),
    "check in dead code": (
        "unknown",
        f"void dead(void) {{ if ({SUPPORTS % 'sse4.1'}) wide(); }}",
        "",
    ),
    "thread's flag": (
        "unknown",
        "__thread int use; APART void init(void) { use = has_avx2(); }",
        "init(); if (use) wide()",
    ),
    "check in a table": (
        "unknown",
        "int (*volatile checks[])(void) = {has_avx2, rand};",
        "if (checks[argc - 1]()) wide()",
    ),
    "kept": ("unknown", "void (*volatile kept)(void);", "kept = wide"),
}
RUST = """
#[inline(never)]
fn wide() { unsafe { std::arch::asm!("vpaddd ymm2, ymm1, ymm0", "vzeroupper", out("xmm2") _) } }
fn main() { if is_x86_feature_detected!("%s") { wide() } }
"""
GO = {
    "go.mod": "module sample\n\ngo 1.18\n",
    "main.go": "package main\nfunc wide()\nfunc features() uint32\n"
    "var fast = features()&(1<<BIT) != 0\nfunc main() { if fast { wide() } }\n",
    "wide_amd64.s": "TEXT ·wide(SB), 4, $0-0\nVXORPS Y0, Y1, Y2\nVZEROUPPER\nRET\n"
    "TEXT ·features(SB), 4, $0-4\nMOVL $1, AX\nCPUID\nMOVL CX, ret+0(FP)\nRET\n",
}


def crashes(app, cpu="Nehalem"):
    command = ["qemu-x86_64", "-cpu", cpu, app]
    result = subprocess.run(command, cwd=app.parent, capture_output=True, check=False)
    # Go catches the signal, names it and exits 2.
    assert result.returncode in (0, -signal.SIGILL) or result.stderr.count(b"SIGILL: illegal")
    return result.returncode != 0


def verdicts(*targets, feature="avx2"):
    findings = scan_json(*targets, *GATE, status=None)["findings"]
    return {f["name"]: f["reach"] for f in findings if f["feature"] == feature}


def agrees_with_qemu(app, is_unguarded):
    assert crashes(app) == is_unguarded
    document = scan_json(app, *GATE, status=int(is_unguarded))
    assert (document["objects"][0]["needs"] == "x86-64-v3") == is_unguarded
    return document["findings"]


@pytest.mark.parametrize("compiler", ["gcc -O2", "clang -O2", "gcc -O0 -no-pie"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_c_programs(tmp_path, name, compiler):
    expected, declarations, body = PROGRAMS[name]
    compiler, *flags = compiler.split()
    source = PRELUDE + declarations + MAIN % body
    flags += ["-s", "-pthread", "-Wno-misleading-indentation"]
    app = program(tmp_path / "app", *flags, source=source, compiler=compiler)
    findings = agrees_with_qemu(app, expected == "unguarded")
    assert {finding["reach"] for finding in findings} == {expected}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("asked", "used", "instruction", "cpu"),
    [
        ("avx", "avx2", "vpaddd %ymm0, %ymm1, %ymm2", "SandyBridge"),
        ("popcnt", "avx", "vxorps %ymm0, %ymm1, %ymm2", "Nehalem"),
        ("avx2", "avx512f", "vpaddd %zmm0, %zmm1, %zmm2", "Haswell"),
        ("bmi2", "avx512f", "vpaddd %zmm0, %zmm1, %zmm2", "Haswell"),
    ],
)
def test_the_builtin_is_read_bit_by_bit(tmp_path, compiler, asked, used, instruction, cpu):
    for feature, expected in ((asked, "unguarded"), (used, "guarded")):
        source = MAIN % f'if ({SUPPORTS % feature}) __asm__ volatile("{instruction}")'
        app = program(tmp_path / feature, "-O2", "-s", source=source, compiler=compiler)
        assert crashes(app, cpu) == (expected == "unguarded")
        (finding,) = (
            f for f in scan_json(app, *GATE, status=None)["findings"] if f["feature"] == used
        )
        assert finding["reach"] == expected
        assert ("too little" if feature == asked else f"ensures {used}") in finding["why"]


@pytest.mark.parametrize("switch", ['if (getenv("OFF")) use = 0', 'use &= -!getenv("OFF")'])
def test_an_off_switch_does_not_make_up_for_a_check_of_too_little(tmp_path, switch):
    init = f"int use; APART void init(void) {{ use = {SUPPORTS % 'sse4.2'}; {switch}; }}"
    source = PRELUDE + init + MAIN % "init(); if (use) wide()"
    app = program(tmp_path / "app", "-O2", source=source)
    assert crashes(app) and verdicts(app)["wide"] != "guarded"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_flag_that_a_setting_can_change_is_still_a_check(tmp_path, compiler):
    source = PRELUDE + (
        'char use; APART void init(void) { if (has_avx2()) use = !getenv("OFF"); }'
        'APART void set(void) { if (getenv("USE")) use = atoi(getenv("USE")); }'
    )
    source += MAIN % "init(); set(); if (use) wide()"
    assert agrees_with_qemu(
        program(tmp_path / "app", "-O2", source=source, compiler=compiler), False
    )


def test_a_file_that_is_named_for_newer_cpus_beside_its_twin(tmp_path):
    def module(path, body):
        source = PRELUDE + f"void PyInit_m(void) {{ {body}; }}"
        return build_text(tmp_path / path, source, "-O1", "-shared", "-fPIC")

    variant = module("m_avx2.so", "wide()")
    assert verdicts(tmp_path) == {"wide": "unguarded"}
    module("m.so", "plain()")
    assert verdicts(tmp_path) == {"wide": "unknown"}
    source = "void PyInit_m(void);" + MAIN % "PyInit_m()"
    assert crashes(program(tmp_path / "app", variant, source=source))
    assert verdicts(tmp_path) == {"wide": "unguarded"}


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_the_builtin_does_not_make_a_check_of_every_argument(tmp_path, level):
    source = f"""
        __attribute__((noinline)) void wide(void) {{ __asm__("vpaddd %ymm0, %ymm1, %ymm2"); }}
        __attribute__((noinline)) int f(int n) {{ if (n > 0) wide(); return {SUPPORTS % "avx2"}; }}
    """
    app = program(tmp_path / "app", level, "-s", source=source + MAIN % "f(argc)")
    assert agrees_with_qemu(app, True)


def test_unknown_code_is_named_and_keeps_the_level_open(tmp_path):
    _, declarations, body = PROGRAMS["kept"]
    app = program(tmp_path / "app", "-O2", source=PRELUDE + declarations + MAIN % body)
    said = run("avxscan", app, *GATE).stdout
    assert "cannot tell what it needs" in said and "unknown    wide " in said
    assert "may crash" in run("avxscan", app, "--max-level=v2", status=1).stderr


@pytest.mark.parametrize("name", ["builtin", "call"])
def test_static_glibc_needs_no_allow_file(tmp_path, name):
    source = PRELUDE + MAIN % PROGRAMS[name][2]
    app = program(tmp_path / "app", "-O2", "-static", "-s", source=source)
    findings = agrees_with_qemu(app, name == "call")
    assert len({f["fingerprint"] for f in findings if f["reach"] == "unguarded"}) == (
        name == "call"
    )


def test_rdssp_guards_the_unwinder(tmp_path):
    source = "int main(int n, char **) { try { throw n; } catch (int) {} }"
    app = build_text(tmp_path / "app", source, "-static-libgcc", "-s", suffix=".cc", compiler="g++")
    assert set(verdicts(app, feature="user_shstk").values()) == {"guarded"}


@pytest.mark.parametrize("feature", ["avx2", "sse4.1"])
def test_rust(tmp_path, feature):
    (tmp_path / "app.rs").write_text(RUST % feature)
    subprocess.run(["rustc", "-O", "-Cstrip=symbols", "app.rs"], cwd=tmp_path, check=True)
    assert agrees_with_qemu(tmp_path / "app", feature == "sse4.1")


@pytest.mark.parametrize(("bit", "expected"), [(28, "guarded"), (19, "unguarded")])
def test_go(tmp_path, bit, expected):
    for name, text in GO.items():
        (tmp_path / name).write_text(text.replace("BIT", str(bit)), encoding="utf-8")
    command = ["go", "build", "-buildvcs=false", "-ldflags=-s", "-o", "app"]
    subprocess.run(command, cwd=tmp_path, check=True)
    findings = agrees_with_qemu(tmp_path / "app", expected == "unguarded")
    assert {f["reach"] for f in findings if f["name"].startswith("main.wide")} == {expected}
    # The runtime passes the linter, and so does this program.
    run("avxscan", tmp_path / "app", "--lint")


def test_a_limit_that_a_check_sets_is_a_guard(tmp_path):
    """Go searches for a long string with AVX2, and sets the longest by the CPU."""
    (tmp_path / "main.go").write_text(
        'package main\nimport ("os"; "strings")\n'
        "func main() { println(strings.Index(os.Args[0], os.Args[0][1:])) }\n"
    )
    subprocess.run(["go", "build", "-ldflags=-s", "-o", "app", "main.go"], cwd=tmp_path, check=True)
    assert "indexbody" in {finding["name"] for finding in agrees_with_qemu(tmp_path / "app", False)}


@pytest.mark.parametrize("name", ["call", "builtin"])
def test_a_path_crosses_into_a_library(tmp_path, name):
    lib = library(tmp_path / "libwork.so", {"work": "call deep@PLT", "deep": YMM, "other": ""})
    source = "void work(void);" + MAIN % PROGRAMS[name][2].replace("wide", "work")
    app = program(tmp_path / "app", "-O2", lib, "-Wl,-rpath,$ORIGIN", source=source)
    assert crashes(app) == (name == "call")
    finding = scan_json(app, *GATE, status=int(name == "call"))["findings"][0]
    assert (finding["reach"], finding["path"][-3:]) == (PROGRAMS[name][0], ["main", "work", "deep"])


def test_an_export_alone_proves_nothing(tmp_path):
    source = PRELUDE + (
        "APART void variant(void) { WIDE; } void spare(void) { WIDE; WIDE; }"
        "void dispatch(void) { if (has_avx2()) variant(); } void careless(void) { wide(); }"
    )
    lib = build_text(tmp_path / "lib.so", source, "-O1", "-shared", "-fPIC")
    assert verdicts(lib) == {"variant": "guarded", "spare": "unknown", "wide": "unguarded"}
    lib = library(tmp_path / "libone.so", {"one": YMM, "two": "", "three": ""})
    assert "cannot tell" in run("avxscan", lib, *GATE).stderr
    run("avxscan", lib, GATE[0], status=1)


@pytest.mark.parametrize(("check", "expected"), [("has_avx2()", "unknown"), ("1", "unguarded")])
def test_a_branch_to_a_feature_of_no_level_in_a_library_with_a_check(tmp_path, check, expected):
    source = PRELUDE + (
        'APART static void fold(void) { __asm__ volatile("pclmulqdq $0, %xmm0, %xmm1"); }'
        f"void init(int *table) {{ if ({check}) {{ *table = 1; plain(); }} }}"
        "void crc(int *table) { if (*table) fold(); plain(); }"
    )
    lib = build_text(tmp_path / "lib.so", source, "-O2", "-shared", "-fPIC")
    assert verdicts(lib, feature="pclmulqdq") == {"fold": expected}


def test_a_static_library_hands_its_answer_from_member_to_member(tmp_path):
    members = {
        "work": "void work(int fast) { if (fast) wide(); else plain(); }",
        "api": "void work(int); void api(void) { work(has_avx2()); }",
    }
    objects = [
        build_text(tmp_path / f"{n}.o", PRELUDE + c, "-O2", "-c") for n, c in members.items()
    ]
    subprocess.run(["ar", "rc", tmp_path / "both.a", *objects], check=True)
    subprocess.run(["ar", "rc", tmp_path / "unchecked.a", objects[0]], check=True)
    assert verdicts(tmp_path / "both.a") == {"wide": "unknown"}
    assert verdicts(tmp_path / "unchecked.a") == {"wide": "unguarded"}


@pytest.mark.parametrize(("check", "expected"), [("has_avx2()", "unknown"), ("1", "unguarded")])
def test_the_other_exports_of_a_python_module_that_checks_the_cpu(tmp_path, check, expected):
    source = PRELUDE + "void helper(void) { wide(); }"
    source += f"void *PyInit_m(void) {{ return {check} ? malloc(1) : 0; }}"
    source += "".join(f"float times{n}(float x) {{ return {n + 3} * x; }}" for n in range(4))
    module = build_text(tmp_path / "m.so", source, "-O2", "-shared", "-fPIC")
    assert verdicts(module) == {"wide": expected}


def test_a_method_table_is_a_way_in(tmp_path):
    source = PRELUDE + (
        "static struct { char *name; void (*call)(void); int flags; char *doc; }"
        'methods[] = {{"wide", wide, 4, 0}, {0, 0, 0, 0}};'
        "void *PyModule_Create2(void *); void *PyInit_m(void) { return PyModule_Create2(methods); }"
    )
    module = build_text(tmp_path / "m.so", source, "-O2", "-shared", "-fPIC")
    assert verdicts(module) == {"wide": "unguarded"}
    source = source.replace("void *PyInit_m(void)", "APART static void *create_avx2(void)")
    source += 'void *PyInit_m(void) { return getenv("FAST") ? create_avx2() : 0; }'
    # Code with SSE shows that the file was not compiled for AVX throughout.
    source += "".join(f"float times{n}(float x) {{ return {n + 3} * x; }}" for n in range(4))
    module = build_text(tmp_path / "variant.so", source, "-O2", "-shared", "-fPIC")
    assert verdicts(module) == {"wide": "unknown"}


def test_a_file_compiled_for_a_level_is_reported_once(tmp_path):
    source = "".join(f"float f{n}(float x) {{ return x * {n + 2}; }}" for n in range(30))
    lib = build_text(tmp_path / "lib.so", source, "-O2", "-march=haswell", "-shared", "-fPIC")
    assert list(verdicts(lib, feature="avx").values()) == ["unguarded"] * 30
    report = run("avxscan", lib, GATE[0], status=1).stdout
    assert "compiled for x86-64-v3" in report and len(report.splitlines()) < 8


def test_the_report_leads_with_the_verdict_and_the_source(tmp_path):
    source = "float scale(float x) { return x * 3; }\n" + MAIN % "return scale(argc)"
    app = program(tmp_path / "app", "-g", "-march=haswell", source=source)
    report = run("avxscan", app, *GATE, status=1).stdout
    assert report.startswith(f"{app}: needs x86-64-v3\n")
    assert "main -> scale" in report and "app.c:1" in report and "-march=haswell" in report
    assert scan_json(app)["objects"][0]["needs"] is None


def test_the_note_of_an_archive_s_member_fails(tmp_path):
    marked = tmp_path / "marked.o"
    plain = relocatable(tmp_path / "plain.o", {"plain": ""})
    subprocess.run(["ld", "-r", "-z", "x86-64-v3", "-o", marked, plain], check=True)
    subprocess.run(["ar", "rc", tmp_path / "lib.a", plain, marked], check=True)
    (finding,) = scan_json(tmp_path / "lib.a", *GATE, status=1)["findings"]
    assert (finding["rule"], finding["member"]) == ("isa-needed", "marked.o")
