"""Every flag, Python name, field and JSON key that the manual shows. Add to these; remove none."""

import dataclasses
import inspect
import json
import re

import pytest

import annotate
import avxprof
import avxscan
from avxprof.profile.model import ClockTrace, Frame, SourceLine
from fixtures.cache import CHECKOUT
from tests.avxprof.constructed import CHACHA, MAIN, SERVER, profile, sample, saved, with_bursts
from tests.avxscan.samples import YMM, ZMM, library, scan_json
from tests.commands import run

PROFILE = CHECKOUT / "fixtures/profiling/version-1.avxprof"

FLAGS = {
    "avxscan": "--pid --no-deps --sysroot --top --sort --format --disasm --baseline --lint "
    "--max-level --forbid --unguarded --new-only --allow --write-allow --version",
    "avxprof record": "-o --output -p --pid -a --all --source --duration --count --lbr "
    "--stack-bytes --max-size --keep-perf-data --rate --no-bursts --clock --no-clock",
    "avxprof flame": "-i --input --sysroot --event --no-filter --format --keep --baseline "
    "--reverse --focus --from --to",
    "avxprof report": "-i --input --sysroot --top --format --baseline "
    "--all --ghz --focus --from --to",
    "avxprof compare": "--try --remedies --metric --higher-is-better --rounds --format",
    "avxprof timeline": "-i --input --sysroot",
    "avxprof export": "-i --input --sysroot -o --output",
    "avxprof stat": "-p --pid -a --all --duration --format",
    "avxprof clock": "--cpu --format",
    "avxprof doctor": "--help",
    "annotate": "-i --input --call --skip --apply --revert --check --ghz --pair-cost --sysroot "
    "--binary -o --output --verify",
    "avxannotate": "--call",
    "avxsched": "--runtime-object",
    "avxsched run": "--backend --avx-cpus --adaptive --wrap",
    "avxsched start": "--avx-cpus --fair --ghz --placement",
    "avxsched status": "--help",
    "avxsched bench": "--backend --avx-cpus --adaptive --threads --duration --format --plot",
}

PARAMETERS = {
    avxscan.scan: "targets pid deps sysroot lint",
    avxprof.load: "paths sysroot",
    annotate.diff: "source_dir calls profile",
}

FUNCTION = (
    "object member section name symbol address size fingerprint instructions ymm zmm heavy ratio "
    "license features aliases ifunc hint"
)
FIELDS = {
    (avxscan, "Scan"): "objects functions findings undecoded missing unscanned passed_over",
    (avxscan, "Object"): "path format build_id needed_by undecoded_bytes",
    (avxscan, "Function"): FUNCTION,
    (avxscan, "Finding"): "rule function address feature",
    (avxprof, "Profile"): "source simulated user_only lost seconds call_counts wide_functions "
    "events processes stacks",
    (avxprof, "Samples"): "unit stacks processes cpus times weights",
    (avxprof, "Host"): "name cpu_name cpu_id",
    (avxprof, "Process"): "host pid tid name",
    (avxprof, "Object"): "path build_id scanned",
    (avxprof, "Function"): "object name symbol address code_class license",
    (avxprof, "Frame"): "function address spin",
    (avxprof, "Stack"): "frames code_class uncertain",
}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    options = run(*command.split(), "--help").stdout.partition("Options:")[2]
    assert set(FLAGS[command].split()) <= set(re.findall(r"(?<!\w)--?[a-z][a-z-]*", options))


def test_python_names():
    assert issubclass(avxscan.AvxkitError, Exception)
    for function, names in PARAMETERS.items():
        assert names.split() == list(inspect.signature(function).parameters)[: len(names.split())]
    for (package, name), fields in FIELDS.items():
        kind = getattr(package, name)
        present = {*kind.__annotations__, *dir(kind)}
        assert set(fields.split()) <= present, name


def has_keys(document, keys):
    """`keys` gives the keys at each dotted path. A list on the way stands for its first item."""
    for path, expected in keys.items():
        value = document
        for step in filter(None, path.split(".")):
            value = value[step][0] if isinstance(value[step], list) else value[step]
        assert set(expected.split()) <= set(value), path


def json_of(*command):
    return json.loads(run(*command).stdout)


def test_scan_json(tmp_path):
    old = library(tmp_path / "old/libx.so", {"f": YMM})
    new = library(tmp_path / "new/libx.so", {"f": ZMM})
    (tmp_path / "new/libcut.so").write_bytes(new.read_bytes()[:200])
    document = scan_json(new.parent, "--baseline", old.parent, "--forbid=zmm", status=2)
    has_keys(
        document,
        {
            "": "schema missing passed_over",
            "objects": "path format build_id needed_by undecoded_bytes features needs compiled_for",
            "functions": FUNCTION,
            "unscanned": "path cause",
            "findings": "rule object member name address feature fingerprint reach path why source "
            "fails",
            "new_features": "object features",
            "changes": "change object name old new",
        },
    )


def test_report_json():
    has_keys(
        json_of("avxprof", "report", "-i", PROFILE, "--format=json"),
        {
            "": "schema source simulated lost user_only conclusion",
            "remedies": "action effect",
            "never_sampled": "object name address class license",
            "events.throttle": "samples weight unit",
            "events.throttle.share": "zmm ymm scalar unscanned",
            "events.throttle.uncertain": "samples weight",
            "events.throttle.cut_short": "samples weight",
            "events.throttle.cpus": "host cpu samples weight share",
            "events.throttle.processes": "host pid name samples weight share",
            "events.throttle.functions": "object name address class license samples weight",
            "events.throttle.functions.caller": "name uncertain",
            "events.throttle.spin_loops": "object name address rule samples weight",
        },
    )


def test_report_json_of_bursts_the_clock_and_a_baseline(tmp_path):
    leaf = Frame(CHACHA, 1, lines=(SourceLine("f", "f.c", 1),))
    watched = with_bursts(profile(sample(MAIN, leaf), sample(MAIN, leaf, event="bursts")), 0.5)
    path = saved(
        tmp_path, dataclasses.replace(watched, clock=ClockTrace("probe", [0], [1], [2.0], [-1]))
    )
    has_keys(
        json_of("avxprof", "report", "-i", path, "--baseline", path, "--format=json"),
        {
            "": "unseen warnings notes",
            "verdict": "answer text estimated_loss ghz ghz_origin",
            "remedies": "compare",
            "events.time.unscanned": "kernel jit missing",
            "events.time.functions": "density",
            "events.time.functions.callers": "calls weight",
            "events.time.functions.lines": "file line inlined_into weight",
            "bursts": "exposed recovery_us estimated_loss watched unwatched lowest_per_second",
            "bursts.functions": "object name address license count per_second callers lines",
            "clock": "ghz ghz_after_wide ghz_otherwise quartiles drop noise",
            "clock.cpus": "cpu ghz",
            "baseline": "share exposed",
            "baseline.functions": "old new clear",
        },
    )


def test_report_json_of_a_fleet(tmp_path):
    hosts = [dataclasses.replace(SERVER.host, name=name) for name in ("web1", "web2")]
    samples = [sample(MAIN, CHACHA, process=dataclasses.replace(SERVER, host=h)) for h in hosts]
    has_keys(
        json_of("avxprof", "report", "-i", saved(tmp_path, profile(*samples)), "--format=json"),
        {"hosts": "name share exposed estimated_loss stands_out"},
    )


def test_compare_json():
    has_keys(
        json_of("avxprof", "compare", "--rounds=2", "--format=json", "--", "true"),
        {"": "schema use", "variants": "prefix values change low high verdict"},
    )


def test_stat_json():
    has_keys(
        json_of("avxprof", "stat", "--format=json", "--", "true"),
        {"": "cpu_seconds seconds cycles ghz user_only", "share": "lvl0 lvl1 lvl2 throttle"},
    )


def test_bench_json():
    has_keys(
        json_of("avxsched", "bench", "--backend=none", "--duration=1", "--format=json"),
        {
            "": "schema cpus threads adaptive",
            "backends": "name avx_cpus lone_pair_ns",
            "backends.points": "offered_rate achieved_rate overhead overheads pair_ns "
            "paper_overhead",
        },
    )
