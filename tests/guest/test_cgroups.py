"""cpu.weight and cpu.max, judged by the CPU time that the kernel counts in cpu.stat."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.guest.control import Cgroup, Scheduler
from tests.guest.workloads import Workloads, busy


def cpus_used_by(*groups, seconds=1.5):
    """How many CPUs each group keeps busy, on average."""

    def read():
        clock = float(groups[0].guest.read("/proc/uptime").split()[0])
        return clock, [group.cpu_seconds for group in groups]

    start, before = read()
    groups[0].guest.run("sleep", seconds)
    end, after = read()
    return [(new - old) / (end - start) for old, new in zip(before, after, strict=True)]


def shares_of(*groups):
    used = cpus_used_by(*groups)
    return [cpus / sum(used) for cpus in used]


@contextmanager
def groups_running(guest, workloads, plan):
    """`plan` has the settings and the threads of each group. Yields the groups with threads."""
    with ExitStack() as stack:
        groups = []
        for path, (settings, threads) in plan.items():
            group = stack.enter_context(Cgroup(guest, path, **settings))
            if threads:
                stack.enter_context(workloads.crowded_by(threads, cgroup=group))
                groups.append(group)
        yield groups


@pytest.mark.parametrize(
    ("light", "heavy"),
    [
        (busy("undeclared", {0}, count=9), busy("undeclared", {0})),
        (busy("undeclared", count=24), busy("undeclared", count=3)),
        (busy("undeclared"), busy("undeclared", count=16)),
        (busy("undeclared", count=3), busy("undeclared", count=5)),
        (busy("scalar", count=2), busy("scalar", count=4)),
        (busy("avx", count=5), busy("avx", count=2)),
    ],
)
def test_weights_hold_whatever_the_thread_counts(guest, specialized, workloads, light, heavy):
    plan = {"light": ({"cpu_weight": 100}, light), "heavy": ({"cpu_weight": 300}, heavy)}
    with groups_running(guest, workloads, plan) as groups:
        assert shares_of(*groups) == pytest.approx([0.25, 0.75], abs=0.05)


def test_weights_nest_and_can_change(guest, specialized, workloads):
    plan = {
        "alone": ({}, busy("undeclared", count=4)),
        "parent": ({}, None),
        "parent/light": ({}, busy("undeclared", count=8)),
        "parent/changed": ({}, busy("undeclared", count=4)),
    }
    with groups_running(guest, workloads, plan) as groups:
        groups[2].set(cpu_weight=400)
        assert shares_of(*groups) == pytest.approx([0.5, 0.1, 0.4], abs=0.05)


def tells_limits(guest):
    search = ("grep", "-q", "cgroup_set_bandwidth", "/sys/kernel/btf/vmlinux")
    return guest.run(*search, status=None).returncode == 0


@pytest.fixture(scope="module")
def newest(boot, tmp_path_factory):
    """A guest whose kernel tells the scheduler of limits, and a group that had one at the start."""
    with boot("newest") as guest, Cgroup(guest, "early", cpu_max="50000 100000") as early:
        workloads = Workloads(guest, tmp_path_factory.mktemp("programs"))
        with Scheduler(guest).running("--avx-cpus", "2"):
            yield guest, workloads, early


def test_a_limit_from_before_the_start_holds_and_can_be_changed(newest):
    _, workloads, group = newest
    with workloads.crowded_by(busy("scalar", count=5), busy("avx"), cgroup=group):
        assert cpus_used_by(group, seconds=2) == pytest.approx([0.5], rel=0.1)
        group.set(cpu_max="30000 20000")
        assert cpus_used_by(group, seconds=0.5) == pytest.approx([1.5], rel=0.1)
        group.set(cpu_max="max")
        assert cpus_used_by(group, seconds=0.5) == pytest.approx([4], rel=0.1)


def test_a_parents_limit_holds_its_children_and_leaves_the_rest_to_others(newest):
    plan = {
        "limited": ({"cpu_max": "20000 20000"}, None),
        "limited/many": ({}, busy("undeclared", count=30)),
        "limited/napping": ({}, busy("napping", count=2)),
        "free": ({}, busy("undeclared", count=4)),
    }
    with groups_running(*newest[:2], plan) as groups:
        many, napping, free = cpus_used_by(*groups, seconds=1)
    assert [many + napping, free] == pytest.approx([1, 3], rel=0.1)
    assert min(many, napping) > 0.25


def test_limits_that_would_lapse_are_named_and_stop_the_scheduler(guest, scheduler):
    scheduler.start("--avx-cpus", "2")
    with Cgroup(guest, "free"), Cgroup(guest, "capped", cpu_max="50000 100000"):
        if tells_limits(guest):
            assert scheduler.loader.output(after=6).returncode is None
            return
        stopped = scheduler.loader.wait()
        scheduler.stop()
        refused = guest.run("avxsched", "start", root=True, status=2)
        scheduler.start("--ignore-cpu-max")
        warned = scheduler.loader.output()
    assert stopped.returncode == 2 and "is running" not in refused.stderr
    for output in (stopped, refused, warned):
        assert '"/sys/fs/cgroup/capped"' in output.stderr and "free" not in output.stderr
    assert "--ignore-cpu-max" in refused.stderr
