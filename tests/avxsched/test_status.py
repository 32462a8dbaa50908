"""What `avxsched status` makes of the scheduler's counters."""

from click.testing import CliRunner

from avxsched.commands import status
from avxsched.scheduler.state import Counters, Snapshot


def test_rates_load_and_a_shortage_of_avx_cpus(monkeypatch):
    start = Snapshot(frozenset({1}), None, "default", 0, (Counters(),) * 2)
    counted = Counters(scalar_ns=10**9), Counters(avx_ns=19 * 10**8, type_changes=5000)
    snapshots = iter([start, start._replace(duration_ns=2 * 10**9, counters=counted)])
    monkeypatch.setattr(status.state, "is_loaded", lambda: True)
    monkeypatch.setattr(status.state, "snapshot", lambda: next(snapshots))
    monkeypatch.setattr(status, "online_cpus", lambda: frozenset({0, 1}))
    monkeypatch.setattr(status.time, "sleep", lambda _: None)
    said = " ".join(CliRunner().invoke(status.command, catch_exceptions=False).output.split())
    assert "type changes 2,500 a second" in said
    assert "AVX-core load 95%" in said and "scalar-core load 50%" in said
    assert "too few AVX cores" in said
