import json


def test_the_whole_system_counts_busy_time_only(guest):
    command = ("avxprof", "stat", "-a", "--duration", "1", "--format", "json")
    with guest.running("sh", "-c", "while :; do :; done"):
        counts = json.loads(guest.run(*command, root=True).stdout)
    # perf's own clock would give each of the guest's four CPUs the whole second.
    assert 0.5 < counts["cpu_seconds"] / counts["seconds"] < 3
    assert counts["share"]["lvl0"] is None
