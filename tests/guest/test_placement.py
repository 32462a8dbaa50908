"""--placement. Each chain has 100 children. The end of a slice parts a few from their parent."""

import pytest

from fixtures.guest.cpu_speeds import FULL_SPEED, set_cpu_speeds
from tests.guest.control import AVX_CPUS
from tests.guest.workloads import mask

ANYWHERE = -1
FORK_AND_WAIT, FORK_AND_RUN, WAKE_AND_WAIT = "w", "r", "p"
# At the guest's 4 ns an instruction, a parent can take 50 us to go to sleep. So wait 1 ms instead.
PATIENT_LOADER = b"""#!/bin/sh
for argument; do
    shift
    [ "$argument" = 50000 ] && argument=1000000
    set -- "$@" "$argument"
done
exec avxsched-loader "$@"
"""


@pytest.fixture(scope="module")
def only_cpu_0_is_fast(guest):
    set_cpu_speeds(guest, [FULL_SPEED] + [FULL_SPEED // 2] * 3)
    yield
    set_cpu_speeds(guest, [FULL_SPEED] * 4)


@pytest.fixture
def chain(scheduler, workloads):
    def run(mode, parent_cpu, cpus=range(4)):
        before = scheduler.snapshot()
        seen = workloads.run("chain", mode, parent_cpu, mask(cpus))
        seen.counted = scheduler.snapshot().since(before).total()
        return seen

    return run


class Confinement:
    def test_an_avx_thread_does_not_stay_with_a_waker_on_a_scalar_cpu(self, chain):
        seen = chain(WAKE_AND_WAIT.upper(), 0)
        assert sum(seen.on_cpu[cpu] for cpu in AVX_CPUS) == 100

    def test_forked_avx_children_stay_on_avx_cpus(self, chain):
        seen = chain(FORK_AND_RUN.upper(), ANYWHERE)
        assert sum(seen.on_cpu[cpu] for cpu in AVX_CPUS) == 100

    def test_regions_are_confined(self, workloads):
        assert workloads.run("regions", 4, 500).marked_on_scalar == 0


class TestLocal(Confinement):
    @pytest.fixture(autouse=True)
    def local(self, scheduler):
        with scheduler.running("--avx-cpus", "2", "--placement", "local"):
            yield

    @pytest.mark.parametrize("mode", [FORK_AND_WAIT, WAKE_AND_WAIT])
    def test_a_chain_stays_on_one_cpu(self, chain, mode):
        assert chain(mode, ANYWHERE).with_parent >= 85

    def test_the_child_of_a_parent_that_runs_on_still_gets_to_run(self, chain):
        seen = chain(FORK_AND_RUN, 0)
        assert sum(seen.on_cpu) == 100 and seen.counted.moved_by_timer == 0


class TestMove(Confinement):
    @pytest.fixture(autouse=True)
    def move(self, guest, scheduler, only_cpu_0_is_fast):
        guest.write("/tmp/patient-loader", PATIENT_LOADER)
        env = {"AVXSCHED_LOADER": "/tmp/patient-loader"}
        with scheduler.running("--avx-cpus", "2", "--placement", "move", env=env):
            yield

    @pytest.mark.parametrize("mode", [FORK_AND_WAIT, WAKE_AND_WAIT])
    def test_a_chain_stays_on_the_fast_cpu(self, chain, mode):
        assert chain(mode, 0).on_cpu[0] >= 80

    def test_no_child_is_kept_from_a_cpu_that_is_as_fast(self, chain):
        assert chain(FORK_AND_WAIT, 2, cpus={2, 3}).with_parent <= 25


@pytest.mark.usefixtures("only_cpu_0_is_fast")
def test_after_50_us_the_timer_moves_the_child_of_a_parent_that_runs_on(scheduler, chain):
    with scheduler.running("--placement", "move"):
        assert "for up to 50 us" in scheduler.announcement
        seen = chain(FORK_AND_RUN, 0)
    # Where the parent's slice ends first, the child gets its CPU.
    assert seen.counted.moved_by_timer >= 70 and seen.with_parent <= 25


def test_by_default_a_child_goes_to_an_idle_cpu(specialized, chain):
    seen = chain(FORK_AND_WAIT, 0)
    assert seen.with_parent <= 25 and seen.counted.kept_with_waker == 0
