"""--cpu's three answers, in every format, and what --tested makes of a run."""

import hashlib
import json
import re

import pytest

from avxkit.binary import cpu_spec
from avxscan.gate.policy import judge, running_on
from avxscan.gate.tested import read_runs, with_runs
from avxscan.model import Finding
from avxscan.scanner import run_scan
from avxscan.targets.inventory import ScanRequest
from tests.avxscan.samples import YMM, ZMM, library, program, scan_json
from tests.avxscan.targets.packers import zipped
from tests.commands import needs_cpu, run

SOURCE = r"""
#include <stdlib.h>
#define KERNEL(name) __attribute__((noinline)) void name(void) { \
    __asm__ volatile("vpaddd %ymm0, %ymm1, %ymm2; vzeroupper"); }
#define CHECK __builtin_cpu_supports("avx2")
// The answer passes through libc as text, where no scan can follow it.
#define HIDDEN_CHECK strtol(CHECK ? "1" : "0", 0, 0)
KERNEL(wide)
"""
BODIES = {"runs": "if (CHECK) wide()", "crashes": "wide()", "unknown": "if (HIDDEN_CHECK) wide()"}
STATUS = {"runs": 0, "crashes": 1, "unknown": 3}
NEHALEM = "--cpu=nehalem"


def built(path, body, more=""):
    return program(path, "-O1", source=f"{SOURCE}{more}\nint main(void) {{ {body}; return 0; }}")


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apps")
    return {answer: built(folder / answer / "app", body) for answer, body in BODIES.items()}


def said(*arguments, status):
    result = run("avxscan", *arguments, status=status)
    return result.stdout + result.stderr


@pytest.mark.parametrize("answer", BODIES)
def test_each_answer_in_each_format(apps, answer):
    app, status = apps[answer], STATUS[answer]
    document = scan_json(app, NEHALEM, status=status)
    assert (document["answer"], document["objects"][0]["answer"]) == (answer, answer)
    sarif = json.loads(run("avxscan", app, NEHALEM, "--format=sarif", status=status).stdout)
    assert sarif["runs"][0]["properties"]["answer"] == answer
    assert len(sarif["runs"][0]["results"]) == (answer != "runs")
    words = {"runs": "runs", "crashes": "crashes", "unknown": "cannot tell whether it runs"}
    for form in ("table", "csv"):
        assert f"{app}: {words[answer]} on nehalem" in said(
            app, NEHALEM, "--format", form, status=status
        )


def test_the_cpu_decides(apps):
    statuses = {"HASWELL": 0, "v3": 0, "ivybridge": 1, "v2": 1, "haswell,-xsave": 1, "haswel": 2}
    found = {
        s: run("avxscan", apps["crashes"], "--cpu", s, status=None).returncode for s in statuses
    }
    assert found == statuses


def test_without_cpu_there_is_no_answer(apps):
    document = scan_json(apps["runs"], "--max-level=v2", status=1)
    assert {document["answer"], *(entry["answer"] for entry in document["objects"])} == {None}


@pytest.mark.parametrize("check", [NEHALEM, "--max-level=v2", "--forbid=avx2"])
@pytest.mark.parametrize("flag", ["--unguarded", "--new-only"])
def test_unknown_is_never_called_a_pass(apps, check, flag):
    app = apps["unknown"]
    text = said(app, apps["runs"], check, flag, "--baseline", app, "--unguarded", status=0)
    assert not re.search(r"Passed|needs x86-64-v1|: runs on", text)
    assert re.search(r"avxprof run --cpu \S+ --cpu host -o run.json -- ", text)


def test_what_an_unknown_file_needs_is_null(apps):
    assert scan_json(apps["unknown"], NEHALEM, status=3)["objects"][0]["needs"] is None


def test_findings_with_one_cause_are_given_once(tmp_path):
    kernels = [f"k{number}" for number in range(5)]
    calls = f"if (HIDDEN_CHECK) {{ wide(); {'(); '.join(kernels)}(); }}"
    app = built(tmp_path / "app", calls, " ".join(f"KERNEL({name})" for name in kernels))
    report = run("avxscan", app, NEHALEM, status=3).stdout
    assert report.count("  unknown  ") == 1 and "and 3 more" in report


def test_a_scan_with_a_gap_does_not_run(tmp_path):
    gone = library(tmp_path / "libgone.so")
    app = program(tmp_path / "app", gone)
    gone.unlink()
    assert scan_json(app, NEHALEM, status=2)["answer"] == "unknown"


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_copy_in_glibc_hwcaps_is_only_for_the_cpus_that_load_it(tmp_path, is_packed):
    names = ("lib/libx.so", "lib/glibc-hwcaps/x86-64-v3/libx.so")
    library(tmp_path / names[0])
    fast = library(tmp_path / names[1], {"start": f"{YMM}; {ZMM}"}, "-Wl,-init,start")
    target = tmp_path / ("lib.zip" if is_packed else "lib")
    if is_packed:
        target.write_bytes(zipped({name: (tmp_path / name).read_bytes() for name in names}))
    assert scan_json(target, NEHALEM)["answer"] == "runs"
    assert scan_json(target, "--cpu=haswell", status=1)["answer"] == "crashes"
    assert scan_json(fast, NEHALEM, status=1)["answer"] == "crashes"
    assert "has no build for nehalem" in said(fast.parent, NEHALEM, status=2)


@pytest.mark.parametrize("answer", ["crashes", "unknown"])
def test_what_is_allowed_runs(apps, answer, tmp_path):
    run("avxscan", apps[answer], NEHALEM, "--write-allow", tmp_path / "allow")
    assert scan_json(apps[answer], NEHALEM, "--allow", tmp_path / "allow")["answer"] == "runs"


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("runs", "unknown", 3),
        ("unknown", "unknown", 0),
        ("unknown", "crashes", 1),
        ("crashes", "crashes", 0),
    ],
)
def test_new_only_fails_what_got_worse_and_keeps_the_true_answer(
    apps, tmp_path, old, new, status, is_saved
):
    baseline = tmp_path / "old.json" if is_saved else apps[old]
    if is_saved:
        baseline.write_text(json.dumps(scan_json(apps[old], NEHALEM, status=None)))
    document = scan_json(apps[new], NEHALEM, "--new-only", "--baseline", baseline, status=status)
    assert document["answer"] == new


def test_the_heading_names_a_feature_that_is_in_no_level(tmp_path):
    app = built(tmp_path / "app", 'wide(); __asm__ volatile("adcx %%eax, %%eax" ::: "eax")')
    assert f"{app}: crashes on haswell, which lacks adx\n" in said(app, "--cpu=haswell", status=1)
    assert f"{app}: needs x86-64-v3, adx\n" in said(app, "--max-level=v3", status=1)


def test_a_listing_marks_what_the_cpu_lacks(apps):
    (finding,) = scan_json(apps["crashes"], "--cpu=ivybridge", status=1)["findings"]
    lines = said(apps["crashes"], "--disasm", finding["address"], "--cpu=ivybridge", status=0)
    (marked,) = (line for line in lines.splitlines() if "LACKS" in line)
    assert re.search(r"vpaddd .* LACKS avx2  <== here$", marked)
    assert "ivybridge lacks avx2, for 1 instruction" in lines


def test_a_crash_address_is_the_target_s_though_a_library_has_a_function_there(tmp_path):
    needed = library(tmp_path / "libneeded.so", {"first": "", "second": ""}, "-Wl,-Ttext=0x8000")
    flags = (needed, "-Wl,-rpath,$ORIGIN,-Ttext=0x8000")
    target = library(tmp_path / "libx.so", {"crashing": f"nop; {YMM}"}, *flags)
    assert said(target, "--disasm=0x8001", status=0).startswith("second in")
    assert said(target, "--disasm=0x8001", NEHALEM, status=0).startswith("crashing in")


@pytest.mark.parametrize(
    "options", [(NEHALEM, "--cpu=v2"), (NEHALEM, "--max-level=v2"), ("--tested=run.json",)]
)
def test_options_that_do_not_go_together(options):
    assert "--cpu" in said("/bin/sh", *options, status=2)


def saved_run(path, app, *runs, command="test"):
    """Each run is a CPU, whether `wide` ran there, and what to change in its entry."""
    (wide,) = (f for f in scan_json(app, "--no-deps")["functions"] if f["name"] == "wide")
    place = {"object": "/elsewhere/app", "function": wide["address"]}
    entries = []
    for cpu, has_run, *changes in runs:
        lacks, ran = cpu_spec.parse(cpu).lacks, ["avx", "avx2"] * has_run
        crash = place | {"address": wide["address"], "stack": ["wide", "main"]}
        entry = {
            "cpu": cpu,
            "status": 0,
            "lacks": lacks,
            "objects": [
                {"path": place["object"], "sha256": hashlib.sha256(app.read_bytes()).hexdigest()}
            ],
            "reached": [place | {"features": ran}] * has_run,
            "crashes": [crash | {"feature": feature} for feature in ran if feature in lacks],
            "unchecked": [],
        }
        entries.append(entry | dict(*changes))
    path.write_text(json.dumps({"schema": 1, "command": [command], "runs": entries}))
    return f"--tested={path}"


REACHED, AVOIDED = ("haswell", True), ("nehalem", False)


@pytest.mark.parametrize(
    ("cpu", "runs", "reach"),
    [
        ("nehalem", [REACHED, AVOIDED], "tested"),
        ("nehalem", [("nehalem", True)], "unguarded"),
        ("nehalem", [("haswell", False), AVOIDED], "unknown"),
        ("nehalem", [REACHED], "unknown"),
        ("nehalem", [REACHED, ("core2", False)], "unknown"),
        ("nehalem", [("core2", True)], "unknown"),
        ("nehalem", [REACHED, ("nehalem", False, {"status": 1})], "unknown"),
        ("nehalem", [REACHED, ("nehalem", False, {"objects": [], "unchecked": [{}]})], "unknown"),
        ("ivybridge", [REACHED, ("ivybridge", False, {"unavailable": ["avx"]})], "unknown"),
        ("v2", [REACHED, ("v2", False)], "unknown"),
        ("v2", [REACHED, ("v2", False), ("ivybridge", False)], "tested"),
        ("v2", [REACHED, ("v2", False), ("ivybridge", True)], "unguarded"),
    ],
)
def test_what_runs_settle(apps, tmp_path, cpu, runs, reach):
    tested = saved_run(tmp_path / "run.json", apps["unknown"], *runs)
    status = {"tested": 0, "unguarded": 1, "unknown": 3}[reach]
    findings = scan_json(apps["unknown"], "--cpu", cpu, tested, status=status)["findings"]
    assert [f["reach"] for f in findings if f["feature"] == "avx2"] == [reach]


def test_a_crash_in_the_tests_overrules_a_guard(apps, tmp_path):
    tested = saved_run(tmp_path / "run.json", apps["runs"], ("nehalem", True))
    assert "path: main -> wide" in said(apps["runs"], NEHALEM, tested, status=1)


def test_what_the_tests_never_reached_is_listed(apps, tmp_path):
    tested = saved_run(tmp_path / "run.json", apps["unknown"], ("haswell", False), AVOIDED)
    assert re.search(
        r"wide .*\n *The tests never reached", said(apps["unknown"], NEHALEM, tested, status=3)
    )


@pytest.mark.parametrize(("command", "status"), [("test", 0), ("other", 3)])
def test_runs_in_two_files_join_if_the_command_is_the_same(apps, tmp_path, command, status):
    app = apps["unknown"]
    new = saved_run(tmp_path / "new.json", app, REACHED)
    old = saved_run(tmp_path / "old.json", app, AVOIDED, command=command)
    run("avxscan", app, NEHALEM, new, old, status=status)


def test_a_run_is_joined_by_content(apps, tmp_path):
    tested = saved_run(tmp_path / "run.json", apps["unknown"], REACHED, AVOIDED)
    (wheel := tmp_path / "a.whl").write_bytes(zipped({"renamed": apps["unknown"].read_bytes()}))
    run("avxscan", wheel, NEHALEM, tested)
    for other in (apps["runs"], "/bin/sh"):
        assert "another build" in said(other, NEHALEM, tested, status=2)


@pytest.mark.parametrize("text", ["", "[]", '{"schema": 1}', '{"schema": 1, "runs": [7]}'])
def test_a_file_that_is_no_run(apps, tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    message = said(apps["runs"], NEHALEM, "--tested", tmp_path / "run.json", status=2)
    assert "is not the result of avxprof run" in message


@needs_cpu("avx2")
@pytest.mark.parametrize(("asked_for", "status"), [("avx2", 0), ("avx", 1)])
def test_the_printed_line_settles_it(tmp_path, asked_for, status):
    check = f'strtol(__builtin_cpu_supports("{asked_for}") ? "1" : "0", 0, 0)'
    app = built(tmp_path / "app", f"if ({check}) wide()")
    line = re.search(r"avxprof (run .*) YOUR-TESTS", said(app, "--cpu=v2", status=3))[1]
    run("avxprof", *line.split(), app, cwd=tmp_path, status=132 * status)
    run("avxscan", app, "--cpu=v2", "--tested", tmp_path / "run.json", status=status)


def test_a_crash_in_code_that_is_mapped_from_data(apps, tmp_path):
    app, limits = apps["runs"], running_on("nehalem")
    scan = run_scan(ScanRequest([str(app)], deps=False, with_digests=True))
    scan = scan._replace(
        findings=(Finding("code-from-data", scan.functions[0], 0, None, "unknown"),)
    )
    crash = {"object": "[generated code]", "function": None, "address": "0x7f00", "stack": []}
    for crashes, answer in ([], "unknown"), ([crash | {"feature": "pclmulqdq"}], "crashes"):
        saved_run(path := tmp_path / "run.json", app, ("nehalem", False, {"crashes": crashes}))
        joined = with_runs(scan, read_runs(str(path)), limits)
        verdict = judge(joined, [], limits, lint=False, only_unguarded=False)
        assert (verdict.scan.answer, len(verdict.failing)) == (answer, 1)
