"""The CPU table and the license path, on a simulated PMU."""

import re
import subprocess
from pathlib import Path

import pytest

import avxprof
from avxkit.host.cpu_models import cpu_model
from avxprof.recording.events import LicenseCounters, probe_license_counters
from avxprof.recording.plan import Plan, RecordRequest
from fixtures.simulated_pmu import simulated_pmu
from tests.avxprof.recording.runs import perf, record, sample_counts, stacks_in
from tests.commands import run

LEVELS = {"lvl0": 0x0728, "lvl1": 0x1828, "lvl2": 0x2028}
ALL_FOUR = {"throttle": 0x4028, **LEVELS}
NO_SUCH_PMU = 4242
REQUEST = {"output": Path("out"), "command": ["true"]}


def use_pmu(monkeypatch, tmp_path, *arguments, **options):
    for name, value in simulated_pmu(tmp_path / "sys", *arguments, **options).items():
        monkeypatch.setenv(name, value)


def encodings(perf_data):
    listing = perf("report", "--header-only", "-i", perf_data)
    found = re.findall(r"name = (\w+)(?::u)?, .*config1 } = (\w+)", listing, re.M)
    return {name: int(config, 16) for name, config in found}


def test_the_other_models_have_the_events_of_one_of_those_below():
    def umasks(model):
        return cpu_model(f"GenuineIntel-6-{model}").umasks

    assert umasks("55-7") == umasks("55-4")
    for model in ("6C", "7D", "7E", "8C", "8D", "A7"):
        assert umasks(f"{model}-0") == umasks("6A-0")


@pytest.mark.parametrize(("model", "expected"), [("55-4", ALL_FOUR), ("6A-0", LEVELS)])
def test_each_models_encodings_as_perf_opens_them(monkeypatch, tmp_path, model, expected):
    use_pmu(monkeypatch, tmp_path, f"GenuineIntel-6-{model}")
    options = Plan(RecordRequest(**REQUEST), probe_license_counters()).perf_options()
    perf("record", *options, "--buildid-mmap", "--user-callchains", "-o", "raw", "true")
    assert encodings("raw") == expected


@pytest.mark.parametrize(
    "cpu_id",
    # Ivy Bridge, Haswell, Skylake client, Alder Lake, Sapphire Rapids, Goldmont; and model 0x55
    # of another family and of another vendor.
    [f"GenuineIntel-6-{model}-1" for model in ("3E", "3F", "5E", "97", "8F", "5C")]
    + ["GenuineIntel-15-55-4", "AuthenticAMD-6-55-4", "", "nonsense"],
)
def test_other_cpus_never_get_event_0x28(cpu_id):
    assert not cpu_model(cpu_id).umasks


def test_the_table_says_which_cpus_lose_frequency():
    ids = (
        "GenuineIntel-6-55-4",
        "GenuineIntel-6-6a",
        "GenuineIntel-6-8F-8",
        "AuthenticAMD-25-11-1",
    )
    assert [cpu_model(cpu_id).penalty for cpu_id in ids] == ["large", "small", "none", "none"]
    assert cpu_model("AuthenticAMD-25-1-1").penalty == "unknown"


def test_the_whole_path(monkeypatch, tmp_path, workload, each_perf):
    use_pmu(monkeypatch, tmp_path)
    profile, stderr = record("--keep-perf-data", "raw", workload, 20, "string")
    assert (profile.source, profile.simulated) == ("license", True)
    assert "SIMULATED" in stderr and "simulated samples" in stderr
    assert encodings("raw") == ALL_FOUR
    assert set(sample_counts(profile)) == {*ALL_FOUR, "time"}
    assert profile.processes[0].host.cpu_id == "GenuineIntel-6-55-4"
    # At 1.9 GHz, a phase of 10 us must not fit between two samples.
    assert max(profile.events["throttle"].weights) < 19_000
    assert profile.events["throttle"].unit == "cycles"
    assert min(profile.events["lvl2"].weights, default=2e6) >= 2e6
    # A license sample goes by its function, even on a `rep movsb`.
    assert {s.code_class for s in stacks_in(profile, "string_copy", "throttle")} == {"ymm"}
    assert avxprof.load("raw").simulated


def test_source_license_names_a_cpu_without_the_events(monkeypatch, tmp_path):
    use_pmu(monkeypatch, tmp_path, "GenuineIntel-6-3E-4")
    result = run("avxprof", "record", "--source", "license", "true", status=125)
    assert "GenuineIntel-6-3E-4" in result.stderr and "--source timer" in result.stderr


def test_events_that_do_not_open_are_never_a_silent_fall_back(monkeypatch, tmp_path, workload):
    use_pmu(monkeypatch, tmp_path, pmu_type=NO_SUCH_PMU)
    result = run("avxprof", "record", "--source", "license", "true", status=125)
    assert "does not expose the license counters" in result.stderr
    profile, stderr = record(workload, 20, "wide")
    assert "does not expose" in stderr and "on a timer" in stderr
    assert (profile.source, list(profile.events)) == ("timer", ["time"])


def test_lbr_asks_for_the_start_of_throttling_with_branch_records(monkeypatch, tmp_path):
    use_pmu(monkeypatch, tmp_path, pmu_type=NO_SUCH_PMU)
    real_formats = {"event": "0-7", "umask": "8-15", "edge": "18", "cmask": "24-31"}
    for name, bits in real_formats.items():
        Path("sys/bus/event_source/devices/cpu/format", name).write_text(f"config:{bits}\n")
    counters = LicenseCounters(cpu_model("GenuineIntel-6-55-4").umasks)
    options = Plan(RecordRequest(**REQUEST, lbr=True), counters).perf_options()
    command = ["perf", "record", "-vv", *options, "true"]
    log = subprocess.run(command, capture_output=True, errors="replace").stderr
    throttle = next(part for part in log.split("perf_event_attr:") if "0x1044028" in part)
    assert re.search(r"sample_freq }\s+2\n", throttle)
    assert "BRANCH_STACK" in throttle and "ANY_RETURN" in throttle
