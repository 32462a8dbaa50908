"""No unprivileged load starves a thread. `specialized` fails a test that ejects the scheduler."""

import pytest

from tests.guest.workloads import SCHED_IDLE, busy

WATCHDOG_SECONDS = 30
# The kernel looks for starved threads twice in that time.
PAST_THE_WATCHDOG = 1.5 * WATCHDOG_SECONDS + 1


def longest_wait(threads):
    return max(thread.longest_wait_ns for thread in threads) / 1e9


def test_pinned_and_weightless_threads_outlast_the_watchdog(specialized, workloads):
    """By weight alone, the SCHED_IDLE threads would wait for over 40 s."""
    threads = workloads.crowd(
        busy("scalar", {2}),
        busy("avx", {0}),
        busy("scalar", {0, 2}, nice=SCHED_IDLE),
        busy("avx", nice=SCHED_IDLE),
        busy("avx", count=220),
        busy("undeclared", {0}, count=110),
        busy("scalar", count=4),
        seconds=PAST_THE_WATCHDOG,
    )
    # A wait takes up to 2.5 s, and a thread that is preempted as its turn begins sees two as one.
    assert longest_wait(threads) < 5.5


def test_2000_threads_on_one_cpu_get_shorter_turns(specialized, workloads):
    """With whole slices, a round would take 8 s."""
    threads = workloads.crowd(busy("avx", {2}, count=2000), seconds=9)
    # A thread that is preempted as its turn begins sees two waits as one.
    assert sum(thread.longest_wait_ns > 6e9 for thread in threads) < 100


def test_a_cpu_that_falls_idle_takes_overdue_threads(guest, specialized, workloads):
    backlog = workloads.path("backlog")
    with (
        guest.running(backlog, "scalar", 0, 2, root=True) as scalar,
        guest.running(backlog, "undeclared", 3, 1, root=True) as undeclared,
    ):
        counts = [int(program.wait().stdout) for program in (scalar, undeclared)]
    assert min(counts) > 50


@pytest.mark.parametrize("kind", ["flipping", "yielding", "napping"])
def test_marking_yielding_or_napping_wins_no_more_than_a_share(specialized, workloads, kind):
    victims = busy("scalar", {0}), busy("avx", {2}), busy("undeclared", {0}), busy("scalar", {2})
    threads = workloads.crowd(*victims, busy(kind, {0, 2}, count=4))
    # At worst, all four of the others are on a victim's CPU.
    assert min(victim.share for victim in threads[:4]) > 1 / 6 - 0.02
    assert longest_wait(threads) < 0.2


def test_a_flood_of_marks_and_affinity_changes(specialized, workloads):
    before = specialized.snapshot()
    threads = workloads.crowd(
        busy("flipping", count=32), busy("hopping", count=8), busy("undeclared"), seconds=3
    )
    assert specialized.snapshot().since(before).total().type_changes > 5000
    assert longest_wait(threads) < 1
