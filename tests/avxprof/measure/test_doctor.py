from avxkit.host.frequencies import Frequencies
from avxkit.host.machine import local_host
from avxkit.host.slowdown import Slowdown, keep_slowdown
from fixtures.simulated_pmu import simulated_pmu
from tests.avxprof.recording.test_bursts import has_breakpoints
from tests.commands import run


def doctor(**env):
    return " ".join(run("avxprof", "doctor", env=env).stdout.split())


def test_a_skylake_with_counters(tmp_path):
    text = doctor(**simulated_pmu(tmp_path))
    assert text.startswith("Skylake-SP or Cascade Lake is known to lose frequency")
    assert "license counters yes throttle, lvl0, lvl1, lvl2. Simulated" in text
    assert f"bursts {'yes' if has_breakpoints() else 'no'}" in text


def test_a_kept_measurement_replaces_the_table():
    keep_slowdown(local_host(), Slowdown("measured", Frequencies(2.0, 1.8, 1.5)))
    assert doctor().startswith("`avxprof clock` has measured a drop of up to 25%")


def test_a_skylake_whose_counters_do_not_open(tmp_path):
    text = doctor(**simulated_pmu(tmp_path, pmu_type=9999))
    assert "can record the time in wide code" in text
    assert "license counters no" in text
    assert "bare-metal" in text


def test_a_cpu_without_counters():
    text = doctor(PERF_CPUID="AuthenticAMD-25-11-1")
    assert text.startswith("Zen 4 is not known to lose frequency")
    assert "has no license counters" in text


def test_no_perf(tmp_path):
    text = doctor(PATH=tmp_path)
    assert "cannot record yet" in text
    assert "apt install linux-perf" in text


def test_perf_not_permitted(tmp_path):
    perf = tmp_path / "perf"
    perf.write_text(
        '#!/bin/sh\n[ "$1" = version ] && echo "perf version 6.1" && exit\n'
        'echo "Consider adjusting /proc/sys/kernel/perf_event_paranoid" >&2; exit 255\n'
    )
    perf.chmod(0o755)
    assert "timer no perf is not permitted" in doctor(PATH=tmp_path)
