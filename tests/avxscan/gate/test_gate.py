"""--max-level, --forbid and allow files."""

import os
import subprocess
from pathlib import Path

import pytest

from fixtures.toolchain import build_text
from tests.avxscan.samples import YMM, ZMM, library, names, program, run_avxscan, scan_json
from tests.commands import run

STORED = Path(__file__).parents[1] / "stored"
LADDER = {
    "harmless": "endbr64; tzcnt %eax, %eax; pause",
    "popcnt": "popcnt %eax, %eax",
    "vex_xmm": "vpaddd %xmm0, %xmm1, %xmm2",
    "fma_xmm": "vfmadd231ps %xmm0, %xmm1, %xmm2",
    "ymm": YMM,
    "masks": "kxnorw %k0, %k0, %k1",
    "evex_xmm": "vpaddd %xmm16, %xmm1, %xmm2",
    "zmm": ZMM,
    "vnni": "vpdpbusd %zmm0, %zmm1, %zmm2",
}
ORDINARY = r"""
#include <cmath>
#include <iostream>
#include <stdexcept>

int main(int argc, char **) try {
    if (__builtin_cpu_supports("avx2"))
        std::cout << std::sin(argc) << __builtin_ctz(argc);
    throw std::runtime_error("unwinds");
} catch (const std::exception &) {
    return 0;
}
"""


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    return library(tmp_path_factory.mktemp("ladder") / "libladder.so.1", LADDER)


def failing(*arguments):
    result = scan_json(*arguments, status=None)
    return set(names(result, "findings"))


def from_rung(name):
    return set(list(LADDER)[list(LADDER).index(name) :])


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--max-level=x86-64-v1", from_rung("popcnt")),
        ("--max-level=x86-64-v2", from_rung("vex_xmm")),
        ("--max-level=x86-64-v3", from_rung("masks")),
        ("--max-level=x86-64-v4", {"vnni"}),
        ("--forbid=avx", from_rung("vex_xmm")),
        ("--forbid=AVX-512", from_rung("masks")),
        ("--forbid=avx512f", from_rung("masks")),
        ("--forbid=zmm", {"zmm", "vnni"}),
        ("--forbid=avx512vnni, popcnt,", {"vnni", "popcnt"}),
        ("--forbid=amx", set()),
    ],
)
def test_what_each_limit_catches(ladder, option, expected):
    document = scan_json(ladder, option, status=1 if expected else 0)
    assert set(names(document, "findings")) == expected
    assert names(document) == sorted(from_rung("ymm"))


def test_an_ordinary_program_passes_v1(tmp_path):
    app = build_text(
        tmp_path / "app", ORDINARY, "-O2", "-march=x86-64", suffix=".cc", compiler="g++"
    )
    notes = run_avxscan(app, "--max-level", "x86-64-v1").stderr
    assert "Exempt" in notes and "libc.so.6" in notes and "libstdc++.so.6" in notes


@pytest.mark.parametrize(
    ("option", "status"),
    [("--max-level=v2", 1), ("--max-level=v3", 0), ("--forbid=avx", 1), ("--forbid=avx512,ymm", 0)],
)
def test_a_note_that_asks_for_too_much_fails(tmp_path, option, status):
    app = program(tmp_path / "app", "-Wl,-z,x86-64-v3")
    assert "x86-64-v3" in subprocess.check_output(["readelf", "-n", app], text=True)
    findings = scan_json(app, option, status=status)["findings"]
    assert [(f["rule"], f["feature"]) for f in findings] == [("isa-needed", "x86-64-v3")] * status


def test_a_note_is_excused_only_by_its_level(tmp_path):
    lib, allow = library(tmp_path / "libx.so", None, "-Wl,-z,x86-64-v3"), tmp_path / "allow"
    gate = (lib, "--max-level=v1")
    allow.write_text("* *\n")
    assert "ld.so refuses" in run_avxscan(*gate, "--allow", allow, status=1).stdout
    run_avxscan(*gate, "--write-allow", allow)
    run_avxscan(*gate, "--allow", allow)
    library(lib, None, "-Wl,-z,x86-64-v4")
    run_avxscan(*gate, "--allow", allow, status=1)


def test_only_the_system_s_copy_of_a_runtime_is_exempt(tmp_path):
    bundled = library(tmp_path / "opt/libunwind.so.8", {"step": YMM})
    app = program(tmp_path / "opt/app", bundled, "-Wl,-rpath,$ORIGIN")
    assert failing(app, "--max-level=v2") == failing(bundled, "--max-level=v2") == {"step"}
    in_image = ("--sysroot", tmp_path, "/opt/libunwind.so.8", "--max-level=v2")
    assert failing(*in_image) == {"step"}
    (tmp_path / "usr/lib").mkdir(parents=True)
    (tmp_path / "usr/lib/libunwind.so.8").symlink_to("/opt/libunwind.so.8")
    assert "Exempt" in run_avxscan(*in_image).stderr


def test_a_finding_names_the_function_the_instruction_and_the_chain(tmp_path):
    here = "-Wl,-rpath,$ORIGIN"
    leaf = library(tmp_path / "libc-helper.so", {"stray": f"nop; {LADDER['masks']}"})
    app = program(tmp_path / "app", library(tmp_path / "libmiddle.so", None, leaf, here), here)
    text = run("avxscan", app, "--forbid=avx512", status=1).stdout
    assert "app -> libmiddle.so -> libc-helper.so" in text and "stray" in text
    document = scan_json(app, "--forbid=avx512", status=1)
    (function,) = (entry for entry in document["functions"] if entry["name"] == "stray")
    (finding,) = document["findings"]
    assert (finding["rule"], finding["feature"]) == ("forbidden-feature", "avx512f")
    assert int(finding["address"], 16) == int(function["address"], 16) + 1


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"\x7fELF\2\1")])
def test_no_pass_without_a_whole_scan(tmp_path, damage):
    lib = library(tmp_path / "libx.so")
    app = program(tmp_path / "app", lib, "-Wl,-rpath,$ORIGIN")
    run_avxscan(app, "--forbid=avx512")
    damage(lib)
    for more in ([], ["--write-allow", tmp_path / "allow"]):
        result = run_avxscan(app, "--forbid=avx512", *more, status=2)
        assert "libx.so" in result.stderr and "cannot pass" in result.stderr


def test_undecodable_bytes_block_the_gate_until_allowed(tmp_path):
    unassigned = ".byte 0x62, 0xf5, 0x75, 0x48, 0xf0, 0xc2"
    lib = library(tmp_path / "libx.so", {"future": f"nop; {unassigned}"})
    assert "could not be decoded, in future" in run_avxscan(lib).stderr
    run_avxscan(lib, "--forbid=avx512", status=2)
    run_avxscan(lib, "--forbid=avx512", "--write-allow", tmp_path / "allow")
    assert "libx.so  future  undecoded" in (tmp_path / "allow").read_text()


@pytest.mark.parametrize(
    ("line", "excused"),
    [
        ("* *", from_rung("masks")),
        ("libladder.so* *mm", {"evex_xmm", "zmm"}),
        ("ladder*/lib* masks", {"masks"}),
        ("libother.so *", set()),
        ("* * avx512f", {"masks", "zmm"}),
        ("* * AVX512F,avx512vl", {"masks", "zmm", "evex_xmm"}),
        ("* * avx512", from_rung("masks")),
        ("* * avx", set()),
    ],
)
def test_what_an_allow_line_excuses(ladder, tmp_path, line, excused):
    (tmp_path / "allow").write_text(line)
    found = failing(ladder, "--forbid=avx512", "--allow", tmp_path / "allow")
    assert found == from_rung("masks") - excused


def test_an_allow_file_as_windows_saves_it(ladder, tmp_path):
    text = "\ufeff* zmm # why\r\n\r\n  # note\r\n\t*\tvnni\t\r\n* gone\r\n"
    (tmp_path / "allow").write_bytes(text.encode())
    result = run_avxscan(ladder, "--forbid=zmm", "--allow", tmp_path / "allow")
    assert f"excused nothing: {tmp_path}/allow:5" in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\nlibx.so\n", "allow:2: expected OBJECT-GLOB"),
        (b"* f(int, int)", "allow:1: unknown feature"),
        ("* *".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_allow_file(ladder, tmp_path, content, message):
    (tmp_path / "allow").write_bytes(content)
    result = run_avxscan(ladder, "--forbid=zmm", "--allow", tmp_path / "allow", status=2)
    assert message in result.stderr


def test_a_written_file_follows_stripped_functions_and_admits_no_others(tmp_path):
    lib, allow = tmp_path / "libx.so", tmp_path / "allow"
    gate = (lib, "--max-level=x86-64-v2")
    library(lib, {"old": ZMM}, "-s", hidden=True)
    run_avxscan(*gate, "--write-allow", allow)
    library(lib, {"moves_it": "nop; " * 50, "old": ZMM}, "-s", hidden=True)
    run_avxscan(*gate, "--allow", allow)
    library(lib, {"new": YMM, "old": ZMM}, "-s", hidden=True)
    assert len(failing(*gate, "--allow", allow)) == 1
    allow.write_text(earlier := allow.read_text() + "# a note of mine\n")
    run_avxscan(*gate, "--write-allow", allow)
    assert len(allow.read_text().removeprefix(earlier).splitlines()) == 1


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_an_extended_file_keeps_its_form_mode_and_owner(ladder, tmp_path, bom, line_end):
    allow, earlier = tmp_path / "allow", f"{bom}* zmm{line_end}{line_end}# no line end"
    allow.write_bytes(earlier.encode())
    allow.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(allow, 1234, 5678)
    before = allow.stat()
    run_avxscan(ladder, "--forbid=zmm", "--write-allow", allow)
    expected = f"{earlier}{line_end}libladder.so*  vnni  zmm{line_end}"
    assert allow.read_bytes() == expected.encode()
    after = allow.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (0o100600, before.st_uid, before.st_gid)


def test_allow_files_may_be_pipes(ladder):
    pipes = ("--allow=/dev/stdin", "--write-allow=/dev/stdout")
    result = run_avxscan(ladder, "--forbid=zmm", *pipes, input="* zmm\n")
    assert result.stdout.splitlines()[1:] == ["libladder.so*  vnni  zmm"]


def test_awkward_names_are_written_so_that_they_read_back(tmp_path):
    functions = {"_ZN3VecixEPKfi": ZMM, "a#b*": ZMM}
    lib, allow = library(tmp_path / "lib [1].so", functions), tmp_path / "allow"
    run_avxscan(lib, "--forbid=zmm", "--write-allow", allow)
    library(lib, functions | {"a#bc": ZMM})
    assert failing(lib, "--forbid=zmm", "--allow", allow) == {"a#bc"}


def test_the_stored_allow_files_of_the_first_release(ladder, tmp_path):
    stripped = library(tmp_path / "libstripped.so.1", LADDER, "-s", hidden=True)
    run_avxscan(ladder, "--max-level=x86-64-v1", "--allow", STORED / "every-form-0.1.allow")
    written = ("--allow", STORED / "written-0.1.allow")
    result = run_avxscan(ladder, stripped, "--max-level=x86-64-v1", *written)
    assert "Excused by allow files: 16 functions" in result.stderr


TEMPLATES = """
namespace k {
template <class T> struct Box {
    template <class U> static void fill(T) { asm("vaddps %zmm0, %zmm1, %zmm2"); }
    bool operator<(Box) { asm("vaddps %zmm0, %zmm1, %zmm2"); return true; }
};
}
void use() { k::Box<k::Box<int>>::fill<float>({}); }
template struct k::Box<char>;
"""


@pytest.mark.parametrize(
    "name", ["k::Box::fill", "k::Box<k::Box<int> >::fill<float>", "k::Box::operator<"]
)
def test_a_template_goes_by_the_same_short_names_in_every_option(tmp_path, name):
    built = build_text(tmp_path / "t.o", TEMPLATES, "-c", compiler="g++", suffix=".cpp")
    assert run_avxscan(built, "--disasm", name).stdout.count("vaddps") == 1
    (tmp_path / "allow").write_text(f'* "{name}" zmm')
    result = run_avxscan(built, "--forbid=zmm", "--allow", tmp_path / "allow", status=1)
    assert "Excused by allow files: 1 function" in result.stderr


@pytest.mark.parametrize(("check", "line"), [("--lint", 2), ("--forbid=zmm", 1)])
def test_a_line_is_unused_only_if_its_check_ran(tmp_path, check, line):
    (tmp_path / "allow").write_text("* gone zmm\n* gone yield-loop\n")
    result = run_avxscan(library(tmp_path / "libx.so"), check, "--allow=allow", cwd=tmp_path)
    assert f"excused nothing: allow:{line}\n" in result.stderr


def test_lto_bytecode_is_refused_with_its_own_remedy(tmp_path):
    built = build_text(tmp_path / "f.o", "int f(void) { return 1; }", "-c", "-flto")
    assert run_avxscan(built, status=2).stderr.endswith("scan what is linked.\n")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("archived", [False, True])
def test_a_directory_with_lto_objects_cannot_pass(tmp_path, compiler, archived):
    library(tmp_path / "libx.so")
    source = "int f(void) { return 1; }"
    built = build_text(tmp_path / "f.o", source, "-c", "-flto", compiler=compiler)
    if archived:
        subprocess.run(["ar", "rcS", tmp_path / "f.a", built], check=True)
        built.unlink()
    result = run_avxscan(tmp_path, "--forbid=avx512", status=2)
    assert "scan what is linked" in result.stderr
