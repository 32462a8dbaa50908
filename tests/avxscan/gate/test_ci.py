"""--new-only, new features, SARIF, and the index behind large allow files."""

import json
import random
from fnmatch import fnmatchcase

import pytest

from avxkit.binary.allow_file import Globs
from fixtures.toolchain import build_text
from tests.avxscan.samples import YMM, ZMM, library, program, run_avxscan, scan_json

GATE = "--max-level=x86-64-v2"
SOURCE = """__attribute__((noinline)) void wide(void) { __asm__("vpaddd %%ymm0, %%ymm1, %%ymm2"); }
int main(void) { %s wide(); return 0; }"""


def saved(tmp_path, *arguments):
    (tmp_path / "old.json").write_text(json.dumps(scan_json(*arguments, status=None)))
    return tmp_path / "old.json"


@pytest.mark.parametrize("is_saved", [False, True])
def test_new_only_fails_on_what_the_old_build_lacked(tmp_path, is_saved):
    old = library(tmp_path / "old/libx.so.1", {"kept": YMM})
    baseline = ("--baseline", saved(tmp_path, old, GATE) if is_saved else old, "--new-only")
    new = library(tmp_path / "new/libx.so.2", {"kept": "nop; " + YMM})
    run_avxscan(new, GATE, *baseline)
    library(new, {"kept": YMM, "added": ZMM})
    findings = scan_json(new, GATE, *baseline, status=1)["findings"]
    assert {f["name"] for f in findings if f["fails"]} == {"added"}


def test_new_only_fails_on_a_lost_check(tmp_path):
    old = program(tmp_path / "old/app", source=SOURCE % 'if (__builtin_cpu_supports("avx2"))')
    new = program(tmp_path / "new/app", source=SOURCE % "")
    run_avxscan(new, GATE, "--baseline", old, "--new-only", status=1)
    run_avxscan(old, GATE, "--baseline", new, "--new-only")


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_baseline_shows_new_features_with_no_wide_code(tmp_path, is_saved):
    source = "long f(long a, int n) { return a >> n; } float g(float a) { return a * a + 1; }"
    old, new = (
        build_text(tmp_path / f"{march}.so", source, "-O2", "-shared", f"-march={march}")
        for march in ("x86-64", "haswell")
    )
    baseline = saved(tmp_path, old) if is_saved else old
    report = run_avxscan(new, "--baseline", baseline).stdout
    assert "bmi2 fma" in report and "the same" not in report
    assert scan_json(old, "--baseline", new)["new_features"] == []


def test_sarif_gives_lines_and_fingerprints_that_outlast_a_rebuild(tmp_path):
    def results(folder, *flags):
        app = program(tmp_path / folder / "app", "-g", *flags, source=SOURCE % "")
        document = json.loads(run_avxscan(app, GATE, "--format=sarif", status=1).stdout)
        assert document["version"] == "2.1.0"
        return document["runs"][0]["results"]

    (first,), (second,) = results("one"), results("two words", "-O2", "-no-pie")
    assert first["partialFingerprints"] == second["partialFingerprints"]
    place = second["locations"][0]["physicalLocation"]
    assert place["artifactLocation"]["uri"].endswith("two%20words/app.c")
    assert (place["region"], second["level"]) == ({"startLine": 1}, "error")


def sarif_run(*arguments, status):
    (only,) = json.loads(run_avxscan("--format=sarif", *arguments, status=status).stdout)["runs"]
    return only


def test_sarif_keeps_its_findings_when_a_library_is_missing(tmp_path):
    gone = library(tmp_path / "libgone.so")
    app = program(tmp_path / "app", gone, source=SOURCE % "")
    gone.unlink()
    found = sarif_run(app, GATE, status=2)
    assert found["invocations"][0]["executionSuccessful"] is True
    assert [result["ruleId"] for result in found["results"]] == ["forbidden-feature", "not-scanned"]


def test_sarif_leaves_out_what_needs_no_action(tmp_path):
    app = program(tmp_path / "app", source=SOURCE % 'if (__builtin_cpu_supports("avx2"))')
    assert sarif_run(app, GATE, "--unguarded", status=0)["results"] == []
    assert [r["level"] for r in sarif_run(app, GATE, status=1)["results"]] == ["error"]


def test_sarif_is_capped_and_keeps_the_worst(tmp_path):
    app = program(tmp_path / "app", source=SOURCE % "")
    spins = {f"f{number}": "1: cmpl $0, (%rdi); je 1b" for number in range(5100)}
    found = sarif_run(library(tmp_path / "many.so", spins), app, "--lint", GATE, status=1)
    assert len(found["results"]) == 5000
    assert found["results"][0]["properties"]["reach"] == "unguarded"
    assert "Left out" in found["invocations"][0]["toolExecutionNotifications"][0]["message"]["text"]


@pytest.mark.parametrize("option", ["--unguarded", "--new-only", "--format=sarif"])
def test_options_that_need_a_check(option):
    assert "--max-level" in run_avxscan("/bin/sh", option, status=2).stderr


def test_the_index_of_globs_agrees_with_trying_each():
    draw = random.Random(1)

    def words(letters, count):
        return ["".join(draw.choices(letters, k=draw.randint(1, 11))) for _ in range(count)]

    globs = words([*"aaabbb*?[]!", "[ab]", "[[]", "[!a]"], 400)
    index = Globs(globs)
    for name in words("aaabbb[]!", 200):
        assert index.matching([name]) == {g for g in globs if g == name or fnmatchcase(name, g)}


def test_a_baseline_from_a_laxer_gate_is_named_as_the_cause(tmp_path):
    app = library(tmp_path / "lib.so", {"count": "popcnt %rax, %rax"})
    baseline = saved(tmp_path, app, "--max-level=v3")
    result = run_avxscan(app, "--max-level=v1", "--baseline", baseline, "--new-only", status=1)
    assert "The baseline was not checked for popcnt" in result.stderr


def test_an_exempt_runtime_does_not_make_the_same_gate_seem_laxer(tmp_path):
    app = program(tmp_path / "app")
    result = run_avxscan(app, GATE, "--baseline", saved(tmp_path, app, GATE), "--new-only")
    assert "was not checked for" not in result.stderr
