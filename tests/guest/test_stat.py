import json

from tests.guest.workloads import busy


def test_the_whole_system_counts_busy_time_only(guest, workloads):
    command = ("avxprof", "stat", "-a", "--duration", "1", "--format", "json")
    with workloads.crowded_by(busy("undeclared")):
        counts = json.loads(guest.run(*command, root=True).stdout)
    # perf's own clock would give each of the guest's four CPUs the whole second.
    assert 0.5 < counts["cpu_seconds"] / counts["seconds"] < 3
    assert counts["share"]["lvl0"] is None
