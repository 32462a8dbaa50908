"""The verdicts on stripped programs, held against an emulated CPU that lacks AVX."""

import signal
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from fixtures.toolchain import build_text
from tests.avxscan.gate.programs import CLASSES, LINUX, MAIN, PORTABLE, PRELUDE, SUPPORTS
from tests.avxscan.samples import YMM, library, program, relocatable, scan_json
from tests.commands import run

GATE = ("--max-level=x86-64-v2", "--unguarded")
PROGRAMS = PORTABLE | LINUX
MAC = "--target=x86_64-apple-macos11 -fuse-ld=lld -nostdlib -Wl,-undefined,dynamic_lookup"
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


@pytest.mark.parametrize(
    "compiler",
    ["gcc -O2", "clang -O2", "gcc -O0 -no-pie", "x86_64-w64-mingw32-gcc -O2", f"clang -O2 {MAC}"],
    ids=["gcc", "clang", "unoptimized", "pe", "mach-o"],
)
def test_a_program_has_one_verdict_however_it_is_built(tmp_path, compiler):
    is_linux = "mingw" not in compiler and MAC not in compiler
    programs = PORTABLE | CLASSES | (LINUX if is_linux else {})
    compiler, *flags = compiler.split()
    (tmp_path / "source").mkdir()
    for name, written in programs.items():
        source = tmp_path / "source" / ("app.cc" if name in CLASSES else "app.c")
        source.write_text(written.source())
        options = [*flags, "-w", *["-fno-rtti", "-fno-exceptions"] * (name in CLASSES)]
        if "mingw" in compiler and name in CLASSES:
            # MinGW's C++ compiler is a large package of its own.
            command = ["clang", "--target=x86_64-w64-mingw32", "-c", *options, source]
            source = source.with_suffix(".obj")
            subprocess.run([*command, "-o", source], check=True)
        subprocess.run(
            [compiler, *options, "-s", source, "-o", tmp_path / f"{name}.exe"], check=True
        )
        source.unlink()
        if compiler == "gcc" and "-O2" in flags:
            assert crashes(tmp_path / f"{name}.exe") == written.crashes, name
    found = defaultdict(set)
    for finding in scan_json(tmp_path, "--cpu=nehalem", status=1)["findings"]:
        found[Path(finding["object"]).stem].add(finding["reach"])
    wrong = {n: found[n] for n, written in programs.items() if found[n] != {written.verdict}}
    # What a compiler puts in line or in a cold part may make the same source easier to decide.
    assert {n: v for n, v in wrong.items() if not is_also_right(programs[n], v)} == {}


def is_also_right(written, found):
    return written.verdict == "unknown" and found == {"unguarded" if written.crashes else "guarded"}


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
    assert verdicts(tmp_path) == verdicts(variant) == {"wide": "unknown"}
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
    app = program(tmp_path / "app", "-O2", source=PROGRAMS["on switch"].source())
    said = run("avxscan", app, *GATE).stdout
    assert "cannot tell what it needs" in said and "unknown    wide " in said
    assert "may crash" in run("avxscan", app, "--max-level=v2", status=1).stderr


@pytest.mark.parametrize("name", ["builtin", "call"])
def test_static_glibc_needs_no_allow_file(tmp_path, name):
    source = PROGRAMS[name].source()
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


@pytest.mark.parametrize("start", ["cpu()", "false"])
def test_a_go_flag_that_is_overwritten_through_a_pointer(tmp_path, start):
    main = (
        'package main\nimport "flag"\nfunc wide()\nfunc features() uint32\n'
        "//go:noinline\nfunc has() bool { return features()&(1<<28) != 0 }\n"
        "//go:noinline\nfunc cpu() bool { return has() }\n"
        f"var fast bool\nvar kept = &fast\nfunc init() {{ fast = {start} }}\n"
        "//go:noinline\nfunc set() { *kept = flag.NArg() == 0 }\n"
        "func main() { set(); if fast { wide() } }\n"
    )
    for name, text in (GO | {"main.go": main}).items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    subprocess.run(["go", "build", "-buildvcs=false", "-o", "app"], cwd=tmp_path, check=True)
    assert crashes(tmp_path / "app")
    assert scan_json(tmp_path / "app", "--cpu=nehalem", status=None)["answer"] != "runs"


def test_go_s_crypto_and_a_build_for_a_level(tmp_path):
    (tmp_path / "main.go").write_text(
        'package main\nimport "crypto/aes"\nfunc main() { b := make([]byte, 16)\n'
        "c, _ := aes.NewCipher(b); c.Encrypt(b, b) }\n"
    )
    for level, answer, status in (("v1", "runs", 0), ("v3", "unknown", 1)):
        build = ["env", f"GOAMD64={level}", "go", "build", "-ldflags=-s", "-o", level, "main.go"]
        subprocess.run(build, cwd=tmp_path, check=True)
        ran = subprocess.run(["qemu-x86_64", "-cpu", "Nehalem", tmp_path / level], check=False)
        assert ran.returncode == status
        assert scan_json(tmp_path / level, "--cpu=nehalem", status=None)["answer"] == answer


def test_functions_of_the_large_code_model_are_not_dead(tmp_path):
    source = PROGRAMS["call"].source()
    app = program(tmp_path / "app", "-O2", "-mcmodel=large", "-fPIE", "-pie", source=source)
    assert crashes(app) and verdicts(app) == {"wide": "unknown"}


def test_forbid_also_judges_a_cpu_that_lacks_only_that_feature(tmp_path):
    body = f'if ({SUPPORTS % "avx2"}) __asm__ volatile("pext %%eax, %%eax, %%eax" ::: "eax")'
    app = program(tmp_path / "app", "-O2", source=MAIN % body)
    assert crashes(app, "Haswell,-bmi2") and not crashes(app)
    run("avxscan", app, "--cpu=v2")
    run("avxscan", app, "--forbid=bmi2", "--unguarded", status=1)


def test_a_limit_that_a_check_sets_is_a_guard(tmp_path):
    """Go searches for a long string with AVX2, and sets the longest by the CPU."""
    (tmp_path / "main.go").write_text(
        'package main\nimport ("os"; "strings")\n'
        "func main() { println(strings.Index(os.Args[0], os.Args[0][1:])) }\n"
    )
    subprocess.run(["go", "build", "-ldflags=-s", "-o", "app", "main.go"], cwd=tmp_path, check=True)
    found = {(f["name"], f["reach"]) for f in agrees_with_qemu(tmp_path / "app", False)}
    assert ("indexbody", "guarded") in found and {reach for _, reach in found} == {"guarded"}


@pytest.mark.parametrize("name", ["call", "builtin"])
def test_a_path_crosses_into_a_library(tmp_path, name):
    lib = library(tmp_path / "libwork.so", {"work": "call deep@PLT", "deep": YMM, "other": ""})
    source = "void work(void);" + MAIN % PROGRAMS[name].body.replace("wide", "work")
    app = program(tmp_path / "app", "-O2", lib, "-Wl,-rpath,$ORIGIN", source=source)
    assert crashes(app) == (name == "call")
    finding = scan_json(app, *GATE, status=int(name == "call"))["findings"][0]
    assert (finding["reach"], finding["path"][-3:]) == (
        PROGRAMS[name].verdict,
        ["main", "work", "deep"],
    )


def test_an_export_alone_proves_nothing(tmp_path):
    source = PRELUDE + (
        "APART void variant(void) { WIDE; } void spare(void) { WIDE; WIDE; }"
        "void dispatch(void) { if (has_avx2()) variant(); } void careless(void) { wide(); }"
    )
    lib = build_text(tmp_path / "lib.so", source, "-O1", "-shared", "-fPIC")
    assert verdicts(lib) == {"variant": "unknown", "spare": "unknown", "wide": "unguarded"}
    lib = library(tmp_path / "libone.so", {"one": YMM, "two": "", "three": ""})
    assert "cannot tell" in run("avxscan", lib, *GATE).stderr
    run("avxscan", lib, GATE[0], status=1)


@pytest.mark.parametrize(("condition", "expected"), [("*table", "unknown"), ("1", "unguarded")])
def test_a_library_s_caller_may_say_that_the_cpu_has_a_feature_of_no_level(
    tmp_path, condition, expected
):
    source = PRELUDE + (
        'APART static void fold(void) { __asm__ volatile("pclmulqdq $0, %xmm0, %xmm1"); }'
        f"void crc(int *table) {{ (void)table; if ({condition}) fold(); plain(); }}"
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


def test_the_other_exports_of_a_python_module_are_no_way_in(tmp_path):
    source = PRELUDE + "void helper(void) { wide(); } void PyInit_m(void) { plain(); }"
    module = build_text(tmp_path / "m.so", source, "-O2", "-shared", "-fPIC")
    assert verdicts(module) == {"wide": "guarded"}


def test_a_method_table_is_a_way_in(tmp_path):
    source = PRELUDE + (
        "static struct { char *name; void (*call)(void); int flags; char *doc; }"
        'methods[] = {{"wide", wide, 4, 0}, {0, 0, 0, 0}};'
        "void *PyModule_Create2(void *); void *PyInit_m(void) { return PyModule_Create2(methods); }"
    )
    module = build_text(tmp_path / "m.so", source, "-O2", "-shared", "-fPIC")
    assert verdicts(module) == {"wide": "unguarded"}
    source = source.replace("{0, 0, 0, 0}", '{"usable", (void *)usable, 4, 0}, {0, 0, 0, 0}')
    usable = "void *PyBool_FromLong(long); static void *usable(void) {"
    usable += "return PyBool_FromLong(has_avx2()); } static struct"
    source = source.replace("static struct", usable)
    module = build_text(tmp_path / "telling.so", source, "-O2", "-shared", "-fPIC")
    assert verdicts(module) == {"wide": "unknown"}


@pytest.mark.parametrize(
    ("check", "cpu", "answer"),
    [
        ("has_avx2()", "haswell", "runs"),
        ("has_avx2()", "haswell,-xsave", "crashes"),
        (SUPPORTS % "avx2", "haswell,-xsave", "runs"),
        (SUPPORTS % "avx2", "haswell,-bmi2", "crashes"),
        (SUPPORTS % "x86-64-v3", "haswell,-bmi2", "runs"),
    ],
)
def test_a_cpu_with_a_feature_taken_away(tmp_path, check, cpu, answer):
    body = f'if ({check}) {{ wide(); __asm__ volatile("pext %%eax, %%eax, %%eax" ::: "eax"); }}'
    app = program(tmp_path / "app", "-O2", "-s", source=PRELUDE + MAIN % body)
    assert crashes(app, cpu.capitalize()) == (answer == "crashes")
    assert scan_json(app, f"--cpu={cpu}", status=None)["answer"] == answer


@pytest.mark.parametrize(
    ("compiler", "declaration", "check", "questions"),
    [
        (
            "x86_64-w64-mingw32-gcc",
            "__declspec(dllimport) int IsProcessorFeaturePresent(int);",
            "if (IsProcessorFeaturePresent(%s)) wide()",
            {"40": "guarded", "37": "unguarded", "23": "unguarded"},
        ),
        (
            f"clang {MAC}",
            "int sysctlbyname(const char *, void *, unsigned long *, void *, unsigned long);",
            'int is = 0; unsigned long n = 4; sysctlbyname("%s", &is, &n, 0, 0); if (is) wide()',
            {
                "hw.optional.avx2_0": "guarded",
                "hw.optional.sse4_1": "unguarded",
                "hw.ncpu": "unguarded",
            },
        ),
    ],
    ids=["windows", "macos"],
)
def test_a_system_s_answer_depends_on_the_question(
    tmp_path, compiler, declaration, check, questions
):
    compiler, *flags = compiler.split()
    for question in questions:
        source = PRELUDE + declaration + MAIN % (check % question)
        build_text(tmp_path / f"{question}.exe", source, "-O2", *flags, compiler=compiler)
    findings = scan_json(tmp_path, "--cpu=nehalem", status=1)["findings"]
    assert {Path(f["object"]).stem: f["reach"] for f in findings} == questions


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("has_avx2()", "guarded"), ("has_sse41()", "unguarded"), ("2", "unguarded")],
)
def test_an_import_is_a_check_by_what_it_does(tmp_path, answer, expected):
    source = PRELUDE + f"int cpuinfo_has_avx2(void) {{ return {answer}; }}"
    lib = build_text(
        tmp_path / "libask.so", source, "-O2", "-shared", "-fPIC", "-Wl,-soname,libask.so"
    )
    source = PRELUDE + "int cpuinfo_has_avx2(void);" + MAIN % "if (cpuinfo_has_avx2()) wide()"
    app = program(tmp_path / "app", "-O2", lib, "-Wl,-rpath,$ORIGIN", source=source)
    assert crashes(app) == (expected == "unguarded")
    assert verdicts(app) == {"wide": expected}
    assert verdicts(app, "--no-deps") == {"wide": "unknown"}


def test_lzcnt_does_not_crash(tmp_path):
    app = program(tmp_path / "app", source=MAIN % '__asm__("lzcnt %%eax, %%eax" ::: "eax")')
    assert not crashes(app) and verdicts(app, feature="abm") == {"main": "unknown"}


def test_code_that_is_mapped_from_data_is_unknown(tmp_path):
    source = "#include <sys/mman.h>\n#include <string.h>\n" + MAIN % (
        "void *code = mmap(0, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);"
        'memcpy(code, "\\xc5\\xf8\\x77\\xc3", 4);'  # vzeroupper; ret
        "mprotect(code, 4096, PROT_READ | PROT_EXEC); ((void (*)(void))code)()"
    )
    app = program(tmp_path / "app", "-O2", source=source)
    (finding,) = scan_json(app, "--cpu=nehalem", status=3)["findings"]
    assert crashes(app) and (finding["rule"], finding["name"]) == ("code-from-data", "main")
    run("avxscan", app, "--max-level=v2")
    (tmp_path / "allow").write_text("app main code-from-data")
    run("avxscan", app, "--cpu=nehalem", "--allow", tmp_path / "allow")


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
