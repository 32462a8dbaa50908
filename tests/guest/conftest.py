"""One guest for all these tests. AVXKIT_GUEST_KERNEL picks its kernel: oldest, newest or 6.18.5."""

import os
import subprocess

import pytest

from avxsched.scheduler.loader import BUILT_IN_CHECKOUT
from fixtures.cache import CHECKOUT
from fixtures.debian import NoSuite
from fixtures.guest.disk import build_disk
from fixtures.guest.kernel import fetch_kernel
from fixtures.guest.machine import booted
from tests.guest.control import Scheduler
from tests.guest.workloads import Workloads


@pytest.fixture(scope="session")
def guest(tmp_path_factory):
    """Four CPUs: 0-1 and 2-3 are the SMT siblings of two cores. No scheduler is promised."""
    try:
        kernel = fetch_kernel(os.environ.get("AVXKIT_GUEST_KERNEL", "oldest"))
    except NoSuite as reason:
        pytest.skip(str(reason))
    subprocess.run(["make", "-s", "-C", CHECKOUT / "avxsched/scheduler"], check=True)
    disk = tmp_path_factory.mktemp("guest") / "disk.img"
    build_disk(disk, [BUILT_IN_CHECKOUT])
    with booted(kernel, disk) as machine:
        yield machine
    disk.unlink()


@pytest.fixture(scope="session")
def scheduler(guest):
    """Starts and stops the scheduler. It stays loaded from test to test, to save time."""
    return Scheduler(guest)


@pytest.fixture
def specialized(scheduler):
    """The scheduler, with AVX CPUs 2-3. The test fails if the kernel ejects it."""
    with scheduler.running("--avx-cpus", "2"):
        yield scheduler


@pytest.fixture(scope="session")
def workloads(guest, tmp_path_factory):
    return Workloads(guest, tmp_path_factory.mktemp("programs"))
