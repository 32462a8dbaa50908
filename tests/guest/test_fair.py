"""--fair, against the shares that the supplied frequencies imply."""

import pytest

from tests.guest.workloads import busy, shares

# Far enough apart that a share within 2 points of theory cannot be an even split.
GHZ, SPEED = "3,2,1", 1 / 3
RECOVERY_NS = 2_000_000


@pytest.fixture(scope="module", params=[(), ("--avx-cpus", "2")], ids=["alone", "with-avx-cpus"])
def options(request):
    return request.param


@pytest.fixture
def fair(scheduler, options):
    with scheduler.running("--fair", "--ghz", GHZ, *options):
        yield scheduler


def test_a_thread_that_runs_after_avx_code_is_repaid_for_the_recovery(fair, workloads):
    culprit, victim = workloads.crowd(busy("avx", {2}), busy("undeclared", {2}), seconds=3)
    # Their bills are equal, and each of the culprit's turns takes this much off the victim's.
    repaid = culprit.turns * RECOVERY_NS * (1 - SPEED) / (culprit.cpu_ns + victim.cpu_ns)
    assert repaid > 0.1
    assert victim.share == pytest.approx((1 + repaid) / 2, abs=0.02)


def test_a_thread_beside_avx_code_is_charged_at_its_speed(fair, workloads):
    groups = busy("avx", {2}), busy("avx", {3}), busy("undeclared", {3})
    _, _, victim = workloads.crowd(*groups, seconds=3)
    assert victim.share == pytest.approx(1 / (1 + SPEED), abs=0.02)


def test_those_who_cause_the_drop_pay_in_full(fair, workloads):
    before = fair.snapshot()
    workloads.crowd(busy("avx", {0}, count=2), busy("avx", {1}), busy("flipping", {2}))
    counted = fair.snapshot().since(before).total()
    assert counted.discount_ns < 0.01 * (counted.undeclared_ns + counted.avx_ns)


def test_avx_code_on_another_core_earns_nothing(fair, workloads):
    before = fair.snapshot()
    workloads.crowd(busy("avx", {2}), busy("scalar", {0}), busy("undeclared", {1}))
    assert fair.snapshot().since(before).total({0, 1}).discount_ns < 10 * RECOVERY_NS


def test_nothing_changes_without_an_avx_thread(fair, workloads):
    before = fair.snapshot()
    threads = workloads.crowd(busy("scalar", {2}), busy("undeclared", {2}), busy("scalar", {3}))
    assert shares(threads) == pytest.approx([0.5, 0.5, 1], abs=0.02)
    assert fair.snapshot().since(before).total().discount_ns == 0


def test_marked_code_is_confined_only_with_avx_cpus(fair, options, workloads):
    assert (workloads.run("regions", 4, 250).marked_on_scalar == 0) == bool(options)


def test_supplied_inputs_are_named(fair):
    assert "charged at 33% (1 of 3 GHz). The frequencies are supplied" in fair.announcement
    assert f"at {GHZ} GHz (supplied, not measured)" in fair.status().stdout
